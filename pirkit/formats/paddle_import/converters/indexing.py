"""Reading and writing parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dtypes, ops
from pir.ops.stretching import stretched_to, stretched_together
from pir.types import as_axes
from pirkit import ops as rules
from pirkit.formats.paddle_import.converters.creation import stored_values
from pirkit.formats.paddle_import.table import Node, converts, direct
from pirkit.formats.shape_conventions import open_ended
from prim_rules.gathering import gather_elements, put_nd

direct("gather_nd", rules.gather_nd)
direct("index_sample", rules.index_sample)
direct("index_select", rules.index_select, "axis")
direct("scatter", rules.scatter, "overwrite")
direct("scatter_nd_add", rules.scatter_nd_add)
direct("take_along_axis", gather_elements, "axis")
converts("index_add")(lambda node: rules.index_add(node.input(0), node.input(1), node["axis"], node.input(2)))
converts("masked_fill")(lambda node: rules.masked_fill(*stretched_together(node.inputs)))
converts("masked_select")(lambda node: rules.masked_select(*stretched_together(node.inputs)))
converts("nonzero")(lambda node: rules.stack(ops.nonzero(node.input(0)), 1))


def _index(node: Node, first: int, steps: Sequence[int] | None, dropped: Sequence[int]) -> list[Any]:
    """NumPy's index for the starts at operand `first` and the ends after them. A dropped axis takes its start."""
    x = node.input(0)
    axes, dropped = as_axes(node["axes"], x.ndim), as_axes(dropped, x.ndim)
    index: list[Any] = [slice(None)] * x.ndim
    bounds = zip(axes, node.entries(first), node.entries(first + 1), steps or [1] * len(axes), strict=True)
    for axis, start, end, step in bounds:
        index[axis] = start if axis in dropped else open_ended(start, end, step)
    return index


converts("slice")(lambda node: node.input(0)[(*_index(node, 1, None, node["decrease_axis"]), ...)])
converts("strided_slice")(lambda node: node.input(0)[(*_index(node, 1, node.ints(3), []), ...)])


@converts("set_value", "set_value_with_tensor")
def _set_value(node: Node) -> Tensor:
    x, first = node.input(0), 1 if node.op_type == "set_value" else 2
    value = stored_values(node, x.dtype) if node.op_type == "set_value" else node.input(1)
    index = _index(node, first, node.ints(first + 2), node["decrease_axes"])
    for axis in reversed(node["none_axes"]):
        index.insert(axis, None)
    return _written(x, tuple(index), value)


def _written(x: Tensor, index: Any, value: Tensor) -> Tensor:
    return rules.set_value(x, index, stretched_to(value, x[index].shape) if value.type.symbols else value)


@converts("index_put")
def _index_put(node: Node) -> Tensor:
    x, indices, value = node.input(0), node.sequence(1), node.input(2)
    if not node["accumulate"]:
        value = value.reshape(()) if value.size == 1 else value
        if all(index.dtype != dtypes.BOOL for index in indices):
            return _written(x, tuple(stretched_together(indices)), value)
        if not value.type.symbols:
            return rules.set_value(x, indices[0] if len(indices) == 1 else tuple(indices), value)
    positions = [each for index in indices for each in (ops.nonzero(index) if index.dtype == dtypes.BOOL else [index])]
    positions = ops.broadcast_together(*stretched_together(positions))
    shape = (*positions[0].shape, *x.shape[len(positions) :])
    updates = ops.broadcast_to(stretched_to(value, shape), shape)
    return put_nd(x, rules.stack(positions, -1), updates, "add" if node["accumulate"] else "assign")


@converts("gather")
def _gather(node: Node) -> Tensor:
    index = node.input(1)
    is_column = index.ndim == 2 and index.shape[1] == 1
    return rules.gather(node.input(0), index[:, 0] if is_column else index, *node.ints(2))


@converts("put_along_axis")
def _put_along_axis(node: Node) -> Tensor:
    reduce = "mul" if node["reduce"] == "multiply" else node["reduce"]
    x, indices, values = node.inputs
    return rules.put_along_axis(x, indices, values, node["axis"], reduce, node["include_self"], broadcast=False)


@converts("embedding")
def _embedding(node: Node) -> Tensor:
    return rules.embedding(node.input(0), node.input(1), None if node["padding_idx"] == -1 else node["padding_idx"])
