"""Ops that read or write at positions that tensors give, and ops that find positions."""

from __future__ import annotations

from pir import Tensor, dtypes
from pir.dims import fresh_symbol
from pir.ops import (
    argsort,
    cast,
    concatenate,
    nonzero,
    take,
    with_shape,
)
from pir.tensor import emit
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.creation import mark_ids
from prim_rules.detection import non_max_suppression
from prim_rules.gathering import gather_elements, gather_nd, put_nd, reverse_sequences, scatter_elements
from prim_rules.padded_attention import write_cache
from prim_rules.sorting import ranks, topk, unique

_REDUCTIONS = {"none": "assign", "add": "add", "mul": "mul", "max": "amax", "min": "amin", "mean": "mean"}

converts("Gather")(lambda node: take(node.input(0), node.input(1), node["axis"]))
converts("GatherElements")(lambda node: gather_elements(node.input(0), node.input(1), node["axis"]))
converts("GatherND")(lambda node: gather_nd(node.input(0), node.input(1), node.get("batch_dims", 0)))


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Tensor:
    return scatter_elements(node.input(0), node.input(1), node.input(2), node["axis"], _reduction(node))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    return put_nd(node.input(0), node.input(1), node.input(2), _reduction(node))


def _reduction(node: Node) -> str:
    return node.choice("reduction", _REDUCTIONS, "none")


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    is_circular = node.choice("mode", {"linear": False, "circular": True})
    return write_cache(node.input(0), node.input(1), node.optional(2), node["axis"], is_circular)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    if {node["time_axis"], node["batch_axis"]} != {0, 1}:
        raise node.invalid("the time axis and the batch axis must be the first two")
    return reverse_sequences(node.input(0), node.input(1), node["time_axis"], node["batch_axis"])


@converts("OneHot")
def _one_hot(node: Node) -> Tensor:
    ids, values = cast(node.input(0), dtypes.INT64), with_shape(node.input(2), [2], "OneHot: values")
    (depth,) = node.static.dims(cast(node.input(1), dtypes.INT64))
    return mark_ids(ids, depth, values[0], values[1], node["axis"], wrap=node.opset >= 11)


@converts("NonZero")
def _non_zero(node: Node) -> Tensor:
    mask = cast(node.input(0), dtypes.BOOL)
    table = emit("nonzero", mask.reshape(mask.shape or [1]), defines=(fresh_symbol(),))
    return table if mask.ndim else table[:0]


@converts("Compress")
def _compress(node: Node) -> Tensor:
    (positions,) = node.array(1).nonzero() if node.is_known(1) else nonzero(node.input(1))
    return take(node.input(0), positions, node["axis"])


@converts("TopK")
def _top_k(node: Node) -> tuple[Tensor, Tensor]:
    (k,) = [node["k"]] if node.opset < 10 else node.dims(1)
    return topk(node.input(0), k, node["axis"], bool(node.get("largest", 1)))


@converts("Unique")
def _unique(node: Node) -> tuple[Tensor, ...]:
    values, first, inverse, counts = unique(node.input(0), True, True, True, node["axis"])
    if node["sorted"]:
        return values, first, inverse, counts
    order = argsort(first)
    return take(values, order, node["axis"]), take(first, order), take(ranks(order), inverse), take(counts, order)


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    boxes = node.input(0)
    if node["center_point_box"]:
        centre, reach = boxes[..., :2], boxes[..., 2:] / 2
        boxes = concatenate([centre - reach, centre + reach], -1)
    limit, overlap, score = (None if x is None else x.reshape(()) for x in map(node.optional, (2, 3, 4)))
    return non_max_suppression(
        boxes, node.input(1), 0 if limit is None else limit, 0.0 if overlap is None else overlap, score
    )
