"""The one verdict on a run. `scan` and `watch` print it, and `tune` searches until nothing stands in its way."""

from fp16doctor.diagnosis.rule import Match, Rule
from fp16doctor.records.profile import Signal
from fp16doctor.records.report import VERDICTS


def is_fault(rule: Rule, signal: Signal) -> bool:
    return rule.built_in and rule.severity == "error" and signal.kind != "crash"


def _verdict_from(rule: Rule, signal: Signal) -> str:
    """A project's own rules have no say: the verdict is what FP16 does, not what the project minds."""
    if is_fault(rule, signal):
        return rule.verdict
    return "at-risk" if rule.built_in and rule.severity != "note" else "safe"


def verdict(matches: list[Match], steps: int) -> str:
    """The worst that any match calls for, whether its finding is shown or not."""
    if not steps and not any(is_fault(*match) for match in matches):
        return "inconclusive"
    called_for = {_verdict_from(*match) for match in matches}
    return next((name for name in VERDICTS if name in called_for), "safe")


def objections(matches: list[Match]) -> list[Match]:
    """What keeps a run from being `safe` even once its scaler starts at the right scale."""
    return [match for match in matches if _verdict_from(*match) not in ("safe", "needs-scale")]
