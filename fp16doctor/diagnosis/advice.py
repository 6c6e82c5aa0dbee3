"""Fits a built-in rule's fix to the op and the mode, where the rule's general advice would not cure the fault.

A rule file gives the advice for an elementwise op in training under autocast.
"""

import math

from fp16doctor.diagnosis.rule import Rule
from fp16doctor.formats import HALF
from fp16doctor.records.op_kinds import CASTS, EXPONENTIALS, LOGS, PRODUCTS
from fp16doctor.records.profile import Signal

_INSIDE_THE_OP = "The {op} should give {peak}, but a value inside it, such as a total, passes FP16's {largest}."
_OWN_CAST = (
    "Remove the cast to FP16 on this line, or move it after the ops that need the range or the digits. Integers need "
    ".float() in its place."
)
_ZERO_DIM = (
    "On a GPU, a 0-dim tensor is cast to the dtype of the tensor that it multiplies or divides. Call .float() on that "
    "other tensor. A Python number, or a 0-dim tensor that stays on the CPU, is not cast."
)
_OWN_DTYPE = "Make this tensor in FP32: its dtype argument is a cast to FP16."
_EXPONENTIAL = (
    "Subtract the maximum before the {op}, as in (x - x.max()).exp(), or work in logs with logsumexp or softmax."
)
_NARROW_EXPONENTIAL = "Call .float() before the {op}. Subtract the maximum first if the result is then normalised."
_LOG = "Work from logits with log_softmax or logsigmoid, or keep the input above zero, as with clamp(min=1e-6)."
_SUM = "Call .float() before the {op}. For an average, you can also divide first and then sum."
_PRODUCT = "Call .float() on both operands of this product. Or keep this code in FP32."
_NARROWED_BY_AUTOCAST = (
    "Run this line under torch.autocast(device, enabled=False), on .float() operands: .float() alone changes "
    "nothing, as autocast casts them back. Or keep this code in FP32."
)
_NARROWED_INPUT = (
    "Rescale the inputs, while they are FP32, so that they are nearer 1. Or pass them in FP32, and keep the module "
    "that reads them in FP32."
)
_ROUNDED_IN_STORAGE = (
    "Keep this module in FP32, with its inputs. This line reads a weight, a buffer or an input that is stored in FP16, "
    "and has lost the digits already."
)
_STORE = (
    "The result is written into {store}, which is FP16. Create that in FP32, give it .float() values, and cast nothing "
    "to FP16 on the way in."
)
_STORE_OF_HALVED_MODEL = " If it is halved with the model's weights, keep its module in FP32."
_INNER_GRADIENT = (
    "This is a gradient that the step takes itself, so no loss scale applies to it. Divide or multiply what is "
    "differentiated by a constant, and undo that on the gradient in FP32. Or keep the layers that it passes in FP32."
)
_CAST_BACK = " If an FP16 layer reads the result, cast it back to FP16 just before that layer."

# For the rules whose own fix speaks of training.
_IN_INFERENCE = {
    "DT001": "Cure the finding above.",
    "DT003": "Guard its input, as with sqrt(x + 1e-6) or clamp(min=1e-6).",
    "OV008": "Keep this code in FP32.",
    "PR005": "Look for code that branches on the dtype or uses bfloat16. Keeping this module in FP32 may cure it.",
    "PR006": "If that much matters, run `fp16doctor tune`, which finds the modules to keep in FP32.",
    "PR010": "Call .float() on the tensors that this op reads, so that it sums in FP32. Or keep this code in FP32.",
}

_HALF_WEIGHT_MODES = ("inference", "master", "memory-efficient")
_FACTORIES = frozenset({"arange", "linspace", "logspace"})
# Ops whose operands autocast casts to FP16. A cast that is not the user's own is one that autocast made for them.
_NARROWED = PRODUCTS | CASTS | {"scaled_dot_product_attention"}
_TOO_LARGE = ("overflow", "hidden-overflow", "side-overflow", "peak")


def title_for(rule: Rule, signal: Signal) -> str:
    """The finding's title: the rule's own, unless the overflow is in a backward pass inside the forward pass."""
    is_gradient = rule.built_in and signal.kind == "overflow" and signal.values.get("inner_gradient")
    return "gradient overflows FP16" if is_gradient else rule.title


def message_for(rule: Rule, signal: Signal) -> str:
    """The rule's message, unless the op's true result fits in FP16 and only a value inside its kernel overflowed."""
    is_inside = signal.kind in ("overflow", "side-overflow") and signal.values.get("peak", math.inf) <= HALF.largest
    return _INSIDE_THE_OP if rule.built_in and is_inside else rule.message


def fix_for(rule: Rule, signal: Signal, mode: str = "autocast") -> str:
    """The template of the finding's fix: the rule's own, or one that fits the signal's op and the run's `mode`.

    The signal's `under_autocast` value, if it has one, overrides what the mode implies.
    """
    if not rule.built_in or rule.severity == "note":
        return rule.fix
    has_half_weights = mode in _HALF_WEIGHT_MODES
    under_autocast = signal.values.get("under_autocast", not has_half_weights)
    general = _IN_INFERENCE.get(rule.code, rule.fix) if mode == "inference" else rule.fix
    fix = _for_origin(signal, has_half_weights) or _for_op(rule, signal) or general
    if ".float()" not in fix:
        return fix
    if under_autocast and signal.site.op in _NARROWED and fix in (general, _PRODUCT) and signal.kind != "raises":
        fix = _NARROWED_BY_AUTOCAST
    # Under autocast the next layer narrows its own input. With FP16 weights and no autocast, it raises.
    may_be_halved = mode != "autocast" and not under_autocast and signal.site.module is not None
    return fix + _CAST_BACK if has_half_weights or may_be_halved else fix


def _for_origin(signal: Signal, has_half_weights: bool) -> str | None:
    """The advice for a tensor that calling .float() on the op's operands would not cure, or None."""
    values = signal.values
    if "store" in values:
        return _STORE + _STORE_OF_HALVED_MODEL * has_half_weights
    if values.get("inner_gradient"):
        return _INNER_GRADIENT
    if values.get("own_cast"):
        return _OWN_CAST
    if values.get("zero_dim"):
        return _ZERO_DIM
    if values.get("rounded_in_storage"):
        return _ROUNDED_IN_STORAGE
    # In inference the batch is halved before any line of the user's runs.
    is_batch = signal.site.op in CASTS and signal.site.file is None and signal.site.module is None
    return _NARROWED_INPUT if is_batch and signal.phase == "forward" else None


def _for_op(rule: Rule, signal: Signal) -> str | None:
    """The advice for an op that has a better cure than the rule's general one, or None."""
    op = signal.site.op
    if op in _FACTORIES:
        return _OWN_DTYPE
    if signal.kind == "fp32-fault":
        return _EXPONENTIAL if op in EXPONENTIALS else _LOG if op in LOGS else None
    if signal.kind in _TOO_LARGE and op in EXPONENTIALS:
        return _NARROW_EXPONENTIAL
    if signal.kind in _TOO_LARGE and op == "sum":
        return _SUM
    # OV002's advice is for a layer, and a product outside any module is not one.
    is_no_layer = rule.code == "OV002" and signal.site.module is None
    widens = ".float()" in rule.fix and signal.kind != "raises"
    return _PRODUCT if op in PRODUCTS and (is_no_layer or widens) else None
