"""Tensor arrays, the lists that loops fill. One is held as its elements stacked, so they share a shape."""

from __future__ import annotations

from pir import Tensor, dims, ops
from pir.types import as_axis
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts
from pirkit.formats.static_values import tensor_of

converts("array_length")(lambda node: tensor_of(node.input(0).shape[:1]))
converts("array_read", "slice_array_dense")(lambda node: node.input(0)[node.entries(1)[0], ...])


@converts("create_array")
def _create(node: Node) -> Tensor:
    (declared,) = node.op.declared
    return ops.zeros([0, *(max(size, 0) for size in declared.shape)], declared.dtype("the tensor array"))


@converts("array_write")
def _write(node: Node) -> Tensor:
    """A write past the end lengthens the array."""
    array, x, (place,) = node.input(0), node.input(1), node.dims(2)
    length = array.shape[0]
    if length != 0:
        for have, new in zip(array.shape[1:], x.shape, strict=True):
            ops.assume(length * (have - new), "==", 0, "the elements of a tensor array must have one shape")
    array = array.astype(x.dtype).reshape([length, *x.shape])  # while it is empty, it does not know that shape
    if place == length:
        return ops.concatenate([array, x[None]])
    room = ops.zeros([dims.dim_max(place + 1 - length, 0), *x.shape], x.dtype)
    return rules.set_value(ops.concatenate([array, room]), place, x)


@converts("array_to_tensor")
def _joined(node: Node) -> Tensor:
    array = node.input(0)
    axis = as_axis(node["axis"], array.ndim if node["use_stack"] else array.ndim - 1)
    stacked = ops.moveaxis(array, 0, axis)
    return stacked if node["use_stack"] else rules.flatten(stacked, axis, axis + 1)
