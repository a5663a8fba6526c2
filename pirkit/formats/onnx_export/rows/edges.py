"""The small jobs at the edges of graphs: an output's own node and dtype, and a loop's inputs and outputs."""

from __future__ import annotations

from pir import Tensor
from pir.ops import constant, slice_axes, take
from pirkit.formats.onnx_export.forms import (
    COPY,
    LOOP_ITEM,
    LOOP_STACK,
    NARROWING,
    is_static,
    node,
    rewrite,
    row,
    sizes,
    target,
)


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
