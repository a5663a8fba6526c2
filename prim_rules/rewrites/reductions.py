"""Reductions, running sums and sorting."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import FLOATS
from pir.ops import concatenate, constant, expand_dims, full, iota, ones, where
from pir.ops.movement import reshaped, transposed
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.tensor import emit
from prim_rules.reductions import mean
from prim_rules.rewrites.axes import is_static, padded, replaced, sliced
from prim_rules.rewrites.registry import adapter, result_type, rewrite, stored
from prim_rules.sorting import topk

_LONGEST_HALF_MEAN = 2048


def count_along(x: Tensor, axes: Sequence[int]) -> Dim:
    return dims.product(x.shape[axis] for axis in axes)


def _as_rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x with the axes to reduce merged into its last."""
    return reshaped(
        transposed(x, [*(a for a in range(x.ndim) if a not in axes), *axes]),
        (*result_type().shape, count_along(x, axes)),
    )


def may_be_empty(x: Tensor, axes: Sequence[int]) -> bool:
    return not is_static([count_along(x, axes)]) and not dims.is_nonnegative(count_along(x, axes) - 1)


def filled_rows(x: Tensor, axes: Sequence[int], combine: str) -> Tensor:
    """`_as_rows`, with an element that changes nothing if a row might have none."""
    rows, count = _as_rows(x, axes), count_along(x, axes)
    # The new length must be provably positive, which n * (n - 1) + 1 is not, or the rows would be filled again.
    extra = dims.dim_max(count, 0) - count + 1 if may_be_empty(x, axes) else 0
    neutral = constant(identity_of(combine, stored(x.dtype)), x.dtype)
    return padded(rows, rows.ndim - 1, 0, extra, neutral)


def _of_nothing(primitive: str, x: Tensor) -> Tensor:
    return full(result_type().shape, identity_of(REDUCTIONS[primitive], stored(x.dtype)), x.dtype)


def _along_the_last_axis(name: str, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    return None if axes == (x.ndim - 1,) else emit(name, _as_rows(x, axes), axes=(x.ndim - len(axes),))


for _name in REDUCTIONS:
    adapter(_name, needs=[_name], label="the same along the last axis")(functools.partial(_along_the_last_axis, _name))


@rewrite("reduce_sum", needs=["mean"], label="mean times the count")
def _sum_by_mean(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    count = count_along(x, axes)
    if x.dtype not in FLOATS or not dims.is_nonnegative(count - 1):
        return None
    if x.dtype in dtypes.HALVES and not dims.is_nonnegative(_LONGEST_HALF_MEAN - count):
        return None  # the mean could underflow, and the count overflow
    return mean(x, axes) * count


@rewrite("reduce_sum", needs=["matmul"], label="a product with ones")
def _sum_by_product(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    rows = _as_rows(x, axes)
    return reshaped(rows @ ones([rows.shape[-1], 1], x.dtype), result_type().shape)


@rewrite("reduce_sum", needs=["cumsum"], label="the end of a cumsum")
def _sum_by_running_sum(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    if x.dtype in dtypes.HALVES:
        return None  # a running sum of ones stops at 2048
    rows = _as_rows(x, axes)
    rows = padded(
        rows, rows.ndim - 1, 0, int(not dims.is_nonnegative(rows.shape[-1] - 1))
    )  # so that each row has a last sum
    running = emit("cumsum", rows, axis=rows.ndim - 1, reverse=False)
    return reshaped(sliced(running, rows.ndim - 1, rows.shape[-1] - 1, 1), result_type().shape)


def _extreme_rewrites(primitive: str, opposite: str, largest: bool) -> None:
    @rewrite(primitive, needs=[opposite], label="its opposite, between negations")
    def mirrored(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        if x.dtype in FLOATS:
            return -emit(opposite, -x, axes=axes)
        return ~emit(opposite, ~x, axes=axes)

    @rewrite(primitive, label="a count, for bool")
    def by_counting(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        if x.dtype != dtypes.BOOL:
            return None
        found = (x if largest else ~x).astype(dtypes.FLOAT32).sum(axes).astype(dtypes.BOOL)
        return found if largest else ~found

    @rewrite(primitive, needs=["topk"], label="topk")
    def first_in_order(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        if count_along(x, axes) == 0:
            return _of_nothing(primitive, x)
        rows = filled_rows(x, axes, REDUCTIONS[primitive])
        if x.dtype in FLOATS and not largest:  # NaN is sorted as the largest number
            return -reshaped(topk(-rows, 1, -1)[0], result_type().shape)
        return reshaped(topk(rows, 1, -1, largest)[0], result_type().shape)


_extreme_rewrites("reduce_max", "reduce_min", True)
_extreme_rewrites("reduce_min", "reduce_max", False)


def _halving_rewrite(primitive: str) -> None:
    @rewrite(primitive, label="combining halves")
    def halved(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        if not is_static(x.shape[axis] for axis in axes) or (x.dtype in dtypes.HALVES and primitive == "reduce_sum"):
            return None
        if count_along(x, axes) == 0:
            return _of_nothing(primitive, x)
        for axis in axes:
            odd: list[Tensor] = []
            while (extent := x.shape[axis]) > 1:
                half = extent // 2
                odd += [sliced(x, axis, extent - 1, 1)] if extent % 2 else []
                x = emit(REDUCTIONS[primitive], sliced(x, axis, 0, half), sliced(x, axis, half, half))
            for item in odd:
                x = emit(REDUCTIONS[primitive], x, item)
        return reshaped(x, result_type().shape)


for _primitive in REDUCTIONS:
    _halving_rewrite(_primitive)


@rewrite("cumsum", label="shifted sums")
def _cumsum_by_doubling(x: Tensor, *, axis: int, reverse: bool) -> Tensor | None:
    extent, shift = x.shape[axis], 1
    if not isinstance(extent, int) or x.dtype in dtypes.HALVES:
        return None
    while shift < extent:
        moved = sliced(x, axis, shift if reverse else 0, extent - shift)
        filling = full(replaced(x.shape, axis, shift), -0.0, x.dtype)
        x, shift = x + concatenate([moved, filling] if reverse else [filling, moved], axis), 2 * shift
    return x


def _pairs(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each element against each other one along `axis`: (own, other, own place, other place)."""
    shape = (*x.shape[: axis + 1], *x.shape[axis:])
    return expand_dims(x, axis + 1), expand_dims(x, axis), iota(shape, axis), iota(shape, axis + 1)


@rewrite("cumsum", label="a masked sum over all pairs")
def _cumsum_by_mask(x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    _, other, place, other_place = _pairs(x, axis)
    counted = where(place <= other_place if reverse else other_place <= place, other, 0)
    return emit("reduce_sum", counted, axes=(axis + 1,))


@rewrite("argsort", needs=["topk"], label="topk")
def _top_all(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    order: Tensor = topk(x, x.shape[axis], axis, descending)[1]
    return order


@rewrite("argsort", label="counting over all pairs")
def _argsort_by_counting(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    """An element's rank is the number of those before it. It needs memory for every pair."""
    own, other, place, other_place = _pairs(x, axis)
    low, high = (own, other) if descending else (other, own)
    before, tied = low < high, own == other
    if x.dtype in FLOATS:
        before, tied = before | ((low == low) & (high != high)), tied | ((own != own) & (other != other))
    ranks = (before | (tied & (other_place < place))).sum(axis + 1)
    return where(expand_dims(ranks, axis) == place, other_place, 0).sum(axis + 1)
