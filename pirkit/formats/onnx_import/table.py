"""The table of ops: for each op type, and each opset that changed its meaning, the function that imports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_schemas import NEWEST_OPSET
from pirkit.formats.source_node import Item

__all__ = ["ROWS", "Node", "as_standard", "find_row", "row"]

Row = Callable[[Node], Any]
_Row = TypeVar("_Row", bound=Row)

ROWS: dict[str, dict[int, Row]] = {}


def row(*op_types: str, since: int = 1) -> Callable[[_Row], _Row]:
    """Register the meaning of some ops from opset `since` on. The function gives a node's output, or a tuple."""

    def register(function: _Row) -> _Row:
        for op_type in op_types:
            versions = ROWS.setdefault(op_type, {})
            assert since not in versions, f"{op_type} has two rows for opset {since}"
            versions[since] = function
        return function

    return register


def find_row(op_type: str, opset: int) -> Row | None:
    versions = ROWS.get(op_type, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def as_standard(op_type: str, node: Node, *inputs: Item, opset: int = NEWEST_OPSET) -> Any:
    """What a standard op gives with the attributes of `node`, on `inputs` or else on the node's own."""
    meaning = find_row(op_type, opset)
    assert meaning is not None
    return meaning(node.as_op(op_type, inputs or node.items, opset))
