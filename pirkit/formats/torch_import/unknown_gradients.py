"""Finding where PyTorch's gradient runs code that an exported graph does not hold, so that `pk.grad` can refuse."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from pirkit.formats.torch_import.gradient_marks import UNKNOWN_GRADIENT
from pirkit.formats.torch_import.rule_calls import calls_rule

_FRAME = re.compile(r'File "([^"]+)", line \d+, in (\S+)\n?((?! *File ").*)')
_PYTORCHS_FRAME = re.compile(r"[/\\]torch[/\\](nn|_dynamo)[/\\]|^<eval_with_key>")
_HOOKED = "{} has a gradient hook, which pirkit cannot run; remove it, or write it as an autograd.Function"
_IN_FUNCTION = (
    "this op seems to belong to an autograd.Function, whose backward torch.export has dropped; "
    "pk.from_torch keeps it, outside torch.cond and its like"
)


@contextmanager
def marking_hooks(root: Any) -> Iterator[None]:
    """Around an export: mark the tensors that get a hook, and the results of the modules that have one."""
    register_hook = torch.Tensor.register_hook

    def mark_tensor(tensor: Any, hook: Any) -> Any:
        if is_fake(tensor):
            UNKNOWN_GRADIENT(tensor, [], _HOOKED.format("a tensor"))
        return register_hook(tensor, hook)

    def read_grad_fn(tensor: Any) -> Any:
        """Its own methods cannot be replaced, so the sign is that the reader goes on to name one of them."""
        reader = sys._getframe(1)
        is_pytorch = reader.f_globals.get("__name__", "").partition(".")[0] == "torch"
        if not is_pytorch and not {"register_hook", "register_prehook"}.isdisjoint(reader.f_code.co_names):
            UNKNOWN_GRADIENT(tensor, [], _HOOKED.format("a tensor's grad_fn"))
        with torch._C.DisableTorchFunction():
            return torch.Tensor.grad_fn.__get__(tensor)

    def mark_results(module: Any, args: Any, results: Any) -> None:
        for y in tree_leaves(results):
            if isinstance(y, torch.Tensor) and is_fake(y):
                UNKNOWN_GRADIENT(y, [], _HOOKED.format(f"a module {type(module).__name__}"))

    with (
        patch.object(torch.Tensor, "register_hook", mark_tensor),
        patch.object(FakeTensor, "grad_fn", property(read_grad_fn)),
        ExitStack() as handles,
    ):
        for module in root.modules():
            if any(module._get_backward_hooks()) or module._get_backward_pre_hooks():
                handles.enter_context(module.register_forward_hook(mark_results))
        yield


def mark_hooked_parameters(exported: Any, module: Any) -> None:
    parameters, names = dict(module.named_parameters(remove_duplicate=False)), exported.graph_signature
    for node in exported.graph.find_nodes(op="placeholder"):
        if (name := names.inputs_to_parameters.get(node.name)) in parameters and parameters[name]._backward_hooks:
            _mark(node, [], _HOOKED.format(f"the parameter {name!r}"), exported.graph.output_node())


def _mark(node: Node, inputs: Sequence[Node], reason: str, before: Node) -> None:
    with node.graph.inserting_before(before):
        node.graph.call_function(UNKNOWN_GRADIENT, (node, list(inputs), reason))


def is_in_function(node: Node) -> bool:
    """By the only sign that a graph keeps: the frames called `forward` in the node's stack trace."""
    if node.target is torch.ops.aten.view_as.default and node.args[0] is node.args[1]:
        return True  # PyTorch's own copy of an argument that a Function returns
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if any(file.endswith("autograd_function.py") for file, _, _ in frames):
        return True  # a strict export keeps all frames
    callers = ["", *(line for _, _, line in frames)]
    calls = [
        caller
        for (file, name, _), caller in zip(frames, callers, strict=False)
        if name == "forward" and not _PYTORCHS_FRAME.search(file) and "forward(" not in caller
    ]
    modules = [kind for path, kind in (node.meta.get("nn_module_stack") or {}).values() if path != "_export_root"]
    own = [kind for kind in modules if not str(kind).startswith("torch.nn.")]
    return len(calls) > max(len(own), 1) or any(".apply(" in caller for caller in calls)


def _has_own_gradient(node: Node) -> bool:
    """A custom op that PyTorch will replace by its definition, though it has a gradient formula."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace == "aten" or calls_rule(node):
        return False
    keys = ("Autograd", "AutogradCPU")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(node.target.name(), key) for key in keys)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def mark_lost_gradients(graph: Any, in_function: Sequence[Node]) -> None:
    """Each of a Function's ops depends, for its gradient, on all that the Function has read, even by way of a bool."""
    read: dict[Node, None] = {}
    lost = set(in_function)
    for node in list(graph.nodes):
        if node in lost:
            read |= dict.fromkeys(filter(_is_tensor, node.all_input_nodes))
            inputs, reason = [x for x in read if x not in lost], _IN_FUNCTION
        elif _has_own_gradient(node):
            inputs = list(filter(_is_tensor, node.all_input_nodes))
            reason = f"{node.target} has a gradient formula of its own, which pirkit cannot run"
        else:
            read = {} if _is_tensor(node) else read
            continue
        for y in filter(_is_tensor, [node] if _is_tensor(node) else list(node.users)):
            _mark(y, inputs, reason, y.next)
