"""The backend of `torch.compile(model, backend="pirkit")`, which PyTorch finds through the package's entry point.

AOTAutograd makes the graph functional and splits it into a forward and a backward part. Each part is then cut into
programs at the ops that have to stay in PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from passes import to_prim
from pir import Program
from pir.composite import op_name_of
from pir.errors import ArgumentError, did_you_mean
from pirkit.formats.torch_import import decompositions
from pirkit.torch_backend.compiled_graph import CompiledGraph
from pirkit.torch_backend.offset_guards import guard_offsets
from pirkit.torch_backend.overrides import overridden_rules
from pirkit.torch_backend.saved_layouts import partition
from pirkit.torch_backend.whole_ops import keeping_ops_whole

__all__ = ["compile_graph"]

_FLAGS = ("strict", "frozen")
_OPTIONS = (*_FLAGS, "rules")
_LISTED = "its options are 'strict', 'frozen' and 'rules'"


def compile_graph(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo has captured. The options are "strict", "frozen" and "rules"."""
    strict, frozen = _checked(options or {}, mode)
    rules = _checked_rules((options or {}).get("rules"))
    overridden = overridden_rules().union(rules)

    def for_inference(graph: Any, _: Any) -> CompiledGraph:
        guard_offsets(module, graph.graph)
        written = TracingContext.get().fw_metadata.mutated_inp_runtime_indices
        return CompiledGraph(graph, strict, frozen, frozenset(written), rules=rules)

    def for_forward(graph: Any, _: Any) -> CompiledGraph:
        guard_offsets(module, graph.graph)
        return CompiledGraph(graph, strict, overridden=overridden, rules=rules)

    def for_backward(graph: Any, _: Any) -> CompiledGraph:
        return CompiledGraph(graph, strict, overridden=overridden, rules=rules)

    compiler = aot_autograd(
        fw_compiler=for_forward,
        bw_compiler=for_backward,
        inference_compiler=for_inference,
        decompositions=_decompositions(),
        partition_fn=partition,
    )
    with keeping_ops_whole(overridden):
        compiled: Callable[..., Any] = compiler(module, example_inputs)
    return compiled


_decompositions = functools.cache(decompositions.for_compile)


def _checked(options: Mapping[str, Any], mode: str | None) -> list[bool]:
    if mode not in (None, "default"):
        raise ArgumentError(f"the pirkit backend has no mode {mode!r}; {_LISTED}")
    for name, value in options.items():
        if name not in _OPTIONS:
            hint = did_you_mean(name, _OPTIONS) or f"; {_LISTED}"
            raise ArgumentError(f"the pirkit backend has no option {name!r}{hint}")
        if name in _FLAGS and value not in (True, False):
            raise ArgumentError(f"the option {name!r} must be True or False, but is {value!r}")
    return [bool(options.get(name)) for name in _FLAGS]


def _checked_rules(rules: Any) -> dict[str, Callable[..., Any]]:
    """By name, where the user may give an op's function."""
    try:
        to_prim(Program(), rules=rules)
    except ArgumentError as error:
        raise ArgumentError(f"the option 'rules' is wrong: {error.args[0].removeprefix('to_prim: ')}") from None
    return {op_name_of(op): rule for op, rule in (rules or {}).items()}
