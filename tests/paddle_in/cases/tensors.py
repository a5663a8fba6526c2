"""Ops on tensors."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.paddle_in.cases.registry import (
    IMAGE,
    MATRIX,
    Input,
    case,
    ids,
    real,
    unit,
)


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
