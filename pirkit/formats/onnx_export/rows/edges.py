"""The small jobs at the edges of graphs: outputs, checks, the random key, and what a loop takes and gives."""

from __future__ import annotations

from pir import Tensor, dtypes
from pir.dims import Dim
from pir.ops import constant, slice_axes, take, where
from pir.types import TensorType
from pirkit.formats.onnx_export.forms import (
    ASSERTION,
    COPY,
    FRESH_KEY,
    GATE,
    LOOP_ITEM,
    LOOP_STACK,
    NARROWING,
    is_static,
    node,
    rewrite,
    row,
    size,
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


# ONNX has no assertion. Each of these gives [1] if `violation` is 0, and is an error by the standard if it is more.
row(ASSERTION)(lambda *, violation: node("Gather", constant([1]), size(violation)))


@rewrite(ASSERTION)
def _reshape_or_fail(*, violation: Dim) -> Tensor:
    return node("Reshape", constant([1]), size(violation + 1))


@row(GATE)
def _times_one(x: Tensor, one: Tensor) -> Tensor:
    factor = (one if x.ndim else one.reshape(())).astype(x.dtype)
    return x & factor if x.dtype == dtypes.BOOL else x * factor


rewrite(GATE)(lambda x, one: node("Expand", x, one) if x.ndim else None)
rewrite(GATE)(lambda x, one: node("Reshape", x, (one - 1) * constant([1] * x.ndim)) if x.ndim else None)
rewrite(GATE)(lambda x, one: node("Tile", x, one * constant([1] * x.ndim)) if x.ndim else None)


@row(FRESH_KEY)
def _fed_or_drawn(fed: Tensor, *, unfed: int) -> Tensor:
    def drawn(bits: int) -> Tensor:
        number, bound = TensorType(dtypes.FLOAT32, (1,)), 2.0**bits
        if target().has("RandomUniform"):
            return node("RandomUniform", shape=(1,), high=bound, gives=number).astype(fed.dtype)
        return node("RandomUniformLike", constant([0.0]), high=bound, gives=number).astype(fed.dtype)

    # A float32 has 24 random bits.
    return where(fed == constant(unfed, fed.dtype), (drawn(24) + drawn(48)).reshape(()), fed)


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
