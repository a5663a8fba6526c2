"""Primitives whose positions or sizes come from data.

gather(x, *indices) has one index tensor, all of one shape, for each of `axes`. Their first `batch` axes run
together with those of x, and their other axes stand in the result where the first of `axes` stood in x.
scatter(x, updates, *indices) is its mirror image; it applies the updates in row-major order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import SymDim
from pir.dtypes import Array, DType
from pir.errors import OutOfRangeError, ShapeError
from pir.ops import arange, full, gather_axes, ones_like, scatter_axes, where, zeros_like
from pir.ops.movement import reshaped
from pir.primitive import AxisMap, Sample, define
from pir.primitives.checks import POSITIONS, expect, expect_axes, expect_dtype, expect_flags, position_dtype
from pir.primitives.reductions import UFUNCS
from pir.tensor import Tensor
from pir.types import TensorType

_FEW_WRITES = 32


def index_error(index: int, size: int) -> OutOfRangeError:
    return OutOfRangeError(f"index {index} is out of range for an axis of size {size}")


def gathered(of_x: Sequence[Any], of_index: Sequence[Any], axes: Sequence[int], batch: int) -> tuple[Any, ...]:
    """Something for each axis of a gather's result, given that for each axis of x and of an index."""
    rest = [item for axis, item in enumerate(of_x) if axis not in axes]
    return (*rest[: axes[0]], *of_index[batch:], *rest[axes[0] :])


def _gather_type(x: TensorType, *indices: TensorType, axes: Any, batch: int, wrap: bool) -> TensorType:
    expect_axes("gather", axes, x.ndim)
    expect_flags("gather", wrap=wrap)
    expect(
        len(indices) == len(axes) and len(set(indices)) == 1, "gather", "each axis needs an index of one type", *indices
    )
    expect_dtype("gather", POSITIONS, *indices)
    shared = type(batch) is int and 0 <= batch <= axes[0] and indices[0].shape[:batch] == x.shape[:batch]
    expect(shared, "gather", f"x and the indices must share {batch} leading axes", x, indices[0])
    return x.with_shape(gathered(x.shape, indices[0].shape, axes, batch))


def _as_numpy_indexing(x: Array, indices: Sequence[Array], axes: Any, batch: int, wrap: bool) -> tuple[Any, Any, Any]:
    """A view of x, an index into it, and the permutation from what that selects to the gather's result."""
    for index, axis in zip(indices, axes, strict=True):
        outside = (index >= x.shape[axis]) | (index < (-x.shape[axis] if wrap else 0))
        if outside.any():
            raise index_error(int(index[outside][0]), x.shape[axis])
    others = [axis for axis in range(batch, x.ndim) if axis not in axes]
    rank = indices[0].ndim
    grid = np.indices(indices[0].shape, sparse=True)[:batch]
    places = [axis if axis < batch else rank + others.index(axis) if axis in others else None for axis in range(x.ndim)]
    selection = (*grid, *(np.array(index, order="C") for index in indices), ...)
    return x.transpose([*range(batch), *axes, *others]), selection, gathered(places, range(rank), axes, batch)


def _gather(x: Array, *indices: Array, **layout: Any) -> Array:
    view, index, order = _as_numpy_indexing(x, indices, **layout)
    return np.asarray(view[index]).transpose(order)


def _gather_axes(x: TensorType, *indices: TensorType, axes: Any, batch: int, wrap: bool) -> AxisMap:
    of_x = tuple(None if axis in axes else axis for axis in range(x.ndim))
    of_index = (*range(batch), *range(x.ndim, x.ndim + indices[0].ndim - batch))
    return AxisMap((of_x, *[of_index] * len(indices)), gathered(of_x, of_index, axes, batch))


def _gather_samples(rng: np.random.Generator) -> list[Sample]:
    cases = [
        ((5, 18), (2, 3), (0,), 0),
        ((3, 4), (3, 6), (1,), 1),
        ((3, 2, 4, 2), (7,), (0, 2), 0),
        ((2, 4), (), (1,), 0),
    ]
    return [
        Sample(
            [rng.standard_normal(shape), *(np.asarray(rng.integers(-shape[a], shape[a], index)) for a in axes)],
            {"axes": axes, "batch": batch, "wrap": True},
        )
        for shape, index, axes, batch in cases
    ]


define(
    "gather",
    _gather_type,
    _gather,
    vjp=lambda g, y, x, *indices, **layout: (
        scatter_axes(zeros_like(x), g, indices, combine="add", **layout),
        *[None] * len(indices),
    ),
    axes=_gather_axes,
    samples=_gather_samples,
)


def _scatter_type(x: TensorType, updates: TensorType, *indices: TensorType, combine: str, **layout: Any) -> TensorType:
    expect(combine == "set" or combine in UFUNCS, "scatter", f"combine must be set or one of {list(UFUNCS)}", combine)
    takes = dtypes.NUMBERS if combine in ("add", "mul") else dtypes.ALL if combine in ("maximum", "minimum") else None
    expect_dtype("scatter", takes or dtypes.STORABLE, x, updates)
    wanted = _gather_type(x, *indices, **layout)
    expect(updates == wanted, "scatter", f"the updates must be {wanted}", updates)
    return x


def _scatter(x: Array, updates: Array, *indices: Array, combine: str, **layout: Any) -> Array:
    result = x.copy()
    view, index, order = _as_numpy_indexing(result, indices, **layout)
    updates = updates.transpose(np.argsort(order)).copy()
    if combine == "set":
        view[index] = updates
    else:
        UFUNCS[combine].at(view, index, updates)
    return result


def _last_writes(x: Tensor, indices: Sequence[Tensor], axes: Any, batch: int, wrap: bool) -> Tensor:
    """Which updates no later one overwrites, shaped to broadcast against them."""
    shape = indices[0].shape
    count = dims.product(shape[batch:])
    if isinstance(count, int) and count <= _FEW_WRITES:  # in a loop, a board would cost more than the writes
        order, overwrites = arange(count), []
        for index, axis in zip(indices, axes, strict=True):
            places = reshaped(index, (*shape[:batch], count)).astype(dtypes.INT64)
            places = where(places < 0, places + x.shape[axis], places)
            overwrites.append(places[..., None] == places[..., None, :])
        last = ~functools.reduce(operator.and_, overwrites, order[:, None] < order).any(-1)
    else:
        numbers = reshaped(arange(dims.product(shape)), shape)
        board = full([*x.shape[:batch], *(x.shape[axis] for axis in axes)], -1)
        layout = range(batch, board.ndim), batch, wrap
        last = gather_axes(scatter_axes(board, numbers, indices, *layout), indices, *layout) == numbers
    return reshaped(last, gathered([*x.shape[:batch], *[1] * (x.ndim - batch)], shape, axes, batch))


def _scatter_vjp(
    g: Tensor, y: Tensor, x: Tensor, updates: Tensor, *indices: Tensor, combine: str, **layout: Any
) -> Any:
    def read(source: Tensor) -> Tensor:
        return gather_axes(source, indices, **layout)

    def write(target: Tensor, content: Tensor, how: str) -> Tensor:
        return scatter_axes(target, content, indices, combine=how, **layout)

    if combine == "add":
        gradients = g, read(g)
    elif combine == "set":
        passed = read(g)  # before the write, which can then be in place
        if dims.product(indices[0].shape[layout["batch"] :]) != 1:
            passed = where(_last_writes(x, indices, **layout), passed, 0)
        gradients = write(g, zeros_like(updates), "set"), passed
    elif combine == "mul":
        is_zero = (updates == 0).astype(g.dtype)
        nonzero = where(is_zero, 1, updates)
        others = read(g * write(x, nonzero, "mul")) / nonzero
        alone = read(write(zeros_like(x), is_zero, "add")) == is_zero
        gradients = g * write(ones_like(x), updates, "mul"), where(alone, others, 0)
    else:
        kept, chosen = x == y, updates == read(y)
        share = g / write(kept.astype(g.dtype), chosen.astype(g.dtype), "add")
        gradients = where(kept, share, 0), where(chosen, read(share), 0)
    return (*gradients, *[None] * len(indices))


def _scatter_axes(x: TensorType, updates: TensorType, *indices: TensorType, combine: str, **layout: Any) -> AxisMap:
    """The axes that list the updates are needed whole: their order matters, and x would count once for each part."""
    (of_x, *of_indices), of_updates, _ = _gather_axes(x, *indices, **layout)
    operands = [tuple(label if label in of_x else None for label in labels) for labels in (of_updates, *of_indices)]
    return AxisMap((of_x, *operands), of_x)


def _scatter_samples(rng: np.random.Generator) -> list[Sample]:
    return [
        Sample(
            [x, np.asarray(rng.standard_normal(_gather(x, *indices, **layout).shape)), *indices],
            {**layout, "combine": combine},
        )
        for (x, *indices), layout in _gather_samples(rng)
        for combine in ("set", *UFUNCS)
    ]


define("scatter", _scatter_type, _scatter, vjp=_scatter_vjp, axes=_scatter_axes, samples=_scatter_samples)


def _defined_symbol(name: str, defines: tuple[SymDim, ...]) -> SymDim:
    expect(len(defines) == 1 and dims.is_fresh(defines[0]), name, "it defines one new symbol", defines)
    return defines[0]


def _nonzero_type(x: TensorType, *, defines: tuple[SymDim, ...], dtype: DType = dtypes.INT64) -> TensorType:
    expect_dtype("nonzero", frozenset({dtypes.BOOL}), x)
    expect(x.ndim, "nonzero", "the mask must have an axis", x)
    return TensorType(position_dtype("nonzero", dtype), (x.ndim, _defined_symbol("nonzero", defines)))


define(
    "nonzero",
    _nonzero_type,
    lambda x, *, defines, dtype=dtypes.INT64: np.array(np.unravel_index(np.flatnonzero(x), x.shape), dtype),
    axes=lambda x, **_: AxisMap(((None,) * x.ndim,), (None, None)),
    samples=lambda rng: [Sample([rng.random((3, 4)) < 0.5], {"defines": (dims.fresh_symbol(),)})],
)


def _read_dim_type(size: TensorType, *, defines: tuple[SymDim, ...]) -> TensorType:
    """The result is empty: it only carries the new size in its shape."""
    expect(size.dtype in POSITIONS and not size.ndim, "read_dim", "a size must be int64[] or int32[]", size)
    return TensorType(dtypes.BOOL, (0, _defined_symbol("read_dim", defines)))


def _read_dim(size: Array, *, defines: tuple[SymDim, ...]) -> Array:
    if size < 0:
        raise ShapeError(f"a size that is read from data must not be negative, but is {size}")
    return np.empty((0, int(size)), bool)


define(
    "read_dim",
    _read_dim_type,
    _read_dim,
    axes=lambda size, *, defines: AxisMap(((),), (None, None)),
    samples=lambda rng: [Sample([np.array(5)], {"defines": (dims.fresh_symbol(),)})],
)
