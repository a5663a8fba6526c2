"""The table of ops: for each op type, and each opset that changed its meaning, the function that imports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_schemas import NEWEST_OPSET
from pirkit.formats.source_node import Item

__all__ = ["CONVERTERS", "Node", "as_standard", "find_converter", "converts"]

Conversion = Callable[[Node], Any]
_Conversion = TypeVar("_Conversion", bound=Conversion)

CONVERTERS: dict[str, dict[int, Conversion]] = {}


def converts(*op_types: str, since: int = 1) -> Callable[[_Conversion], _Conversion]:
    """Register the meaning of some ops from opset `since` on. The function gives a node's output, or a tuple."""

    def register(function: _Conversion) -> _Conversion:
        for op_type in op_types:
            versions = CONVERTERS.setdefault(op_type, {})
            assert since not in versions, f"{op_type} has two converters for opset {since}"
            versions[since] = function
        return function

    return register


def find_converter(op_type: str, opset: int) -> Conversion | None:
    versions = CONVERTERS.get(op_type, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def as_standard(op_type: str, node: Node, *inputs: Item, opset: int = NEWEST_OPSET) -> Any:
    """What a standard op gives with the attributes of `node`, on `inputs` or else on the node's own."""
    meaning = find_converter(op_type, opset)
    assert meaning is not None
    return meaning(node.as_op(op_type, inputs or node.items, opset))
