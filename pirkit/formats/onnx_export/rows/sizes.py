"""Dynamic sizes, read off shapes and computed as int64[1], and the other small jobs at the edges of graphs."""

from __future__ import annotations

import functools
import operator

from pir import Tensor, dims, dtypes
from pir.dims import Atom, Dim, SymDim
from pir.ops import constant, maximum, slice_axes, take
from pir.ops.movement import reshaped
from pir.types import TensorType
from pirkit.formats.onnx_export.forms import (
    COPY,
    EXTENT,
    LOOP_ITEM,
    LOOP_STACK,
    NARROWING,
    SIZE_FORMULA,
    is_static,
    node,
    rewrite,
    row,
    size,
    sizes,
    target,
)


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
    top, bottom = atom.operands
    if dims.is_nonnegative(top) and dims.is_nonnegative(bottom - 1):
        return node("Div", size(top), size(bottom))  # truncation is the floor here
    return size(top) // size(bottom)


@row("dim_value")
def _dim_value(*, dim: Dim) -> Tensor:
    return reshaped(size(dim), ())


@row(NARROWING)
def _narrowed(x: Tensor) -> Tensor:
    return node("Cast", x, to=x.dtype)


@row(COPY)
def _identity(x: Tensor) -> Tensor:
    return node("Identity", x)


rewrite(COPY)(lambda x: node("Concat", x, axis=0) if x.ndim else None)
rewrite(COPY)(lambda x: node("Transpose", x, perm=tuple(range(x.ndim)) or None))
rewrite(COPY)(lambda x: node("Reshape", x, sizes([0] * x.ndim)))
rewrite(COPY)(lambda x: node("Mul", x, constant(1, x.dtype)))
rewrite(COPY)(lambda x: node("Add", x, constant(-0.0, x.dtype)))
rewrite(COPY)(lambda x: node("Sub", x, constant(0, x.dtype)))
rewrite(COPY)(lambda x: node("Max", x, x))
rewrite(COPY)(lambda x: node("And", x, x))


@row(LOOP_ITEM)
def _item(x: Tensor, step: Tensor, *, reverse: bool) -> Tensor:
    return take(x, -1 - step if reverse else step, 0)


@row(LOOP_STACK)
def _stack(y: Tensor, *, reverse: bool) -> Tensor:
    if not is_static(y.shape[1:]) and target().opset >= 14 and target().has("Reshape"):
        y = node("Reshape", y, sizes(y.shape), allowzero=1)  # a loop that never ran cannot know the other sizes
    if not reverse:
        return y
    return slice_axes(y, [y.shape[0] - 1, *[0] * (y.ndim - 1)], y.shape, [-1, *[1] * (y.ndim - 1)])
