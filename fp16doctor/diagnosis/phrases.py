"""The parts of a finding's message that are made from a signal's measurements."""

import math
from typing import Any

from fp16doctor.records.facts import is_output
from fp16doctor.records.profile import Signal
from fp16doctor.records.signals import SIGNALS


def worded_values(signal: Signal) -> dict[str, Any]:
    """The signal's values, with those that are words and not measurements filled in."""
    values, wanted = dict(signal.values), SIGNALS[signal.kind].values
    if values.get("dropout"):
        values["when"] = " after dropout"
    if "effect" in wanted:
        values["effect"] = _effect(signal)
    if "quantity" in wanted:
        values["quantity"] = _quantity(signal)
    if "holder" in wanted:
        values["holder"] = _holder(signal)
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
        error = signal.values["error"]
        what = "outputs" if is_output(signal.values.get("parameter", "")) else "gradients"
        return f"{what} are {error:.0%} off" if math.isfinite(error) else "the step is non-finite"
    return "it is lost" if signal.phase == "backward" else "the result is NaN or infinite"


def _quantity(signal: Signal) -> str:
    name = signal.values["parameter"]
    if not is_output(name):
        return f"gradient of {name}"
    return f"output of {name.rpartition('.')[0] or 'the model'}"


def _holder(signal: Signal) -> str:
    if "weight" in signal.values:
        return f"The weight {signal.values['weight']}"
    return f"Batch {signal.values['batch']}" if "batch" in signal.values else "The data or a weight"
