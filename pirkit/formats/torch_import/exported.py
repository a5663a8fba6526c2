"""A Program from what torch.export captures: of a module, or from a .pt2 file."""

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
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

import pirkit as pk
from pir import PirError, Program, Tensor, dims
from pir.dims import Dim
from pir.errors import ArgumentError, FormatError, TraceError, UnsupportedError
from pir.types import TensorType
from pirkit.formats.torch_import import decompositions
from pirkit.formats.torch_import.graph import NUMBER_DTYPES, GraphImporter, attribute
from pirkit.formats.torch_import.sizes import SizeTable
from pirkit.formats.torch_import.stand_ins import keeping_lengths_dynamic
from pirkit.formats.torch_import.tensors import copied, dtype_of

_STATE_KINDS = (InputKind.PARAMETER, InputKind.BUFFER)
_UPDATE_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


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
    with (
        _as_error(UnsupportedError, "PyTorch cannot bring the model to functional ATen ops"),
        keeping_lengths_dynamic(),
    ):
        exported = exported.run_decompositions(decompositions.for_export())
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    importer = GraphImporter(SizeTable())
    with Program() as prog:
        state = _declare_state(prog, exported, specs, importer)
        inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        _declare_inputs(prog, inputs, size_names, importer)
        _require_ranges(exported.range_constraints, importer.sizes)
        names = iter(_output_names(exported.call_spec.out_spec))
        for spec, value in zip(exported.graph_signature.output_specs, importer.add_all(exported.graph), strict=True):
            if spec.kind in _UPDATE_KINDS:
                prog.update(state[spec.target], pk.cast(value, state[spec.target].dtype))
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                prog.output(f"{spec.target}.updated", value)
            elif spec.kind != OutputKind.USER_OUTPUT:
                raise UnsupportedError(f"pirkit cannot take a graph with an output of the kind {spec.kind.name}")
            elif (name := next(names)) and value is not None and not isinstance(value, str):
                prog.output(name, value)
    pk.prune(prog)
    return prog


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


def _declare_state(prog: Program, exported: Any, specs: dict[Node, Any], importer: GraphImporter) -> dict[str, Tensor]:
    """Tied weights become one entry, under the first of their names."""
    held = {**exported.constants, **exported.state_dict}
    state: dict[str, Tensor] = {}
    by_memory: dict[Any, Tensor] = {}
    for node, spec in specs.items():
        if spec.kind == InputKind.CONSTANT_TENSOR:
            importer.values[node] = pk.constant(_data(spec.target, held))
        elif spec.kind in _STATE_KINDS:
            tensor = held[spec.target]
            memory = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if tensor.numel() else node
            if memory not in by_memory:
                data, is_weight = _data(spec.target, held), spec.kind == InputKind.PARAMETER
                declared = TensorType(data.dtype, data.shape), data, tensor.requires_grad or not is_weight
                by_memory[memory] = prog.declare("parameter" if is_weight else "buffer", spec.target, *declared)
            importer.values[node] = state[spec.target] = by_memory[memory]
        elif spec.kind == InputKind.TOKEN:  # it orders the ops that have effects, which the error should name
            effects = sorted({str(call.args[1]) for call in node.users if call.op == "call_function"})
            raise UnsupportedError(f"pirkit cannot take {', '.join(effects)}: it has a side effect")
        elif spec.kind != InputKind.USER_INPUT:
            raise UnsupportedError(f"pirkit cannot take {node.name}, an input of the kind {spec.kind.name}")
    return state


def _data(name: str, held: Mapping[str, Any]) -> Any:
    try:
        return copied(held[name])
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot take {name!r}: {error}") from None


def _declare_inputs(prog: Program, nodes: list[Node], names: list[dict[int, str]], importer: GraphImporter) -> None:
    tensors = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    axes = [
        (size.node.expr, (names[place] if names else {}).get(axis), f"{node.name}_{axis}")
        for place, node in enumerate(tensors)
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    ]
    sizes = importer.sizes
    for expression, name, default in sorted(axes, key=lambda axis: (not axis[0].is_Symbol, axis[1] is None)):
        if sizes.of_expression(expression) is None:
            _declare_size(expression, name if name and expression.is_Symbol else default, sizes)
    for node in nodes:
        example = node.meta.get("val")
        name = node.name
        while name in prog.state:
            name += "_"
        if node in tensors:
            importer.values[node] = prog.input(name, [_found(size, sizes) for size in example.shape], dtype_of(example))
        elif isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            importer.values[node] = importer.conformed(prog.input(name, [], NUMBER_DTYPES[type(example)]), example)
        else:  # export has fixed it
            importer.values[node] = example


def _declare_size(expression: Any, name: str, sizes: SizeTable) -> None:
    """Give a name to an input's size. Export allows only a symbol or `a * symbol + b`, which is solved for it."""
    dim = sizes.known[expression] = dims.symbol(name)
    offset, term = expression.as_coeff_Add()
    factor, root = term.as_coeff_Mul()
    if root.is_Symbol and root != expression:
        sizes.known[root] = (dim - int(offset)) // int(factor)
        pk.require((dim - int(offset)) % int(factor), "==", 0, f"{name} must have the form {expression}")


def _found(size: Any, sizes: SizeTable) -> Dim:
    dim = sizes.find(size)
    assert dim is not None
    return dim


def _require_ranges(ranges: Mapping[Any, Any], sizes: SizeTable) -> None:
    """The graph holds only within these. As in PyTorch, a least size of 2 also lets 0 and 1 pass."""
    for expression, bounds in ranges.items():
        if (dim := sizes.of_expression(expression)) is not None:
            if bounds.lower.is_Integer and bounds.lower > 2:
                pk.require(dim, ">=", int(bounds.lower), f"the model was exported for {dim} from {bounds.lower}")
            if bounds.upper.is_Integer:
                pk.require(int(bounds.upper), ">=", dim, f"the model was exported for {dim} up to {bounds.upper}")


def _output_names(structure: Any) -> list[str]:
    """ "output" for a lone tensor, "output_0" and so on for a tuple's, and the keys of a dict."""

    def names(spec: Any, prefix: str) -> Iterator[str]:
        if spec.is_leaf():
            yield prefix or "output"
            return
        keys = getattr(spec.context, "_fields", spec.context)
        has_keys = isinstance(keys, list | tuple) and len(keys) == spec.num_children
        for place, child in enumerate(spec.children()):
            if has_keys and isinstance(keys[place], str) and keys[place]:
                yield from names(child, f"{prefix}.{keys[place]}" if prefix else keys[place])
            else:
                yield from names(child, f"{prefix or 'output'}_{place}")

    return list(names(structure, ""))
