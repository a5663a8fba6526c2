"""Ops that move elements. Views are plain values here: the graph is functional, so nothing writes through one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims
from pir.dims import Dim
from pir.ops import assume, slice_axes, windows
from pir.ops.movement import reshaped
from pir.types import as_axis
from pirkit import ops as pk
from pirkit.formats.torch_import.table import (
    Call,
    aten_op,
    backward_of,
    converted,
    converts,
    fitting,
    pull_back,
    signed_dim,
    with_an_axis,
)
from prim_rules.indexing import set_value
from prim_rules.shapes import narrow

_NO_END = 2**62
_SLICE_FITS = "the model was traced for sizes at which this slice is not cut short"


@converts("view", "_unsafe_view", "_reshape_alias", "unsqueeze")
def view(call: Call, x: Tensor, *_: Any) -> Tensor:
    return call.shaped(x)


@converts("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(call: Call, x: Tensor, axes: int | list[int] | None = None) -> Tensor:
    """PyTorch keeps an axis of a dynamic size, and leaves no guard."""
    named = range(x.ndim) if axes is None or not x.ndim else [axes] if isinstance(axes, int) else axes
    if not _is_only_reshaped(call):
        for size in call.dims([call.argument_example(0).shape[axis] for axis in named]):
            if size != 1:
                message = f"the model was traced for {size} other than 1, at which squeeze would drop that axis"
                assume(dims.dim_max(size - 1, 1 - size), ">=", 1, message)
    return call.shaped(x)


def _is_only_reshaped(call: Call) -> bool:
    """Then the rank of the result does not matter."""
    own = [user for user in call.arguments[0].users if user.meta.get("val") is call.example]
    return all(user.target is aten_op("view") for node in own for user in node.users)


@converts("permute")
def permute(call: Call, x: Tensor, axes: list[int]) -> Tensor:
    return pk.transpose(x, axes)


@converts("t")
def reverse_axes(call: Call, x: Tensor) -> Tensor:
    return x.T


@converts("transpose.int")
def transpose(call: Call, x: Tensor, first: int, second: int) -> Tensor:
    return pk.swapaxes(x, first, second) if x.ndim else x


@converts("expand")
def expand(call: Call, x: Tensor, sizes: Any, implicit: bool) -> Tensor:
    return pk.broadcast_to(x, call.shape)


@converts("repeat")
def repeat(call: Call, x: Tensor, counts: list[Dim]) -> Tensor:
    return pk.tile(x, counts) if counts else x


@converts("flip")
def flip(call: Call, x: Tensor, axes: list[int]) -> Tensor:
    return pk.flip(x, axes) if x.ndim and axes else x


@converts("roll")
def roll(call: Call, x: Tensor, shifts: list[Dim], axes: list[int]) -> Tensor:
    shifts = [signed_dim(shift) for shift in shifts]
    return pk.roll(x, shifts, axes) if axes else pk.roll(x, shifts[0])


@converts("cat")
def cat(call: Call, tensors: list[Tensor], axis: int) -> Tensor:
    """A vector without elements joins tensors of any shape."""
    parts = [pk.cast(part, call.dtype) for part in tensors if part.shape != (0,)]
    return pk.concat(parts, axis) if parts else pk.zeros(call.shape, call.dtype)


@converts("split_with_sizes", "split.Tensor", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(call: Call, x: Tensor, sizes: Any, axis: int) -> list[Tensor]:
    axis = as_axis(axis, x.ndim)
    lengths = [call.shape_of(part)[axis] for part in call.example]
    return [narrow(x, axis, sum(lengths[:place]), length) for place, length in enumerate(lengths)]


def _along(x: Tensor, axis: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * as_axis(axis, x.ndim), item)


def _span(start: Any, end: Any, step: Dim) -> slice:
    return slice(start, None if isinstance(end, int) and end >= _NO_END else end, step)


@converts("slice.Tensor")
def slice_(call: Call, x: Tensor, axis: int, start: Any, end: Any, step: int) -> Tensor:
    axis = as_axis(axis, x.ndim)
    length = call.importer.sizes.find(call.example.shape[axis])
    if length is None or not isinstance(start, int | None):
        y = x[_along(x, axis, _span(start, end, step))]
        if length is not None:
            assume(y.shape[axis], "==", length, _SLICE_FITS)
        return y
    # PyTorch knows the ranges of the sizes, so its length is simpler than a clamped one.
    size, start = x.shape[axis], start or 0
    first = dims.dim_max(size + start, 0) if start < 0 else dims.dim_min(start, size)
    assume(length, ">=", 0, _SLICE_FITS)
    assume(size, ">=", first + (length - 1) * step + 1, _SLICE_FITS)

    def on_axis(value: Any, others: Sequence[Any]) -> list[Any]:
        return [*others[:axis], value, *others[axis + 1 :]]

    return slice_axes(x, on_axis(first, [0] * x.ndim), on_axis(length, x.shape), on_axis(int(step), [1] * x.ndim))


@converts("slice_scatter")
def slice_scatter(call: Call, x: Tensor, source: Tensor, axis: int, start: Any, end: Any, step: int) -> Tensor:
    return set_value(x, _along(x, axis, _span(start, end, step)), source)


@converts("select.int")
def select(call: Call, x: Tensor, axis: int, index: Any) -> Tensor:
    return x[_along(x, axis, index)]


@converts("select_scatter")
def select_scatter(call: Call, x: Tensor, source: Tensor, axis: int, index: Any) -> Tensor:
    return set_value(x, _along(x, axis, index), source)


@converts("diagonal")
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return pk.diagonal(x, offset, first, second)


@converts("diagonal_scatter")
def diagonal_scatter(call: Call, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    steps = pk.arange(source.shape[-1])
    index = (..., steps + max(-offset, 0), steps + max(offset, 0))
    return pk.moveaxis(set_value(pk.moveaxis(x, (first, second), (-2, -1)), index, source), (-2, -1), (first, second))


@converts("unfold")
def unfold(call: Call, x: Tensor, axis: int, size: Dim, step: int) -> Tensor:
    if size == 0:
        return pk.zeros(call.shape, x.dtype)
    return call.shaped(windows(with_an_axis(x), [axis], [size], [step], [1]))


@converts("unfold_backward")
def unfold_backward(call: Call, cotangent: Tensor, sizes: Any, axis: int, size: Dim, step: int) -> Tensor | None:
    """`istft` gives a cotangent that has yet to be broadcast."""
    blank = with_an_axis(pk.zeros(call.shape, call.dtype))
    if size == 0:
        return call.shaped(blank)

    def framed(x: Tensor) -> Tensor:
        return windows(x, [axis], [size], [step], [1])

    (total,) = pull_back(framed, pk.broadcast_to(cotangent, framed(blank).shape), blank)
    return None if total is None else call.shaped(total)


@converts("resize")
def resize(call: Call, x: Tensor, shape: Any) -> Tensor:
    flat = reshaped(x, [x.size])
    return call.shaped(pk.pad(flat, [0, dims.product(call.shape) - x.size]))


def _as_images(x: Tensor) -> Tensor:
    return reshaped(x, [dims.product(x.shape[:-3]), *x.shape[-3:]])


converts("tril")(lambda call, x, diagonal: pk.tril(x, signed_dim(diagonal)))
converts("triu")(lambda call, x, diagonal: pk.triu(x, signed_dim(diagonal)))
converts("pixel_shuffle")(lambda call, x, factor: call.shaped(pk.pixel_shuffle(_as_images(x), factor)))
converts("pixel_unshuffle")(lambda call, x, factor: call.shaped(pk.pixel_unshuffle(_as_images(x), factor)))


def _padded(x: Tensor, amounts: list[Dim], mode: str, value: Any = 0) -> Tensor:
    """PyTorch lists its pairs from the last axis."""
    pairs = [amounts[place : place + 2] for place in range(0, len(amounts), 2)]
    pairs += [[0, 0]] * (x.ndim - len(pairs))
    return pk.pad(x, [amount for pair in reversed(pairs) for amount in pair], mode, value)


@converts("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, amounts: list[Dim], value: Any) -> Tensor:
    value = converted(fitting(value, x.dtype), x.dtype)
    return _padded(x, [signed_dim(amount) for amount in amounts], "constant", value)


def _edge_pad(call: Call, x: Tensor, amounts: list[Dim], *, mode: str) -> Tensor:
    """PyTorch extends first and crops afterwards."""
    amounts = [signed_dim(amount) for amount in amounts]
    extended = _padded(x, [dims.dim_max(amount, 0) for amount in amounts], mode)
    crops = [dims.dim_min(amount, 0) for amount in amounts]
    return _padded(extended, crops, "constant") if any(crop != 0 for crop in crops) else extended


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _names = [f"{_name}_pad{rank}d" for rank in (1, 2, 3)]
    _forward = converts(*_names)(lambda call, x, amounts, mode=_mode: _edge_pad(call, x, amounts, mode=mode))
    converts(*(f"{name}_backward" for name in _names))(backward_of(_forward))
