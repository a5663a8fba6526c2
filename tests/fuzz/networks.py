"""Random networks of realistic sizes on real-valued data, each written twice: in pirkit and in PyTorch.

Every tensor has four axes. A layer is a function of a Network and a tensor, in `layers.py`.
"""

import math
import random

import numpy as np
import torch

import pirkit as pk
from pir import dims
from tests.fuzz.layers import CHEAP, LAYERS, NAMES
from tests.fuzz.recipes import Chooser, Recipe, random_step

# On both sides of the lanes of a vector, a panel, a tile, a chunk of a product's depth and a strip of columns.
SIZES = [2, 1, 3, 4, 5, 6, 7, 8, 8, 9, 10, 12, 15, 16, 16, 17, 24, 31, 32, 33, 48, 63, 65, 94, 129, 150, 257, 391, 1031]
STREAMED_ELEMENTS = 3 << 20
_SYMBOLS = dims.symbol("m"), dims.symbol("n")
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 15_000, 150_000


def random_recipe(seed):
    """One in 50 is large enough for its results to be written past the cache, and has only cheap layers."""
    rng = random.Random(f"large {seed}")
    if seed % 50 == 7:
        names, runs = ["huge", *rng.choices(CHEAP, k=2)], 1
    else:
        names, runs = ["source", *rng.choices(NAMES, k=rng.choice([2, 2, 3, 3, 4, 5]))], 2
    steps = tuple(random_step(rng, name) for name in [*names, *["gradients"] * (rng.random() < 0.75)])
    sizes = tuple((rng.choice([1, 2, 3, 5, 8, 13]), rng.choice(SIZES[:-3])) for _ in range(runs))
    return Recipe(steps, sizes, extremes=False, exact=False, variant=seed)


class Network(Chooser):
    """`program`, `feeds` and `reference` are the result; the rest is for the layers."""

    def __init__(self, recipe):
        self.runs = [dict(zip(_SYMBOLS, sizes, strict=True)) for sizes in recipe.sizes]
        self.feeds = [{} for _ in self.runs]
        self.dtype = "float64" if recipe.variant % 10 == 9 else "float32"
        self.has_gradients = any(step.move == "gradients" for step in recipe.steps)
        self.tensors = []
        self._rng = np.random.default_rng(recipe.variant)
        self._leaves, self._formulas, self._outputs, self._gradients = [], [], {}, {}
        self._cotangents = []
        self._most_elements = 2 * _MOST_ELEMENTS
        with pk.Program() as self.program:
            for symbol in _SYMBOLS:
                self._fed([symbol], "float32", np.zeros)
            for step in recipe.steps:
                self.choose_from(step.choices)
                self._apply(step.move)
            for y in () if self.has_gradients else self._ends():
                self._output(y)

    def reference(self, run, dtype):
        """The outputs of one run, by PyTorch in `dtype`."""
        known = {}
        for leaf, arrays in self._leaves:
            tensor = torch.tensor(arrays[run])
            known[id(leaf)] = tensor.to(dtype).requires_grad_() if tensor.is_floating_point() else tensor
        for result, formula, operands in self._formulas:
            known[id(result)] = formula(*(known[id(operand)] for operand in operands))
        outputs = {name: known[id(y)] for name, y in self._outputs.items()}
        if self._gradients:
            loss = sum((known[id(y)] * known[id(cotangent)].detach()).sum() for y, cotangent in self._cotangents)
            sources = [known[id(x)] for x in self._gradients.values()]
            outputs |= zip(self._gradients, torch.autograd.grad(loss, sources, materialize_grads=True), strict=True)
        return {name: y.detach().numpy() for name, y in outputs.items()}

    def both(self, ours, theirs, *operands):
        """Apply a formula to tensors, and note how PyTorch spells it. Without `theirs`, it is spelt the same."""
        result = ours(*operands)
        self._formulas.append((result, theirs or ours, operands))
        return result

    def sizes_of(self, dim):
        return [dims.evaluate(dim, run) for run in self.runs]

    def least(self, dim):
        return min(self.sizes_of(dim))

    def fits(self, shape):
        return max(self.sizes_of(math.prod(shape))) <= self._most_elements

    def size_within(self, rest, options=SIZES):
        """One of `options` that is small enough to stand beside the axes `rest`."""
        return self.pick([size for size in options if self.fits([*rest, size])] or [min(options)])

    def real(self, shape, scale=1.0, fixed=0.5):
        """An input; or, with the probability `fixed`, a parameter, which is worked on ahead of the run."""

        def draw(sizes):
            return self._rng.standard_normal(sizes, self.dtype) * scale

        if self.chance(fixed) and all(isinstance(size, int) for size in shape):
            parameter = self.program.parameter(f"w{len(self._leaves)}", array := draw(tuple(shape)))
            self._leaves.append((parameter, [array] * len(self.runs)))
            return parameter
        return self._fed(shape, self.dtype, draw)

    def narrow(self, shape, dtype, is_fixed=True):
        """Bytes of any value, or small halves. No gradient is asked of them."""

        def draw(sizes):
            numbers = (
                self._rng.standard_normal(sizes) / 32 if dtype == "float16" else self._rng.integers(256, size=sizes)
            )
            return numbers.astype(dtype)

        if not is_fixed:
            return self._fed(shape, dtype, draw)
        parameter = self.program.parameter(f"w{len(self._leaves)}", array := draw(tuple(shape)))
        self._leaves.append((parameter, [array] * len(self.runs)))
        return parameter

    def integers(self, shape, bound):
        bounds = iter(self.sizes_of(bound))
        return self._fed(shape, "int64", lambda sizes: self._rng.integers(next(bounds), size=sizes))

    def is_leaf(self, x):
        return any(x is leaf for leaf, _ in self._leaves)

    def _fed(self, shape, dtype, draw):
        name = f"x{len(self._leaves)}"
        for feed, run in zip(self.feeds, self.runs, strict=True):
            feed[name] = draw(tuple(dims.evaluate(dim, run) for dim in shape)).astype(dtype, copy=False)
        self._leaves.append((self.program.input(name, list(shape), dtype), [feed[name] for feed in self.feeds]))
        return self._leaves[-1][0]

    def _apply(self, move):
        if move in ("source", "huge"):
            shape = self._source_shape() if move == "source" else self._huge_shape()
            self.tensors.append(self.real(shape, fixed=0.05))
        elif self.tensors and move == "gradients":
            self._differentiate()
        elif self.tensors:
            x = self.pick(self.tensors[::-1]) if self.chance(0.2) else self.tensors[-1]
            if (y := LAYERS[move](self, x)) is not None:
                self.tensors.append(y)

    def _source_shape(self):
        m, n = _SYMBOLS
        shape = self.pick([[None] * 4] * 5 + [[m, None, None, None]] * 2 + [[m, None, n, None], [None, None, None, n]])
        shape = [shape[0] if shape[0] is m else self.pick([2, 1, 3, 4, 8]), *shape[1:]]
        free = self.shuffled(axis for axis in range(4) if shape[axis] is None)
        for axis in free:
            rest = max(self.sizes_of(math.prod(4 if size is None else size for size in shape))) // 4
            fewest = _FEWEST_ELEMENTS if axis == free[-1] else 0
            options = [size for size in SIZES if fewest <= rest * size <= _MOST_ELEMENTS]
            shape[axis] = self.pick(options or [fewest // rest + 1])
        return shape

    def _huge_shape(self):
        self._most_elements = 2 * STREAMED_ELEMENTS
        shape = [self.pick([1, 2, 3]), self.pick(SIZES[:-5]), self.pick(SIZES)]
        return self.shuffled([*shape, STREAMED_ELEMENTS // math.prod(shape) + self.pick([1, 2, 3, 16])])

    def _output(self, y):
        name = f"y{len(self._outputs)}"
        self._outputs[name] = y
        self.program.output(name, y)

    def _ends(self):
        """Each tensor that nothing uses, and a few others."""
        used = {id(operand) for _, _, operands in self._formulas for operand in operands}
        return [y for y in self.tensors if id(y) not in used or self.chance(0.1)]

    def _differentiate(self):
        """The loss weighs each end by a tensor of its shape."""
        sources = [leaf for leaf, _ in self._leaves[len(_SYMBOLS) :] if leaf.dtype == self.dtype]
        ends = self._ends()
        self._cotangents = [(y, self.real(y.shape, fixed=0.05)) for y in ends]
        sources = self.shuffled(sources)[: self.pick([2, 2, 3, 3, 4, 6])]
        gradients = pk.grad(sum((y * cotangent).sum() for y, cotangent in self._cotangents), sources)
        for y in ends:
            if self.chance(0.3):
                self._output(y)
        for number, (source, gradient) in enumerate(zip(sources, gradients, strict=True)):
            self._gradients[f"gradient{number}"] = source
            self.program.output(f"gradient{number}", gradient)
