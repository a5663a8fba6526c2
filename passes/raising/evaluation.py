"""Running terms on NumPy, at small sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from passes.raising.canonical import GRADIENT_MARKS, VIEWS
from passes.raising.terms import Term
from pir import dims, dtypes
from pir.dims import SymDim
from pir.dtypes import Array
from pir.interpreter import evaluate_primitive
from pir.primitive import PRIMITIVE_TABLE

SMALL_SIZES = (3, 5, 6, 7, 2, 4)
_LARGEST_KEPT = 8


class Evaluation:
    """Terms at sizes of its own choice. A long axis that no op rearranges is made short."""

    def __init__(self, terms: Sequence[Term], leaves: Collection[Term], sizes: Mapping[SymDim, int]) -> None:
        self._leaves, self._sizes = leaves, dict(sizes)
        pinned = {size for term in terms if term not in leaves for size in _rearranged(term)}
        long = {size for term in terms for size in term.type.shape if isinstance(size, int) and size > _LARGEST_KEPT}
        self._short = dict(zip(sorted(long - pinned), itertools.cycle(SMALL_SIZES[::-1]), strict=False))

    def shape(self, term: Term) -> tuple[int, ...]:
        return tuple(
            self._short.get(n, n) if isinstance(n, int) else dims.evaluate(n, self._sizes) for n in term.type.shape
        )

    def run(self, terms: Sequence[Term], arrays: dict[Term, Array]) -> Array:
        """Add what `arrays` lacks, and give the last."""
        with np.errstate(all="ignore"):
            for term in terms:
                if term not in arrays:
                    arrays[term] = self._result(term, [arrays[x] for x in term.operands])
        return arrays[terms[-1]]

    def primitive(self, term: Term, operands: Sequence[Array]) -> Array:
        """What the term's op gives, in the dtype of these operands."""
        shape = self.shape(term)
        if term.name == "reshape":
            return operands[0].reshape(shape)
        if term.name in ("broadcast", "stretch", "assert_range", *GRADIENT_MARKS):
            return np.broadcast_to(operands[0], shape)
        assert term.op is not None
        return _cropped(evaluate_primitive(term.op, operands, self._sizes)[0], shape)

    def _result(self, term: Term, operands: Sequence[Array]) -> Array:
        if term.data:
            return np.broadcast_to(_cropped(term.data(), self.shape(term)), self.shape(term))
        result = self.primitive(term, operands)
        if term.name == "reduce_sum" and result.dtype in dtypes.FLOATS:  # so that a mean stays one
            lengths = (term.operands[0].type.shape[axis] for axis in term.attributes["axes"])
            result = result * math.prod(n / self._short[n] for n in lengths if isinstance(n, int) and n in self._short)
        return np.asarray(result, term.type.dtype)


def _cropped(array: Array, shape: Sequence[int]) -> Array:
    return np.asarray(array[tuple(map(slice, shape[len(shape) - array.ndim :]))])


def _rearranged(term: Term) -> list[object]:
    """The sizes that the op's meaning depends on."""
    shapes = [term.type.shape, *(x.type.shape for x in term.operands)]
    if term.name in ("reshape", "slice", "concat"):
        if term.name != "reshape":
            return [size for sizes in zip(*shapes, strict=True) if len(set(sizes)) > 1 for size in sizes]
        return [size for shape in shapes for size in shape if shapes[0].count(size) != shapes[1].count(size)]
    is_uniform = term.name in VIEWS or term.name.startswith("reduce_") or term.name in ("matmul", "iota", "custom_vjp")
    if is_uniform or term.data or PRIMITIVE_TABLE[term.name].scalar:
        return []
    return [size for shape in shapes for size in shape]
