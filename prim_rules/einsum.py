"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError, ShapeError
from pir.ops import arange, gather_axes, with_shape
from pir.ops.movement import reshaped, transposed
from pir.ops.operands import may_equal, promoted, simplest
from prim_rules.precision import computed_in

__all__ = ["einsum"]

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_MOST_OPERANDS = 64  # as in NumPy; choosing the order of the products takes their fourth power in time
_SYMBOLIC_SIZE = 64  # a guess, which only orders the products


class _Factor(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def size(self, labels: Sequence[str]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return transposed(self.tensor, [self.labels.index(label) for label in labels])


def _labels(term: str, ndim: int | None, widest: int = 0) -> list[str]:
    """The axes of an ellipsis are labelled from the right, so that they line up as in broadcasting."""
    match = _TERM.fullmatch(term)
    if not match:
        raise ArgumentError(f"einsum: a term must be letters and at most one '...', but is {term!r}")
    before, ellipsis, after = match.groups()
    hidden = (widest if ellipsis else 0) if ndim is None else ndim - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ShapeError(f"einsum: the term {term!r} does not fit an operand of rank {ndim}")
    return [*before, *(f"...{place}" for place in range(-hidden, 0)), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    if not isinstance(equation, str):
        raise ArgumentError(f"einsum: the equation must be a string, but is {equation!r}")
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ArgumentError(f"einsum: {equation!r} takes {len(terms)} operands, but got {len(operands)}")
    inputs = [_labels(term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    counts = Counter(itertools.chain(*inputs))
    letters = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output = _labels(right if arrow else "..." + "".join(letters), None, sum(not label.isalpha() for label in counts))
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"einsum: the result of {equation!r} must name distinct letters of the operands")
    return inputs, output


def operand_labels(equation: str, operands: Sequence[Tensor]) -> list[list[str]]:
    """A label for each axis of each operand."""
    return _parse(equation, operands)[0]


def _diagonals(x: Tensor, labels: list[str]) -> _Factor:
    """One axis for each label."""
    for label in dict.fromkeys(labels):
        axes = [axis for axis, each in enumerate(labels) if each == label]
        if len(axes) > 1:
            size = simplest([x.shape[axis] for axis in axes])
            shape = [size if axis in axes else other for axis, other in enumerate(x.shape)]
            x = gather_axes(
                with_shape(x, shape, f"einsum: for {label!r}, an operand"), [arange(size)] * len(axes), axes
            )
            labels = [each for axis, each in enumerate(labels) if axis not in axes[1:]]
    return _Factor(x, labels)


def _label_sizes(factors: Sequence[_Factor]) -> dict[str, Dim]:
    found: dict[str, list[Dim]] = {}
    for factor in factors:
        for label, size in zip(factor.labels, factor.tensor.shape, strict=True):
            found.setdefault(label, []).extend([] if size == 1 else [size])
    sizes = {label: simplest(candidates or [1]) for label, candidates in found.items()}
    for label, candidates in found.items():
        if not all(may_equal(size, sizes[label]) for size in candidates):
            raise ShapeError(f"einsum: the sizes of {label!r} must agree or be 1, but are {candidates}")
    return sizes


def _fitted(factor: _Factor, sizes: dict[str, Dim]) -> _Factor:
    """Without the axes of size 1 that broadcast, and with the others of the agreed size."""
    labels = [label for label in factor.labels if factor.size([label]) != [1] or sizes[label] == 1]
    x = with_shape(
        reshaped(factor.tensor, factor.size(labels)), [sizes[label] for label in labels], "einsum: an operand"
    )
    return _Factor(x, labels)


def _summed(factor: _Factor, needed: set[str]) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in needed]
    return _Factor(factor.tensor.sum(axes, factor.tensor.dtype), [label for label in factor.labels if label in needed])


def _product(x: _Factor, y: _Factor, needed: set[str]) -> _Factor:
    x, y = _summed(x, needed | set(y.labels)), _summed(y, needed | set(x.labels))
    batch = [label for label in x.labels if label in y.labels and label in needed]
    inner = [label for label in x.labels if label not in needed]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    depth = dims.product(x.size(inner))
    left = reshaped(x.arranged(batch + rows + inner), [*x.size(batch), dims.product(x.size(rows)), depth])
    right = reshaped(y.arranged(batch + inner + columns), [*x.size(batch), depth, dims.product(y.size(columns))])
    result = left @ right if inner else left * right
    return _Factor(reshaped(result, x.size(batch + rows) + y.size(columns)), batch + rows + columns)


def _contracted(factors: list[_Factor], output: list[str], sizes: dict[str, Dim]) -> Tensor:
    """Multiply, each time, the two factors that give the smallest product."""

    def needed_beside(pair: tuple[int, ...]) -> set[str]:
        return set(output).union(*(factor.labels for place, factor in enumerate(factors) if place not in pair))

    def product_size(pair: tuple[int, ...]) -> int:
        kept = (sizes[label] for label in needed_beside(pair) & {*factors[pair[0]].labels, *factors[pair[1]].labels})
        return math.prod(size if isinstance(size, int) else _SYMBOLIC_SIZE for size in kept)

    while len(factors) > 1:
        first, second = min(itertools.combinations(range(len(factors)), 2), key=product_size)
        factors[first] = _product(factors[first], factors[second], needed_beside((first, second)))
        del factors[second]
    return _summed(factors[0], set(output)).arranged(output)


@register_composite("einsum")
def einsum(equation: str, *operands: Tensor) -> Tensor:
    """NumPy's einsum: multiply the operands along the axes that share a letter, and sum over those left out."""
    if len(operands) > _MOST_OPERANDS:
        raise ArgumentError(f"einsum takes at most {_MOST_OPERANDS} operands, but has {len(operands)}")
    inputs, output = _parse(equation, operands)
    tensors = promoted(*operands)
    dtype = tensors[0].dtype
    wide = dtypes.INT64 if dtype == dtypes.BOOL else computed_in(dtype)
    factors = [_diagonals(x.astype(wide), labels) for x, labels in zip(tensors, inputs, strict=True)]
    sizes = _label_sizes(factors)
    return _contracted([_fitted(factor, sizes) for factor in factors], output, sizes).astype(dtype)
