"""Built-in rules that the user has replaced. PyTorch's gradient formulas know only the originals."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pir import Operation, PirError
from pir.composite import COMPOSITE_TABLE
from pirkit.formats.torch_import.table import CONVERTERS
from pirkit.torch_backend.partition import Partition


def overridden_rules() -> frozenset[str]:
    return frozenset(name for name, composite in COMPOSITE_TABLE.items() if composite.overrides_built_in)


def rule_used(node: Node, names: Collection[str]) -> str | None:
    """One of the rules `names` that the node's converter uses, at any depth."""
    if not names or node.target not in CONVERTERS:
        return None
    trial = Partition({}, ())
    try:
        trial.add(node)
    except PirError:
        return None
    return _rule_among(trial.ops(), names)


def _rule_among(ops: Iterable[Operation], names: Collection[str]) -> str | None:
    for op in ops:
        if op.name in names:
            return op.name
        for block in [*op.regions, *([op.body.block] if op.body else [])]:
            if found := _rule_among(block.ops, names):
                return found
    return None


def lone_node(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
    """A call that is being traced, as the node of a graph of its own."""
    graph = Graph()

    def placeholder(value: Any) -> Any:
        if not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = value
        return node

    node = graph.call_function(op, map_aggregate(tuple(args), placeholder), map_aggregate(dict(kwargs), placeholder))
    with torch._C._AutoDispatchBelowAutograd():
        node.meta["val"] = op(*args, **kwargs)
    return node
