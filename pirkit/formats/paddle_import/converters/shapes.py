"""Ops that rearrange elements, and lists of tensors."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, ops
from pir.ops.stretching import stretched_to
from pir.types import as_axis
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts, direct
from pirkit.formats.shape_conventions import reshape_to, squeeze_all

converts("builtin.combine")(lambda node: [node.input(position) for position in range(len(node.items))])
converts("builtin.split")(lambda node: tuple(node.sequence(0)))
converts("builtin.slice")(lambda node: node.sequence(0)[node["index"]])

direct("flatten", rules.flatten, "start_axis", "stop_axis")
direct("flip", rules.flip, "axis")
direct("transpose", ops.transpose, axes="perm")
direct("repeat_interleave", rules.repeat_interleave, "repeats", "axis")
direct("repeat_interleave_with_tensor_index", rules.repeat_interleave, "axis")
converts("reshape")(lambda node: reshape_to(node.input(0), node.entries(1)))
converts("unsqueeze")(lambda node: rules.unsqueeze(node.input(0), node.ints(1)))
converts("concat")(lambda node: ops.concatenate(node.sequence(0), *node.ints(1)))
converts("stack")(lambda node: rules.stack(node.sequence(0), node["axis"]))
converts("split")(lambda node: list(rules.split(node.input(0), node.dims(1), *node.ints(2))))
converts("tile")(lambda node: rules.tile(node.input(0), node.dims(1)))
converts("roll")(lambda node: rules.roll(node.input(0), node.dims(1), node["axis"] or None))
converts("expand")(lambda node: _expanded(node.input(0), node.dims(1)))


@converts("squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node.input(0), node.ints(1)
    for size in (x.shape[as_axis(axis, x.ndim)] for axis in axes if x.ndim):
        if isinstance(size, dims.SymDim):  # Paddle keeps an axis of another size
            ops.assume(size, "==", 1, f"squeeze: the dynamic size {size} is taken to be 1")
    return rules.squeeze(x, axes) if axes else squeeze_all(x)


@converts("split_with_num")
def _split_evenly(node: Node) -> list[Tensor]:
    if node["num"] != node.op.declared[0].length:
        raise node.invalid(f"it asks for {node['num']} parts, but gives {node.op.declared[0].length}")
    return list(rules.split(node.input(0), node["num"], *node.ints(1)))


@converts("unbind", "unstack")
def _unbind(node: Node) -> list[Tensor]:
    x = node.input(0)
    axis = as_axis(node["axis"], x.ndim)
    shape = (*x.shape[:axis], node.op.declared[0].length, *x.shape[axis + 1 :])
    return list(rules.unbind(ops.with_shape(x, shape, f"{node.op_type}: x"), axis))


@converts("expand_as")
def _expand_as(node: Node) -> Tensor:
    other = node.optional(1)
    return _expanded(node.input(0), node["target_shape"] if other is None else other.shape)


def _expanded(x: Tensor, shape: Any) -> Tensor:
    return rules.expand(stretched_to(x, [None if size == -1 else size for size in shape]), shape)


@converts("pad")
def _pad(node: Node) -> Tensor:
    value = node["pad_value"] if node.optional(1) is None else node.scalar(1)
    return rules.pad(node.input(0), node["paddings"], value=ops.constant(value, node.input(0).dtype))


@converts("pad3d")
def _pad3d(node: Node) -> Tensor:
    x = node.input(0)
    return rules.pad(x, node.dims(1), node["mode"], ops.constant(node["pad_value"], x.dtype), node["data_format"])


@converts("crop")
def _crop(node: Node) -> Tensor:
    x, starts = node.input(0), node.dims(2)
    axes = zip(x.shape, starts, node.dims(1), strict=True)
    return ops.slice_axes(x, starts, [have - start if size == -1 else size for have, start, size in axes])
