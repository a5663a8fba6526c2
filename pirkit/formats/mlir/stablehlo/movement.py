"""Ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pir import Tensor, dims
from pir.dims import Dim, Shape
from pir.dtypes import BOOL
from pir.ops import constant, full
from pir.ops.movement import reshaped
from pirkit.formats.exporting import emitted
from pirkit.formats.exporting.sizes import size, sizes
from pirkit.formats.mlir.attributes import i64s
from pirkit.formats.mlir.stablehlo.ops import combiner, converts, hlo
from prim_rules.rewrites.axes import is_static, touched_axes
from prim_rules.rewrites.movement import cropped
from prim_rules.rewrites.registry import result_type

converts("transpose")(lambda x, *, axes: hlo("transpose", x, permutation=i64s(axes)))


@converts("reshape")
def _reshape(x: Tensor, *, shape: Shape) -> Tensor | None:
    return hlo("reshape", x) if is_static(shape) else None


@converts("reshape")
def _reshape_unit_axes(x: Tensor, *, shape: Shape) -> Tensor | None:
    """A reduction takes axes of size 1 away, and a broadcast adds them."""
    if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    places, dropped, place = [], [], 0
    for axis, extent in enumerate(x.shape):
        while extent != 1 and shape[place] == 1:
            place += 1
        if shape[place : place + 1] == (extent,):
            places.append(place)
            place += 1
        else:
            dropped.append(axis)
    if dropped:
        kept = x.type.with_shape(shape[place] for place in places)
        combine, start = combiner("or" if x.dtype == BOOL else "add", x.dtype), constant(np.array(-0.0).astype(x.dtype))
        (x,) = emitted("stablehlo.reduce", [x, start], [kept], combine, dimensions=i64s(dropped))
    return x if x.shape == shape else _spread(x, shape, places)


# IREE lacks this op, so a gather is better.
converts("reshape", last_resort=True)(lambda x, *, shape: hlo("dynamic_reshape", x, sizes(shape)))
converts("broadcast")(lambda x, *, shape: _spread(x, shape, range(len(shape) - x.ndim, len(shape))))


def _spread(x: Tensor, shape: Shape, places: Sequence[int]) -> Tensor:
    if is_static(shape):
        return hlo("broadcast_in_dim", x, broadcast_dimensions=i64s(places))
    kept = [axis for axis, place in enumerate(places) if x.shape[axis] == shape[place]]
    return hlo(
        "dynamic_broadcast_in_dim",
        x,
        sizes(shape),
        broadcast_dimensions=i64s(places),
        known_expanding_dimensions=i64s(axis for axis in range(x.ndim) if axis not in kept),
        known_nonexpanding_dimensions=i64s(kept),
    )


@converts("iota")
def _iota(*, size: Dim) -> Tensor:
    return hlo("iota", iota_dimension=0) if is_static([size]) else hlo("dynamic_iota", sizes([size]), iota_dimension=0)


@converts("concat")
def _concatenate(*parts: Tensor, axis: int) -> Tensor:
    return hlo("concatenate", *(part for part in parts if part.shape[axis] != 0), dimension=axis)


@converts("slice")
def _slice(x: Tensor, *, starts: Shape, steps: Sequence[int], **window: Shape) -> Tensor:
    """Strides are positive, so a backward window is a forward one of the mirror image."""
    counts, strides = window["sizes"], [abs(step) for step in steps]
    if backward := [axis for axis, step in enumerate(steps) if step < 0 and counts[axis] != 1]:
        x = hlo("reverse", x, gives=x.type, dimensions=i64s(backward))
        starts = tuple(x.shape[axis] - 1 - start if axis in backward else start for axis, start in enumerate(starts))
    if not touched_axes(x, starts, counts, strides):
        return x
    ends = [start + (n - 1) * stride + 1 for start, n, stride in zip(starts, counts, strides, strict=True)]
    if is_static((*x.shape, *starts, *ends)):
        return hlo("slice", x, start_indices=i64s(starts), limit_indices=i64s(ends), strides=i64s(strides))
    # An empty window may lie anywhere, but these bounds must be in order, and inside x.
    used = [1 if (a, b) == (0, n) else dims.dim_min(n, 1) for a, b, n in zip(starts, ends, counts, strict=True)]
    bounds = (sizes(a * b for a, b in zip(each, used, strict=True)) for each in (starts, ends))
    return hlo("real_dynamic_slice", x, *bounds, sizes(strides))


@converts("update_slice")
def _update_slice(x: Tensor, update: Tensor, *, starts: Shape, steps: Sequence[int]) -> Tensor | None:
    if any(step != 1 for step in steps) or not is_static((*x.shape, *update.shape)):
        return None
    return hlo("dynamic_update_slice", x, update, *(reshaped(size(start), ()) for start in starts))


@converts("pad")
def _pad(x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    if 0 in x.shape:
        return full(result_type().shape, value)
    x, before, after = cropped(x, low, high)
    if not is_static((*before, *after)):
        return None
    if not any((*before, *after)):
        return reshaped(x, result_type().shape)
    amounts = {"edge_padding_low": before, "edge_padding_high": after, "interior_padding": [0] * x.ndim}
    return hlo("pad", x, value, gives=None, **{name: i64s(each) for name, each in amounts.items()})
