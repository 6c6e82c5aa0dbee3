"""Applies the built-in rules to a single signal, for code that must decide something before there is a report."""

import dataclasses

from fp16doctor.diagnosis import engine
from fp16doctor.diagnosis.rule_files import built_in_rules
from fp16doctor.records.profile import Signal
from fp16doctor.records.report import Finding

# The words with which a fix goes on to suggest a precision map.
_BEFORE_THE_MAP = "Or keep this"


def finding_for(signal: Signal) -> Finding | None:
    """The worst finding that the signal gives, if it gives any."""
    return next((engine.finding(*match) for match in engine.match([signal], built_in_rules())), None)


def is_error(signal: Signal) -> bool:
    return any(rule.severity == "error" for rule, _ in engine.match([signal], built_in_rules()))


def as_side_fault(signal: Signal) -> Signal:
    """Downgrade a fault to a warning, for code that no gradient passes through, such as a metric."""
    if signal.kind in ("overflow", "hidden-overflow"):
        return dataclasses.replace(signal, kind="side-overflow")
    if (found := finding_for(signal)) is None:
        return signal
    # Drop the advice to use a map: `tune` sees only the training step, so no map would cure this.
    advice = f"Call .float() on the predictions first. {found.fix.partition(_BEFORE_THE_MAP)[0]}".strip()
    return dataclasses.replace(signal, kind="side-fault", values={"what": found.message, "advice": advice})
