"""The one verdict on a run. `scan` and `watch` print it, and `tune` searches until nothing stands in its way."""

from fp16doctor.diagnosis.rule import Match, Rule
from fp16doctor.records.profile import Run, Signal
from fp16doctor.records.report import VERDICTS

_HEADLINES = {
    "inconclusive": "No training step was observed.",
    "broken-in-fp32": "The step is non-finite in FP32 too. No precision map will help.",
    "broken": "FP16 training fails, whatever the loss scale.",
    "needs-scale": "Gradients underflow. A larger loss scale cures it.",
    "at-risk": "FP16 works on these batches, with little margin.",
    "safe": "FP16 training works on these batches.",
}
_WITHOUT_SCALER = {"broken": "FP16 training fails."}
_IN_INFERENCE = {"broken": "FP16 inference fails.", "safe": "FP16 inference works on these batches."}
# With one of these signals, finding no fault does not show that FP16 works.
_UNCHECKED = {
    "crash": "The script raised. No FP16 fault was seen up to then.",
    "not-captured": "The real run showed no fault, but its steps could not be compared with FP32.",
    "no-fp16": "No op ran in FP16, so FP16 was not tested.",
    "no-training": "The script took no training step. Its forward passes in FP16 stayed finite.",
    "fp16-unused": "No op ran in FP16, so FP16 was not tested.",
    "half-in-fp32": "Nothing was non-finite, but there is no true FP32 run to check the results against.",
    "irreproducible": "Nothing was non-finite, but the step does not repeat, so its results could not be checked.",
}


def is_fault(rule: Rule, signal: Signal) -> bool:
    """Whether the match is an error from a built-in rule. A crash of the script is not counted."""
    return rule.built_in and rule.severity == "error" and signal.kind != "crash"


def _verdict_from(rule: Rule, signal: Signal) -> str:
    """The verdict that one match calls for. A project's own rules never change it, since it states what FP16 does."""
    if is_fault(rule, signal):
        return rule.verdict
    return "at-risk" if rule.built_in and (rule.severity != "note" or signal.kind == "no-fp16") else "safe"


def verdict(matches: list[Match], steps: int) -> str:
    """The worst verdict that any match calls for, whether its finding is shown or not."""
    if not steps and not any(is_fault(*match) for match in matches):
        return "inconclusive"
    called_for = {_verdict_from(*match) for match in matches}
    return next((name for name in VERDICTS if name in called_for), "safe")


def headline(judged: str, matches: list[Match], run: Run) -> str:
    """The verdict as a sentence, which claims no more than was checked."""
    kinds = {signal.kind for _, signal in matches}
    headlines = _HEADLINES | (
        _IN_INFERENCE if run.mode == "inference" else _WITHOUT_SCALER if run.dtype != "fp16" else {}
    )
    if judged in ("safe", "at-risk"):
        return next((sentence for kind, sentence in _UNCHECKED.items() if kind in kinds), headlines[judged])
    if judged == "inconclusive":
        return "The script raised before its first training step." if "crash" in kinds else _HEADLINES[judged]
    cause = next(signal for rule, signal in matches if is_fault(rule, signal))
    sentence = headlines[judged]
    if judged == "broken" and run.mode != "inference" and (cause.phase == "optimizer" or "no-training" in kinds):
        sentence = "A forward pass in FP16 fails." if "no-training" in kinds else "The training loop is at fault."
    return f"{sentence} The script then raised." if "crash" in kinds else sentence


def objections(matches: list[Match]) -> list[Match]:
    """The matches that keep a run from being `safe` even once its scaler starts at the right scale."""
    return [match for match in matches if _verdict_from(*match) not in ("safe", "needs-scale")]
