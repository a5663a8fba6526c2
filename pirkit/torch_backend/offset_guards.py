"""TorchDynamo reuses a graph for inputs that start elsewhere in their memory, which `as_strided` can tell apart."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._guards import TracingContext

from pir.errors import UnsupportedError
from pirkit.formats.torch_import.converters.strided import addressed_memory
from pirkit.formats.torch_import.tensors import is_known


def guard_offsets(captured: Any, graph: Any) -> None:
    """If `graph`, which was made of `captured`, counts from the start of an input's memory, fix the inputs' offsets."""
    owners = [owner for _, owner, has_offset in addressed_memory(graph) if has_offset]
    inputs = graph.find_nodes(op="placeholder")
    metadata = TracingContext.get().fw_metadata
    written = [inputs[place].meta["val"] for place in metadata.mutated_inp_runtime_indices] if owners else []
    # Once it is written to, an input is a new tensor to PyTorch, which has forgotten where it started.
    shapes = [owner.meta["val"].shape for owner in owners if owner not in inputs]
    if any(str(x.shape) in map(str, shapes) and not is_known(x.storage_offset() == 0) for x in written):
        raise UnsupportedError("as_strided with an offset cannot follow a write to an argument that is a slice")
    if not any(owner in inputs for owner in owners) and not written:
        return
    for node in captured.graph.find_nodes(op="placeholder"):
        example, source = node.meta.get("example_value"), getattr(node.meta.get("grapharg"), "source", None)
        if isinstance(example, torch.Tensor) and source is not None and _is_fixed(example.storage_offset()):
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def _is_fixed(offset: Any) -> bool:
    return not isinstance(offset, torch.SymInt) or offset.node.expr.is_Integer
