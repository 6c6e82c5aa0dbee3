"""The last proof of a map: the script itself takes some steps under it, through the code that `run` uses."""

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.diagnosis.signals import finding_for
from fp16doctor.listeners.scan.listener import ScanListener
from fp16doctor.records.report import Finding
from fp16doctor.records.tuning import Proof

# The optimizer-phase faults that fail a proof. Any other is the loop's own, with or without the map, and only warns.
_FATAL = ("weights-non-finite", "scale-history")


def proof_of(listener: ScanListener, crash: BaseException | None) -> Proof:
    """Judge a finished run under the map. `crash` is the script's own exception."""
    is_inference = listener.inference.is_on
    steps = listener.inference.calls if is_inference else listener.count - listener.first_watched
    listener.finish()
    failures, warnings, lacks_scaler = list[str](), dict[str, None](), False
    fatal = (*_FATAL, "bad-cast") if listener.live.listener.tracer.casts.has_used_an_overflow else _FATAL
    for signal in listener.live.profile(crash, listener.count).signals:
        if signal.kind in ("peak", "growth", "crash") or (found := finding_for(signal)) is None:
            continue
        if found.severity == "error" and (signal.phase != "optimizer" or signal.kind in fatal):
            failures.append(_described(found))
            lacks_scaler |= signal.kind == "no-scaler"
        elif found.severity != "note":
            warnings[f"The map does not cure {_described(found)}"] = None
    if isinstance(crash, EOFError):
        return Proof(steps, obstacle="The script asked for input again, and there was none left.")
    if crash is not None:
        failures.append(f"{one_line(crash).rstrip('.')}.")
    return Proof(steps, next(iter(failures), None), listener.obstacle, tuple(warnings), lacks_scaler)


def _described(found: Finding) -> str:
    place = f" at {found.file}:{found.line}" if found.file else ""
    return f"{found.code}{place} in step {found.step}: {found.title}. {found.message}"
