"""Nested tuples, lists and dicts, as the arguments and results of traced functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with each leaf replaced. None is an empty tree; a dict is visited in the order of its keys' text."""
    if isinstance(tree, tuple | list):
        children = [map_leaves(function, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if isinstance(tree, dict):
        mapped = {key: map_leaves(function, tree[key]) for key in sorted(tree, key=str)}
        return {key: mapped[key] for key in tree}
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def rebuild(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """A tree of the same structure with other leaves."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def structure(tree: Any) -> str:
    """The structure alone, as text. Tuples and lists count as the same."""
    if isinstance(tree, tuple | list):
        return f"({', '.join(map(structure, tree))})"
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {structure(tree[key])}" for key in sorted(tree, key=str)) + "}"
    return "None" if tree is None else "tensor"
