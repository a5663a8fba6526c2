"""Small Paddle programs, a few ops each. Importing this module needs Paddle."""

from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


class Input(NamedTuple):
    """A shape, in which a name is a dynamic size, and the range of the values."""

    shape: tuple
    dtype: str = "float32"
    low: Any = -2
    high: Any = 2


def real(*shape):
    return Input(shape)


def unit(*shape):
    return Input(shape, "float32", 0.05, 0.95)


def ids(limit, *shape):
    return Input(shape, "int64", 0, limit)


CASES = {}


def case(*inputs, **layers):
    """Register a function of the inputs. It takes, by keyword, the layers that the given functions make."""
    if callable(inputs[0]):  # Paddle's exporter applies a decorator again, with the function first
        return inputs[0]

    def register(function):
        CASES[function.__name__] = (function, inputs, layers)
        return function

    return register


MATRIX, IMAGE, SEQUENCE = real("n", 6), real("n", 4, 7, 6), real("n", "t", 4)
ANY_IMAGE, VOLUME, LINE = real("n", 4, "h", "w"), real("n", 2, 4, 5, 4), real("n", 4, 7)


@case(real("n", 6))
def activations(x):
    x = x * 3
    return [
        *(F.relu(x), F.relu6(x * 2), F.sigmoid(x), F.silu(x), F.swish(x), F.mish(x), F.softsign(x), F.tanhshrink(x)),
        *(F.gelu(x), F.gelu(x, True), F.elu(x, 0.5), F.celu(x, 2.0), F.selu(x), F.leaky_relu(x, 0.2), F.glu(x)),
        *(F.hardswish(x), F.hardsigmoid(x), F.hardsigmoid(x, 0.2, 0.4), F.hardtanh(x, -2, 1), F.hardshrink(x, 1.0)),
        *(F.softshrink(x, 1.0), F.softplus(x, 2, 5), F.log_sigmoid(x), F.thresholded_relu(x, 0.5, 2.0)),
        *(F.softmax(x), F.softmax(x, 0), F.log_softmax(x), paddle.stanh(x), F.rrelu(x, training=False)),
        paddle.incubate.nn.functional.swiglu(x),
    ]


@case(IMAGE, each=lambda: nn.PReLU(4), one=nn.PReLU, last=lambda: nn.PReLU(6, data_format="NHWC"))
def channel_activations(x, each, one, last):
    return [each(x), one(x), last(x), F.maxout(x, 2)]


@case(unit("n", 3))
def functions(x):
    names = "exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal erf sin cos tan asin acos atan sinh cosh tanh"
    y = x * 8 - 4
    return [
        *[getattr(paddle, name)(x) for name in names.split()],
        *[getattr(paddle, name)(y) for name in ("abs", "floor", "ceil", "round", "trunc", "sign", "asinh", "neg")],
        *(paddle.acosh(x + 1), paddle.atanh(x), paddle.logit(x, 0.2), paddle.round(y, 1), x**2.5, 2**x),
        *(paddle.isnan(y.log()), paddle.isinf(1 / y.floor()), paddle.isfinite(y.log()), paddle.nan_to_num(y.log())),
        *(paddle.clip(y, -1, 2), paddle.clip(y, min=0), paddle.clip(y, x.min(), x.max()), paddle.frac(y)),
        *(paddle.scale(x, 2.0, 1.0, False), paddle.scale(x, x.mean(), 3.0), paddle.round(y.floor() + 0.5)),
    ]


@case(real("n", 3), real(3))
def binary(x, y):
    names = "add subtract multiply divide maximum minimum fmax fmin remainder floor_divide heaviside copysign"
    tests = "equal not_equal less_than less_equal greater_than greater_equal"
    a, b = x > 0, y > 0
    return [
        *[getattr(paddle, name)(x, y) for name in names.split()],
        *[getattr(paddle, name)(x.round(), y.round()) for name in tests.split()],
        *(a & b, a | b, a ^ b, ~a, paddle.logical_and(x, y), paddle.logical_or(a, b), paddle.logical_xor(a, b)),
        *(
            paddle.atan2(x, x + y),
            paddle.logical_not(a),
            paddle.where(a, x, y),
            x.abs() ** y,
            paddle.lerp(x, y, 0.3),
            paddle.add_n([x, x, x]),
        ),
        *(paddle.isclose(x, x + y, atol=1.0), paddle.allclose(x, x), paddle.equal_all(x, x), x.astype("float64") + y),
    ]


@case(Input(("n", 4), "int64", -9, 9), Input((4,), "int32", 1, 4))
def integers(x, y):
    wide = y.astype("int64")
    return [
        *(x // wide, x % wide, x / wide, x * 3 + 1, x * 0.5, x**2, -x, x & wide, x << wide, x >> wide, x.clip(-2, 3)),
        *(y.sum(), y.cumsum(), y.prod(), (x > 0).sum(1), x.astype("bool"), (x / 2).astype("int32"), x.max(0), x // 2),
        *(x + (2**40 + 1), x.astype("float16"), x.abs().astype("uint8"), paddle.divide(x, wide), x.clip(min=0)),
    ]


@case(real("n", 3, 4))
def reductions(x):
    return [
        *(x.sum(), x.sum([0, 2], keepdim=True), x.sum(1, "float64"), x.mean(), x.mean(-1), x.mean([1, 2], True)),
        *(x.max(), x.min(1), x.amax(1), x.amin([0, 1]), x.prod(2), x.prod(), x.logsumexp(1), x.logsumexp()),
        *((x > 1).any(1), (x > -1).all(), x.argmax(), x.argmax(1, True), x.argmin(-1, dtype="int32"), x.numel()),
        *(x.std(1), x.var([1, 2], unbiased=False), x.cumsum(1), x.cumsum(), x.cumprod(1), x.logcumsumexp(2)),
        *(paddle.norm(x), paddle.norm(x, 1, 1), paddle.norm(x, "fro", [1, 2]), paddle.norm(x, np.inf, -1, True)),
        *(paddle.dist(x, x * 2, 3), F.normalize(x), F.cosine_similarity(x, x + 1), x.argmax(keepdim=True)),
        *(*x.cummax(1), *x.cummin(2), paddle.nansum(x.log(), 1), paddle.count_nonzero(x.round(), 1)),
    ]


@case(real("n", 5))
def sorting(x):
    smallest = x.topk(1, axis=0, largest=False)
    return [*x.topk(2), *smallest, x.sort(), x.argsort(0, descending=True), *x.kthvalue(2), x.median(1)]


@case(real("n", 3, 4), real(4, 3), real(4))
def matrices(x, w, v):
    return [
        *(x @ w, paddle.matmul(x, x, True), paddle.matmul(x, x, False, True), x @ v, paddle.matmul(v, w, True)),
        *(paddle.bmm(x, x.transpose([0, 2, 1])), paddle.dot(v, v), paddle.mv(w.T, v), paddle.outer(v, v)),
        *(paddle.addmm(w, w, w[:3], 0.5, 2.0), paddle.einsum("nij,jk->nki", x, w), paddle.kron(w, w)),
        *(paddle.tril(x), paddle.triu(x, 1), paddle.trace(w), paddle.diagonal(x, 1, 1, 2), paddle.diag(v, 1)),
        *(paddle.cross(w, w.flip(0)), paddle.linalg.det(w[:3]), paddle.diag_embed(v), F.linear(x, w, v[:3])),
    ]


@case(real("n", "t", 6))
def shapes(x):
    n, t = paddle.shape(x)[0], x.shape[1]
    return [
        *(x.reshape([0, -1]), x.reshape([n * t, 2, 3]), x.reshape([0, 0, -1, 2]), x.flatten(1), x.flatten()),
        *(x.unsqueeze([0, -1]), x.unsqueeze([1, 1]), x[:, :, :1].squeeze(-1), x.squeeze(2), x.transpose([2, 0, 1])),
        *(paddle.concat([x, x], 1), paddle.stack([x, x], -1), *x.split(2, -1), *x.split([1, -1, 2], 2), *x.unbind(2)),
        *(x.tile([2, 1, 1, 2]), x[:, :1].expand([-1, t, -1]), x[:1].expand_as(x), x.flip([0, 2]), x.roll([1], [2])),
        *(x.roll(2), x.repeat_interleave(2, 1), paddle.shape(x), x.clone(), x.detach(), *paddle.unstack(x, 2)),
        *(*paddle.meshgrid(x[0, 0], x[0, :, 0]), *paddle.broadcast_tensors([x, x[:1]]), x[0].tile([n, 1])),
        *(x.reshape(paddle.shape(x).flip(0)), x.expand([2, n, t, 6]), x.moveaxis(0, 2), *x.chunk(3, 2)),
        *(x - x[:, -1:], x / x[:1, :1], x[0, 0, :, None].squeeze()),
    ]


@case(real("n", "t"))
def creation(x):
    n, t = x.shape
    return [
        *(paddle.zeros([n, 2]), paddle.full([t], 2.5, "float64"), paddle.ones_like(x), paddle.full_like(x, -np.inf)),
        *(paddle.arange(t), paddle.arange(1, n * 3, 2, "int32"), paddle.arange(0.5, 2.0, 0.25), paddle.eye(3, 4)),
        *(paddle.arange(t, dtype="float32"), paddle.linspace(0, 1, 5), paddle.to_tensor([[1.5, 2], [3, 4]])),
        *(paddle.to_tensor([1, 2**40 + 1]), paddle.to_tensor([True, False]), paddle.full([2], x.max()), x / t),
        *(paddle.eye(n), paddle.full([2], 2**62 + 1, "int64"), paddle.linspace(-1, 1, t)),
        paddle.triu(paddle.full([t, t], -np.inf), 1),
    ]


@case(real("n", 5, 6), ids(2, 3), ids(4))
def indexing(x, i, k):
    return [
        *(x[0], x[-1, 1:], x[:, -2:], x[..., ::2], x[:, ::-1], x[:, 3:0:-2, 1], x[:, None, 2], x[:, 1:100], x[1:-1]),
        *(x[:, k], x[:, k:], x[:, :k], x[i], x[:, i], x[i, i], x[:, i, i], x[i, :, i], x[x > 0], x[x[:, 0, 0] > -1]),
        *(x[: x.shape[0] - 1], x[x.shape[0] - 1], x[0, 0, 0], x[:, [0, 2]], x[:, -k - 1], x[::-1], x[:, 1:3, i]),
        *(paddle.strided_slice(x, [1, 2], [-1, 0], [-100, 5], [-1, 3]), x[:, 3:-1:-1], x[:, -1, ::2], x[:, k::-1]),
    ]


@case(real(4, 5), ids(4, 3), ids(5, 4, 2), table=lambda: nn.Embedding(5, 3, padding_idx=1))
def gathering(x, i, j, table):
    once = paddle.to_tensor([2, 0])
    return [
        *(paddle.gather(x, i, 1), paddle.gather(x, i[0]), paddle.gather_nd(x, j % 4), x.index_select(i, 1), table(j)),
        *(paddle.index_sample(x, j), x.take_along_axis(j, 1), x.take_along_axis(j[:1], 1), F.one_hot(j, 5)),
        *(paddle.scatter(x, once, x[:2]), paddle.scatter(x, i, x[:3], False), x.masked_fill(x > 0, 7.0)),
        *(paddle.scatter_nd_add(x, i[:, None], x[:3]), x.put_along_axis(j, 2.0, 1), x.masked_select(x > 0)),
        *(x.put_along_axis(j, x[:, :2], 1, "add"), paddle.index_add(x, i, 0, x[:3]), paddle.nonzero(x > 0)),
        *(paddle.index_put(x, (i, i), x[0, :3], True), F.sequence_mask(i, 5), paddle.take(x, j)),
        *paddle.unique(j, True, True, True),
    ]


@case(real("n", 4, 5), ids(3))
def writes(x, k):
    a, b, c, d, e, f, g, h, m = [x + float(step) for step in range(9)]
    a[0] = 1.5
    b[:, 1:4:2] = x[:, :2] * 2
    c[:, k] = x[0, 0]
    d[:, ::-2, -1] = x[:, :2, 0]
    e[x > 0] = 0
    f[:, [0, 2]] = -1.0
    g[:, None, 1, k:] = np.inf
    h[..., 1:3] = np.float32([7, 8])
    m[:, 0] += 1
    m[:, None, 1:3] = x[:, None, :2]
    return [a, b, c, d, e, f, g, h, m]


@case(
    ANY_IMAGE,
    plain=lambda: nn.Conv2D(4, 2, 3, 2, 1),
    same=lambda: nn.Conv2D(4, 2, [2, 3], 2, "SAME", bias_attr=False),
    spread=lambda: nn.Conv2D(4, 2, 3, 1, "SAME", 2),
    uneven=lambda: nn.Conv2D(4, 2, 2, 1, [1, 0, 2, 1], 2, 2),
    depthwise=lambda: nn.Conv2D(4, 8, 3, padding="VALID", groups=4),
    last=lambda: nn.Conv2D(4, 2, 3, padding=1, data_format="NHWC"),
    mirrored=lambda: nn.Conv2D(4, 2, 3, padding=1, padding_mode="reflect"),
)
def convolutions(x, plain, same, spread, uneven, depthwise, last, mirrored):
    return [plain(x), same(x), spread(x), uneven(x), depthwise(x), last(x.transpose([0, 2, 3, 1])), mirrored(x)]


@case(
    IMAGE,
    VOLUME,
    up=lambda: nn.Conv2DTranspose(4, 2, 3, 2, 1, 1),
    same=lambda: nn.Conv2DTranspose(4, 2, 3, 2, "SAME"),
    depthwise=lambda: nn.Conv2DTranspose(4, 4, 2, 2, groups=4),
    line=lambda: nn.Conv1D(4, 2, 3, 2, 1),
    line_up=lambda: nn.Conv1DTranspose(4, 2, 3, 2),
    solid=lambda: nn.Conv3D(2, 2, 2, padding=1),
    solid_up=lambda: nn.Conv3DTranspose(2, 1, 2, 2),
)
def other_convolutions(x, v, up, same, depthwise, line, line_up, solid, solid_up):
    columns = F.unfold(x, [2, 3], [1, 2], [1, 0, 0, 2])
    return [
        *(up(x), same(x), depthwise(x), depthwise(x, output_size=[15, 12]), line(x[:, :, 0]), line_up(x[:, :, 0])),
        *(solid(v), solid_up(v), columns, F.fold(F.unfold(x[0][None], 2), [7, 6], 2)),
    ]


@case(ANY_IMAGE)
def pooling(x):
    last = x.transpose([0, 2, 3, 1])
    return [
        *(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, "SAME")),
        *(F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, exclusive=False), F.avg_pool2d(x, 3, 2, 1, True)),
        *(F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, 2, 0, True, False), F.lp_pool2d(x, 2, 2)),
        *(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, [3, 2]), F.avg_pool2d(last, 2, data_format="NHWC")),
        *(*F.max_pool2d(x, 2, return_mask=True), F.adaptive_max_pool2d(x, 2), F.avg_pool2d(x, 2, 1, [0, 1, 1, 0])),
    ]


@case(LINE, VOLUME, IMAGE)
def other_pooling(x, v, image):
    pooled, where = F.max_pool2d(image, 2, return_mask=True)
    return [
        *(F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2, 1), F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 2)),
        *(F.max_pool3d(v, 2), F.avg_pool3d(v, 2, 1, 1), F.adaptive_avg_pool3d(v, 2), F.adaptive_max_pool3d(v, 2)),
        *(F.max_unpool2d(pooled, where, 2), F.max_pool2d(image, 3, 2, 1, ceil_mode=True)),
    ]


@case(real("n", 4, "h", "w"))
def resizing(x):
    h, w = x.shape[2:]
    return [
        *(
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, [5, 9]),
            F.interpolate(x, [h + 1, w * 2], mode="bilinear"),
        ),
        *(F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, [4, 9], None, "bilinear", True)),
        *(F.interpolate(x, [4, 9], None, "bilinear", False, 1), F.interpolate(x, [9, 4], mode="bicubic")),
        *(F.interpolate(x, paddle.shape(x)[2:] + 2), F.interpolate(x, scale_factor=[0.5, 1.5])),
        F.interpolate(x.transpose([0, 2, 3, 1]), [3, 3], mode="bilinear", data_format="NHWC"),
    ]


@case(real("n", 1, 14, 90), real("n", 1, "h", "w"))
def resizing_that_rounds(fixed, x):
    """In float32, output 23 of 46 reads pixel 6 of 14, not 7. In float64, 0.7 of 90 is less than 63."""
    x = x.repeat_interleave(2, 2).tile([1, 1, 1, 10])  # 14 by 60, then 12 by 90
    return [
        y[:, :, ::rows, ::columns]
        for image in (fixed, x)
        for y, rows, columns in (
            (F.interpolate(image, [46, 2]), 1, 1),
            (F.interpolate(image, scale_factor=0.7), 4, 1),
            (F.interpolate(image, scale_factor=[0.25, 1.7]), 2, 1),
            (F.interpolate(image, scale_factor=0.7, mode="bilinear"), 4, 1),
            (F.interpolate(image.transpose([0, 2, 3, 1]), [46, 2], data_format="NHWC"), 1, 1),
        )
    ]


@case(real("n", 2, "h", "w"), real("n", 1, 4, 5, 6))
def averages_with_uneven_padding(x, v):
    return [
        *(F.avg_pool2d(x, 3, 2, padding, exclusive=False) for padding in ("SAME", [0, 1, 2, 1], [1, 2, 1, 0])),
        F.avg_pool2d(x, 4, 2, [2, 0, 0, 1], ceil_mode=True, exclusive=False),
        F.avg_pool2d(x.transpose([0, 2, 3, 1]), 2, 1, "SAME", exclusive=False, data_format="NHWC"),
        F.avg_pool3d(v, 3, 2, "SAME", exclusive=False),
    ]


@case(real("n"))
def ranges_that_round(x):
    bounds = [(1, 1.3, 0.1), (0, 2.1, 0.3), (0, 2.1, 0.7), (0.1, 2.2, 0.3), (0, 1.2, 0.2)]
    return [
        *(paddle.arange(*each, dtype=dtype) for each in bounds for dtype in ("float32", "float64")),
        *(paddle.arange(0, 4.5, 1.5, "int64"), x + paddle.arange(x.shape[0], dtype="float32")),
    ]


@case(real("n", 3), unit("n", 3), unit(3))
def weighted_logit_loss(x, label, weight):
    return [
        F.binary_cross_entropy_with_logits(x, label, reduction="none", pos_weight=4 * weight),
        F.binary_cross_entropy_with_logits(x, label, weight, pos_weight=weight),
    ]


@case(LINE, VOLUME, real("n", 4, 4, 6), real("n", 2, 3))
def rearranging(x, v, image, theta):
    grid = F.affine_grid(theta, [image.shape[0], 4, 3, 3], False)
    return [
        *(F.interpolate(image, scale_factor=1.1, mode="bilinear"), F.interpolate(image, scale_factor=[1.1, 2.0])),
        F.interpolate(image, scale_factor=[1.1, 2.0], mode="bilinear"),
        *(F.interpolate(x, [9], mode="linear"), F.interpolate(v, [3, 6, 5], mode="trilinear")),
        *(F.pixel_shuffle(image, 2), F.pixel_unshuffle(image, 2), F.channel_shuffle(image, 2)),
        *(F.grid_sample(image, grid), F.grid_sample(image, grid, "bilinear", "border", False)),
        *(F.pad(image, [1, 2, 0, 1], value=3.0), F.pad(image, [1, 2, 2, 1], "reflect"), F.pad(x, [2, 1], "replicate")),
        *(F.pad(v, [1, 0, 0, 1, 2, 1], "circular"), F.pad(x, [0, 0, 1, 0, 2, 1]), F.zeropad2d(image, [1, 0, 0, 2])),
        F.pad(image, [1, 2, 0, 1], "replicate", data_format="NHWC"),
    ]


@case(
    IMAGE,
    batch=lambda: nn.BatchNorm2D(4),
    last=lambda: nn.BatchNorm2D(6, data_format="NHWC"),
    flat=lambda: nn.BatchNorm1D(4),
    bare=lambda: nn.BatchNorm2D(4, weight_attr=False, bias_attr=False),
    old=lambda: nn.BatchNorm(4, act="relu"),
    solid=lambda: nn.BatchNorm3D(4),
)
def batch_norms(x, batch, last, flat, bare, old, solid):
    return [batch(x), last(x), flat(x[:, :, 0, 0]), flat(x[:, :, 0]), bare(x), old(x), solid(x[:, :, None])]


@case(
    IMAGE,
    layer=lambda: nn.LayerNorm([7, 6]),
    bare=lambda: nn.LayerNorm(6, 1e-3, weight_attr=False, bias_attr=False),
    group=lambda: nn.GroupNorm(2, 4),
    last=lambda: nn.GroupNorm(3, 6, data_format="NHWC"),
    instance=lambda: nn.InstanceNorm2D(4),
    line=lambda: nn.InstanceNorm1D(4, weight_attr=False, bias_attr=False),
    weighted=lambda: nn.utils.weight_norm(nn.Linear(6, 2)),
    spectral=lambda: nn.utils.spectral_norm(nn.Linear(6, 2)),
    spectral_layer=lambda: nn.SpectralNorm([4, 7, 6], 1, 2),
)
def norms(x, layer, bare, group, last, instance, line, weighted, spectral, spectral_layer):
    return [
        *(layer(x), bare(x), group(x), last(x), instance(x), line(x[:, :, 0]), F.local_response_norm(x, 3, 0.1)),
        *(weighted(x), spectral(x), spectral_layer(x[0])),
    ]


@case(MATRIX)
def dropouts(x):
    return [F.dropout(x, 0.3, training=False), F.dropout(x, 0.3, training=False, mode="downscale_in_infer")]


@case(real("n", 4), unit("n", 4), ids(4, "n"))
def losses(x, p, label):
    return [
        *(F.cross_entropy(x, label), F.cross_entropy(x, F.softmax(p), soft_label=True), F.mse_loss(x, p)),
        *(F.cross_entropy(x, label, ignore_index=1, reduction="none"), F.nll_loss(x, label), F.l1_loss(x, p)),
        *(F.binary_cross_entropy(p, p * p), F.binary_cross_entropy_with_logits(x, p), F.kl_div(x, p)),
        *(F.smooth_l1_loss(x, p), F.label_smooth(p), F.log_loss(p[:, :1], p[:, 1:2])),
    ]


@case(SEQUENCE, real("n", "s", 4), model=lambda: nn.Transformer(4, 2, 1, 1, 8, activation="gelu"))
def encoder_and_decoder(source, target, model):
    return [model(source, target, tgt_mask=model.generate_square_subsequent_mask(target.shape[1]))]


@case(SEQUENCE, real("n", 1, 1, "t"), attention=lambda: nn.MultiHeadAttention(4, 2, need_weights=True))
def attention_layers(x, mask, attention):
    heads = x.reshape([0, 0, 2, 2])
    y, weights, cache = attention(x, cache=attention.gen_cache(x))
    fused = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, training=False)
    return [*attention(x, attn_mask=mask > 0), y, weights, cache.k, fused]


@case(
    SEQUENCE,
    lstm=lambda: nn.LSTM(4, 3, 2, "bidirect", dropout=0.5),
    gru=lambda: nn.GRU(4, 3, 2, time_major=True),
    plain=lambda: nn.SimpleRNN(4, 3),
    relu=lambda: nn.SimpleRNN(4, 3, direction="bidirect", activation="relu"),
)
def recurrent_stacks(x, lstm, gru, plain, relu):
    y, (h, c) = lstm(x)
    return [y, h, c, *gru(x), *plain(x), *relu(x)]


@case(real("n", 5, 4), Input(("n",), "int64", 1, 6), real(2, "n", 3), gru=lambda: nn.GRU(4, 3, direction="bidirect"))
def recurrent_lengths(x, lengths, state, gru):
    return [*gru(x, state, lengths)]


@case(real("n", 4), lstm=lambda: nn.LSTMCell(4, 3), gru=lambda: nn.GRUCell(4, 3), plain=lambda: nn.SimpleRNNCell(4, 3))
def recurrent_cells(x, lstm, gru, plain):
    return [*lstm(x)[1], gru(x)[0], plain(x)[0]]


@case(SEQUENCE, layer=lambda: nn.RNN(nn.LSTMCell(4, 3)))
def cell_in_a_loop(x, layer):
    y, (h, c) = layer(x)
    return [y, h, c]


@case(real("n", 5, 4), Input(("n",), "int64", 1, 6), layer=lambda: nn.BiRNN(nn.GRUCell(4, 3), nn.GRUCell(4, 3)))
def cells_in_two_loops(x, lengths, layer):
    y, (forward, backward) = layer(x, sequence_length=lengths)
    return [y, forward, backward]


@case(SEQUENCE, layer=lambda: nn.LSTM(4, 3, proj_size=2))
def projected_lstm(x, layer):
    return [layer(x)[0]]


@case(MATRIX, linear=lambda: nn.Linear(6, 6))
def branches(x, linear):
    if x.shape[0] > 2:
        y = linear(x)
        if y.sum() > 0:
            y = y[:1]
    else:
        y = x * 2
    if x[0, 0] > 0:
        x = x + 1
    return [x, y]


@case(SEQUENCE)
def loops(x):
    total, grown, written = paddle.zeros_like(x[:, 0]), x[:, :1], paddle.zeros_like(x)
    for step in range(x.shape[1]):
        if x[0, step, 0] > 0:
            total = total + x[:, step]
        written[:, step] = total
        grown = paddle.concat([grown, total[:, None]], 1)
    while total.abs().sum() < 50:
        total = total * 2 + 1
    return [total, grown, written]


@case(SEQUENCE)
def list_in_a_loop(x):
    steps = []
    for step in range(x.shape[1]):
        steps.append(x[:, step] * 2)
    return [paddle.stack(steps, 1), paddle.concat(steps, 1), steps[0]]


@case(MATRIX)
def loop_with_break(x):
    count = paddle.zeros([1], "int64")
    while count < 10:
        x = x * 1.5
        if x.max() > 9:
            break
        count += 1
    return [x, count]


@case(SEQUENCE)
def names_bound_late(x):
    for step in range(x.shape[1]):
        last = x[:, step] + 1
    if x.sum() > 0:
        only_here = last * 2
        last = only_here + 1
    if x.mean() > 0.1:
        return last.sum(0)
    return last.mean(0)


@case(MATRIX)
def writes_in_regions(x):
    y = x + 1
    alias = y
    if x[0, 0] > 0:
        y[:, 0] = 5.0
    assert x.shape[0] > 0
    row = paddle.zeros([], "int64")
    while row < x.shape[0]:
        column = paddle.zeros([], "int64")
        while column < row:
            y[row, column] += 1
            column += 1
        row += 1
    return [y, alias * 2]


class Buffered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", paddle.rand([1]))
        self.register_buffer("table", paddle.arange(6), persistable=False)
        self.plain = paddle.rand([6])

    def forward(self, x):
        return x * self.factor + self.table.astype("float32") + self.plain


@case(MATRIX, layer=Buffered)
def buffers(x, layer):
    return [layer(x)]


@case(real("n", 4), real("n", 3), pair=lambda: nn.Bilinear(4, 3, 2))
def oddities(x, y, pair):
    return [pair(x, y), (x * 5).astype("int64").mean(1), paddle.static.Print(x + 1, first_n=0)]


@case(real("n", 500))
def draws(x):
    shape = x.shape
    return [
        *(paddle.uniform(shape, min=1.0, max=3.0), paddle.normal(2.0, 3.0, shape), paddle.randint(2, 5, shape)),
        *(paddle.bernoulli(paddle.full_like(x, 0.2)), paddle.randperm(1000)),
    ]


@case(real("n", 4), ids(3, 4), real(2, 4, 8, 8), unit(3, 4))
def long_tail(x, counts, image, corners):
    boxes = paddle.concat([corners[:, :2] * 3, corners[:, 2:] * 3 + 4], 1)
    per_image = paddle.to_tensor([1, 2], "int32")
    return [
        *(x.repeat_interleave(counts, 1), paddle.empty_like(x).shape[0] + x, paddle.empty([0, 2])),
        *(paddle.vision.ops.roi_align(image, boxes, per_image, 2), paddle.baddbmm(image[0], image[0], image[1])),
        *(paddle.logaddexp(x, x * 2), paddle.cumsum(x > 0, 0, "int32")),
        *(paddle.crop(image, [1, -1, 2, 2], [1, 0, 3, 4]), paddle.hypot(x, x), paddle.max(x, 1)),
        *(paddle.divide(x, x + 3, rounding_mode="trunc"), x.var()),
    ]
