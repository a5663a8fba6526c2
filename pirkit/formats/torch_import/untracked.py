"""What autograd does not track: `no_grad` and `inference_mode` regions, and writes to detached tensors.

PyTorch forgets these when it makes a graph functional, so they are first spelt out in ops that it keeps.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.fx import Graph, GraphModule, Node

from pirkit.formats.torch_import.gradient_marks import STRAIGHT_THROUGH
from pirkit.formats.torch_import.graph import attribute
from pirkit.formats.torch_import.unknown_gradients import is_in_function, mark_lost_gradients

_ATEN = torch.ops.aten
_UNTRACKED = "pirkit_untracked"
_is_tracked = ContextVar("pirkit_is_tracked", default=False)


def marking_untracked_ops() -> AbstractContextManager[Any]:
    """Around an export, whose own record misses `inference_mode`, `autograd.grad` and `no_grad` inside `autocast`."""
    create_node = Graph.create_node

    def create_marked(*args: Any, **kwargs: Any) -> Node:
        node: Node = create_node(*args, **kwargs)
        if not torch.is_grad_enabled() and not _is_tracked.get():
            node.meta[_UNTRACKED] = True
        return node

    return patch.object(Graph, "create_node", create_marked)


@contextmanager
def tracking(is_tracked: bool) -> Iterator[None]:
    """For ops that belong to the code around an `autograd.Function`, though they are traced where gradients are off."""
    token = _is_tracked.set(is_tracked)
    try:
        yield
    finally:
        _is_tracked.reset(token)


def spell_out_gradients(exported: Any, has_function_marks: bool) -> None:
    """`has_function_marks` says that each `autograd.Function` outside control flow has left a mark of its own."""
    root = exported.graph_module
    with root._set_replace_hook(exported.graph_signature.get_replace_hook()):
        _spell_out(root, not has_function_marks)


def _spell_out(module: Any, finds_functions: bool) -> None:
    graph = module.graph
    untracked, doubtful = _inline_regions(module, finds_functions)
    untracked |= {node for node in graph.nodes if node.meta.get(_UNTRACKED)}
    in_function = [node for node in graph.nodes if node in doubtful or (finds_functions and is_in_function(node))]
    _detach_operands(graph, untracked.difference(in_function))
    for node in graph.find_nodes(op="call_function", target=_ATEN.detach_.default):  # later ops read its result
        with graph.inserting_before(node):
            node.replace_all_uses_with(_call(_ATEN.detach.default, node.args[0]))
        graph.erase_node(node)
    _separate_written_aliases(graph)
    mark_lost_gradients(graph, in_function)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(inner := attribute(node), GraphModule):
            _spell_out(inner, finds_functions or any("autocast" not in str(user.target) for user in node.users))
    module.recompile()


def _inline_regions(module: Any, finds_functions: bool) -> tuple[set[Node], set[Node]]:
    """The nodes that ran without gradients, and those of which that is only what export says.

    A region that holds a Function may be the Function's own, and one that starts inside a Function may never end.
    """
    graph, untracked, doubtful = module.graph, set[Node](), set[Node]()
    for call in graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled):
        is_enabled, holder, *operands = call.args
        region, previous = attribute(holder), holder.prev
        copies = dict(zip(region.graph.find_nodes(op="placeholder"), operands, strict=True))
        for name, child in region.named_children():
            module.add_submodule(f"{holder.target}_{name}", child)
        with graph.inserting_before(call):
            results = graph.graph_copy(region.graph, copies)
        added = [copy for node, copy in copies.items() if node.op != "placeholder"]
        for node in added:
            node.target = f"{holder.target}_{node.target}" if node.op == "get_attr" else node.target
        for part in list(call.users):
            part.replace_all_uses_with(results[part.args[1]])
            graph.erase_node(part)
        graph.erase_node(call)
        graph.erase_node(holder)
        module.delete_submodule(holder.target)
        if finds_functions and (previous in doubtful or any(map(is_in_function, added))):
            doubtful.update(added)
        elif not is_enabled:
            untracked.update(added)
    return untracked, doubtful


def _is_real(node: Any) -> bool:
    example = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def _written(node: Node) -> list[Node]:
    """The floating-point tensors whose elements a node overwrites."""
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.inplace_view in node.target.tags:
        return []
    parameters = node.target._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    targets = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [x for each in targets for x in (each if isinstance(each, list | tuple) else [each]) if _is_real(x)]


def _aliased(node: Node) -> Node | None:
    """The operand that a node's result is, or is a view of."""
    if node.target is operator.getitem:
        return _aliased(node.args[0])
    schema = getattr(node.target, "_schema", None) if isinstance(node.target, torch._ops.OpOverload) else None
    if schema is None or not schema.returns or schema.returns[0].alias_info is None:
        return None
    source: Node = next(iter(_written(node)), node.args[0])
    return source if isinstance(source, Node) and not _is_converted(node, source) else None


def _is_converted(node: Node, source: Node) -> bool:
    """Ops such as `reshape` and `to` may give a view, or a copy. Their examples tell which."""
    y, x = node.meta.get("val"), source.meta.get("val")
    are_tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
    return are_tensors and x.dtype != y.dtype


def _call(op: Any, *operands: Node) -> Node:
    """A new node whose result is like its first operand."""
    node: Node = operands[0].graph.call_function(op, operands)
    node.meta["val"] = operands[0].meta["val"]
    return node


def _detach_operands(graph: Any, untracked: set[Node]) -> None:
    for node in [node for node in graph.nodes if node in untracked]:
        if (itself := _aliased(node)) in _written(node) and itself is not None:
            node.replace_all_uses_with(itself)  # it keeps the history that it had
        for operand in filter(_is_real, node.all_input_nodes):
            if operand not in untracked:
                with graph.inserting_before(node):
                    node.replace_input_with(operand, _call(_ATEN.detach.default, operand))


def _owner(node: Node) -> Node:
    """Of the memory that a node lies in, going no further back than a `detach`."""
    while node.target is not _ATEN.detach.default and (source := _aliased(node)) is not None:
        node = source
    return node


def _separate_written_aliases(graph: Any) -> None:
    """A detached tensor shares its source's elements, and not its history. A functional graph would share both.

    So one that is written to gets memory of its own, and each write to either is repeated, untracked, on the other.
    """
    nodes = list(graph.nodes)
    separate: set[Node] = set()
    for owner in (_owner(x) for node in nodes for x in _written(node)):
        while owner.target is _ATEN.detach.default:
            separate.add(owner)
            owner = _owner(owner.args[0])
    twins: list[tuple[Node, Node]] = []
    for node in nodes:
        with graph.inserting_before(node.next):
            if node in separate:
                copy = _call(_ATEN.clone.default, node)
                node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
                twins += [(copy, node.args[0]), (node.args[0], copy)]
            for x in _written(node):
                _repeat_write(_memory(x), twins, None)


def _memory(node: Node) -> Node:
    while (source := _aliased(node)) is not None:
        node = source
    return node


def _repeat_write(memory: Node, twins: list[tuple[Node, Node]], came_from: Node | None) -> None:
    for changed, other in twins:
        if _memory(changed) is memory and _memory(other) is not came_from:
            _call(_ATEN.copy_.default, other, _call(STRAIGHT_THROUGH, changed, other))
            _repeat_write(_memory(other), twins, memory)
