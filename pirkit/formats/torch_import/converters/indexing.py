"""Reading and writing at positions that tensors give."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes
from pir.dims import Dim
from pir.errors import UnsupportedError
from pir.ops import scatter_axes, slice_axes
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.ops.operands import broadcast_shapes
from pirkit import ops as pk
from pirkit.formats.torch_import.gradient_marks import with_gradient, without_gradient
from pirkit.formats.torch_import.table import Call, converted, converts, fitting, pull_back, with_an_axis
from prim_rules.bags import bag_numbers, bag_winners, embedding_bag
from prim_rules.gathering import gather_elements, scatter_elements
from prim_rules.indexing import set_value

_REDUCTIONS = {"sum": "add", "prod": "mul"}
_BAG_MODES = ("sum", "mean", "max")
# PyTorch's kernel divides by the counts of other ids than it documents, so there is no one right gradient.
_BAGS_BY_FREQUENCY = "scale_grad_by_freq has no counterpart for bags"


def _from_front(index: Tensor, x: Tensor, axis: int) -> Tensor:
    """These ops refuse a negative index, where our rules count from the end: put it out of their range too."""
    index = pk.cast(with_an_axis(index), dtypes.INT64)
    return pk.where(index < 0, index - with_an_axis(x).shape[axis], index)


@converts("index_select")
def index_select(call: Call, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return call.shaped(pk.index_select(with_an_axis(x), _from_front(index, x, axis), axis))


@converts("gather")
def gather(call: Call, x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if index.size == 0:
        return pk.zeros(index.shape, x.dtype)
    return call.shaped(gather_elements(with_an_axis(x), _from_front(index, x, axis), axis))


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter(
    call: Call, x: Tensor, axis: int, index: Tensor, source: Any, reduce: str = "assign", include_self: bool = True
) -> Tensor:
    if index.size == 0:
        return x
    index, source = _from_front(index, x, axis), converted(fitting(source, x.dtype), x.dtype)
    if source.ndim:
        source = slice_axes(source, [0] * source.ndim, index.shape)
    reduce = _REDUCTIONS.get(reduce, reduce)
    return call.shaped(pk.put_along_axis(with_an_axis(x), index, source, axis, reduce, include_self, broadcast=False))


@converts("scatter_add")
def scatter_add(call: Call, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(call, x, axis, index, source, "sum")


@converts("index_reduce")
def index_reduce(
    call: Call, x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    source = with_an_axis(source)
    index = index.reshape([index.size if each == axis % source.ndim else 1 for each in range(source.ndim)])
    return scatter(call, x, axis, pk.broadcast_to(index, source.shape), source, reduce, include_self)


@converts("put")
def put(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    x, index, source = (each.reshape([each.size]) for each in (x, index, source))
    return call.shaped(index_put(call, x, [index], source, accumulate))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype.name in ("bool", "uint8")


def _numpy_index(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if i is None else pk.cast(i, dtypes.BOOL) if _is_mask(i) else i for i in indices)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return x[_numpy_index(indices)]


@converts("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    if not accumulate:
        items = _numpy_index(indices)
        return set_value(x, items[0] if len(items) == 1 else items, values)
    per_axis = [each for item in indices for each in (pk.nonzero(item) if _is_mask(item) else [item])]
    axes = [axis for axis, item in enumerate(per_axis) if item is not None]
    positions = [item for item in per_axis if item is not None]
    # Index tensors that stand apart put their axes first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*others[:first], *axes, *others[first:]]
    x = transposed(x, order)
    shape = (*x.shape[:first], *broadcast_shapes([p.shape for p in positions], "index"), *x.shape[first + len(axes) :])
    updates = pk.broadcast_to(
        reshaped(pk.cast(values, x.dtype), values.shape[max(values.ndim - len(shape), 0) :]), shape
    )
    combine = "maximum" if x.dtype == dtypes.BOOL else "add"
    added = scatter_axes(x, updates, positions, range(first, first + len(axes)), combine=combine)
    return transposed(added, inverse_permutation(order))


@converts("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    return pk.stack(pk.nonzero(x), 1)[:, : x.ndim]


@converts("nonzero_static")
def nonzero_static(call: Call, x: Tensor, size: Dim, fill_value: int) -> Tensor:
    padded = pk.concat([nonzero(call, x), pk.full(call.shape, fill_value, dtypes.INT64)])
    return slice_axes(padded, [0, 0], call.shape)


converts("masked_select")(lambda call, x, mask: pk.masked_select(x, mask))
converts("masked_scatter")(
    lambda call, x, mask, source: pk.masked_scatter(pk.broadcast_to(x, call.shape), mask, source)
)


@converts("masked_scatter_backward")
def masked_scatter_backward(call: Call, cotangent: Tensor, mask: Tensor, _: Any) -> Tensor | None:
    blank = pk.zeros(call.shape, call.dtype)
    return pull_back(lambda source: pk.masked_scatter(pk.zeros_like(cotangent), mask, source), cotangent, blank)[0]


@converts("repeat_interleave.Tensor")
def repeated_positions(call: Call, counts: Tensor, output_size: Dim | None) -> Tensor:
    return pk.repeat_interleave(pk.arange(counts.shape[0]), counts)


@converts("embedding")
def embedding(call: Call, weight: Tensor, ids: Tensor, padding_idx: Dim, scale_grad_by_freq: bool, _: bool) -> Tensor:
    """PyTorch reads the padding row like any other, and only gives it no gradient."""
    if scale_grad_by_freq:
        uses = _uses(ids, weight.shape[0])
        (weight,) = with_gradient([weight], [weight, uses], lambda gs, _, given: [gs[0] / given[1], None])
    y = pk.embedding(ids, weight)
    return y if padding_idx == -1 else pk.where((ids == padding_idx)[..., None], pk.stop_gradient(y), y)


@converts("embedding_dense_backward")
def embedding_backward(
    call: Call, cotangent: Tensor, ids: Tensor, count: Dim, padding_idx: Dim, scale_grad_by_freq: bool
) -> Tensor:
    (cotangent,) = call.operands(cotangent)
    blank = pk.zeros(call.shape, cotangent.dtype)
    (total,) = pull_back(lambda weight: embedding(call, weight, ids, padding_idx, False, False), cotangent, blank)
    assert total is not None
    return total / _uses(ids, count) if scale_grad_by_freq else total


def _uses(ids: Tensor, count: Dim) -> Tensor:
    """A column: how often each row is read, and 1 for a row that is not."""
    ones = pk.ones(ids.shape, dtypes.FLOAT32)
    return pk.maximum(scatter_axes(pk.zeros([count], ones.dtype), ones, [ids], [0], combine="add"), 1)[:, None]


@converts("_embedding_bag", "_embedding_bag_forward_only")
def bags(
    call: Call,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    shares: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor]:
    """The results after the first are for the backward ops: each id's bag, each bag's size, and its largest's id."""
    starts = slice_axes(offsets, [0], call.shape[:1])
    padding = None if padding_idx < 0 else padding_idx
    table = without_gradient(weight, [], _BAGS_BY_FREQUENCY) if scale_grad_by_freq else weight
    y = embedding_bag(ids, table, starts, _BAG_MODES[mode], shares, padding)
    numbers = bag_numbers(starts, ids.shape[0])
    blank = pk.zeros(starts.shape, dtypes.INT64)
    sizes = pk.index_add(blank, numbers, 0, pk.cast(ids != padding_idx, dtypes.INT64))
    winners = bag_winners(ids, weight, starts, padding) if _BAG_MODES[mode] == "max" else sizes
    extras = zip((numbers, sizes, winners), map(call.shape_of, call.example[1:]), strict=True)
    # Which of them PyTorch fills, and how far, depends on the kernel that it chooses.
    return [y, *(pk.pad(x, [0, shape[0] - x.shape[0]]) if len(shape) == 1 else x for x, shape in extras)]


@converts("_embedding_bag_backward")
def bags_backward(call: Call, cotangent: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor | None:
    _, sizes, winners, _, by_frequency, mode, _, shares, padding_idx = rest
    blank = pk.zeros(call.shape, call.dtype)
    if _BAG_MODES[mode] == "max":
        is_filled = slice_axes(sizes, [0], cotangent.shape[:1])[:, None] > 0
        return scatter_elements(blank, winners, pk.where(is_filled, cotangent, 0), 0, "add")
    if by_frequency:
        raise UnsupportedError(_BAGS_BY_FREQUENCY)
    starts, padding = slice_axes(offsets, [0], cotangent.shape[:1]), None if padding_idx < 0 else padding_idx
    return pull_back(lambda w: embedding_bag(ids, w, starts, _BAG_MODES[mode], shares, padding), cotangent, blank)[0]
