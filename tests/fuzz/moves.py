"""The steps of a random program. A move takes the generator and a tensor, and gives a new tensor or None."""

import operator

import numpy as np

import pirkit as pk
from pir import dims
from pir.dtypes import ALL, BITS, BOOL, FLOATS, INTEGERS, NUMBERS, SIGNED
from pir.errors import UnsupportedError
from pir.ops import bitcast, fold_windows, gather_axes, pad_constant, scatter_axes, windows
from pir.ops.linear import conv
from pir.tensor import emit

MOVES = {}
NAMES = []
"""Each as often as its weight."""

_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def move(weight=1, rank=0, takes=ALL):
    def register(function):
        MOVES[function.__name__] = function, rank, takes
        NAMES.extend([function.__name__] * weight)
        return function

    return register


def small(x):
    """Floats are kept where every dtype holds them exactly. Integers may wrap."""
    return pk.minimum(pk.maximum(x, -50), 50) if x.dtype in FLOATS else x


def _without_negative_zero(x):
    """Which zero `maximum` or a sum gives is up to the runtime, so the sign is dropped before it could show."""
    return pk.where(x == 0, 0, x) if x.dtype in FLOATS else x


@move()
def source(g, x):
    return g.new(g.shape(), g.dtype())


# Elementwise


@move(3, takes=NUMBERS)
def unary(g, x):
    return g.pick([
        operator.neg, abs, pk.relu, pk.sign, pk.stop_gradient, pk.isnan, pk.isfinite, lambda x: x + 1,
        lambda x: g.pick([pk.floor, pk.ceil, pk.round, pk.trunc])(x * 0.5), lambda x: small(x**2),
        lambda x: pk.clip(x, 1, 3), lambda x: pk.nan_to_num(x, 1, 9, 0),
    ])(x)  # fmt: skip


@move(2, takes=NUMBERS)
def tempt_simplify(g, x):
    zeros, ones = pk.zeros_like(x), pk.ones_like(x)
    return g.pick([
        lambda: x * 1, lambda: x * 0, lambda: x + 0, lambda: x - zeros, lambda: zeros - x, lambda: x + -zeros,
        lambda: x - x, lambda: pk.negative(-x), lambda: x**1, lambda: x // ones, lambda: pk.where(x == x, x, x),
        lambda: pk.where(ones > 0, x, zeros), lambda: (x + 1) - (x + 1), lambda: ones + ones, lambda: x.T.T,
        lambda: small(x.astype(g.dtype()).astype(x.dtype)),
    ])()  # fmt: skip


@move(5, takes=NUMBERS)
def binary(g, x):
    other = g.like(g.broadcastable(x), g.dtype() if g.chance(0.15) else x.dtype)
    function = g.pick([pk.add, pk.subtract, pk.maximum, pk.minimum, pk.fmax, lambda a, b: small(a * b)])
    return function(*g.shuffled([x, other]))


@move(takes=NUMBERS)
def divide(g, x):
    divisor = g.like(g.broadcastable(x), x.dtype)
    divisor = _without_negative_zero(divisor) if g.recipe.extremes else pk.where(divisor == 0, 3, divisor)
    return g.pick([pk.floor_divide, pk.remainder, pk.fmod, pk.trunc_divide])(x, divisor)


@move(2, takes=BITS)
def bits(g, x):
    other = g.like(g.broadcastable(x), x.dtype)
    functions = [operator.and_, operator.or_, operator.xor, lambda a, b: ~a, pk.logical_xor]
    return g.pick(functions + [operator.lshift, operator.rshift, pk.power] * (x.dtype in INTEGERS))(x, other)


@move(3)
def compare(g, x):
    other = g.like(g.broadcastable(x), g.dtype() if g.chance(0.2) else x.dtype)
    holds = g.pick(_COMPARISONS)(x, other)
    return holds if g.chance(0.3) else pk.where(holds, x, g.like(g.broadcastable(x), x.dtype))


@move(3)
def cast(g, x):
    if g.chance(0.15) and x.dtype in INTEGERS:
        return bitcast(x, f"{'uint' if x.dtype in SIGNED else 'int'}{8 * x.dtype.itemsize}")
    return x.astype(g.dtype())


@move(3, takes=NUMBERS)
def transcendental(g, x):
    x, other = (_without_negative_zero(each) for each in (x, g.like(g.broadcastable(x), x.dtype)))
    return g.rounded(g.pick([
        pk.exp, pk.expm1, pk.tanh, pk.erf, pk.sin, pk.cos, lambda x: g.pick([pk.log, pk.sqrt, pk.rsqrt])(abs(x) + 1),
        pk.log1p, lambda x: x / other, lambda x: pk.arctan2(x, other), lambda x: pk.power(x * 0.5, other),
    ])(small(x if x.dtype in FLOATS else small(x.astype("float32")))))  # fmt: skip


@move(3, rank=1, takes=FLOATS)
def layer(g, x):
    axis = g.axis(x)
    return g.rounded(g.pick([
        lambda: pk.softmax(x, axis), lambda: pk.log_softmax(x, axis), lambda: pk.logsumexp(x, axis),
        lambda: pk.layer_norm(x, x.shape[axis:]), lambda: pk.rms_norm(x, x.shape[-1:]), lambda: x.mean(g.axes(x)),
        lambda: pk.var(x, axis, unbiased=False), lambda: pk.norm(x, axis=axis),
        lambda: g.pick([pk.gelu, pk.silu, pk.sigmoid, pk.softplus, pk.elu, pk.hardswish])(x),
    ])())  # fmt: skip


@move(takes=NUMBERS)
def draw(g, x):
    if g.chance(0.5) and x.dtype in FLOATS:
        return pk.dropout(x, 0.5)
    return x + pk.randint(0, 4, x.shape).astype(x.dtype)


@move(takes=NUMBERS)
def numbered(g, x):
    return small(x + (pk.arange(x.size).reshape(x.shape) % 7 + x.size % 5).astype(x.dtype))


@move(rank=1, takes=NUMBERS)
def masked(g, x):
    axis = g.axis(x)
    places = pk.arange(x.shape[axis]).reshape([x.shape[axis]] + [1] * (x.ndim - 1 - axis))
    values = [-1, 0, 2, 9, 17] + [-(2**63), 2**32, 2**63 - 1] * g.recipe.extremes
    bounds = g.new([*x.shape[:axis], *[1] * (x.ndim - axis)], "int64", values)
    return pk.where(g.pick(_COMPARISONS)(places, bounds), x, 1)


# Movement


def _factors(size):
    divisor = next((d for d in (2, 3) if isinstance(size, int) and size > d and size % d == 0), None)
    return [divisor, *_factors(size // divisor)] if divisor else [size]


@move(3)
def reshape(g, x):
    factors = [factor for size in x.shape for factor in _factors(size)]
    factors = g.shuffled(factors) if g.chance(0.3) else factors
    cuts = sorted(g.pick(range(len(factors) + 1)) for _ in range(g.pick(range(4))))
    return x.reshape([dims.product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)])


@move(3, rank=2)
def transpose(g, x):
    return x.transpose(g.shuffled(range(x.ndim)))


@move()
def broadcast(g, x):
    axis = g.pick(range(x.ndim + 1))
    size = g.pick([2, 3, 1, 0, dims.symbol("m")])
    return pk.broadcast_to(pk.expand_dims(x, axis), [*x.shape[:axis], size, *x.shape[axis:]])


@move(3, rank=1)
def sliced(g, x):
    index = list(g.window(x))
    if g.chance(0.3) and g.least(x.shape[axis := g.axis(x)]):
        index[axis] = g.pick([0, -1])
    return x[tuple(index)].copy()


@move(2, rank=1)
def pad(g, x):
    low, high = ([g.pick([0, 0, 1, 3]) for _ in x.shape] for _ in range(2))
    return pad_constant(x, low, high, g.like([], x.dtype))


@move(2, rank=1)
def concatenate(g, x):
    axis = g.axis(x)
    other = g.like([*x.shape[:axis], g.dim(), *x.shape[axis + 1 :]], x.dtype)
    return pk.concatenate(g.shuffled([x, other, x][: g.pick([2, 3])]), axis)


@move(2, rank=1)
def rearrange(g, x):
    axis = g.axis(x)
    matrix_ops = [lambda: pk.tril(x, g.pick([0, 1, -2])), lambda: pk.diagonal(x, g.pick([0, 1, -1]))]
    return g.pick([
        lambda: pk.flip(x, axis), lambda: pk.roll(x, g.pick([1, -2, 9]), axis), lambda: pk.tile(x, [2]),
        lambda: pk.stack([x, x], axis), lambda: pk.repeat_interleave(x, 2, axis), *matrix_ops * (x.ndim > 1),
    ])()  # fmt: skip


def _positions(g, x):
    """Indices, axes and a count of batch axes for a gather; None if an axis may be empty."""
    axes = g.axes(x, 2)
    batch = g.pick(range(axes[0] + 1))
    shape = [*x.shape[:batch], *(g.pick([2, 1, 3, 5, 0]) for _ in range(g.pick(range(3))))]
    limits = [min(g.least(x.shape[axis]), 100) for axis in axes]
    dtype = g.pick(["int64", "int32", "int8"])
    return ([g.new(shape, dtype, range(-n, n)) for n in limits], axes, batch) if all(limits) else None


@move(2, rank=1)
def gather(g, x):
    return gather_axes(x, *found) if (found := _positions(g, x)) else None


@move(2, rank=1)
def slide(g, x):
    axes = g.axes(x, 2)
    if min(g.least(x.shape[axis]) for axis in axes) < 3:
        return None
    steps = [[g.pick([1, 2]) for _ in axes] for _ in range(2)]
    patches = windows(x, axes, [2] * len(axes), *steps)
    if g.chance(0.5) and x.dtype in NUMBERS:
        return fold_windows(patches + 1, axes, [x.shape[axis] for axis in axes], *steps)
    return patches.max(tuple(range(x.ndim, patches.ndim))) if g.chance(0.5) else patches


@move(2, rank=1)
def sized_by_data(g, x):
    axis, nonzero = g.axis(x), x.astype(BOOL)
    return g.pick([
        lambda: x[nonzero], lambda: pk.nonzero(x)[axis], lambda: pk.unique(x),
        lambda: x[: g.new([], "int64", range(-2, 5))].copy(), lambda: x[nonzero.any(tuple(range(1, x.ndim)))],
    ])()  # fmt: skip


# Writes


@move(3, rank=1)
def write(g, x):
    index, before = g.window(x), x.copy()
    kind = g.pick(["window", "overlap", "view", "mask", "in place"])
    if kind == "window":
        x[index] = g.like(g.broadcastable(x[index]), x.dtype)
    elif kind == "overlap":
        x[1:] = x[:-1]
    elif kind == "view":
        view = x[index]
        inner = g.new([], "int64", [0, -1]) if g.chance(0.5) and g.least(view.shape[0]) else g.window(view)
        view[inner] = g.like(view[inner].shape, x.dtype)
    elif kind == "mask":
        x[g.like(x.shape, BOOL)] = g.like([], x.dtype)
    else:
        x[index] += x[index]
    return pk.maximum(x, before) if g.chance(0.3) else x


@move(2, rank=1)
def scatter(g, x):
    if not (found := _positions(g, x)):
        return None
    combine = g.pick(["set", "maximum", "minimum"] + ["add", "add"] * (x.dtype in NUMBERS))
    return scatter_axes(x, g.like(gather_axes(x, *found).shape, x.dtype), *found, combine=combine)


@move(2)
def update_state(g, x):
    if g.depth:
        return None
    shape = g.pick([(3,), (), (4, 5), (70, 80)]) if x.type.symbols or g.chance(0.3) else x.shape
    buffer = g.program.buffer(g.name("b"), np.ones(shape, x.dtype))
    before, index = buffer.copy(), g.window(buffer)
    buffer[index] = g.fitted(pk.maximum(x, buffer.min()), buffer[index])
    return g.pick([buffer.copy(), before, x])


# Reductions and products


@move(3, rank=1)
def reduce(g, x):
    def product(x, axes, keepdim):
        return pk.prod(pk.sign(x) if x.dtype in NUMBERS else x, axes, keepdim)

    function = g.pick([pk.sum, pk.sum, pk.max, pk.min, pk.any, pk.all, pk.count_nonzero, product])
    return small(function(x, g.axes(x), keepdim=g.chance(0.5)))


@move(3, rank=1, takes=NUMBERS)
def centre(g, x):
    return x - small(g.pick([pk.sum, pk.max])(x, g.axes(x, 2), keepdim=True)).astype(x.dtype)


@move(rank=1, takes=NUMBERS)
def cumsum(g, x):
    return small(emit("cumsum", x, axis=g.axis(x), reverse=g.chance(0.5)))


@move(2, rank=1)
def order(g, x):
    axis, descending = g.axis(x), g.chance(0.5)
    of_some = [lambda: g.pick([pk.argmax, pk.argmin])(x, axis), lambda: g.pick(pk.topk(x, 1, axis, descending))]
    return g.pick([
        lambda: pk.sort(x, axis, descending), lambda: pk.argsort(x, axis, descending),
        *of_some * (g.least(x.shape[axis]) > 0),
    ])()  # fmt: skip


@move(3, rank=2, takes=NUMBERS)
def matmul(g, x):
    batch, columns = x.shape[:-2] if g.chance(0.5) else (), g.dim()
    if g.chance(0.4):
        return small(x @ pk.swapaxes(g.like([*batch, columns, x.shape[-1]], x.dtype), -1, -2))
    return small(x @ g.like([*batch, x.shape[-1], columns], x.dtype))


@move(rank=2, takes=NUMBERS)
def attend(g, x):
    batch, length = x.shape[:-2], g.dim()
    scores = small(x @ g.like([*batch, x.shape[-1], length], x.dtype))
    return small((scores - small(scores.max(-1, keepdim=True))) @ g.like([*batch, length, g.dim()], x.dtype))


@move(2, rank=3, takes=FLOATS)
def convolve(g, x):
    channels, space = x.shape[1], x.shape[2:]
    if not isinstance(channels, int) or not channels or not all(map(g.least, space)):
        return None
    groups = g.pick([1, 1, channels, *_factors(channels)])
    filters = groups * g.pick([1, 1, 2, 9])
    weight = g.like([filters, channels // groups, *(g.pick([1, 2]) for _ in space)], x.dtype)
    strides, dilations = ([g.pick([1, 1, 2]) for _ in space] for _ in range(2))
    return small(conv(x, weight, strides, [g.pick([(1, 1), (2, 0)]) for _ in space], dilations, groups))


# Regions and gradients


@move(2)
def branch(g, x):
    predicate, kind = g.like([], BOOL), g.pick(["returns", "writes", "resizes"])
    first, second = g.nested(), g.nested()
    if kind == "writes":
        pk.cond(predicate, lambda: x.__setitem__(..., g.fitted(first(x.copy()), x)), lambda: None)
        return x
    if kind == "resizes":
        return pk.cond(predicate, lambda: small(first(x).astype(x.dtype)).reshape(-1), lambda: x.reshape([x.size]))
    return pk.cond(predicate, lambda: g.fitted(first(x), x), lambda: g.fitted(second(x), x))


@move(2)
def loop(g, x):
    count, grows, lags = g.new([], "int64", range(4)), g.chance(0.2) and x.ndim > 0, g.chance(0.5)
    most, moves = g.pick([3, 2, None]), g.nested()

    def body(step, current, previous):
        new = pk.concatenate([current, x]) if grows else g.fitted(moves(current), current)
        return step + 1, new, current if lags else previous

    _, *results = pk.while_loop(lambda step, *_: step < count, body, [pk.zeros((), "int64"), x, x], most)
    return g.pick(results)


@move(2, rank=1)
def scan(g, x):
    rows, reverse, returns_carry = x[:5], g.chance(0.3), g.chance(0.4)
    first, moves = g.like(x.shape[1:], x.dtype), g.nested()

    def body(carry, row):
        return g.fitted(moves(pk.maximum(carry, row)), carry), pk.minimum(carry, row)

    carry, stacked = pk.scan(body, first, rows, reverse=reverse)
    return carry if returns_carry else stacked


@move(takes=FLOATS)
def recomputed(g, x):
    return g.recompute(g.nested(), x)


@move(3, takes=FLOATS)
def gradient(g, x):
    sources = [each for each in (*g.leaves, *g.tensors) if each.dtype in FLOATS]
    if g.depth or not sources:
        return None
    try:
        return g.rounded(pk.grad(x, [g.pick(sources)], g.like(x.shape, x.dtype))[0])
    except UnsupportedError as error:
        if "max_iterations" not in str(error):
            raise
        return None
