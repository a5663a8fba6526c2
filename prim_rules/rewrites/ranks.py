"""The same op at another rank: axes that it treats alike are merged, or axes of size 1 are added.

The reshapes around it cancel against those of its neighbours, so a tensor of the old rank need never exist.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pir import Tensor, dims
from pir.composite import COMPOSITE_TABLE
from pir.dims import Dim, Shape
from pir.ops import broadcast_to
from pir.ops.movement import reshaped, transposed
from pir.primitive import PRIMITIVE_TABLE
from pir.primitives.reductions import REDUCTIONS
from pir.tensor import emit
from pir.types import as_shape, reduction_axes
from prim_rules.reductions import mean
from prim_rules.rewrites.axes import padded, sliced, touched_axes, with_rank
from prim_rules.rewrites.registry import adapter, before_broadcast, result_type

_RANKS = (4, 3, 2, 1, 5)

OF_EACH_ELEMENT = (
    "relu", "relu6", "hardtanh", "clip", "leaky_relu", "elu", "celu", "selu", "gelu", "sigmoid", "hardsigmoid",
    "hardswish", "silu", "mish", "softplus", "softsign",
)  # fmt: skip
"""The composites of one tensor that backends have as ops, at some ranks."""

_Groups = list[list[int]]


def _at_each_rank(*names: str, ranks: Sequence[int] = _RANKS) -> Callable[[Callable[..., Tensor | None]], None]:
    """Register a function of the op's name, a rank, and the op's operands and attributes."""

    def register(function: Callable[..., Tensor | None]) -> None:
        def at(name: str, rank: int, *operands: Tensor, **attributes: Any) -> Tensor | None:
            result = function(name, rank, *operands, **attributes)
            return None if result is None else reshaped(result, result_type().shape)

        for name, rank in itertools.product(names, ranks):
            adapter(name, label=f"rank {rank}", needs=[name])(functools.partial(at, name, rank))

    return register


def _runs(shape: Shape, kinds: Sequence[Hashable], rank: int) -> _Groups | None:
    """`rank` groups of neighbouring axes of one kind, less those of size 1. The first few may be empty."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]
    return [[] for _ in range(rank - len(groups))] + groups if len(groups) <= rank else None


def _merged(x: Tensor, groups: _Groups) -> Tensor:
    return reshaped(x, [dims.product(x.shape[axis] for axis in group) for group in groups])


def _around(x: Tensor, axis: int, rank: int) -> tuple[Tensor, int] | None:
    """x with the axes on either side of `axis` merged, and where that axis is now."""
    before, after = (
        [size] if (size := dims.product(part)) != 1 else [] for part in (x.shape[:axis], x.shape[axis + 1 :])
    )
    shape = [*before, x.shape[axis], *after]
    if len(shape) > rank:
        return None
    return reshaped(x, [1] * (rank - len(shape)) + shape), rank - len(after) - 1


@_at_each_rank(*(name for name, primitive in PRIMITIVE_TABLE.items() if primitive.scalar))
def _elementwise(name: str, rank: int, *operands: Tensor, **attributes: Any) -> Tensor | None:
    shape = operands[0].shape
    if rank == len(shape):
        return None
    if rank > len(shape):
        grown = (1,) * (rank - len(shape)) + shape
        return emit(name, *(broadcast_to(with_rank(before_broadcast(x), rank), grown) for x in operands), **attributes)
    sources = [with_rank(before_broadcast(x), len(shape)) for x in operands]
    groups = _runs(shape, [tuple(x.shape[axis] == 1 for x in sources) for axis in range(len(shape))], rank)
    if groups is None:  # the broadcasts are then carried out
        return emit(name, *(with_rank(reshaped(x, [x.size]), rank) for x in operands), **attributes)
    merged = [dims.product(shape[axis] for axis in group) for group in groups]
    return emit(name, *(broadcast_to(_merged(x, groups), merged) for x in sources), **attributes)


@_at_each_rank(*OF_EACH_ELEMENT)
def _activation(name: str, rank: int, x: Tensor, *others: Any) -> Tensor | None:
    if not isinstance(x, Tensor) or rank == x.ndim or any(isinstance(each, Tensor) and each.ndim for each in others):
        return None
    kept = x.shape[max(x.ndim - rank + 1, 0) :]
    merged = reshaped(x, [dims.product(x.shape[: x.ndim - len(kept)]), *kept])
    result: Tensor = COMPOSITE_TABLE[name](with_rank(merged, rank), *others)
    return result


@_at_each_rank("layer_norm", "rms_norm", ranks=(4, 3, 2))
def _trailing_norm(name: str, rank: int, x: Tensor, extents: Any, *others: Any) -> Tensor | None:
    """The normalised axes become one."""
    count = len(as_shape(extents))
    if (rank, count) == (x.ndim, 1):
        return None
    rows = reshaped(x, [dims.product(x.shape[:-count]), dims.product(x.shape[-count:])])
    factors = [reshaped(each, [each.size]) if isinstance(each, Tensor) and each.ndim else each for each in others]
    result: Tensor = COMPOSITE_TABLE[name](with_rank(rows, rank), rows.shape[1:], *factors)
    return result


def _broadcast_in_steps(x: Tensor, shape: Shape, rank: int) -> Tensor | None:
    x = with_rank(x, len(shape))
    if groups := _runs(shape, [size == 1 for size in x.shape], rank):
        return broadcast_to(_merged(x, groups), [dims.product(shape[axis] for axis in group) for group in groups])
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            if (view := _around(x, axis, rank)) is None:
                return None
            (low, place), grown = view, (*x.shape[:axis], size, *x.shape[axis + 1 :])
            x = reshaped(broadcast_to(low, (*low.shape[:place], size, *low.shape[place + 1 :])), grown)
    return x


def _transpose_in_steps(x: Tensor, axes: Sequence[int], rank: int) -> Tensor | None:
    kept = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
    order = [kept.index(axis) for axis in axes if axis in kept]
    runs = [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(order), lambda each: each[1] - each[0])]
    blocks = sorted(runs)
    sizes = [dims.product(x.shape[kept[axis]] for axis in block) for block in blocks]
    wanted = [blocks.index(run) for run in runs]
    if (spare := rank - len(blocks)) >= 0:
        return transposed(reshaped(x, [1] * spare + sizes), [*range(spare), *(spare + block for block in wanted)])
    if rank < 4:
        return None
    now = list(range(len(blocks)))
    for place, block in enumerate(wanted):  # bring each block forward, past those that are still before it
        if (at := now.index(block)) != place:
            parts = now[:place], now[place:at], [block], now[at + 1 :]
            x = reshaped(x, [1] * (rank - 4) + [dims.product(sizes[each] for each in part) for part in parts])
            x = transposed(x, [*range(rank - 3), rank - 2, rank - 3, rank - 1])
            now.insert(place, now.pop(at))
    return x


@_at_each_rank("broadcast")
def _broadcast(name: str, rank: int, x: Tensor, *, shape: Shape) -> Tensor | None:
    return None if rank == len(shape) == x.ndim else _broadcast_in_steps(x, shape, rank)


@_at_each_rank("transpose")
def _transpose(name: str, rank: int, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    return None if rank == x.ndim else _transpose_in_steps(x, axes, rank)


def _reshape_of_view(rank: int, x: Tensor, *, shape: Shape) -> Tensor | None:
    """A broadcast or a transpose waits for its user, so this is where one of too high a rank is met."""
    view = x.value.op
    if view is None or view.name not in ("broadcast", "transpose") or x.ndim <= rank:
        return None
    lower = _broadcast_in_steps if view.name == "broadcast" else _transpose_in_steps
    low = lower(Tensor(view.operands[0]), view.attributes["shape" if view.name == "broadcast" else "axes"], rank)
    return None if low is None else reshaped(low, shape)


for _rank in _RANKS:
    adapter("reshape", label=f"rank {_rank}")(functools.partial(_reshape_of_view, _rank))


@_at_each_rank(*REDUCTIONS)
def _reduction(name: str, rank: int, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    return _reduced_at(rank, x, axes, lambda view, places: emit(name, view, axes=places))


@_at_each_rank("mean")
def _mean(name: str, rank: int, x: Tensor, axis: Any, keepdim: bool) -> Tensor | None:
    axes = tuple(reduction_axes(None if axis == () else axis, x.ndim))
    return _reduced_at(rank, x, axes, mean) if x.dtype == result_type().dtype else None


def _reduced_at(
    rank: int, x: Tensor, axes: tuple[int, ...], reduce: Callable[[Tensor, tuple[int, ...]], Tensor]
) -> Tensor | None:
    if groups := _runs(x.shape, [axis in axes for axis in range(x.ndim)], rank):
        reduced = tuple(place for place, group in enumerate(groups) if group and group[0] in axes)
        merged = _merged(x, groups)
        if (merged.shape, reduced) == (x.shape, axes):
            return None
        return reduce(merged, reduced) if reduced else merged
    for axis in reversed(axes):
        if (view := _around(x, axis, rank)) is None:
            return None
        x = reshaped(reduce(view[0], (view[1],)), x.shape[:axis] + x.shape[axis + 1 :])
    return x


@_at_each_rank("cumsum", "argsort", "concat")
def _along_an_axis(name: str, rank: int, *operands: Tensor, axis: int, **attributes: Any) -> Tensor | None:
    views = [view for x in operands if (view := _around(x, axis, rank))]
    if len(views) < len(operands) or rank == operands[0].ndim:
        return None
    return emit(name, *(x for x, _ in views), axis=views[0][1], **attributes)


def _axis_by_axis(
    x: Tensor, axes: Sequence[int], rank: int, step: Callable[[Tensor, int, int], Tensor]
) -> Tensor | None:
    """`step` takes a view, the axis's place in it and its place in x, and may change that axis's size."""
    if rank == x.ndim and len(axes) == 1:
        return None
    for axis in axes:
        if (view := _around(x, axis, rank)) is None:
            return None
        changed = step(*view, axis)
        x = reshaped(changed, (*x.shape[:axis], changed.shape[view[1]], *x.shape[axis + 1 :]))
    return x


@_at_each_rank("slice")
def _slice(name: str, rank: int, x: Tensor, *, starts: Shape, sizes: Shape, steps: Sequence[int]) -> Tensor | None:
    def step(view: Tensor, place: int, axis: int) -> Tensor:
        return sliced(view, place, starts[axis], sizes[axis], steps[axis])

    return _axis_by_axis(x, touched_axes(x, starts, sizes, steps), rank, step)


@_at_each_rank("pad")
def _pad(name: str, rank: int, x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    axes = [axis for axis in range(x.ndim) if (low[axis], high[axis]) != (0, 0)]
    return _axis_by_axis(x, axes, rank, lambda view, place, axis: padded(view, place, low[axis], high[axis], value))


@_at_each_rank("gather")
def _gather(name: str, rank: int, x: Tensor, *indices: Tensor, axes: Any, batch: int, wrap: bool) -> Tensor | None:
    if len(axes) > 1 or batch or (view := _around(x, axes[0], rank)) is None:
        return None
    index = reshaped(indices[0], [indices[0].size])
    if (view[0].shape, index.shape) == (x.shape, indices[0].shape):
        return None
    return emit(name, view[0], index, axes=(view[1],), batch=0, wrap=wrap)


@_at_each_rank("matmul", ranks=[rank for rank in _RANKS if rank > 1])
def _matmul(name: str, rank: int, x: Tensor, y: Tensor) -> Tensor | None:
    batch: list[Dim] = [*[1] * (rank - 3), dims.product(x.shape[:-2])]
    if rank == x.ndim == y.ndim or (rank == 2 and y.ndim > 2 and batch != [1]):
        return None
    if y.ndim == 2 or rank == 2:  # the batch joins the rows
        rows = reshaped(x, [dims.product(x.shape[:-1]), x.shape[-1]])
        return emit(name, with_rank(rows, rank), with_rank(reshaped(y, y.shape[-2:]), rank))
    return emit(name, *(reshaped(each, [*batch, *each.shape[-2:]]) for each in (x, y)))
