"""What CUDA does with FP16, op by op: the `AT_FORALL_*` lists of ATen/autocast_mode.h, and its kernels.

The autocast lists cover every supported torch release. An entry applies if the installed one has it too.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Autocast narrows their arguments to FP16.
NARROWED = _names("""
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm
    bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
""")

# The CPU's own autocast narrows these too. Its kernels stay in place, as they hold torch's real weight cache.
NARROWED_ON_CPU_TOO = NARROWED - _names("""
    _convolution convolution addmv addr einsum mv chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
""")

# Autocast widens their arguments to FP32.
WIDENED = _names("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim linalg_matrix_sqrth
""")

# Widened only when the caller passes no dtype.
WIDENED_BY_DEFAULT = _names("""
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
""")

# Run in the widest type among their arguments.
PROMOTED = _names("addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add")

REFUSED = _names("binary_cross_entropy")

# cuDNN runs a whole recurrent layer in FP16, with FP32 arithmetic inside.
RECURRENT = frozenset(
    f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
)

# cuFFT takes FP16, for lengths that are powers of two. The CPU's FFT takes none.
FOURIER = frozenset(
    f"fft_{kind}{dimensions}"
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for dimensions in ("", "2", "n")
)

# Kernels that read FP16, compute in FP32 and round once. The CPU's own are slow or missing, or sum in FP16.
FP32_INSIDE = _names("""
    mm mm.out addmm addmm.out bmm bmm.out baddbmm baddbmm.out addbmm addmv dot convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    mkldnn_rnn_layer mkldnn_rnn_layer_backward avg_pool3d avg_pool3d_backward linalg_matrix_exp
    rrelu_with_noise native_layer_norm_backward embedding_dense_backward
""")

# They compare with their bounds in FP32, so a bound beyond FP16's range is harmless. The CPU's raise.
FP32_BOUNDS = _names("clamp clamp_ clamp_min clamp_min_ clamp_max clamp_max_ hardtanh hardtanh_")

# They add with FP16 atomics, which round after every term. The CPU's keep an FP32 total.
ATOMIC_SUMS = _names("""
    scatter_add scatter_add_ index_add index_add_ scatter_reduce.two scatter_reduce_.two scatter.reduce scatter_.reduce
""")

# A 0-dim tensor on the device is cast to the other operand's dtype. The CPU's kernels use its FP32 value.
CASTS_ZERO_DIM = _names("mul.Tensor mul_.Tensor div.Tensor div_.Tensor div.Tensor_mode div_.Tensor_mode")

# The CPU has an FP16 kernel and CUDA has none.
NO_KERNEL = _names("angle histc igamma igammac")
