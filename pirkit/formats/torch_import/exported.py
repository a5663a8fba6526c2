"""Getting a functional graph from torch.export: of a module, or from a .pt2 file."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.fx import Node
from torch.utils import _pytree as pytree

from pir import PirError, Program
from pir.errors import ArgumentError, FormatError, TraceError, UnsupportedError
from pirkit.formats.torch_import import decompositions
from pirkit.formats.torch_import.graph import attribute
from pirkit.formats.torch_import.signature import program_of
from pirkit.formats.torch_import.stand_ins import keeping_lengths_dynamic


def import_module(module: Any, example_args: Any, dynamic_shapes: Any) -> Program:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    if isinstance(example_args, torch.Tensor | np.ndarray):
        example_args = (example_args,)
    if not isinstance(example_args, tuple | list | Mapping):
        raise ArgumentError(f"example_args must be a tuple of arguments or a dict of keywords, not {example_args!r}")
    by_name = isinstance(example_args, Mapping)
    given = ((), dict(example_args)) if by_name else (tuple(example_args), {})
    # Export takes two arguments that are one tensor for one input.
    args, kwargs = pytree.tree_map_only(
        (torch.Tensor, np.ndarray), lambda x: torch.as_tensor(x).detach().clone(), given
    )
    failure = f"torch.export cannot capture {type(module).__name__}"
    # With gradients on, the graph shows where the module itself turns them off.
    with _as_error(TraceError, failure), torch.enable_grad(), keeping_lengths_dynamic():
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    return _program(exported, _size_names(module, args, kwargs, dynamic_shapes))


def read_pt2(path: Path) -> Program:
    log = logging.getLogger("torch.export")  # it prints a traceback before it raises
    was_disabled, log.disabled = log.disabled, True
    try:
        with _as_error(FormatError, f"{path}: PyTorch cannot read this .pt2 file"), path.open("rb") as file:
            exported = torch.export.load(file)
    finally:
        log.disabled = was_disabled
    return _program(exported, [])


@contextmanager
def _as_error(kind: type[PirError], what: str) -> Iterator[None]:
    """PyTorch's failures as pirkit's, without its warnings about its own internals."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings(
                "ignore", "The given buffer is not writable|The tensor attributes self.*_flat_weights"
            )
            yield
    except Exception as error:
        raise kind(f"{what}: {type(error).__name__}: {error}") from error


def _size_names(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[dict[int, str]]:
    """For each tensor among the arguments, the name of the `Dim` of each axis that has one."""
    if not isinstance(dynamic_shapes, dict | tuple | list) or not dynamic_shapes:
        return []
    names: dict[int, dict[int, str]] = {}

    def note(path: Any, tensor: Any, shape: Any) -> None:
        if isinstance(tensor, torch.Tensor) and shape:
            axes = shape.items() if isinstance(shape, dict) else enumerate(shape)
            named: Iterator[tuple[int, Any]] = (
                (axis, getattr(dim, "root", dim)) for axis, dim in axes if isinstance(dim, torch.export.Dim)
            )
            names[id(tensor)] = {axis % tensor.ndim: dim.__name__ for axis, dim in named}

    arguments = _combine_args(module, args, kwargs)
    in_order = arguments if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(arguments.values())
    _tree_map_with_path(note, in_order, dynamic_shapes, tree_name="inputs")
    return [names.get(id(leaf), {}) for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]


def _program(exported: Any, size_names: list[dict[int, str]]) -> Program:
    _stop_gradients_in_no_grad(exported.graph_module)
    # Decomposing would trace the guards too, and so narrow `a or b` to the side that holds for the example.
    guards, exported._guards_code = exported._guards_code, []
    with (
        _as_error(UnsupportedError, "PyTorch cannot bring the model to functional ATen ops"),
        keeping_lengths_dynamic(),
    ):
        functional = exported.run_decompositions(decompositions.for_export())
    return program_of(functional, size_names, dict.fromkeys([*guards, *functional._guards_code]))


def _stop_gradients_in_no_grad(root: Any) -> None:
    """Detach what a `torch.no_grad` region reads, since PyTorch forgets the region when it decomposes the graph."""
    for module in root.modules():
        for call in module.graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled):
            is_enabled, region = call.args[0], attribute(call.args[1])
            for given in [] if is_enabled else region.graph.find_nodes(op="placeholder"):
                if isinstance(given.meta.get("val"), torch.Tensor):
                    with region.graph.inserting_before(next(n for n in region.graph.nodes if n.op != "placeholder")):
                        detached = region.graph.call_function(torch.ops.aten.detach.default, (given,))
                    readers = [user for user in given.users if user is not detached and not _writes_to(user, given)]
                    for reader in readers:
                        reader.replace_input_with(given, detached)
            region.recompile()


def _writes_to(node: Node, operand: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable and node.args[0] is operand
