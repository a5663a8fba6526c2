"""Dynamic sizes, read off shapes and computed as int64[1]."""

from __future__ import annotations

import functools
import operator

from pir import Tensor, dims, dtypes
from pir.dims import Atom, Dim, SymDim
from pir.ops import maximum, slice_axes
from pir.ops.movement import reshaped
from pir.types import TensorType
from pirkit.formats.onnx_export.forms import EXTENT, SIZE_FORMULA, node, rewrite, row, size


@row(EXTENT)
def _part_of_shape(x: Tensor, *, axis: int) -> Tensor:
    return node("Shape", x, start=axis, end=axis + 1)


@rewrite(EXTENT)
def _slice_of_shape(x: Tensor, *, axis: int) -> Tensor:
    return slice_axes(node("Shape", x, gives=TensorType(dtypes.INT64, (x.ndim,))), [axis], [1])


@row(SIZE_FORMULA)
def _polynomial(*, dim: SymDim) -> Tensor:
    if dim.atom:
        return _variable(dim.atom)
    terms = [
        functools.reduce(operator.mul, [size(dims.from_atom(atom)) for atom in monomial], size(coefficient))
        for monomial, coefficient in dim.terms.items()
    ]
    return functools.reduce(operator.add, terms)


def _variable(atom: Atom) -> Tensor:
    if atom.kind == "positive_part":
        return maximum(size(atom.operands[0]), 0)
    if atom.kind == "broadcast":  # the largest, unless one is 0
        return size(functools.reduce(dims.dim_max, atom.operands) * dims.dim_min(dims.product(atom.operands), 1))
    top, bottom = atom.operands
    if dims.is_nonnegative(top) and dims.is_nonnegative(bottom - 1):
        return node("Div", size(top), size(bottom))  # truncation is the floor here
    return size(top) // size(bottom)


@row("dim_value")
def _dim_value(*, dim: Dim) -> Tensor:
    return reshaped(size(dim), ())
