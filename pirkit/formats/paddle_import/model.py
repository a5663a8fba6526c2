"""A whole model: from its two files to a program."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pirkit.formats.paddle_import.converters  # noqa: F401  (fills the table)
from pir import Program, Tensor, dims, dtypes, scope
from pir.collector import collector_paused
from pir.dtypes import Array
from pir.errors import FormatError, Location, UnsupportedError
from pir.ops import constant
from pir.types import TensorType
from pir.variants import Variants, assumed_margins
from pirkit.formats.constant_inputs import constant_arrays
from pirkit.formats.file_errors import naming
from pirkit.formats.paddle_import.syntax import Model, Op, Parameter, parse_model
from pirkit.formats.paddle_import.table import CONVERTERS
from pirkit.formats.paddle_import.walk import Frame, Walk
from pirkit.formats.paddle_import.weights import read_weights
from pirkit.formats.source_node import Item

_INPUTS, _OUTPUT = ("data", "feed"), "fetch"


def read_paddle(path: Path, constants: Mapping[str, Any] | None = None) -> Program:
    """The program of a model.json, with the weights of the .pdiparams beside it. `constants` binds inputs to arrays."""
    with naming(path), collector_paused():
        model = parse_model(path)
        _check_all_known(model)
        weights = read_weights(path.with_suffix(".pdiparams"), _state_types(model))
        return _import(model, constants or {}, {}, weights)


def _check_all_known(model: Model) -> None:
    ops = [op for op in model.main.ops if op.name not in (*_INPUTS, _OUTPUT)]
    ops += [inner for op in ops for region in op.regions for inner in region.walk()]
    if unknown := Counter(op.name for op in ops if op.name not in CONVERTERS):
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(unknown.items()))
        raise UnsupportedError(f"the model has ops that are not supported: {listed}")


def _import(
    model: Model, constants: Mapping[str, Any], sizes: Mapping[str, int], weights: Mapping[str, Array]
) -> Program:
    frame = Frame(Walk(model))
    with Program() as program, scope.at_location(Location()):
        _add_inputs(program, frame, [op for op in model.main.ops if op.name in _INPUTS], constants, sizes)
        state = _add_state(program, frame, model, weights)
        fetched: list[tuple[Op, list[Item]]] = []
        for op in model.main.ops:
            if op.name == _OUTPUT:
                fetched.append((op, frame.read(op.operands)))
            elif op.name not in _INPUTS:
                frame.run_op(op)
        _add_outputs(program, fetched)
        for variable, declared in state.items():
            final = frame.variables[variable]
            if not isinstance(final, Tensor) or final.value is not declared.value:
                program.update(declared, final)
    frame.walk.static.fold(program.entry)
    if margins := assumed_margins(program.walk()):
        program.variants = Variants(program, margins, partial(_import, model, copy.deepcopy(dict(constants))))
    return program


def _name(op: Op) -> str:
    name = op.attributes.get("name")
    if not isinstance(name, str) or not name or len(op.results) != 1:
        raise FormatError(f"{op.label} must have a name and one result")
    return name


def _input_type(op: Op, sizes: Mapping[str, int]) -> TensorType:
    """Paddle does not name dynamic dims, so each is a symbol of its own."""
    name = _name(op)
    (declared,) = op.declared
    names = [f"{name.lstrip('$')}_{axis}" for axis in range(len(declared.shape))]
    shape = (n if n >= 0 else sizes.get(dim, dims.symbol(dim)) for n, dim in zip(declared.shape, names, strict=True))
    return TensorType(declared.dtype(f"the input {name!r}"), tuple(shape))


def _add_inputs(
    program: Program, frame: Frame, ops: list[Op], constants: Mapping[str, Any], sizes: Mapping[str, int]
) -> None:
    types = {_name(op): _input_type(op, sizes) for op in ops}
    if len(types) != len(ops):
        raise FormatError("the model has two inputs of one name")
    arrays, _ = constant_arrays(constants, types)
    for op, (name, input_type) in zip(ops, types.items(), strict=True):
        x = constant(arrays[name]) if name in arrays else program.declare("input", name, input_type)
        frame.variables[op.results[0]] = x


def _state_type(parameter: Parameter) -> TensorType:
    what = f"the parameter {parameter.name!r}"
    if any(size < 0 for size in parameter.declared.shape):
        raise FormatError(f"{what} has a dynamic size")
    return TensorType(parameter.declared.dtype(what), parameter.declared.shape)


def _state_types(model: Model) -> dict[str, TensorType]:
    stored = [parameter for parameter in model.parameters if parameter.is_stored]
    types = {parameter.name: _state_type(parameter) for parameter in stored}
    if len(types) != len(stored):
        raise FormatError("the model has two parameters of one name")
    return types


def _add_state(program: Program, frame: Frame, model: Model, arrays: Mapping[str, Array]) -> dict[int, Tensor]:
    """The file does not tell a buffer from a frozen parameter: floats become parameters, and the rest buffers."""
    stored, types = [parameter for parameter in model.parameters if parameter.is_stored], _state_types(model)
    state = {}
    for parameter in reversed(stored):  # the file lists the newest first
        name = parameter.name
        if types[name].dtype in dtypes.FLOATS:
            x = program.declare("parameter", name, types[name], arrays[name], parameter.trainable)
        else:
            x = program.declare("buffer", name, types[name], arrays[name])
        state[parameter.variable] = x
    for parameter in model.parameters:  # one that is not stored is scratch space, such as an RNN's dropout state
        frame.variables[parameter.variable] = state.get(parameter.variable)
    return state


def _add_outputs(program: Program, fetched: list[tuple[Op, list[Item]]]) -> None:
    if not fetched:
        raise FormatError("the model has no outputs")
    for op, items in fetched:
        if type(op.attributes.get("col")) is not int or len(items) != 1 or not isinstance(items[0], Tensor):
            raise FormatError(f"{op.label} must return one tensor, and say in which column")
    for op, (x,) in sorted(fetched, key=lambda pair: pair[0].attributes["col"]):
        name = _name(op)  # an input that is returned twice gives its name to both
        program.output(f"{name}_{op.attributes['col']}" if program.has_result("output", name) else name, x)
