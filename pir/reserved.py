"""The names that a user's rule cannot simply take. The list never grows, so a new built-in op breaks no program."""

from pir.primitive import PRIMITIVE_TABLE

RESERVED = frozenset(
    """
    abs acos acosh adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d add add_n addmm affine_grid all allclose and any argmax argmin argsort
    asin asinh atan atan2 atanh attention avg_pool1d avg_pool2d avg_pool3d baddbmm barrier batch_norm bce_loss
    bernoulli binary_cross_entropy binary_cross_entropy_with_logits bitcast bmm broadcast cached_attention cast
    causal_conv1d cdist ceil celu channel_shuffle chunk clip clip_by_norm col2im concat cond constant conv conv1d
    conv1d_transpose conv2d conv2d_transpose conv3d conv3d_transpose copysign cos cosh cosine_embedding_loss
    cosine_similarity cosine_window count_nonzero cross cross_entropy cummax cummin cumprod cumsum custom_vjp
    deform_conv2d deg2rad depth_to_space dequantize_linear det dft diag diag_embed diagonal diff dim_value dist div
    dot dropout dynamic_quantize_linear einsum elu embedding embedding_bag eq erf erfc exp exp2 expand expand_as
    expm1 eye fake_quantize flatten flip floor floordiv fmax fmin fmod fold foreign frac full_like gather
    gather_elements gather_nd gelu glu grid_sample group_norm gru gru_cell gumbel_softmax hardmax hardshrink
    hardsigmoid hardswish hardtanh heaviside hinge_embedding_loss huber_loss hypot identity im2col index_add
    index_sample index_select inner instance_norm interpolate iota isclose isfinite isinf isnan kldiv_loss kron
    l1_loss label_smooth layer_norm le leaky_relu lerp linear linear_attention linspace local_response_norm log
    log10 log1p log2 log_loss log_sigmoid log_softmax logaddexp logcumsumexp logistic logit logspace logsumexp
    lp_pool1d lp_pool2d lp_pool3d lstm lstm_cell lt margin_ranking_loss masked_fill masked_scatter masked_select
    matmul max_pool1d max_pool2d max_pool3d max_unpool1d max_unpool2d max_unpool3d maximum maxout mean mean_all
    mean_variance_norm median mesh_all_gather mesh_all_reduce mesh_all_to_all mesh_reduce_scatter meshgrid minimum
    mish mod mse_loss mul multinomial mv nan_to_num nanmean nansum ne neg nll_loss non_max_suppression nonzero norm
    normal normalize not numel one_hot or outer p_norm pad pad_nd pairwise_distance pdist pixel_shuffle
    pixel_unshuffle pow prelu put_along_axis put_nd quantile quantize_linear rad2deg rand randint randn random_bits
    randperm read_dim reciprocal reduce_max reduce_min reduce_prod reduce_sum relu relu6 repeat_interleave require
    resample reshape rms_norm rnn roi_align roi_pool roll rot90 rotary_embedding round rsqrt running_statistics
    scale scaled_dot_product_attention scan scatter scatter_elements scatter_nd scatter_nd_add scatter_rows select
    selu sequence_mask set_value shard shift_left shift_right sigmoid sigmoid_cross_entropy_with_logits
    sigmoid_focal_loss sign signbit silu simple_rnn simple_rnn_cell sin sinc sinh slice slogdet smooth_l1_loss
    soft_margin_loss softmax softplus softshrink softsign sort space_to_depth spectral_norm split sqrt square
    square_error_cost squared_l2_norm squeeze stack standardized_gradients stanh std stft stop_gradient sub swiglu
    swish tan tanh tanhshrink tensordot thresholded_relu tile topk trace transpose tril triplet_margin_loss triu
    trunc trunc_divide unbind unflatten unfold uniform unique unsqueeze update_slice var weight_norm while xlogy xor
    yield
    """.split()  # noqa: SIM905
)


def composite_name(wish: str) -> str:
    """The op of a rule that is called `wish`. A primitive is known by its name alone, and so has to keep that."""
    return f"user.{wish}" if wish in PRIMITIVE_TABLE else wish
