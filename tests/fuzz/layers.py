"""The layers of a random network. Each returns a new tensor, or None if it does not suit the one that it is given."""

import math

import numpy as np
import torch
import torch.nn.functional as F

import pirkit as pk

LAYERS, NAMES = {}, []
CHEAP = ["activation", "affine", "centre", "reduce", "transpose", "layer_norm"]
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_MOST_MULTIPLICATIONS = 40  # for each element that a tensor may have


def layer(weight):
    """`weight` says how often it is drawn."""

    def register(function):
        LAYERS[function.__name__] = function
        NAMES.extend([function.__name__] * weight)
        return function

    return register


def _is_static(*sizes):
    return all(isinstance(size, int) for size in sizes)


def _divisors(size):
    return [divisor for divisor in range(1, size + 1) if size % divisor == 0]


def _axis(net):
    return net.pick([3, 1, 2, 0])


def _axes(net):
    return tuple(sorted(net.shuffled(range(4))[: net.pick([1, 1, 2, 3])]))


def _with_size(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _layout(net, x):
    """A data format, and the shape of `x` with its channels first."""
    if (net.chance(0.5) and _is_static(x.shape[3])) or not _is_static(x.shape[1]):
        return "NHWC", [x.shape[axis] for axis in _TO_FIRST]
    return "NCHW", list(x.shape)


def _in_layout(layout, function):
    """PyTorch's functions take their channels first."""
    return function if layout == "NCHW" else lambda x, *rest: function(x.permute(_TO_FIRST), *rest).permute(_TO_LAST)


def _conv(net, x, is_transposed):
    layout, (batch, channels, *plane) = _layout(net, x)
    if not _is_static(channels):
        return None
    groups = net.pick([1, channels, channels, net.pick(_divisors(channels)), net.pick(_divisors(channels))])
    geometry = [_conv_axis(net, size, is_transposed) for size in plane]
    kernel, stride, padding, dilation, extra, result = map(list, zip(*geometry, strict=True))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"output_padding": extra} if is_transposed else {}
    depth = channels // groups * math.prod(kernel)
    widths = [1, 1, 1, 2, 3, 5] if groups == channels > 1 else [2, 1, 3, 5, 8, 16, 17, 33, 64, 70, 131]
    rest = [batch, groups, *result]
    width = net.size_within([*rest, -(-depth // _MOST_MULTIPLICATIONS)], widths)
    if not net.fits([*rest, width]):
        return None
    shape = [channels, width] if is_transposed else [groups * width, channels // groups]
    weights = [net.real([*shape, *kernel], depth**-0.5), *([net.real([groups * width])] if net.chance(0.7) else [])]
    ours, theirs = (pk.conv2d_transpose, F.conv_transpose2d) if is_transposed else (pk.conv2d, F.conv2d)
    reference = _in_layout(layout, lambda x, *weights: theirs(x.contiguous(), *weights, **options))
    return net.both(lambda *operands: ours(*operands, **options, data_format=layout), reference, x, *weights)


def _conv_axis(net, size, is_transposed):
    """The kernel, stride, padding, dilation, output padding and resulting size along one axis."""
    kernel, padding, dilation = net.pick([1, 1, 2, 3, 3, 5]), net.pick([0, 1, 1, 2]), net.pick([1, 1, 2, 3])
    stride = net.pick([1, 1, 1, 1, 2, 3] if is_transposed else [1, 1, 2, 3])
    reach = dilation * (kernel - 1)
    if is_transposed:
        extra = net.pick(range(stride))
        whole = (size - 1) * stride + reach + extra + 1
        padding = min(padding, (net.least(whole) - 1) // 2)
        return kernel, stride, padding, dilation, extra, whole - 2 * padding
    padding = max(padding, (reach + 2 - net.least(size)) // 2)
    return kernel, stride, padding, dilation, 0, (size + 2 * padding - reach - 1) // stride + 1


@layer(14)
def conv(net, x):
    return _conv(net, x, is_transposed=False)


@layer(10)
def conv_transpose(net, x):
    return _conv(net, x, is_transposed=True)


@layer(2)
def pool(net, x):
    layout, (_, _, *plane) = _layout(net, x)
    kernel = [min(net.pick([2, 3, 1]), net.least(size)) for size in plane]
    window = kernel, [net.pick([2, 1, 3]) for _ in plane], [net.pick(range(size // 2 + 1)) for size in kernel]
    if _may_choose(net, x) and net.chance(0.5):
        ours, theirs = pk.max_pool2d, lambda x: F.max_pool2d(x, *window)
    else:
        ours, theirs = pk.avg_pool2d, lambda x: F.avg_pool2d(x, *window, count_include_pad=False)
    return net.both(lambda x: ours(x, *window, data_format=layout), _in_layout(layout, theirs), x)


def _may_choose(net, x):
    """Where rounding tips a comparison, the gradient jumps. So with gradients, only given values are compared."""
    return not net.has_gradients or net.is_leaf(x)


@layer(3)
def linear(net, x):
    *rest, depth = x.shape
    deepest = max(net.sizes_of(depth))
    width = net.size_within([*rest, -(-deepest // _MOST_MULTIPLICATIONS)])
    batch = net.pick([[], [], rest[:2], rest[1:2]])
    if not net.fits([*batch, depth, width]):
        return None
    return net.both(
        lambda x, w, b: x @ w + b, None, x, net.real([*batch, depth, width], deepest**-0.5), net.real([width])
    )


@layer(3)
def factors(net, x):
    """Two small products with a transpose between them, as in a fast transform."""
    *rest, depth = x.shape
    if not _is_static(depth) or not net.fits([*rest, 81]):
        return None
    inner, first, second = net.pick(_divisors(depth)), net.pick([2, 5, 9]), net.pick([3, 4, 9])
    weights = [net.real(shape, shape[0] ** -0.5, fixed=1) for shape in ([inner, first], [depth // inner, second])]

    def chain(swapaxes):
        return lambda x, a, b: (swapaxes(x.reshape([-1, depth // inner, inner]) @ a, 1, 2) @ b).reshape(
            [*x.shape[:-1], first * second]
        )

    return net.both(chain(pk.swapaxes), chain(torch.swapaxes), x, *weights)


@layer(3)
def narrow_linear(net, x):
    """By weights of a few bits, or of half precision."""
    depth = x.shape[3]
    if not _is_static(depth) or net.dtype != "float32":
        return None
    columns = net.size_within(x.shape[:3], [33, 70, 129, 257, 520, 1031])
    count = net.pick([size for size in (1, 2, 4, 8) if depth % size == 0])
    groups, shifts = net.pick(_divisors(depth)), np.arange(0, 8, 8 // count)
    if net.chance(0.25):
        return net.both(lambda x, w: x @ w.astype("float32"), torch.matmul, x, net.narrow([depth, columns], "float16"))

    def ours(x, codes, scales):
        levels = codes.astype("int32")[..., None] >> pk.constant(shifts.astype("int32")) & 2 ** (8 // count) - 1
        levels = (levels.reshape(columns, groups, -1) - 1).astype("float32")
        return x @ (levels * scales.astype("float32")).reshape(columns, depth).T

    def theirs(x, codes, scales):
        levels = (codes[..., None] >> torch.tensor(shifts)) % 2 ** (8 // count)
        return x @ ((levels.reshape(columns, groups, -1) - 1) * scales).reshape(columns, depth).T

    operands = net.narrow([columns, depth // count], "uint8"), net.narrow([columns, groups, 1], "float16")
    return net.both(ours, theirs, x, *operands)


@layer(3)
def quantised(net, x):
    """Adds a conv of bytes, which are an input since rounding would magnify any difference."""
    batch, channels, *plane = x.shape
    if not _is_static(channels) or net.dtype != "float32":
        return None
    groups, window = net.pick(_divisors(channels)), net.pick([1, 1, 3])
    depth, zero = net.pick([1, 1, 3, 4, 8, 21]), net.pick([0, 5, 127])
    if not net.fits([batch, groups * depth, *plane]):
        return None
    codes = net.narrow([batch, groups * depth, *plane], net.pick(["uint8", "int8"]), is_fixed=False)
    weights = net.narrow([channels, depth, window, window], dtype := net.pick(["uint8", "int8"]))
    zeros, options = net.narrow([channels, 1, 1, 1], dtype), {"padding": window // 2, "groups": groups}

    def ours(x, *operands):
        codes, weights, zeros = (each.astype("float32") for each in operands)
        return x + pk.conv2d((codes - zero) * 2**-7, (weights - zeros) * 2**-9, **options)

    def theirs(x, *operands):
        codes, weights, zeros = (each.to(x.dtype) for each in operands)
        return x + F.conv2d((codes - zero) * 2**-7, (weights - zeros) * 2**-9, **options)

    return net.both(ours, theirs, x, codes, weights, zeros)


@layer(2)
def attention(net, x):
    batch, heads, _, depth = x.shape
    length = net.size_within([batch, heads, max(net.sizes_of(x.shape[2]) + net.sizes_of(depth))])
    width = net.size_within([batch, heads, max(length, *net.sizes_of(x.shape[2]))])
    keys = net.real([batch, heads, length, depth], max(net.sizes_of(depth)) ** -0.5)
    return net.both(
        lambda q, k, v: pk.softmax(q @ pk.transpose(k, [0, 1, 3, 2])) @ v,
        lambda q, k, v: torch.softmax(q @ k.mT, -1) @ v,
        *(x, keys, net.real([batch, heads, length, width])),
    )


@layer(3)
def activation(net, x):
    smooth = [(pk.tanh, torch.tanh), (pk.gelu, F.gelu), (pk.silu, F.silu), (lambda x: x * x * 0.5, None)]
    return net.both(*net.pick(smooth + [(pk.relu, F.relu)] * 3 * _may_choose(net, x)), x)


@layer(3)
def affine(net, x):
    operands = [net.real([size if net.chance(0.4) else 1 for size in x.shape]) for _ in range(2)]
    if net.chance(0.3):
        return net.both(lambda x, a, b: pk.where(a > 0, x, b), lambda x, a, b: torch.where(a > 0, x, b), x, *operands)
    return net.both(lambda x, a, b: x * a + b, None, x, *operands)


@layer(3)
def residual(net, x):
    """Joins an earlier tensor of as many elements, so that one value is read in two orders."""
    earlier = net.pick([y for y in net.tensors if math.prod(y.shape) == math.prod(x.shape)])
    order = net.shuffled(range(4)) if net.chance(0.5) else [0, 1, 2, 3]
    return net.both(
        lambda x, y: x + pk.reshape(pk.transpose(y, order), x.shape),
        lambda x, y: x + y.permute(order).reshape(x.shape),
        *(x, earlier),
    )


@layer(2)
def reduce(net, x):
    axes = _axes(net)
    ours, theirs = net.pick([(pk.mean, torch.mean), *[(pk.max, torch.amax)] * _may_choose(net, x)])
    return net.both(lambda x: ours(x, axes, keepdim=True), lambda x: theirs(x, axes, keepdim=True), x)


@layer(2)
def centre(net, x):
    axes = _axes(net)
    return net.both(lambda x: x - pk.mean(x, axes, keepdim=True), lambda x: x - x.mean(axes, keepdim=True), x)


@layer(1)
def softmax(net, x):
    axis = _axis(net)
    return net.both(lambda x: pk.softmax(x, axis), lambda x: torch.softmax(x, axis), x)


# A variance may be 0, and a small epsilon would then magnify the rounding.
_EPSILON = 0.1


@layer(1)
def layer_norm(net, x):
    shape = list(x.shape[net.pick([3, 3, 2]) :])
    return net.both(
        lambda x, w, b: pk.layer_norm(x, shape, w, b, _EPSILON),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, _EPSILON),
        *(x, net.real(shape), net.real(shape)),
    )


@layer(2)
def channel_norm(net, x):
    layout, (batch, channels, *plane) = _layout(net, x)
    if not _is_static(channels) or net.least(batch * math.prod(plane)) < 2:
        return None
    weights = net.real([channels]), net.real([channels])
    if net.chance(0.5):
        groups = net.pick(_divisors(channels))

        def theirs(x, w, b):
            """contiguous() leaves one channel with the strides of channels last, where PyTorch's gradient crashes."""
            return F.group_norm(x.clone(memory_format=torch.contiguous_format), groups, w, b, _EPSILON)

        reference = _in_layout(layout, theirs)
        return net.both(lambda x, w, b: pk.group_norm(x, groups, _EPSILON, w, b, layout), reference, x, *weights)
    return net.both(
        lambda x, w, b: pk.batch_norm(x, None, None, w, b, training=True, epsilon=_EPSILON, data_format=layout),
        _in_layout(layout, lambda x, w, b: F.batch_norm(x.contiguous(), None, None, w, b, training=True, eps=_EPSILON)),
        *(x, *weights),
    )


@layer(3)
def transpose(net, x):
    order = net.shuffled(range(4))
    return net.both(lambda x: pk.transpose(x, order), lambda x: x.permute(order), x)


@layer(3)
def regroup(net, x):
    """Reshapes two neighbouring axes into two other factors of their product."""
    axis = net.pick([2, 1, 0])
    count = x.shape[axis] * x.shape[axis + 1]
    static = count if _is_static(count) else math.gcd(*count.terms.values())
    factor = net.pick(_divisors(static))
    pair = [factor, -1] if net.chance(0.5) else [-1, factor]
    return net.both(lambda x: x.reshape([*x.shape[:axis], *pair, *x.shape[axis + 2 :]]), None, x)


def _window(net, x):
    axis = _axis(net)
    start = min(net.pick([1, 0, 2, 5]), net.least(x.shape[axis]) - 1)
    return (*[slice(None)] * axis, slice(start, None, net.pick([1, 1, 2, 3])))


@layer(1)
def crop(net, x):
    window = _window(net, x)
    return net.both(lambda x: x[window], None, x)


@layer(1)
def overwrite(net, x):
    window = _window(net, x)

    def reference(x):
        y = x.clone()
        y[window] = torch.tanh(x[window])
        return y

    return net.both(lambda x: pk.set_value(x, window, pk.tanh(x[window])), reference, x)


@layer(1)
def flip(net, x):
    axes = _axes(net)
    return net.both(lambda x: pk.flip(x, axes), lambda x: x.flip(axes), x)


@layer(1)
def pad(net, x):
    pairs = [(net.pick([0, 0, 1, 3]), net.pick([0, 0, 1, 2])) for _ in range(4)]
    if not net.fits([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]):
        return None
    ours, theirs = ([amount for pair in order for amount in pair] for order in (pairs, pairs[::-1]))
    return net.both(lambda x: pk.pad(x, ours, value=0.5), lambda x: F.pad(x, theirs, value=0.5), x)


@layer(1)
def concat(net, x):
    axis = _axis(net)
    other = net.real(_with_size(x.shape, axis, net.size_within(_with_size(x.shape, axis, 2))))
    parts = net.shuffled([x, other])
    return net.both(lambda *parts: pk.concat(parts, axis), lambda *parts: torch.cat(parts, axis), *parts)


@layer(1)
def cumsum(net, x):
    axis = _axis(net)
    scale = max(net.sizes_of(x.shape[axis])) ** -0.5
    return net.both(lambda x: pk.cumsum(x, axis) * scale, lambda x: x.cumsum(axis) * scale, x)


@layer(1)
def select(net, x):
    axis = _axis(net)
    index = net.integers([net.size_within(_with_size(x.shape, axis, 1))], x.shape[axis])
    return net.both(lambda x, i: pk.index_select(x, i, axis), lambda x, i: x.index_select(axis, i), x, index)


@layer(1)
def branch(net, x):
    """It runs on the host, so the kernels before it and after it are planned apart."""
    return net.both(
        lambda x, flag: pk.cond(flag > 0, pk.tanh, lambda x: x * 0.5, x),
        lambda x, flag: torch.tanh(x) if flag > 0 else x * 0.5,
        *(x, net.integers([], 2)),
    )
