"""Whether two exports of a module compute the same once some of their sizes are fixed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pirkit.formats.torch_import.graph import attribute
from pirkit.formats.torch_import.table import aten_op

_RESHAPING = set(map(aten_op, ("expand", "slice.Tensor", "view", "reshape", "contiguous", "repeat")))
_ATTENTION = aten_op("scaled_dot_product_attention")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def are_equal_at(first: Any, second: Any, sizes: Mapping[Any, int]) -> bool:
    """False may only mean that it cannot be shown."""

    def contents(exported: Any) -> Any:
        constants = [x.tolist() if isinstance(x, torch.Tensor) else x for x in exported.constants.values()]
        return _listing(exported.graph_module, sizes), repr(constants), exported.call_spec.out_spec

    return set(second._guards_code) <= set(first._guards_code) and bool(contents(first) == contents(second))


def _listing(module: Any, sizes: Mapping[Any, int]) -> list[Any]:
    """A graph's ops, less those that do nothing at these sizes, and with each symbolic number as its formula."""
    names: dict[Node, str] = {}
    ops: list[Any] = []

    def text(item: Any) -> str:
        if isinstance(item, Node):
            return names[item]
        return str(item.node.expr.subs(sizes)) if isinstance(item, _SYMBOLIC) else repr(item)

    def shape(node: Node) -> list[str]:
        return list(map(text, node.meta["val"].shape))

    for node in module.graph.nodes:
        example, target, args, kwargs = node.meta.get("val"), node.target, node.args, dict(node.kwargs)
        if isinstance(example, _SYMBOLIC) and "unbacked_bindings" not in node.meta:
            names[node] = text(example)
        elif node.op == "call_function" and target in _RESHAPING and shape(node) == shape(args[0]):
            names[node] = names[args[0]]
        else:
            if node.op == "get_attr" and isinstance(attribute(node), GraphModule):
                target = _listing(attribute(node), sizes)
            if target is _ATTENTION and shape(args[1])[-2] == "1":  # a causal mask never hides the first key
                args = (*args, *(None, 0.0)[len(args) - 3 :])[:5]
            names[node] = f"%{len(ops)}"
            ops.append((target, torch.fx.node.map_aggregate((args, kwargs), text)))
    return ops
