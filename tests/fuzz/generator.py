"""Builds the program of a recipe, and a feed for each of its runs.

Floats hold small whole numbers, so sums are exact in any order and a wrong answer cannot hide in a tolerance.
"""

import math

import numpy as np

import pirkit as pk
from pir import dims, dtypes
from pir.ops import slice_axes
from tests.fuzz.moves import MOVES, NAMES, small
from tests.fuzz.recipes import Chooser

SIZES = [2, 3, 1, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 19, 33, 72]
DTYPES = [dtypes.FLOAT32] * 8 + [dtypes.FLOAT64, dtypes.INT64] + sorted(dtypes.ALL, key=str)
_SYMBOLS = dims.symbol("m"), dims.symbol("n")
_MOST_ELEMENTS = 20_000
_MOST_AXES = 5
_DEEPEST_REGION = 2


class Generator(Chooser):
    """`program` and `feeds` are the result; the rest is for the moves. `recompute` stands for `pk.recompute`."""

    def __init__(self, recipe, recompute=pk.recompute):
        self.recipe, self.recompute = recipe, recompute
        self.runs = [dict(zip(_SYMBOLS, sizes, strict=True)) for sizes in recipe.sizes]
        self.feeds = [{} for _ in self.runs]
        self.tensors, self.leaves, self.depth = [], [], 0
        self.rounded_outputs = set()
        self._bounds = {symbol: max(run[symbol] for run in self.runs) for symbol in _SYMBOLS}
        self._names = 0
        with pk.Program() as self.program:
            for symbol in _SYMBOLS:
                self._input(symbol.name, [symbol], [np.zeros(run[symbol], "float32") for run in self.runs])
            for step in recipe.steps:
                self.choose_from(step.choices)
                if self.chance(0.15) and self.tensors:
                    self.output(self.tensors[-1])
                self._apply(step.move)
            if self.tensors:
                self.output(self.tensors[-1])

    def dtype(self):
        return self.pick(DTYPES)

    def dim(self):
        return self.pick([*SIZES, *SIZES, 0, *_SYMBOLS * 5])

    def shape(self):
        shape = [self.dim() for _ in range(self.pick([1, 2, 2, 2, 3, 3, 3, 4, 4, 0]))]
        while self._most_elements(shape) > _MOST_ELEMENTS // 4:
            shape.pop()
        return shape

    def axis(self, x):
        return self.pick(range(x.ndim))

    def axes(self, x, most=3):
        return tuple(sorted(self.shuffled(range(x.ndim))[: self.pick(range(1, most + 1))]))

    def window(self, x):
        starts, stops = [None, None, 1, 2, -1, -2], [None, None, -1, 4]
        return tuple(slice(self.pick(starts), self.pick(stops), self.pick([1, 1, 1, 2, -1, -2])) for _ in x.shape)

    def least(self, dim):
        """The smallest that `dim` is in any run; 0 if data decides."""
        return min(dims.evaluate(dim, run) for run in self.runs) if _is_known([dim]) else 0

    def new(self, shape, dtype, values=None):
        """An input, a parameter or a constant, whose elements are drawn from `values`."""
        dtype = np.dtype(dtype)
        if not _is_known(shape):
            table = pk.constant(np.array([1, 0, 2] if values is None else values).astype(dtype))
            return table[pk.arange(dims.product(shape)) % table.size].reshape(shape)
        rng = np.random.default_rng([self._names, self.pick(range(256))])
        arrays = [self._data(rng, [dims.evaluate(dim, run) for dim in shape], dtype, values) for run in self.runs]
        is_static = all(isinstance(dim, int) for dim in shape)
        role = self.pick(["input", "input", "input", "parameter", "constant"]) if is_static else "input"
        if role == "constant":
            return pk.constant(arrays[0])
        name = self.name("x")
        tensor = self._input(name, shape, arrays) if role == "input" else self.program.parameter(name, arrays[0])
        self.leaves.append(tensor.copy())
        return tensor.copy()

    def like(self, shape, dtype):
        """A tensor of this type: an earlier one, reshaped if need be, or a new one."""
        earlier = [x for x in self.tensors if x.dtype == dtype and x.size == dims.product(shape)]
        return self.pick(earlier).reshape(shape) if self.chance(0.6) and earlier else self.new(shape, dtype)

    def broadcastable(self, x):
        return [1 if self.chance(0.2) else size for size in x.shape[self.pick([0, 0, 0, 1, x.ndim]) :]]

    def name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def output(self, x):
        self.program.output(name := self.name("y"), x)
        return name

    def rounded(self, x):
        """What a move returns for a result whose last bits depend on the runtime."""
        if not self.recipe.exact:
            return x
        if not self.depth:
            self.rounded_outputs.add(self.output(x))
        return None

    def nested(self):
        """A function for a region: it makes some moves on a tensor, the same ones each time that it is traced."""
        start, self._cursor = self._cursor, self._cursor + 10

        def moves(x):
            outer, self.tensors = (self.tensors, self._cursor), [*self.tensors, x]
            self._cursor, self.depth = start, self.depth + 1
            for _ in range(self.pick([1, 1, 2]) * (self.depth <= _DEEPEST_REGION)):
                self._apply(self.pick(NAMES))
            result, self.depth = self.tensors[-1], self.depth - 1
            self.tensors, self._cursor = outer
            return result

        return moves

    def fitted(self, result, x):
        """The first elements of `result`, filled up with those of `x`, in the type of `x`."""
        flat = small(result.astype(x.dtype)).reshape([result.size])
        if result.size != x.size:
            flat = slice_axes(pk.concatenate([flat, x.reshape([x.size])]), [0], [x.size])
        return flat.reshape(x.shape)

    def _apply(self, name):
        move, rank, takes = MOVES[name]
        fitting = [x for x in self.tensors if x.ndim >= rank and x.dtype in takes]
        x = (self.pick(fitting) if self.chance(0.25) else fitting[-1]) if fitting else None
        if x is None and name != "source":
            return
        result = move(self, None if x is None else x.copy())
        if result is None:
            return
        for symbol in result.type.symbols - self._bounds.keys():
            self._bounds[symbol] = 4 * self._most_elements(x.shape)
        if result.ndim <= _MOST_AXES and self._most_elements(result.shape) <= _MOST_ELEMENTS:
            may_outgrow_its_precision = x is not None and (result.dtype in dtypes.HALVES or result.dtype != x.dtype)
            self.tensors.append(small(result) if may_outgrow_its_precision else result)

    def _most_elements(self, shape):
        bounds = {symbol: self._bounds.get(symbol, 64) for dim in shape for symbol in dims.symbols(dim)}
        return math.prod(max(dims.evaluate(dim, bounds), 1) for dim in shape)

    def _input(self, name, shape, arrays):
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        return self.program.input(name, shape, arrays[0].dtype)

    def _data(self, rng, shape, dtype, values):
        if values is None:
            values = [0, 1] if dtype == dtypes.BOOL else list(range(0 if dtype in dtypes.UNSIGNED else -3, 4))
            if self.recipe.extremes and rng.random() < 0.7:
                ends = [dtypes.lowest(dtype), dtypes.highest(dtype), *[np.nan, -0.0] * (dtype in dtypes.FLOATS)]
                values = values * rng.choice([1, 8]) + ends
        return np.asarray(np.array(values, dtype)[rng.integers(len(values), size=shape)])


def _is_known(shape):
    return all(symbol in _SYMBOLS for dim in shape for symbol in dims.symbols(dim))
