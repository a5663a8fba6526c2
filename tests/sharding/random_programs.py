"""Random well-typed programs, each a function of its seed."""

import math
import operator

import numpy as np

import pirkit as pk
from pir import dims
from pir.ops import fold_windows, gather_axes, pad_constant, scatter_axes, windows
from pir.ops.linear import conv
from pir.tensor import emit

SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 16, 19, 33, 72]
MOST_ELEMENTS = 20_000


class Generator:
    """Builds a program move by move. Values are small whole numbers, so that every path is exact."""

    def __init__(self, seed, moves=10):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(["float32", "float32", "float64"])
        self.sizes = {dims.symbol(name): self.pick([0, *SIZES, *SIZES]) for name in "mn"}
        self.feed, self.tensors = {symbol.name: np.zeros(size) for symbol, size in self.sizes.items()}, []
        with pk.Program(seed=seed) as self.program:
            for symbol in self.sizes:
                self.program.input(symbol.name, [symbol], "float64")
            self.tensors.append(self.fresh([self.dim() for _ in range(self.rng.integers(1, 5))]))
            for _ in range(moves):
                x = self.tensors[-1] if self.rng.random() < 0.7 else self.pick(self.tensors)
                result = self.pick(MOVES)(self, x)
                if result is not None and math.prod(self.concrete(result.shape)) <= MOST_ELEMENTS:
                    self.tensors.append(result)
            for number, tensor in enumerate(self.tensors[1:], 1):
                if number == len(self.tensors) - 1 or self.rng.random() < 0.15:
                    self.program.output(f"y{number}", tensor)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def dim(self):
        return self.pick(list(self.sizes)) if self.rng.random() < 0.25 else self.pick(SIZES)

    def concrete(self, shape):
        return [dims.evaluate(dim, self.sizes) for dim in shape]

    def fresh(self, shape, data=None):
        """A new input, or a parameter if its shape allows."""
        data = self.rng.integers(-3, 4, self.concrete(shape)).astype(self.dtype) if data is None else data
        name = f"x{len(self.program.entry.arguments)}"
        if all(isinstance(dim, int) for dim in shape) and self.rng.random() < 0.3:
            return self.program.parameter(name, data)
        self.feed[name] = np.asarray(data)
        return self.program.input(name, shape, self.feed[name].dtype)

    def like(self, shape):
        """A tensor of this shape: an earlier one, reshaped if need be, or a new one."""
        earlier = [tensor for tensor in self.tensors if tensor.size == dims.product(shape)]
        return self.pick(earlier).reshape(shape) if earlier and self.rng.random() < 0.7 else self.fresh(shape)

    def axes(self, x, most=3):
        count = self.rng.integers(1, min(x.ndim, most) + 1)
        return tuple(sorted(self.rng.choice(x.ndim, count, replace=False).tolist()))

    def index(self, x):
        ends = [None, None, 1, 2, -1]
        return tuple(
            slice(self.pick(ends), self.pick(ends[:2] + [-1, 4]), self.pick([1, 1, 1, 2, -1])) for _ in x.shape
        )

    def positions(self, x):
        """Axes, indices and a count of batch axes for a gather; None if an axis is empty."""
        axes = self.axes(x, 2)
        batch = int(self.rng.integers(axes[0] + 1))
        shape = [*x.shape[:batch], *(self.pick(SIZES[:8]) for _ in range(self.rng.integers(3)))]
        limits = self.concrete([x.shape[axis] for axis in axes])
        if 0 not in limits:
            return [self.fresh(shape, self.rng.integers(-n, n, self.concrete(shape))) for n in limits], axes, batch
        return None


MOVES = []


def move(weight=1, rank=0):
    def register(function):
        MOVES.extend([lambda g, x: function(g, x) if x.ndim >= rank else None] * weight)

    return register


def small(x):
    return pk.minimum(pk.maximum(x, -50), 50)


@move(2)
def unary(g, x):
    return g.pick([lambda: -x, lambda: abs(x), lambda: x + 1, lambda: pk.floor(x * 0.5), lambda: small(x * x)])()


@move(5)
def binary(g, x):
    other = g.like([1 if g.rng.random() < 0.25 else size for size in x.shape])
    return g.pick([pk.add, pk.subtract, pk.maximum, lambda a, b: pk.where(a < b, a, b + 1)])(x, other)


@move(3)
def reshape(g, x):
    factors = [factor for size in x.shape for factor in _factors(size)]
    if g.rng.random() < 0.3:
        factors = [factors[i] for i in g.rng.permutation(len(factors))]
    cuts = sorted(g.rng.integers(0, len(factors) + 1, g.rng.integers(4)).tolist())
    return x.reshape([dims.product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)])


def _factors(size):
    divisor = next((d for d in (2, 3) if isinstance(size, int) and size > d and size % d == 0), None)
    return [divisor, *_factors(size // divisor)] if divisor else [size]


@move(3, rank=2)
def transpose(g, x):
    return x.transpose(g.rng.permutation(x.ndim).tolist())


@move(2, rank=1)
def sliced(g, x):
    return x[g.index(x)].copy()


@move(2, rank=1)
def pad(g, x):
    return pad_constant(x, *([g.pick([0, 0, 1, 3]) for _ in x.shape] for _ in range(2)), 7)


@move(2, rank=1)
def reduce(g, x):
    axes = g.axes(x)
    return small(g.pick([pk.sum, pk.max, pk.min])(x, axes, keepdim=bool(g.rng.integers(2))))


@move(3, rank=1)
def centre(g, x):
    return x - small(g.pick([pk.sum, pk.max])(x, g.axes(x, g.pick([1, 1, 2])), keepdim=True))


@move(rank=1)
def cumsum(g, x):
    return emit("cumsum", x, axis=g.axes(x, 1)[0], reverse=bool(g.rng.integers(2)))


@move(rank=1)
def concatenate(g, x):
    (axis,) = g.axes(x, 1)
    return pk.concatenate([x, g.like([*x.shape[:axis], g.dim(), *x.shape[axis + 1 :]]), -x][: g.pick([2, 3])], axis)


@move(2, rank=1)
def write(g, x):
    target, index = x.copy(), g.index(x)
    target[index] = g.like(x[index].shape) if g.rng.random() < 0.7 else x[index] + 1
    return target


@move(2, rank=1)
def gather(g, x):
    return gather_axes(x, *found) if (found := g.positions(x)) else None


@move(rank=1)
def scatter(g, x):
    if not (found := g.positions(x)):
        return None
    updates = g.like(gather_axes(x, *found).shape)
    return scatter_axes(x, updates, *found, combine=g.pick(["set", "add", "maximum"]))


@move(2, rank=1)
def slide(g, x):
    axes = g.axes(x, 2)
    steps = [[g.pick([1, 2]) for _ in axes] for _ in range(2)]
    if min(g.concrete([x.shape[axis] for axis in axes])) < 3:
        return None
    patches = windows(x, axes, [2] * len(axes), *steps)
    if g.rng.random() < 0.5:
        return g.pick([patches, patches.max(tuple(range(x.ndim, patches.ndim)))])
    return fold_windows(patches + 1, axes, [x.shape[axis] for axis in axes], *steps)


@move(3, rank=2)
def matmul(g, x):
    batch = x.shape[:-2] if g.rng.random() < 0.5 else ()
    columns = g.dim()
    flipped = g.rng.random() < 0.4
    y = g.like([*batch, columns, x.shape[-1]]) if flipped else g.like([*batch, x.shape[-1], columns])
    return small(x @ (pk.swapaxes(y, -1, -2) if flipped else y))


@move(rank=2)
def sandwich(g, x):
    batch, length = x.shape[:-2], g.dim()
    scores = small(x @ g.like([*batch, x.shape[-1], length]))
    return small((scores - small(scores.max(-1, keepdim=True))) @ g.like([*batch, length, g.dim()]))


@move(2, rank=3)
def convolve(g, x):
    channels, space = x.shape[1], range(x.ndim - 2)
    if not isinstance(channels, int) or not channels or 0 in g.concrete(x.shape[2:]):
        return None
    groups = g.pick([1, 1, channels, *_factors(channels)])
    weight = g.like([groups * g.pick([1, 1, 2, 9]), channels // groups, *(g.pick([1, 2]) for _ in space)])
    steps = [[g.pick([1, 1, 2]) for _ in space] for _ in range(2)]
    return small(conv(x, weight, steps[0], [g.pick([(1, 1), (2, 0)]) for _ in space], steps[1], groups))


@move()
def numbered(g, x):
    return small(x + emit("iota", size=x.size).reshape(x.shape).astype(g.dtype))


@move()
def branch(g, x):
    other = g.like(x.shape)
    return pk.cond(other.sum() > 0, lambda: g.pick([x, x + other]), lambda: x * 2)


@move(rank=1)
def loop(g, x):
    index = g.index(x)

    def body(step, carried, previous):
        old = carried.copy()
        carried[index] = previous[index] + step.astype(g.dtype)
        return step + 1, carried, old if keeps_old else previous

    keeps_old = g.rng.random() < 0.5
    _, last, before = pk.while_loop(lambda step, *_: step < 3, body, [pk.zeros((), "int64"), x, x])
    return last + before


@move(rank=1)
def masked(g, x):
    (axis,) = g.axes(x, 1)
    places = emit("iota", size=x.shape[axis]).reshape([x.shape[axis]] + [1] * (x.ndim - 1 - axis))
    shape = [*x.shape[:axis], *[1] * (x.ndim - axis)]
    bounds = g.fresh(shape, g.rng.choice([-(2**63), -1, 0, 2, 9, 17, 2**32, 2**63 - 1], g.concrete(shape)))
    return pk.where(g.pick([operator.eq, operator.ne, operator.lt, operator.ge])(places, bounds), x, 1)
