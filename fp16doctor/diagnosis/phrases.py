"""The parts of a finding's message that are made from a signal's measurements."""

import math
from typing import Any

from fp16doctor.records.facts import LOSS_VALUE, is_output
from fp16doctor.records.profile import Signal
from fp16doctor.records.signals import SIGNALS

# By signal kind and cause: the harm that a fault of the training loop does, and its cure if that depends on the cause.
_BY_CAUSE = {
    ("wrongly-scaled", "twice"): (
        "does not carry the loss scale when the scaler divides by it, and all but vanishes",
        "",
    ),
    ("wrongly-scaled", "never"): ("carries the loss scale more than once, and swamps the rest", ""),
    ("stale-cache", "old-values"): ("The weights change inside it, and each later product uses their old values.", ""),
    ("stale-cache", "no-gradient"): ("It made them under no_grad, so those weights get no gradient.", ""),
    ("weights-non-finite", "write"): (
        "This line writes NaN or infinity into the weights.",
        "Gradients overflow now and then under a scaler. Skip this update unless what it adds is finite.",
    ),
    ("weights-non-finite", "refused"): (
        "This step used gradients that had overflowed, which the scaler would have refused.",
        "Step only through scaler.step(optimizer), also after unscale_().",
    ),
    ("weights-non-finite", "step"): (
        "After this step, weights hold NaN or infinity.",
        "Cure any finding above this one. Use FP32 weights and a GradScaler, which skips a step that overflowed.",
    ),
    ("scaler-misuse", "no-update"): (
        "The scaler's update() was not called after the last unscale_() or step().",
        "Call scaler.update() once after each step, also before a `continue`. When accumulating, unscale only once.",
    ),
    ("scaler-misuse", "unscale-after-step"): (
        "The gradients were unscaled by step() already.",
        "Call unscale_() before step(), and update() after it.",
    ),
    ("scaler-misuse", "no-gradients"): (
        "None of this optimizer's parameters has a gradient.",
        "Build the optimizer from the parameters that train, and call zero_grad() only after scaler.step().",
    ),
    ("scaler-misuse", "no-step"): (
        "No optimizer has stepped since the last update().",
        "Call scaler.update() only after scaler.step(optimizer). When accumulating, put both under one `if`.",
    ),
    ("scaler-misuse", "no-scale"): ("No loss has been scaled.", "Call scaler.scale(loss).backward()."),
    ("scaler-misuse", "closure"): (
        "A GradScaler takes no closure.",
        "Run the closure yourself, with a scaled loss, and then call scaler.step(optimizer).",
    ),
}


def worded_values(signal: Signal) -> dict[str, Any]:
    """The signal's values, plus the phrases that rule messages use, such as `effect` and `harm`."""
    values, wanted = dict(signal.values), SIGNALS[signal.kind].values
    if values.get("dropout"):
        values["when"] = " after dropout"
    if "effect" in wanted:
        values["effect"] = _effect(signal)
    if "quantity" in wanted:
        values["quantity"] = _quantity(signal)
    if "holder" in wanted:
        values["holder"] = _holder(signal)
    if "harm" in wanted:
        values["harm"], cure = _BY_CAUSE[signal.kind, values.get("cause") or values["action"]]
        values |= {"cure": cure} if "cure" in wanted else {}
    if signal.kind == "small-average":
        values.setdefault("tensor", "this average")
    return values


def _effect(signal: Signal) -> str:
    if "reader" in signal.values and signal.kind != "rounding":
        reader = str(signal.values["reader"]).strip("_")
        if signal.phase == "backward":
            return f"the gradient of the {reader} after it is infinite"
        return f"the {reader} after it gives NaN or infinity"
    if "error" in signal.values:
        error, name = signal.values["error"], signal.values.get("parameter", "")
        what = "the loss is" if name == LOSS_VALUE else "outputs are" if is_output(name) else "gradients are"
        return f"{what} {error:.0%} off" if math.isfinite(error) else "the step is non-finite"
    return "it is lost" if signal.phase == "backward" else "the result is NaN or infinite"


def _quantity(signal: Signal) -> str:
    name = signal.values["parameter"]
    if name == LOSS_VALUE:
        return "loss"
    if not is_output(name):
        return f"gradient of {name}"
    return f"output of {name.rpartition('.')[0] or 'the model'}"


def _holder(signal: Signal) -> str:
    if "weight" in signal.values:
        return f"The weight {signal.values['weight']}"
    return f"Batch {signal.values['batch']}" if "batch" in signal.values else "The data or a weight"
