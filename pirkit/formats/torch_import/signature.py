"""An exported graph's state, inputs and results, as those of a Program."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from passes import prune
from pir import Program, Tensor, dims
from pir.dims import Dim
from pir.errors import UnsupportedError
from pir.ops import assume
from pir.types import TensorType
from pirkit import ops as pk
from pirkit.formats.torch_import.graph import NUMBER_DTYPES, GraphImporter, standing_for
from pirkit.formats.torch_import.guards import assume_guards, assume_no_departure, assume_ranges
from pirkit.formats.torch_import.sizes import SizeTable
from pirkit.formats.torch_import.small_sizes import Comparison
from pirkit.formats.torch_import.tensors import copied, paired, part_dtype_of

_STATE_KINDS = (InputKind.PARAMETER, InputKind.BUFFER)
_UPDATE_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def program_of(
    exported: Any, size_names: list[dict[int, str]], guards: Iterable[str], departures: Iterable[Sequence[Comparison]]
) -> Program:
    """`size_names` is empty, or has the names of some axes of each tensor among the inputs."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    importer = GraphImporter(SizeTable())
    with Program() as prog:
        state = _declare_state(prog, exported, specs, importer)
        names = dict(zip(inputs, _input_names(exported, prog.state), strict=True))
        _declare_inputs(prog, names, size_names, importer)
        assume_ranges(exported.range_constraints, importer.sizes)
        assume_guards(guards, exported, [node.meta.get("val") for node in inputs], importer.sizes)
        for departure in departures:
            assume_no_departure(departure, importer.sizes)
        values = importer.add_all(exported.graph)
        _declare_results(prog, exported, values, state, {node.name: name for node, name in names.items()})
    prune(prog)
    return prog


def _declare_state(prog: Program, exported: Any, specs: dict[Node, Any], importer: GraphImporter) -> dict[str, Tensor]:
    """Tied weights become one entry, under the first of their names."""
    held = {**exported.constants, **exported.state_dict}
    state: dict[str, Tensor] = {}
    by_memory: dict[Any, Tensor] = {}
    for node, spec in specs.items():
        if spec.kind == InputKind.CONSTANT_TENSOR:
            importer.values[node] = standing_for(held[spec.target], pk.constant(_data(spec.target, held)))
        elif spec.kind in _STATE_KINDS:
            tensor = held[spec.target]
            memory: Any = (
                tensor.data_ptr(),
                tensor.dtype,
                tensor.shape,
                tensor.stride(),
                tensor.is_conj(),
                tensor.is_neg(),
            )
            memory = memory if tensor.numel() else node
            if memory not in by_memory:
                data, is_weight = _data(spec.target, held), spec.kind == InputKind.PARAMETER
                declared = TensorType(data.dtype, data.shape), data, tensor.requires_grad or not is_weight
                by_memory[memory] = prog.declare("parameter" if is_weight else "buffer", spec.target, *declared)
            state[spec.target] = by_memory[memory]
            importer.values[node] = standing_for(tensor, by_memory[memory])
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


def _input_names(exported: Any, taken: Container[str]) -> list[str]:
    """The graph's own names are in lower case. A tensor inside an argument adds its keys to that argument's name."""
    structure = exported.call_spec.in_spec
    args, kwargs = tree_unflatten(range(structure.num_leaves), structure)
    given = exported.module_call_graph[0].signature.forward_arg_names or []
    given = [*given, *(f"args_{place}" for place in range(len(given), len(args)))]
    paths = {
        place: [name, *map(_key_text, path)]
        for name, argument in (*zip(given, args, strict=False), *kwargs.items())
        for path, place in tree_flatten_with_path(argument)[0]
    }
    names: dict[int, str] = {}
    for place in sorted(paths, key=lambda place: (len(paths[place]), paths[place][0] in taken)):
        name = "_".join(paths[place])
        while name in taken or name in names.values():
            name += "_"
        names[place] = name
    return [names[place] for place in sorted(names)]


def _key_text(key: Any) -> str:
    field = next((getattr(key, name) for name in ("idx", "key", "name") if hasattr(key, name)), key)
    return re.sub(r"\W", "_", str(field))


def _declare_inputs(
    prog: Program, nodes: dict[Node, str], names: list[dict[int, str]], importer: GraphImporter
) -> None:
    tensors = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    axes = [
        (size.node.expr, (names[place] if names else {}).get(axis), f"{nodes[node]}_{axis}")
        for place, node in enumerate(tensors)
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    ]
    sizes = importer.sizes
    for expression, name, default in sorted(axes, key=lambda axis: (not axis[0].is_Symbol, axis[1] is None)):
        if sizes.of_expression(expression) is None:
            _declare_size(expression, name if name and expression.is_Symbol else default, sizes)
    for node, name in nodes.items():
        example = node.meta.get("val")
        if node in tensors:
            shape = [_found(size, sizes) for size in example.shape] + [2] * example.is_complex()
            importer.values[node] = standing_for(example, prog.input(name, shape, part_dtype_of(example)))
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
        assume((dim - int(offset)) % int(factor), "==", 0, f"{name} must have the form {expression}")


def _found(size: Any, sizes: SizeTable) -> Dim:
    dim = sizes.find(size)
    assert dim is not None
    return dim


def _declare_results(
    prog: Program, exported: Any, values: Sequence[Any], state: Mapping[str, Tensor], inputs: Mapping[str, str]
) -> None:
    names = iter(_output_names(exported.call_spec.out_spec))
    for spec, value in zip(exported.graph_signature.output_specs, map(paired, values), strict=True):
        if spec.kind in _UPDATE_KINDS:
            prog.update(state[spec.target], pk.cast(value, state[spec.target].dtype))
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            prog.output(f"{inputs[spec.target]}.updated", value)
        elif spec.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(f"pirkit cannot take a graph with an output of the kind {spec.kind.name}")
        elif (name := next(names)) and value is not None and not isinstance(value, str):
            prog.output(name, value)


def _output_names(structure: Any) -> list[str]:
    """A lone tensor is "output", a tuple's are "output_0" and so on, and a dict's have its keys."""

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
