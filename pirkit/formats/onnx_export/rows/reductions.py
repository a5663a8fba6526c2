"""Reductions, running sums and sorting."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import FLOATS
from pir.ops import concatenate, constant, expand_dims, full, iota, ones, where
from pir.ops.movement import reshaped, transposed
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.tensor import emit
from pir.types import TensorType
from pirkit.formats.onnx_export.forms import is_static, node, nodes, rewrite, row, size, target, wanted
from pirkit.formats.onnx_export.rows.movement import padded, replaced, sliced

_OP_TYPES = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}
_LONGEST_HALF_MEAN = 2048


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    return dims.product(x.shape[axis] for axis in axes)


def _as_rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x with the axes to reduce merged into its last."""
    return reshaped(
        transposed(x, [*(a for a in range(x.ndim) if a not in axes), *axes]), (*wanted().shape, _count(x, axes))
    )


def _may_be_empty(x: Tensor, axes: Sequence[int]) -> bool:
    return not is_static([_count(x, axes)]) and not dims.is_nonnegative(_count(x, axes) - 1)


def _filled_rows(x: Tensor, axes: Sequence[int], combine: str) -> Tensor:
    """`_as_rows`, with an element that changes nothing if a row might have none."""
    rows, extra = _as_rows(x, axes), int(_may_be_empty(x, axes))
    neutral = constant(identity_of(combine, target().stored(x.dtype)), x.dtype)
    return padded(rows, rows.ndim - 1, 0, extra, neutral)


def _reduction_forms(primitive: str) -> None:
    combine, op_type = REDUCTIONS[primitive], _OP_TYPES[primitive]

    @row(primitive)
    def never_empty(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        """Narrow integers and bools are reduced in a wider dtype, whose extreme is not theirs."""
        if combine in ("add", "mul") or x.dtype in FLOATS or x.dtype.itemsize >= 4 or not _may_be_empty(x, axes):
            return None
        return emit(primitive, _filled_rows(x, axes, combine), axes=(wanted().ndim,))

    @row(primitive)
    def direct(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        if _count(x, axes) == 0:
            return full(wanted().shape, identity_of(combine, target().stored(x.dtype)), x.dtype)
        if _count(x, axes) == 1:
            return reshaped(x, wanted().shape)
        has_other_form = combine == "add" or (combine == "mul" and is_static([_count(x, axes)]))
        if has_other_form and x.dtype not in FLOATS and not target().names(op_type):
            return None  # onnxruntime accumulates integers in floating point, which neither wraps nor is exact
        return node(op_type, x, axes=axes, keepdims=0)


for _primitive in REDUCTIONS:
    _reduction_forms(_primitive)


@rewrite("reduce_sum")
def _sum_by_mean(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    count = _count(x, axes)
    if x.dtype not in FLOATS or not dims.is_nonnegative(count - 1):
        return None
    if x.dtype in dtypes.HALVES and not dims.is_nonnegative(_LONGEST_HALF_MEAN - count):
        return None  # the mean could underflow, and the count overflow
    return node("ReduceMean", x, axes=axes, keepdims=0) * count


@rewrite("reduce_sum")
def _sum_by_product(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    rows = _as_rows(x, axes)
    return reshaped(rows @ ones([rows.shape[-1], 1], x.dtype), wanted().shape)


@rewrite("reduce_sum")
def _sum_by_running_sum(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    if x.dtype in dtypes.HALVES:
        return None  # a running sum of ones stops at 2048
    rows = _as_rows(x, axes)
    rows = padded(rows, rows.ndim - 1, 0, int(not is_static(rows.shape[-1:])))  # so that each row has a last sum
    running = node("CumSum", rows, constant(rows.ndim - 1), gives=rows.type)
    return reshaped(sliced(running, rows.ndim - 1, rows.shape[-1] - 1, 1), wanted().shape)


def _extreme_forms(primitive: str, opposite: str, largest: bool) -> None:
    @rewrite(primitive)
    def mirrored(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        if x.dtype in FLOATS:
            return -node(opposite, -x, axes=axes, keepdims=0)
        return ~node(opposite, ~x, axes=axes, keepdims=0)

    @rewrite(primitive)
    def by_count(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        if x.dtype != dtypes.BOOL:
            return None
        found = (x if largest else ~x).astype(dtypes.FLOAT32).sum(axes).astype(dtypes.BOOL)
        return found if largest else ~found

    @rewrite(primitive)
    def first_in_order(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        rows = _filled_rows(x, axes, REDUCTIONS[primitive])
        shape = (*wanted().shape, 1)
        gives = [x.type.with_shape(shape), TensorType(dtypes.INT64, shape)]
        return reshaped(nodes("TopK", rows, size(1), largest=None if largest else 0, gives=gives)[0], wanted().shape)


_extreme_forms("reduce_max", "ReduceMin", True)
_extreme_forms("reduce_min", "ReduceMax", False)


def _halving_form(primitive: str) -> None:
    @rewrite(primitive)
    def halved(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
        if not is_static(x.shape[axis] for axis in axes) or (x.dtype in dtypes.HALVES and primitive == "reduce_sum"):
            return None
        for axis in axes:
            odd: list[Tensor] = []
            while (extent := x.shape[axis]) > 1:
                half = extent // 2
                odd += [sliced(x, axis, extent - 1, 1)] if extent % 2 else []
                x = emit(REDUCTIONS[primitive], sliced(x, axis, 0, half), sliced(x, axis, half, half))
            for item in odd:
                x = emit(REDUCTIONS[primitive], x, item)
        return reshaped(x, wanted().shape)


for _primitive in REDUCTIONS:
    _halving_form(_primitive)


@row("cumsum")
def _cumsum(x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return node("CumSum", x, constant(axis), reverse=1 if reverse else None)


@rewrite("cumsum")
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


@rewrite("cumsum")
def _cumsum_by_mask(x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    _, other, place, other_place = _pairs(x, axis)
    counted = where(place <= other_place if reverse else other_place <= place, other, 0)
    return emit("reduce_sum", counted, axes=(axis + 1,))


@row("argsort")
def _top_all(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    largest = None if descending else 0
    return nodes("TopK", x, size(x.shape[axis]), axis=axis, largest=largest, gives=[x.type, wanted()])[1]


@rewrite("argsort")
def _argsort_by_counting(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    """An element's rank is the number of those before it. It needs memory for every pair."""
    own, other, place, other_place = _pairs(x, axis)
    low, high = (own, other) if descending else (other, own)
    before, tied = low < high, own == other
    if x.dtype in FLOATS:
        before, tied = before | ((low == low) & (high != high)), tied | ((own != own) & (other != other))
    ranks = (before | (tied & (other_place < place))).sum(axis + 1)
    return where(expand_dims(ranks, axis) == place, other_place, 0).sum(axis + 1)
