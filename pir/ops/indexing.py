"""Reading and writing parts of a tensor, by NumPy's indexing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import Dim, Shape, SymDim
from pir.errors import ArgumentError, IndexKindError, OutOfRangeError, ShapeError
from pir.ir import Value
from pir.ops.elementwise import maximum, minimum, where
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.ops.operands import (
    Operand,
    as_tensor,
    broadcast,
    broadcast_shapes,
    broadcast_together,
    cast,
    constant,
    holds_tensors,
    located,
    require_position,
    with_shape,
)
from pir.tensor import Tensor, as_view, backs_method, emit, index_key
from pir.types import as_axis


def read_dim(size: Tensor) -> SymDim:
    """A new symbol for the size held by a 0-d integer tensor."""
    symbol = dims.fresh_symbol()
    emit("read_dim", _as_positions(size), defines=(symbol,))
    return symbol


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """For each axis, the int64 positions of the nonzero elements. Their number is a new symbolic size."""
    x = cast(x, dtypes.BOOL)
    x = reshaped(x, x.shape or (1,))
    count = dims.fresh_symbol()
    table = emit("nonzero", x, defines=(count,))
    return tuple(reshaped(slice_axes(table, [axis, 0], [1, count]), [count]) for axis in range(x.ndim))


def slice_axes(x: Tensor, starts: Sequence[Dim], sizes: Sequence[Dim], steps: Sequence[int] | None = None) -> Tensor:
    """The slice primitive: on each axis, `size` elements from `start`. Nothing is clamped."""
    steps = tuple(steps or [1] * x.ndim)
    if tuple(sizes) == x.shape and all(start == 0 for start in starts) and all(step == 1 for step in steps):
        return x.copy()
    return emit("slice", x, starts=tuple(starts), sizes=tuple(sizes), steps=steps)


def gather_axes(x: Tensor, indices: Sequence[Tensor], axes: Sequence[int], batch: int = 0, wrap: bool = True) -> Tensor:
    """The gather primitive, with the indices broadcast together. With `wrap`, negative ones count from the end."""
    indices = broadcast_together(*map(_as_positions, indices), name="index")
    return emit("gather", x, *indices, axes=tuple(axes), batch=batch, wrap=wrap)


def scatter_axes(
    x: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    axes: Sequence[int],
    batch: int = 0,
    wrap: bool = True,
    combine: str = "set",
) -> Tensor:
    """The scatter primitive: `x`, with `updates` set, or combined in by add, mul, maximum or minimum."""
    indices = broadcast_together(*map(_as_positions, indices), name="index")
    return emit("scatter", x, updates, *indices, axes=tuple(axes), batch=batch, wrap=wrap, combine=combine)


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor."""
    x = as_tensor(x)
    if axis is None:
        x, axis = reshaped(x, [x.size]), 0
    return gather_axes(x, [as_tensor(indices)], [as_axis(axis, x.ndim)])


def take_along_axis(x: Operand, indices: Operand, axis: int) -> Tensor:
    """For each place of `indices`, the element of `x` that it names along `axis`. The other axes broadcast."""
    x, indices = as_tensor(x), as_tensor(indices)
    if x.ndim != indices.ndim:
        raise located(
            ShapeError(f"take_along_axis: x and indices must have one rank, but are {x.type} and {indices.type}")
        )
    axis = as_axis(axis, x.ndim)
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    x, indices = transposed(x, order), transposed(indices, order)
    batch = broadcast_shapes([x.shape[:-1], indices.shape[:-1]], "take_along_axis")
    x, indices = (broadcast(t, (*batch, t.shape[-1]), "take_along_axis") for t in (x, indices))
    return transposed(gather_axes(x, [indices], [len(batch)], len(batch)), inverse_permutation(order))


def _as_positions(index: Tensor) -> Tensor:
    if index.dtype not in dtypes.INTEGERS:
        raise located(IndexKindError(f"an index must hold integers, but is {index.type}"))
    if index.dtype == dtypes.UINT64:
        index = minimum(index, dtypes.highest(dtypes.INT64))  # or a huge one would wrap into range
    return cast(index, dtypes.INT64)


@dataclass
class _Selection:
    """An index in two steps: a strided window, reshaped to `shape`, then a gather on `axes` of that."""

    starts: list[Dim] = field(default_factory=list)
    sizes: list[Dim] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    shape: list[Dim] = field(default_factory=list)
    axes: list[int] = field(default_factory=list)
    indices: list[Tensor] = field(default_factory=list)
    separated: bool = False
    """Whether slices stand between the index arrays, in which case NumPy puts their axes first."""

    def add_window(self, start: Dim, size: Dim, step: int = 1) -> None:
        self.starts.append(start)
        self.sizes.append(size)
        self.steps.append(step)

    def add_array(self, index: Tensor, size: Dim) -> None:
        self.axes.append(len(self.shape))
        self.shape.append(size)
        self.indices.append(index)

    def window(self, x: Tensor) -> Tensor:
        return reshaped(slice_axes(x, self.starts, self.sizes, self.steps), self.shape)

    def with_window(self, x: Tensor, content: Tensor) -> Tensor:
        content = reshaped(content, self.sizes)
        if content.shape == x.shape and all(step == 1 for step in self.steps):
            return content.copy()
        return emit("update_slice", x, content, starts=tuple(self.starts), steps=tuple(self.steps))

    def strides(self, of_x: Shape) -> Shape:
        """Of the view that results if every index array is 0-d. The window only gains and loses axes of size 1."""
        windows = zip(of_x, self.sizes, self.steps, strict=True)
        moving = (stride * step for stride, size, step in windows if size != 1)
        strides = [0 if size == 1 else next(moving) for size in self.shape]
        return tuple(stride for axis, stride in enumerate(strides) if axis not in self.axes)

    def gathered_shape(self) -> Shape:
        index_shape = broadcast_shapes([index.shape for index in self.indices], "index")
        rest = [size for axis, size in enumerate(self.shape) if axis not in self.axes]
        return (*rest[: self.axes[0]], *index_shape, *rest[self.axes[0] :])

    def numpy_order(self) -> list[int]:
        """The permutation from the gather's axes to those of NumPy's result."""
        order = list(range(len(self.gathered_shape())))
        first, count = self.axes[0], max(index.ndim for index in self.indices)
        return [*order[first : first + count], *order[:first], *order[first + count :]] if self.separated else order


def _index_item(item: Any) -> Any:
    """One entry of an index as None, Ellipsis, a slice, a dim, a static mask or a Tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice | SymDim | Tensor):
        return item
    if isinstance(item, Value):
        return Tensor(item)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, bool | np.bool_ | list | tuple | range | np.ndarray):
        if holds_tensors(item):
            return constant(item)
        try:
            array = np.asarray(item)
        except ValueError:
            raise located(IndexKindError("the lists of an index must have equal lengths")) from None
        if array.dtype == dtypes.BOOL:
            return array
        return constant(array if array.size or isinstance(item, np.ndarray) else array.astype(dtypes.INT64))
    raise located(IndexKindError(f"an index holds ints, slices, None, ... and integer or bool arrays, not {item!r}"))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == dtypes.BOOL


def _select(shape: Shape, index: Any) -> _Selection:
    items = [_index_item(item) for item in (index if isinstance(index, tuple) else [index])]
    ellipses = sum(item is Ellipsis for item in items)
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if used > len(shape) or ellipses > 1:
        problem = "more than one ..." if ellipses > 1 else f"{used} indices for a tensor of rank {len(shape)}"
        raise located(OutOfRangeError(f"the index has {problem}"))
    has_arrays = any(isinstance(item, Tensor | np.ndarray) for item in items)
    places = [i for i, item in enumerate(items) if isinstance(item, Tensor | np.ndarray | int | SymDim)]
    selection = _Selection(separated=has_arrays and places[-1] - places[0] >= len(places))
    for item in items if ellipses else [*items, Ellipsis]:
        axis = len(selection.starts)
        if item is None:
            selection.shape.append(1)
        elif item is Ellipsis or isinstance(item, slice):
            for size in shape[axis : axis + (len(shape) - used if item is Ellipsis else 1)]:
                selection.add_window(*_slice_window(slice(None) if item is Ellipsis else item, size))
                selection.shape.append(selection.sizes[-1])
        elif _is_mask(item):
            _select_by_mask(selection, item, shape[axis : axis + item.ndim])
        else:
            if not isinstance(item, Tensor):
                require_position(item, shape[axis], f"axis {axis}")
            if has_arrays:
                selection.add_window(0, shape[axis])
                selection.add_array(as_tensor(item), shape[axis])
            else:
                selection.add_window(_from_front(item, shape[axis]), 1)
    return selection


def _select_by_mask(selection: _Selection, mask: Any, sizes: Shape) -> None:
    if isinstance(mask, np.ndarray):
        _fit_mask(constant(mask), sizes)
        positions = [constant(each) for each in np.nonzero(np.atleast_1d(mask))]
    else:
        positions = list(nonzero(_fit_mask(mask, sizes)))
    for size in sizes:
        selection.add_window(0, size)
    for each, size in zip(positions, sizes or (1,), strict=True):  # a 0-d mask indexes a new axis
        selection.add_array(each, size)


def _fit_mask(mask: Tensor, sizes: Shape) -> Tensor:
    try:
        return with_shape(mask, sizes, "a boolean index")
    except ShapeError as error:
        raise located(OutOfRangeError(error.args[0])) from None


def _from_front(position: Any, size: Dim) -> Any:
    if isinstance(position, Tensor):
        return where(position < 0, position + size, position)
    return position + size * dims.dim_min(dims.dim_max(-position, 0), 1)


def _slice_window(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, length and step of a slice, clamped as Python does."""
    step = 1 if item.step is None else item.step
    if not isinstance(step, int | np.integer) or step == 0:
        raise located(ArgumentError(f"a slice's step must be an int other than 0, but is {step!r}"))
    step = max(-sys.maxsize, min(int(step), sys.maxsize))
    bounds = [bound if bound is None else _index_item(bound) for bound in (item.start, item.stop)]
    if not all(b is None or isinstance(b, int | SymDim) or (isinstance(b, Tensor) and not b.ndim) for b in bounds):
        raise located(IndexKindError(f"a slice's bounds must be ints, dims or 0-d tensors, but it is {item}"))
    bounds = [_as_positions(bound) if isinstance(bound, Tensor) else bound for bound in bounds]
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = bounds if step > 0 else bounds[::-1]
    first = low if first is None else _larger(_from_front(first, size), low)
    last = high if last is None else _smaller(_from_front(last, size), high)
    # A bound beyond the far end gives an empty window anyway. Clamping a dim there would make a chain's sizes explode.
    first = minimum(first, high) if isinstance(first, Tensor) else first
    last = maximum(last, low) if isinstance(last, Tensor) else last
    start, span = first if step > 0 else last, last - first
    length = _larger(span + abs(step) - 1, 0) // abs(step)
    start = 0 if isinstance(length, int) and length == 0 else start
    start, length = (read_dim(_larger(v, 0)) if isinstance(v, Tensor) else v for v in (start, length))
    return start, length, step


def _larger(a: Any, b: Dim) -> Any:
    return maximum(a, b) if isinstance(a, Tensor) else dims.dim_max(a, b)


def _smaller(a: Any, b: Dim) -> Any:
    return minimum(a, b) if isinstance(a, Tensor) else dims.dim_min(a, b)


def _read(selection: _Selection, x: Tensor) -> Tensor:
    window = selection.window(x)
    if not selection.indices:
        return window
    return transposed(gather_axes(window, selection.indices, selection.axes), selection.numpy_order())


def _write(selection: _Selection, x: Tensor, value: Tensor) -> Tensor:
    if not selection.indices:
        return selection.with_window(x, _fit_value(value, tuple(selection.shape)))
    shape, order = selection.gathered_shape(), selection.numpy_order()
    updates = transposed(_fit_value(value, tuple(shape[axis] for axis in order)), inverse_permutation(order))
    return selection.with_window(x, scatter_axes(selection.window(x), updates, selection.indices, selection.axes))


def _fit_value(value: Tensor, shape: Shape) -> Tensor:
    extra = max(value.ndim - len(shape), 0)
    if all(size == 1 for size in value.shape[:extra]):
        value = reshaped(value, value.shape[extra:])
    return broadcast(value, shape, "set_value")


@backs_method
def get_item(x: Tensor, index: Any) -> Tensor:
    """`x[index]`. Where NumPy gives a view so does this; a 0-d integer tensor counts as an int."""
    selection = _select(x.shape, index)
    items = index if isinstance(index, tuple) else (index,)
    is_element = len(selection.shape) == len(selection.axes) and not any(item is Ellipsis for item in items)
    if is_element or any(positions.ndim for positions in selection.indices):
        return _read(selection, x).copy()
    selection.indices = [positions.copy() for positions in selection.indices]
    strides = selection.strides(x._strides)
    read, write = partial(_read, selection), partial(_write, selection)
    return as_view(x, read, write, strides, index_key(index))


def with_item(x: Tensor, index: Any, value: Operand) -> Tensor:
    """`x` with `value`, broadcast and cast, at `index`. Where an index repeats, the last write wins."""
    value = constant(value, x.dtype)
    if isinstance(index, Tensor) and _is_mask(index) and value.ndim <= x.ndim - index.ndim:
        # One value for every hit needs no count of the hits.
        rest = x.shape[index.ndim :]
        mask = reshaped(_fit_mask(index, x.shape[: index.ndim]), x.shape[: index.ndim] + (1,) * len(rest))
        return where(mask, _fit_value(value, rest), x)
    return _write(_select(x.shape, index), x, value)
