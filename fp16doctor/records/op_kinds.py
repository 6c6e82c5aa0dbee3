"""ATen ops grouped by what they do to numbers. Names lack the underscore of the in-place form."""

CASTS = frozenset({"_to_copy", "copy"})
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})
# Those of bitsandbytes' quantised layers.
PRODUCTS |= {"gemm_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm"}
# Their results approach 0 or ±1 and never reach it, unless they are rounded.
SQUASHES = frozenset({"sigmoid", "tanh", "_softmax", "_safe_softmax", "erf"})
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"})
SHIFTS = frozenset({"add", "sub", "rsub"})
# Their slope is infinite at zero.
SINGULAR = frozenset({"sqrt", "rsqrt", "pow", "log", "div", "reciprocal", "linalg_vector_norm", "std", "atan2"})
SCATTERED_SUMS = frozenset({"scatter_add", "index_add", "scatter_reduce", "scatter"})
INDEXED_WRITES = frozenset({"index_put", "index_copy", "masked_scatter", "scatter"})
EXPONENTIALS = frozenset({"exp", "exp2", "expm1", "cosh", "sinh"})
LOGS = frozenset({"log", "log2", "log10", "log1p", "logit", "xlogy"})


def reads_masks(op: str | None) -> bool:
    """Whether -inf in this op's input can be meant, as an attention mask is."""
    return any(word in str(op) for word in ("softmax", "attention", "logsumexp"))


def is_product(op: str) -> bool:
    """Whether it is a matrix product, or a fused op that is made of some."""
    return op in PRODUCTS or is_fused_attention(op) or "rnn" in op


def is_fused_attention(op: str | None) -> bool:
    return str(op).startswith("_scaled_dot_product")
