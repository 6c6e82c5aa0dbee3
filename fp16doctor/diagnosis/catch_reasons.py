"""The reasons that catch logs for a fault. They are kept apart from the rules, so a training run loads no rule file."""

from fp16doctor.formats import FP16
from fp16doctor.records.profile import Signal

_OVERFLOW = f"reached {{peak:,.0f}}, past FP16's {FP16.largest:,.0f}"
_REASONS = {
    "overflow": _OVERFLOW,
    "hidden-overflow": _OVERFLOW,
    "mask-overflow": "a mask overflowed to -inf",
    "lost-constant": "the constant {constant:g} is lost in FP16",
    "absorbed-constant": "adding {constant:g} changes nothing in FP16",
    "rounded-bound": "the bound {constant:.10g} is rounded away in FP16",
    "saturated": "a {producer} before it rounded to 0 or 1",
    "flushed": "values flushed to zero",
    "non-finite": "gave NaN or infinity",
    "bad-values": "the data or the weights hold NaN or infinity",
}
_NOT_FP16 = ", and FP16 is not the cause"

MIXED_DTYPES = "met FP32 and FP16 tensors"
OWN_ERROR = "catch could not look into a step, and leaves it to the scaler. This is a bug of ours: %s"
DROPPED = "the model returned NaN or infinity, and the loop dropped that step"
STARVED = "its gradients flush to zero"
UNPLACED_BACKWARD = "gradients are non-finite at every scale; run the forward under precision.autocast() to see where"


def for_signal(signal: Signal, curable: bool) -> str:
    """The reason for a fault in the forward pass. `curable` says whether running in FP32 would avoid it."""
    reason = _REASONS[signal.kind].format(**signal.values)
    return reason + _NOT_FP16 if signal.kind == "non-finite" and not curable else reason


def for_backward(curable: bool) -> str:
    """The reason for an op whose gradient is non-finite at every loss scale."""
    return "its gradient is non-finite at every scale" + ("" if curable else _NOT_FP16)


def for_unplaced(loss_finite: bool) -> str:
    """The reason for a fault that no traced op explains."""
    what = "gradients are non-finite at the lowest scale" if loss_finite else "the loss is non-finite"
    return f"{what}, from outside the model and precision.autocast()"
