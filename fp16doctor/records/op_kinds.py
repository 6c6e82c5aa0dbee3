"""ATen ops grouped by what they do to numbers. Names lack the underscore of the in-place form."""

CASTS = frozenset({"_to_copy", "copy"})
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})
# The products of bitsandbytes' quantised layers.
PRODUCTS |= {"gemm_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm"}
# Ops whose exact results approach 0 or ±1, and reach it only by rounding.
SQUASHES = frozenset({"sigmoid", "tanh", "_softmax", "_safe_softmax", "erf"})
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"})
SHIFTS = frozenset({"add", "sub", "rsub"})
# Ops whose slope can be infinite at zero.
SINGULAR = frozenset({"sqrt", "rsqrt", "pow", "log", "div", "reciprocal", "linalg_vector_norm", "std", "atan2"})
SCATTERED_SUMS = frozenset({"scatter_add", "index_add", "scatter_reduce", "scatter"})
INDEXED_WRITES = frozenset({"index_put", "index_copy", "masked_scatter", "scatter"})
EXPONENTIALS = frozenset({"exp", "exp2", "expm1", "cosh", "sinh"})
LOGS = frozenset({"log", "log2", "log10", "log1p", "logit", "xlogy"})


def reads_masks(op: str | None) -> bool:
    """Whether -inf in this op's input can be deliberate, as in an attention mask."""
    return any(word in str(op) for word in ("softmax", "attention", "logsumexp"))


def is_product(op: str) -> bool:
    """Whether the op is a matrix product, or a fused op that contains some."""
    return op in PRODUCTS or is_fused_attention(op) or "rnn" in op


def is_fused_attention(op: str | None) -> bool:
    return str(op).startswith("_scaled_dot_product")
