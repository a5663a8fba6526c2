"""The table of ops: for each of Paddle's names, the function that imports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pirkit.formats.paddle_import.node import Node

__all__ = ["ROWS", "Node", "direct", "row"]

Row = Callable[[Node], Any]
_Row = TypeVar("_Row", bound=Row)

ROWS: dict[str, Row] = {}


def row(*names: str) -> Callable[[_Row], _Row]:
    """Register the meaning of some ops, and of their in-place forms.

    The function gives the first result, or a tuple of the first few. A list is one result.
    """

    def register(function: _Row) -> _Row:
        for name in names:
            assert name not in ROWS, f"{name} has two rows"
            ROWS[name] = function
        return function

    return register


def direct(name: str, rule: Callable[..., Any], *attributes: str, **renamed: str) -> None:
    """Register an op that is one call of `rule` on its operands. `renamed` maps arguments to attributes."""
    sources = {attribute: attribute for attribute in attributes} | renamed
    row(name)(lambda node: rule(*node.inputs, **{argument: node[source] for argument, source in sources.items()}))
