"""Getting a functional graph from torch.export: of a module, or from a .pt2 file."""

from __future__ import annotations

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from pir import PirError, Program
from pir.errors import ArgumentError, FormatError, TraceError, UnsupportedError
from pirkit.formats.torch_import import decompositions
from pirkit.formats.torch_import.autograd_functions import keeping_function_calls, marking_function_calls
from pirkit.formats.torch_import.converters.strided import addressed_memory
from pirkit.formats.torch_import.graph import location
from pirkit.formats.torch_import.kernel_overrides import broadcasting_before_selecting, keeping_lengths_dynamic
from pirkit.formats.torch_import.rule_calls import OP_NAME, rule_op
from pirkit.formats.torch_import.signature import program_of
from pirkit.formats.torch_import.small_sizes import export_with_departures
from pirkit.formats.torch_import.tensors import is_dense
from pirkit.formats.torch_import.unknown_gradients import mark_hooked_parameters, marking_hooks
from pirkit.formats.torch_import.untracked import marking_untracked_ops, spell_out_gradients
from pirkit.formats.torch_import.value_checks import decomposing_linalg_checks

_SETTING_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default  # all that the graph shows of `x.data = y`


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
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the caller's tensors, not their copies
        with _as_error(ArgumentError, "dynamic_shapes does not fit the arguments"):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *given)
    args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), _own_copy, given)

    def export() -> Any:
        # With gradients on, the graph shows where the module itself turns them off.
        with (
            _as_error(TraceError, f"torch.export cannot capture {type(module).__name__}"),
            torch.enable_grad(),
            keeping_lengths_dynamic(),
            broadcasting_before_selecting(),
            marking_function_calls(),
            marking_hooks(module),
            marking_untracked_ops(),
        ):
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)

    with keeping_function_calls():
        exported, departures = export_with_departures(export)
        mark_hooked_parameters(exported, module)
        functional, guards = _functional(exported, has_function_marks=True)
        _refuse_addressing_views(functional, pytree.tree_leaves(given))
        return program_of(functional, _size_names(module, args, kwargs, dynamic_shapes), guards, departures)


def _own_copy(example: Any) -> Any:
    """Export takes two arguments that are one tensor for one input."""
    x = torch.as_tensor(example)
    return x.detach().clone().requires_grad_(x.requires_grad and x.is_leaf)


def read_pt2(path: Path) -> Program:
    log = logging.getLogger("torch.export")  # it prints a traceback before it raises
    was_disabled, log.disabled = log.disabled, True
    try:
        with _as_error(FormatError, f"{path}: PyTorch cannot read this .pt2 file"), path.open("rb") as file:
            _define_rule_ops(path)
            exported = torch.export.load(file)
    finally:
        log.disabled = was_disabled
    functional, guards = _functional(exported, has_function_marks=False)
    return program_of(functional, [], guards, [])


def _define_rule_ops(path: Path) -> None:
    """PyTorch reads a graph only if it knows each op. Those of rules carry their meaning with them."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.namelist():
            if entry.endswith(".json"):
                for found in re.finditer(rf'"torch\.ops\.pirkit\.({OP_NAME.pattern})\.'.encode(), archive.read(entry)):
                    rule_op(found[1].decode())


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


def _functional(exported: Any, has_function_marks: bool) -> tuple[Any, list[str]]:
    """The program in functional ATen ops, and the guards under which it holds."""
    for module in exported.graph_module.modules():
        for node in module.graph.find_nodes(op="call_function", target=_SETTING_DATA):
            raise UnsupportedError("torch.export drops an assignment to `.data`; use `copy_`").at(location(node))
    spell_out_gradients(exported, has_function_marks)
    # Decomposing would trace the guards too, and so narrow `a or b` to the side that holds for the example.
    guards, exported._guards_code = exported._guards_code, []
    with (
        _as_error(UnsupportedError, "PyTorch cannot bring the model to functional ATen ops"),
        keeping_lengths_dynamic(),
        broadcasting_before_selecting(),
        decomposing_linalg_checks(),
    ):
        functional = exported.run_decompositions(decompositions.for_export())
    return functional, list(dict.fromkeys([*guards, *functional._guards_code]))


def _refuse_addressing_views(exported: Any, examples: Sequence[Any]) -> None:
    """A program's input is all of its memory, so `as_strided` would find other elements in it than in a slice."""
    inputs = exported.graph.find_nodes(op="placeholder")[len(exported.graph_signature.input_specs) - len(examples) :]
    given = {node: x for node, x in zip(inputs, examples, strict=True) if isinstance(x, torch.Tensor)}
    for node, owner, has_offset in addressed_memory(exported.graph):
        if owner in given and (not is_dense(given[owner]) or (has_offset and given[owner].storage_offset())):
            reason = "as_strided addresses the memory around an argument that is a view; pass a clone of it"
            raise UnsupportedError(reason).at(location(node))
