"""Converters of the primitives that move, combine and index elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from pir import Operation, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops.movement import inverse_permutation
from pir.primitives.indexing import gathered
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.rewrite import uniform_value
from pirkit.formats.torch_export.sizes import open_sizes, size, sizes
from pirkit.formats.torch_export.table import as_held, aten, converted, converter, full, in_order, in_torch

_REDUCING = {"mul": "prod", "maximum": "amax", "minimum": "amin"}

converter("reshape")(lambda op, x, **_: reshaped(x, op.result.shape))
converter("transpose")(lambda op, x, *, axes: _permuted(x, axes))
converter("broadcast", "stretch")(lambda op, x, *, shape: aten("expand", x, sizes(shape)))
converter("concat")(lambda op, *parts, axis: aten("cat", list(parts), axis))
converter("matmul")(lambda op, x, y: aten("matmul", x, y))
converter("iota")(lambda op, **_: aten("arange", *sizes(op.result.shape), dtype=in_torch(op.result.dtype)))
converter("dim_value")(lambda op, *, dim, **_: aten("full", [], size(dim), dtype=in_torch(op.result.dtype)))


def reshaped(x: Any, shape: Sequence[Dim]) -> Any:
    return aten("reshape", x, sizes(shape))


def _permuted(x: Any, order: Sequence[int]) -> Any:
    return x if list(order) == sorted(order) else aten("permute", x, list(order))


def _cuts(op: Operation, starts: Any, lengths: Any, steps: Any) -> tuple[list[list[Any]], list[int]]:
    """The arguments of a forward slice for each axis that a window cuts, and the axes that it runs along backwards."""
    cuts = []
    for axis, (whole, start, length, step) in enumerate(zip(op.operands[0].shape, starts, lengths, steps, strict=True)):
        first = start if step > 0 else start + (length - 1) * step
        if (first, length, abs(step)) != (0, whole, 1):
            cuts.append([axis, size(first), size(first + length * abs(step)), abs(step)])
    return cuts, [axis for axis, step in enumerate(steps) if step < 0]


def _flipped(x: Any, axes: list[int]) -> Any:
    return aten("flip", x, axes) if axes else x


@converter("slice")
def _slice(op: Operation, x: Any, *, starts: Any, steps: Any, **_: Any) -> Any:
    cuts, backwards = _cuts(op, starts, op.result.shape, steps)
    return _flipped(reduce(lambda x, cut: aten("slice.Tensor", x, *cut), cuts, x), backwards)


@converter("update_slice")
def _update_slice(op: Operation, x: Any, update: Any, *, starts: Any, steps: Any) -> Any:
    cuts, backwards = _cuts(op, starts, op.operands[1].shape, steps)
    around = [x]
    for cut in cuts[:-1]:
        around.append(aten("slice.Tensor", around[-1], *cut))
    update = _flipped(update, backwards)
    for outer, cut in reversed(list(zip(around, cuts, strict=False))):
        update = aten("slice_scatter", _copy(outer), update, *cut)
    return update


def _copy(x: Any) -> Any:
    """slice_scatter keeps its operand's strides, and cannot write through those of a broadcast."""
    return aten("contiguous", x)


def _padded(x: Any, pairs: Sequence[tuple[Dim, Dim]], number: Any = 0) -> Any:
    """`pairs` are for the last axes. PyTorch cannot cut off more than there was, so it grows first."""
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    for part in ([dims.dim_max(n, 0) for n in amounts], [dims.dim_min(n, 0) for n in amounts]):
        if any(amount != 0 for amount in part):
            x = aten("constant_pad_nd", x, sizes(part), number)
    return x


@converter("pad")
def _pad(op: Operation, x: Any, value: Any, *, low: Any, high: Any) -> Any:
    pairs = list(zip(low, high, strict=True))
    if (known := uniform_value(op.operands[1])) is not None:
        return _padded(x, pairs, as_held(known).item())
    inside = _padded(full(sizes(op.operands[0].shape), True, dtypes.BOOL), pairs)
    return aten("where.self", inside, _padded(x, pairs), value)


@converter("conv")
def _conv(op: Operation, x: Any, w: Any, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Any:
    is_plain = all(low == high and isinstance(low, int) and low >= 0 for low, high in padding)
    x, amounts = (x, [low for low, _ in padding]) if is_plain else (_padded(x, padding), [0] * len(padding))
    return aten("convolution", x, w, None, list(strides), amounts, list(dilations), False, [0] * len(strides), groups)


@converter("unfold")
def _unfold(op: Operation, x: Any, *, axes: Any, window: Any, strides: Any, dilations: Any) -> Any:
    for axis, length, stride, dilation in zip(axes, window, strides, dilations, strict=True):
        x = aten("unfold", x, axis, size((length - 1) * dilation + 1), stride)
        x = x if dilation == 1 else aten("slice.Tensor", x, -1, None, None, dilation)
    return x


@converter("fold")
def _fold(op: Operation, x: Any, *, axes: Any, strides: Any, dilations: Any, **_: Any) -> Any:
    shape = list(op.operands[0].shape)
    for axis, stride, dilation in reversed(list(zip(axes, strides, dilations, strict=True))):
        span = (shape.pop() - 1) * dilation + 1
        if dilation != 1:
            x = aten("slice_scatter", full(sizes([*shape, span]), 0, op.result.dtype), x, -1, None, None, dilation)
        shape[axis] = op.result.shape[axis]
        x = aten("unfold_backward", x, sizes(shape), axis, size(span), stride)
    return x


@converter(*REDUCTIONS)
def _reduce(op: Operation, x: Any, *, axes: Any) -> Any:
    combine, dtype, shape = REDUCTIONS[op.name], op.result.dtype, op.operands[0].shape
    if combine == "add":
        return aten("sum.dim_IntList", x, list(axes), dtype=in_torch(dtype))
    if combine == "mul":
        return reduce(lambda x, axis: aten("prod.dim_int", x, axis, dtype=in_torch(dtype)), reversed(axes), x)
    # PyTorch has no extreme of nothing, so an empty axis gets one element.
    pairs = [(0, 1 - dims.dim_min(n, 1) if axis in axes else 0) for axis, n in enumerate(shape)]
    x = _padded(x, pairs, as_held(np.array(identity_of(combine, dtype), dtype)).item())
    return in_order(aten(_REDUCING[combine], in_order(x, dtype), list(axes)), dtype)


@converter("cumsum")
def _cumsum(op: Operation, x: Any, *, axis: int, reverse: bool) -> Any:
    turned = [axis] * bool(reverse)
    return _flipped(aten("cumsum", _flipped(x, turned), axis, dtype=in_torch(op.result.dtype)), turned)


def _as_positions(x: Any, dtype: DType) -> Any:
    return x if dtype == dtypes.INT64 else converted(x, in_torch(dtype))


@converter("argsort")
def _argsort(op: Operation, x: Any, *, axis: int, descending: bool, **_: Any) -> Any:
    keys = in_order(aten("detach", x), op.operands[0].dtype)
    return _as_positions(
        aten("sort.stable", keys, stable=True, dim=axis, descending=bool(descending))[1], op.result.dtype
    )


@converter("nonzero")
def _nonzero(op: Operation, x: Any, **_: Any) -> Any:
    return _as_positions(aten("t", aten("nonzero", x)), op.result.dtype)


@converter("read_dim")
def _read_dim(op: Operation, number: Any, **_: Any) -> Any:
    length = aten("_local_scalar_dense", number)
    aten("sym_constrain_range", length, min=0)
    open_sizes.get()[op.defines[0]] = length
    return full([0, length], False, dtypes.BOOL)


class _Indexing:
    """A gather's or a scatter's layout as PyTorch's indexing has it, with the indexed axes first."""

    def __init__(self, op: Operation, indices: Sequence[Any], axes: Any, batch: int, wrap: bool) -> None:
        shape, self.index_shape = op.operands[0].shape, op.operands[-1].shape
        rank, others = len(self.index_shape), [axis for axis in range(batch, len(shape)) if axis not in axes]
        self.order = [*range(batch), *axes, *others]
        self.indexed_shape, self.rest_shape = (
            [shape[axis] for axis in each] for each in ([*range(batch), *axes], others)
        )
        places = [rank + others.index(axis) if axis in others else axis for axis in range(len(shape))]
        self.result_order = gathered(places, range(rank), axes, batch)
        if not wrap:  # PyTorch would count a negative index from the end
            indices = [
                aten(
                    "where.self",
                    aten("lt.Scalar", index, 0),
                    aten("full", [], size(shape[axis]), dtype=torch.int64),
                    index,
                )
                for index, axis in zip(indices, axes, strict=True)
            ]
        grids = [reshaped(aten("arange", size(shape[n])), [shape[n], *[1] * (rank - 1 - n)]) for n in range(batch)]
        self.indices = [*grids, *indices]

    def rows(self) -> Any:
        """Which row each index names, with the indexed axes as one. Looking them up checks them too."""
        numbers = reshaped(aten("arange", size(dims.product(self.indexed_shape))), self.indexed_shape)
        return reshaped(aten("index.Tensor", numbers, self.indices), [dims.product(self.index_shape)])


@converter("gather")
def _gather(op: Operation, x: Any, *indices: Any, **layout: Any) -> Any:
    indexing = _Indexing(op, indices, **layout)
    return _permuted(aten("index.Tensor", _permuted(x, indexing.order), indexing.indices), indexing.result_order)


@converter("scatter")
def _scatter(op: Operation, x: Any, updates: Any, *indices: Any, combine: str, **layout: Any) -> Any:
    indexing, dtype = _Indexing(op, indices, **layout), op.result.dtype
    rows, width = indexing.rows(), dims.product(indexing.rest_shape)
    height, count = dims.product(indexing.indexed_shape), dims.product(indexing.index_shape)
    x = reshaped(_permuted(x, indexing.order), [height, width])
    updates = reshaped(_permuted(updates, inverse_permutation(indexing.result_order)), [count, width])
    if combine == "add":
        x = aten("index_add", x, 0, rows, updates)
    elif combine == "set":
        # PyTorch leaves open which of several writes to one row wins, and gives all of them the gradient.
        numbers = aten("arange", size(count))
        last = aten("scatter_reduce.two", full([size(height)], -1, dtypes.INT64), 0, rows, numbers, "amax")
        written = aten("index_select", _padded(updates, [(1, 0), (0, 0)]), 0, aten("add.Tensor", last, 1))
        x = aten("where.self", aten("unsqueeze", aten("lt.Scalar", last, 0), 1), x, written)
    else:
        ordered = (lambda x: x) if combine == "mul" else (lambda x: in_order(x, dtype))
        index = aten("expand", aten("unsqueeze", rows, 1), sizes([count, width]))
        x = ordered(aten("scatter_reduce.two", ordered(x), 0, index, ordered(updates), _REDUCING[combine]))
    return _permuted(reshaped(x, [*indexing.indexed_shape, *indexing.rest_shape]), inverse_permutation(indexing.order))
