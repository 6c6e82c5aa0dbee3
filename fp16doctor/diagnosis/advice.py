"""Fits a built-in rule's fix to the op at fault, where the rule's general advice would not cure it."""

from fp16doctor.diagnosis.rule import Rule
from fp16doctor.records.op_kinds import EXPONENTIALS, LOGS, PRODUCTS
from fp16doctor.records.profile import Signal

_OWN_CAST = (
    "Remove the cast to FP16 on this line, or move it after the ops that need the range or the digits. "
    "Autocast narrows what it can by itself."
)
_ZERO_DIM = (
    "On a GPU, a 0-dim tensor is cast to the dtype of the tensor that it multiplies or divides. Call .float() on that "
    "other tensor. A Python number, or a 0-dim tensor that stays on the CPU, is not cast."
)
_OWN_DTYPE = "Make this tensor in FP32: its dtype argument is a cast to FP16."
_EXPONENTIAL = (
    "Subtract the maximum before the {op}, as in (x - x.max()).exp(), or work in logs with logsumexp or softmax."
)
_LOG = "Work from logits with log_softmax or logsigmoid, or keep the input above zero, as with clamp(min=1e-6)."
_SUM = "Call .float() before the {op}. For an average, you can also divide first and then sum."
_PRODUCT = (
    "Run this product under torch.autocast(device, enabled=False), on .float() operands: .float() alone changes "
    "nothing, as autocast casts them back. Or keep this code in FP32."
)

_FACTORIES = frozenset({"arange", "linspace", "logspace"})
_TOO_LARGE = ("overflow", "hidden-overflow", "side-overflow", "peak", "fp32-fault")


def fix_for(rule: Rule, signal: Signal) -> str:
    """A template, like the rule's own."""
    op = signal.site.op
    if not rule.built_in or rule.severity == "note":
        return rule.fix
    if signal.values.get("own_cast"):
        return _OWN_CAST
    if signal.values.get("zero_dim"):
        return _ZERO_DIM
    if op in _FACTORIES:
        return _OWN_DTYPE
    if op in EXPONENTIALS and signal.kind in _TOO_LARGE:
        return _EXPONENTIAL
    if op == "sum" and signal.kind in _TOO_LARGE and signal.kind != "fp32-fault":
        return _SUM
    if op in LOGS and signal.kind == "fp32-fault":
        return _LOG
    return _PRODUCT if op in PRODUCTS and ".float()" in rule.fix and "autocast" not in rule.fix else rule.fix
