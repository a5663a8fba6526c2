"""Ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims
from pir.dims import Dim, SymDim
from pir.ops import (
    broadcast_to,
    concatenate,
    expand_dims,
    maximum,
    pad_constant,
    read_dim,
    transpose,
    where,
)
from pir.ops.operands import require_broadcast
from pir.ops.stretching import joint_size, stretched_to
from pir.types import as_axes, as_axis, shape_text
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.shape_conventions import TO_THE_END, open_ended, reshape_to, squeeze_all
from prim_rules.diagonals import tril, triu
from prim_rules.padding import pad
from prim_rules.shapes import split, squeeze, tile, unsqueeze

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}

converts("Transpose")(lambda node: transpose(node.input(0), node["perm"]))
converts("Concat")(lambda node: concatenate(node.inputs, node["axis"]))


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    return reshape_to(node.input(0), node.entries(1), zero_copies=not node["allowzero"])


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node.input(0), node["axis"]
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return x.reshape([dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node.input(0), node["axes"] or node.ints(1)
    if not axes:
        return squeeze_all(x)
    for axis in as_axes(axes, x.ndim):
        if isinstance(x.shape[axis], int) and x.shape[axis] != 1:
            raise node.invalid(f"axis {axis} of {x.type} does not have size 1")
    return squeeze(x, axes)


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, axes = node.input(0), node["axes"] if node.opset < 13 else node.ints(1)
    return unsqueeze(x, sorted(as_axes(axes, x.ndim + len(axes))))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    x, wanted = node.input(0), node.entries(1)
    x = expand_dims(x, range(max(len(wanted) - x.ndim, 0)))
    wanted = [1] * (x.ndim - len(wanted)) + wanted
    shape = []
    for axis, (have, want) in enumerate(zip(x.shape, wanted, strict=True)):
        size = read_dim(where(want == 1, have, want)) if isinstance(want, Tensor) else want
        shape.append(size if isinstance(want, Tensor) and isinstance(have, SymDim) else joint_size([have, size]))
        require_broadcast(size, shape[-1], f"Expand: axis {axis} of {x.type} does not broadcast to the shape")
    return broadcast_to(stretched_to(x, shape), shape)


@converts("Tile")
def _tile(node: Node) -> Tensor:
    x, repeats = node.input(0), node.dims(1)
    if len(repeats) != x.ndim:
        raise node.invalid(f"each axis of {x.type} needs one count, but they are {shape_text(repeats)}")
    return tile(x, repeats)


@converts("Split")
def _split(node: Node) -> list[Tensor]:
    x, count = node.input(0), node.output_count
    axis = as_axis(node["axis"], x.ndim)
    sizes = node["split"] or node.dims(1)
    if node["num_outputs"] not in (None, count) or (sizes and len(sizes) != count):
        raise node.invalid(f"it has {count} outputs, but asks for {node['num_outputs'] or len(sizes)} parts")
    if not sizes and node.opset >= 18:
        part = dims.ceil_divide(x.shape[axis], count)
        sizes = [part] * (count - 1) + [x.shape[axis] - part * (count - 1)]
    if sizes and -1 in sizes:  # `split` would take it for the rest
        raise node.invalid(f"no part may have a negative size, but the sizes are {list(sizes)}")
    return split(x, sizes or count, axis)


@converts("Slice")
def _slice_by_attributes(node: Node) -> Tensor:
    return _sliced(node.input(0), node["starts"], node["ends"], node["axes"], None)


@converts("Slice", since=10)
def _slice(node: Node) -> Tensor:
    return _sliced(node.input(0), node.entries(1), node.entries(2), node.ints(3), node.ints(4))


def _sliced(x: Tensor, starts: Any, ends: Any, axes: Any, steps: Any) -> Tensor:
    index = [slice(None)] * x.ndim
    axes = as_axes(axes or range(len(starts)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        index[axis] = open_ended(_backward_start(start, x.shape[axis]) if step < 0 else start, end, step)
    return x[tuple(index)]


def _backward_start(start: Dim | Tensor, size: Dim) -> Dim | Tensor:
    """From before the first element, ONNX still takes that one, where Python takes nothing."""
    if isinstance(start, Tensor):
        return maximum(start, -size)
    if isinstance(start, SymDim):
        return start if dims.is_nonnegative(start + 1) else dims.dim_max(start, -size)
    if start <= -TO_THE_END:
        return 0
    return dims.dim_max(start + size, 0) if start < -1 else start


@converts("Pad")
def _pad_by_attributes(node: Node) -> Tensor:
    return _padded(node, node["pads"], node["value"], None)


@converts("Pad", since=11)
def _pad(node: Node) -> Tensor:
    amounts = [
        read_dim(maximum(each, 0)) - read_dim(maximum(-each, 0)) if isinstance(each, Tensor) else each
        for each in node.entries(1)
    ]
    value = node.optional(2)
    return _padded(node, amounts, False if value is None or value.size == 0 else value, node.ints(3))


def _padded(node: Node, amounts: Sequence[Any], value: Any, axes: Sequence[int] | None) -> Tensor:
    x = node.input(0)
    axes = as_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(amounts) != 2 * len(axes):
        raise node.invalid(f"{len(axes)} axes need {2 * len(axes)} amounts, but there are {len(amounts)}")
    pairs: list[Dim] = [0] * (2 * x.ndim)
    for position, axis in enumerate(axes):
        pairs[2 * axis : 2 * axis + 2] = amounts[position :: len(axes)]
    return pad(x, pairs, node.choice("mode", _PAD_MODES), value)


@converts("CenterCropPad")
def _center_crop_pad(node: Node) -> Tensor:
    x = node.input(0)
    low: list[Dim] = [0] * x.ndim
    high: list[Dim] = [0] * x.ndim
    for axis, size in zip(as_axes(node["axes"] or range(x.ndim), x.ndim), node.dims(1), strict=True):
        growth = size - x.shape[axis]
        low[axis] = dims.dim_max(growth, 0) // 2 - dims.dim_max(-growth, 0) // 2
        high[axis] = growth - low[axis]
    return pad_constant(x, low, high, False)


@converts("Trilu")
def _trilu(node: Node) -> Tensor:
    diagonal = node.scalar(1)
    return (triu if node["upper"] else tril)(node.input(0), 0 if diagonal is None else diagonal)
