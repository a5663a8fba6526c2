"""The table of ops: for each of Paddle's names, the function that imports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pirkit.formats.paddle_import.node import Node

__all__ = ["CONVERTERS", "Node", "direct", "converts"]

Conversion = Callable[[Node], Any]
_Conversion = TypeVar("_Conversion", bound=Conversion)

CONVERTERS: dict[str, Conversion] = {}


def converts(*names: str) -> Callable[[_Conversion], _Conversion]:
    """Register the meaning of some ops, and of their in-place forms.

    The function gives the first result, or a tuple of the first few. A list is one result.
    """

    def register(function: _Conversion) -> _Conversion:
        for name in names:
            assert name not in CONVERTERS, f"{name} has two converters"
            CONVERTERS[name] = function
        return function

    return register


def direct(name: str, rule: Callable[..., Any], *attributes: str, **renamed: str) -> None:
    """Register an op that is one call of `rule` on its operands. `renamed` maps arguments to attributes."""
    sources = {attribute: attribute for attribute in attributes} | renamed
    converts(name)(lambda node: rule(*node.inputs, **{argument: node[source] for argument, source in sources.items()}))
