"""Zeroing the unused rows of a sliding cache, where onnxruntime's GroupQueryAttention leaves whatever was in memory."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper, parser

from pirkit.formats.onnx_nodes import all_nodes, subgraphs
from pirkit.formats.onnx_schemas import domain_of, full_type
from pirkit.formats.onnxruntime_ops import MS

_DOMAIN = "pirkit.check"
_LEAST_OPSET = 15  # for CastLike

_USED_ROWS = """
    UsedRows <window> (cache, last) => (y) {
        zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  two = Constant<value_int = 2>()
        by_batch = Constant<value_ints = [-1, 1, 1, 1]>()  by_row = Constant<value_ints = [-1, 1]>()
        least = Constant<value_int : int = @window>()
        shape = Shape(cache)  capacity = Gather(shape, two)  spare = Sub(capacity, least)  step = Add(spare, one)
        wide = Cast<to = 7>(last)  tokens = Add(wide, one)  excess = Sub(tokens, capacity)  over = Max(excess, zero)
        rounded = Add(over, spare)  steps = Div(rounded, step)  dropped = Mul(steps, step)  held = Sub(tokens, dropped)
        ends = Reshape(held, by_batch)  numbers = Range(zero, capacity, one)  rows = Reshape(numbers, by_row)
        is_used = Less(rows, ends)  blank = CastLike(zero, cache)  y = Where(is_used, cache, blank)
    }"""


def with_unused_rows_zeroed(model: ModelProto) -> ModelProto:
    """A copy, if there is anything to do."""
    opset = next((each.version for each in model.opset_import if not domain_of(each.domain)), 0)
    if opset < _LEAST_OPSET or not any(map(_window_of, all_nodes(model))):
        return model
    model = copy.deepcopy(model)
    model.functions.append(parser.parse_function(f'<domain: "{_DOMAIN}", opset_import: ["": {opset}]> {_USED_ROWS}'))
    model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    _edit(model.graph)
    return model


def _window_of(node: NodeProto) -> int:
    """0 unless its cache slides."""
    given: dict[Any, int] = {each.name: each.i for each in node.attribute}
    slides = full_type(node) == MS + "GroupQueryAttention" and given.get("sliding_window_cache") and len(node.input) > 5
    return given.get("local_window_size", 0) if slides else 0


def _edit(graph: GraphProto) -> None:
    nodes = [each for node in graph.node for each in _edited(copy.deepcopy(node))]
    del graph.node[:]
    graph.node.extend(nodes)


def _edited(node: NodeProto) -> Iterator[NodeProto]:
    for graph in subgraphs(node):
        _edit(graph)
    yield node
    if window := _window_of(node):
        for place, name in enumerate(node.output[1:3], 1):
            if name:
                node.output[place] = raw = f"{name}/{_DOMAIN}"
                yield helper.make_node("UsedRows", [raw, node.input[5]], [name], domain=_DOMAIN, window=window)
