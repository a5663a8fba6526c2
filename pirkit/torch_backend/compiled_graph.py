"""A functional ATen graph, cut into programs at the ops that stay in PyTorch.

Views that leave a program are taken in PyTorch too, of a base that the program gives. That costs no copy, and gives
them the strides and the aliasing that they have in eager mode.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch._guards import TracingContext
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import Graph, GraphModule, Node

from pir import PirError
from pir.errors import UnsupportedError
from pir.forks import ForkSafe
from pirkit.formats.torch_import.graph import attribute, op_name, refusal, viewed_node
from pirkit.formats.torch_import.tensors import is_known
from pirkit.torch_backend.overrides import rule_used
from pirkit.torch_backend.partition import Partition, Source
from pirkit.torch_backend.weight_stamps import can_be_frozen
from pirkit.torch_backend.whole_ops import is_whole

_Step: TypeAlias = Node | Partition


class FallbackWarning(UserWarning):
    """An op runs in PyTorch, because pirkit cannot take it."""


class CompiledGraph:
    """Called with a list of arguments. It is built at the first call, where an error reaches the caller unwrapped."""

    def __init__(
        self,
        module: Any,
        strict: bool,
        frozen: bool = False,
        written: Collection[int] = (),
        overridden: Collection[str] = (),
        rules: Mapping[str, Any] | None = None,
    ) -> None:
        """Only whole ops may use the rules in `overridden`, since the others have PyTorch's gradient formulas."""
        self._overridden, self._rules = overridden, rules
        self._module, self._strict, self._frozen, self._written = module, strict, frozen, written
        self._run: Callable[..., Any] | None = None
        self._turns = ForkSafe()
        self._boxed_call = True  # on the instance, from where AOTAutograd's wrappers copy it
        _complete_examples(module.graph)

    def __call__(self, arguments: list[Any]) -> Any:
        return (self._run or self._build(arguments))(*arguments)

    def _build(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        with self._turns.lock:
            if self._run is None:
                graph = self._module.graph
                weights = {
                    node
                    for place, node in enumerate(graph.find_nodes(op="placeholder"))
                    if self._frozen and place not in self._written and can_be_frozen(arguments[place])
                }
                self._run = _host_function(graph, _cut(graph, weights, self._strict, self._overridden, self._rules))
        return self._run


def _complete_examples(graph: Any) -> None:
    """The partitioner leaves the draws that activation checkpointing repeats without the example of their result."""
    for node in graph.nodes:
        if _is_part(node) and "val" not in node.meta and "val" in node.args[0].meta:
            node.meta["val"] = node.args[0].meta["val"][node.args[1]]
        elif node.target in (run_and_save_rng_state, run_with_rng_state) and "val" not in node.meta:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda used: used.meta["val"])
            with TracingContext.get().fake_mode:
                node.meta["val"] = node.target(*args, **kwargs)


def _given_sizes(graph: Any) -> dict[Any, Source]:
    """Where to find each of the symbols that the graph's arguments determine."""
    sources: dict[Any, Source] = {}
    for node in graph.find_nodes(op="placeholder"):
        example = node.meta.get("val")
        is_tensor = isinstance(example, torch.Tensor) and not example.is_nested
        for axis, size in enumerate(example.shape) if is_tensor else [(None, example)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and is_known(size >= 0):
                sources.setdefault(size.node.expr, (node, axis))
    return sources


def _cut(
    graph: Any, frozen: Collection[Node], strict: bool, overridden: Collection[str], rules: Mapping[str, Any] | None
) -> list[_Step]:
    sizes = _given_sizes(graph)
    partition = Partition(sizes, frozen, rules)
    steps: list[_Step] = [partition]
    for node in graph.nodes:
        if node.op != "call_function" or _is_part(node):
            continue
        try:
            if not is_whole(node) and (name := rule_used(node, overridden)):
                raise UnsupportedError(f"the rule {name!r} is overridden, and PyTorch's gradient is the original's")
            partition.add(node)
        except PirError as error:
            if strict or _needs_pytorchs_forward(node):
                raise refusal(node, error) from error
            _warn_once(node, error)
            partition = Partition(sizes, frozen, rules)
            steps += [node, *_parts(node), partition]
        else:
            for part in _parts(node):
                partition.add(part)
    return steps


def _needs_pytorchs_forward(node: Node) -> bool:
    """Whether PyTorch would read scratch memory that its own forward kernel has not filled."""
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and any(p.name == "workspace" for p in target._schema.arguments)


def _is_part(node: Node) -> bool:
    return node.target is operator.getitem and node.args[0].op == "call_function"


def _parts(node: Node) -> list[Node]:
    """The nodes that take one of its several results, and that go wherever it goes."""
    return [part for user in node.users if _is_part(user) for part in (user, *_parts(user))]


_warned: set[str] = set()


def _warn_once(node: Node, error: PirError) -> None:
    if (name := op_name(node)) not in _warned:
        warnings.warn(f"pirkit runs {name} in PyTorch: {error.args[0]}", FallbackWarning, stacklevel=2)
        _warned.add(name)


def _finished(graph: Any, steps: Sequence[_Step]) -> tuple[set[Node], dict[Partition, Any]]:
    """The nodes that PyTorch must hold, and the runner, arguments and results of each partition that has to run."""
    needed = set(graph.output_node().all_input_nodes)
    calls: dict[Partition, Any] = {}
    for step in reversed(steps):
        if isinstance(step, Node):
            needed.update(step.all_input_nodes)
            continue
        for node in reversed(step.nodes):
            if node in needed and viewed_node(node):
                needed.update(node.all_input_nodes)
        results = [node for node in step.nodes if node in needed and not viewed_node(node)]
        if results or step.has_checks:
            runner, sources = step.finish(results)
            calls[step] = runner, sources, results
            needed.update(node for node, _ in sources)
    return needed, calls


def _host_function(graph: Any, steps: Sequence[_Step]) -> Callable[..., Any]:
    """Straight-line Python that calls the steps, and drops each value after its last use."""
    needed, calls = _finished(graph, steps)
    host, held = Graph(), {}
    copies = {node: host.placeholder(node.name) for node in graph.find_nodes(op="placeholder")}

    def hold(name: str, thing: Any) -> Node:
        held[name] = thing
        return host.get_attr(name)

    copies |= {
        node: hold(node.name, attribute(node)) for node in graph.nodes if node.op == "get_attr" and node in needed
    }
    for number, step in enumerate(steps):
        if isinstance(step, Partition) and step in calls:
            runner, sources, results = calls[step]
            given = [copies[n] if axis is None else host.call_method("size", (copies[n], axis)) for n, axis in sources]
            returned = host.call_method("run", (hold(f"program_{number}", runner), *given))
            copies |= {node: host.call_function(operator.getitem, (returned, i)) for i, node in enumerate(results)}
        for node in [step] if isinstance(step, Node) else [n for n in step.nodes if n in needed and n not in copies]:
            copies[node] = host.node_copy(node, copies.__getitem__)
    host.output(torch.fx.node.map_arg(graph.output_node().args[0], copies.__getitem__))
    forward: Callable[..., Any] = GraphModule(held, host).forward
    return forward
