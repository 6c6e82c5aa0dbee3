"""How each ATen op passes on a factor of its operands.

A rule reads the operands that it knows how to treat, and returns the exponent of each result. Any operand that it does
not read is *pinned*: its exponent must be zero. So is any result that it does not describe, and every operand of an op
with no rule.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.export.trace import ZERO, Cause, Exponent, Guard, Trace, combined
from fp16doctor.records.profile import Site
from fp16doctor.torch_support.trees import tensors_in

# A constant up to this size is there to guard a division or a root, and may be negligible beside its operand.
LARGEST_EPS = 1e-2
# Beyond this a number stands for infinity, as `finfo(float32).min` does in a mask.
STANDS_FOR_INFINITY = 1e30

# The exponents of some tensors. None stands for a tensor of zeros and infinities, which fits any exponent.
Results = list[Exponent | None]


class Application:
    """One call of an op, as a rule sees it: its arguments by their schema names, its results, and their exponents."""

    def __init__(
        self,
        arguments: dict[str, Any],
        results: list[Tensor],
        exponent_of: Callable[[Tensor], Exponent | None],
        trace: Trace,
        site: Site,
        time: int,
    ) -> None:
        self.arguments, self.results, self.site = arguments, results, site
        self.first = next(iter(arguments), "")
        self._exponent_of, self._trace, self._time, self._unread = exponent_of, trace, time, set(arguments)

    def read(self, *names: str) -> Results:
        """The exponents of the tensors and numbers in these arguments, which `pin_the_rest` then leaves alone."""
        self._unread -= set(names)
        found: Results = []
        for value in map(self.arguments.get, names):
            if isinstance(value, (int, float)):
                found.append(ZERO if 0 < abs(value) < STANDS_FOR_INFINITY else None)
            found += map(self._exponent_of, tensors_in(value))
        return found

    def product(self, *terms: tuple[float, str]) -> Exponent | None:
        """The exponent of a product of these arguments, each to its power. An absent one counts as 1."""
        factors = [(power, exponent) for power, name in terms for exponent in self.read(name)]
        known = [(power, exponent) for power, exponent in factors if exponent is not None]
        return combined(*known) if len(known) == len(factors) else None

    def equal(self, *exponents: Exponent | None) -> Exponent | None:
        """Require that these exponents are equal, and return the one with the fewest terms. None matches any."""
        known = [exponent for exponent in exponents if exponent is not None]
        if not known:
            return None
        shortest = min(known, key=len)
        words = "this op combines it with " + ("another value" if shortest else "a value that no weight scales")
        for other in known:
            if other != shortest:
                cause = Cause(self.site, words, self._time, is_pin=not shortest)
                self._trace.require_zero(combined((1, other), (-1, shortest)), cause)
        return shortest

    def pin(self, exponent: Exponent | None) -> None:
        """Require that this exponent is zero, so that its tensor keeps its true size."""
        cause = Cause(self.site, "this op's result depends on its true size", self._time)
        self._trace.require_zero(exponent, cause)

    def pin_the_rest(self) -> None:
        for exponent in self.read(*self._unread):
            self.pin(exponent)

    def small_constant(self, name: str) -> float | None:
        """The argument's value if it could be an eps."""
        value = self.arguments.get(name)
        if isinstance(value, Tensor) and not value.dim() and self._exponent_of(value) == ZERO:
            value = value.item()
        return value if isinstance(value, float) and 0 < value <= LARGEST_EPS else None

    def note_eps(self, exponent: Exponent | None, eps: float, totals: Tensor) -> None:
        """Record an eps's share of `totals`, the sums that it is part of.

        A sum that is all eps comes from a row of zeros, which no factor changes, so it is left out.
        """
        if exponent is not None and totals.numel():
            shares = eps / totals.float().abs()
            shares = shares[shares < 0.999]
            share = shares.square().mean().sqrt().item() if len(shares) else 1.0
            self._trace.add_epsilon(Guard(exponent, self.site, eps), share)


Rule = Callable[[Application], Results]
_RULES: dict[str, Rule] = {}
# The arguments, beside an op's first, whose values it adds up, compares or copies into its result.
_DATA = ("other", "src", "source", "values", "value", "fill_value", "end", "imag", "threshold")
_BOUNDS = ("min", "max", "min_val", "max_val")


def rule_for(op: str) -> Rule | None:
    """The rule for an op, if it has one. `op` is an ATen name, without the underscore of the in-place form."""
    return _RULES.get(op) or next((rule for start, rule in _FAMILIES.items() if op.startswith(start)), None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule("""
    clone neg abs relu leaky_relu _prelu_kernel threshold native_dropout sum nansum mean cumsum trace amax amin aminmax
    max min cummax cummin median kthvalue sort topk std std_mean maximum minimum fmax fmin hypot lerp complex
    cat stack repeat repeat_interleave roll flip tril triu diag_embed unfold_copy im2col col2im constant_pad_nd
    index _unsafe_index index_select gather take masked_select embedding masked_fill masked_scatter
    index_put _index_put_impl index_add index_copy index_fill scatter_add slice_scatter select_scatter
    pixel_shuffle pixel_unshuffle channel_shuffle grid_sampler_2d grid_sampler_3d cudnn_grid_sampler
    clamp_max nanmedian rrelu_with_noise _pack_padded_sequence
""")
def _linear(op: Application) -> Results:
    """For an op whose results scale by any positive factor that all its data are scaled by."""
    return [op.equal(*op.read(op.first, *_DATA, *_BOUNDS))] * len(op.results)


@_rule("hardtanh")
def _hardtanh(op: Application) -> Results:
    # The dispatcher leaves out a trailing argument that equals its default.
    op.arguments.setdefault("max_val", 1)
    return _linear(op)


@_rule("eq ne lt le gt ge")
def _comparison(op: Application) -> Results:
    op.equal(*op.read("self", "other"))
    return []


@_rule("_to_copy")
def _cast(op: Application) -> Results:
    return op.read("self") if op.results[0].is_floating_point() or op.results[0].is_complex() else []


@_rule("add sub rsub clamp clamp_min")
def _sum_or_floor(op: Application) -> Results:
    """As `_linear`, except that a small constant is recorded as an eps, and does not pin the other operand."""
    for name, other in (("other", "self"), ("self", "other"), ("min", "self")):
        if (eps := op.small_constant(name)) is not None and (exponent := op.product((1, other))) is not None:
            op.note_eps(exponent := op.equal(exponent, *op.read("max")), eps, op.results[0])
            return [exponent]
    return _linear(op)


@_rule("nan_to_num")
def _without_nan(op: Application) -> Results:
    return [op.equal(*op.read("self", "nan"))]


@_rule("where")
def _choice(op: Application) -> Results:
    return [op.equal(*op.read("self", "other"))]


@_rule("scatter scatter_reduce index_reduce")
def _scatter(op: Application) -> Results:
    return [] if op.arguments.get("reduce") in ("prod", "multiply") else _linear(op)


@_rule("linalg_vector_norm norm _cdist_forward _euclidean_dist")
def _length(op: Application) -> Results:
    return [] if op.arguments.get("ord", op.arguments.get("p")) == 0 else [op.equal(*op.read("self", "x1", "x2"))]


@_rule("argmax argmin isnan isinf isposinf isneginf sign sgn signbit nonzero any all ones_like new_ones")
@_rule("rand_like randn_like")
def _blind_to_size(op: Application) -> Results:
    op.read("self")
    return []


@_rule("zeros zeros_like new_zeros zero empty empty_like empty_strided new_empty new_empty_strided")
@_rule("full full_like new_full fill scalar_tensor copy")
def _overwrite(op: Application) -> Results:
    op.read("self")
    return op.read("fill_value", "value", "s", "src") or [None]


@_rule("mul mm bmm mv dot _grouped_mm _trilinear convolution _convolution")
def _product(op: Application) -> Results:
    factors = ((1, name) for name in ("self", "other", "mat2", "vec", "tensor", "input", "weight", "i1", "i2", "i3"))
    return [op.equal(op.product(*factors), *op.read("bias"))]


@_rule("addmm _sparse_addmm baddbmm addbmm addmv addcmul")
def _product_and_sum(op: Application) -> Results:
    factors = ((1, name) for name in ("mat1", "mat2", "batch1", "batch2", "mat", "vec", "tensor1", "tensor2"))
    addend = op.read("self")
    return [op.equal(*addend * (op.arguments.get("beta") != 0), op.product(*factors))]


@_rule("div")
def _quotient(op: Application) -> Results:
    return [] if op.arguments.get("rounding_mode") else [op.product((1, "self"), (-1, "other"))]


@_rule("addcdiv")
def _quotient_and_sum(op: Application) -> Results:
    return [op.equal(*op.read("self"), op.product((1, "tensor1"), (-1, "tensor2")))]


@_rule("pow sqrt rsqrt reciprocal var var_mean")
def _power(op: Application) -> Results:
    powers = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2, "var_mean": 2}
    power = powers.get(str(op.site.op), op.arguments.get("exponent"))
    if not isinstance(power, (int, float)) or not power or not math.isfinite(power):
        return []
    result, base = op.product((power, "self")), op.product((1, "self"))
    # Only multiples of 1/4 are followed, since those add up exactly as floats. The cube root of a cube gives one.
    if any((4 * coefficient) % 1 for _, coefficient in result or ()):
        op.pin(base)
        return []
    return [result, base]


@_rule("_embedding_bag _embedding_bag_forward_only")
def _bag(op: Application) -> Results:
    return [op.product((1, "weight"), (1, "per_sample_weights"))]


@_rule("_weight_norm_interface")
def _weight_norm(op: Application) -> Results:
    return op.read("g", "v")


@_rule("native_layer_norm native_group_norm _fused_rms_norm")
def _norm(op: Application) -> Results:
    """A norm's output follows its gain alone. Its last result, or a batch norm's third, is 1 / sqrt(variance + eps)."""
    eps = op.arguments.get("eps", op.arguments.get("epsilon")) or torch.finfo(torch.float32).eps
    op.note_eps(op.product((2, "input")), eps, op.results[:3][-1].float().pow(-2))
    statistics = [op.product((1, "input")), op.product((-1, "input"))]
    return [op.equal(op.product((1, "weight")), *op.read("bias")), *statistics[-len(op.results[1:3]) :]]


@_rule("native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_no_update")
@_rule("_native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(op: Application) -> Results:
    if op.arguments.get("training"):
        return _norm(op)
    eps = op.arguments.get("eps", op.arguments.get("epsilon", 0.0))
    op.note_eps(op.product((1, "running_var")), eps, op.arguments["running_var"].float() + eps)
    op.equal(*op.read("input", "running_mean"))
    return [op.equal(*op.read("bias"), op.product((1, "input"), (-0.5, "running_var"), (1, "weight")))]


@_rule("mkldnn_rnn_layer")
def _lstm(op: Application) -> Results:
    """An LSTM's gates see its input only through the product with the first weight."""
    op.pin(op.product((1, "input"), (1, "weight0")))
    return []


def _attention(op: Application) -> Results:
    op.pin(op.product((1, "query"), (1, "key")))
    return op.read("value")


_FAMILIES: dict[str | tuple[str, ...], Rule] = {
    ("max_pool", "max_unpool", "avg_pool", "adaptive_", "_adaptive_", "upsample_", "_upsample_"): _linear,
    ("reflection_pad", "replication_pad", "_fft_"): _linear,
    "_scaled_dot_product": _attention,
}
