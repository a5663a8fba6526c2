"""A whole model: its file, its inputs and its outputs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from pir import PirError, Program, Tensor, Value, dims, scope
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import ArgumentError, FormatError, Location, ShapeError, UnsupportedError, did_you_mean
from pir.feed import as_array, bind_sizes
from pir.ops import constant
from pir.types import TensorType
from pirkit.formats.dim_arithmetic import MAX_DIMS
from pirkit.formats.onnx_import.graph import Frame, Importer
from pirkit.formats.onnx_import.limits import check_shape
from pirkit.formats.onnx_import.meanings import opsets_of
from pirkit.formats.onnx_import.node import Item
from pirkit.formats.onnx_import.tensors import element_type

Source = str | os.PathLike[str] | ModelProto

_MAX_FILE_BYTES = 2**31  # protobuf's own limit
_ANONYMOUS = ("", "?", "*", "-1", "None")


@dataclass(frozen=True)
class ImportedModel:
    program: Program
    values: Mapping[str, Value]
    """The Value of each tensor of the main graph that is still in the program."""
    specialised_on: frozenset[str]
    """The inputs that the program is right for only as they were in the example."""


def read_onnx(
    source: Source,
    constants: Mapping[str, Any] | None = None,
    keep_unknown: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> Program:
    """The program of an ONNX file or ModelProto.

    `constants` binds inputs to arrays, and `sizes` dynamic dims to numbers. With `keep_unknown`, an op that has
    no meaning but has declared types is kept, so that it can be written to ONNX again.
    """
    return import_onnx(source, constants, keep_unknown, sizes).program


def import_onnx(
    source: Source,
    constants: Mapping[str, Any] | None = None,
    keep_unknown: bool = False,
    sizes: Mapping[str, int] | None = None,
    example: Mapping[str, Array] | None = None,
) -> ImportedModel:
    """`read_onnx`, with more to tell. Where a short input decides a shape, its value is taken from `example`."""
    if isinstance(source, ModelProto):
        return _import(source, None, constants or {}, keep_unknown, sizes or {}, example or {})
    path = Path(source)
    try:
        return _import(_parse(path), path, constants or {}, keep_unknown, sizes or {}, example or {})
    except PirError as error:
        error.args = (f"{path}: {error.args[0]}", *error.args[1:])
        raise


def _parse(path: Path) -> ModelProto:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise FormatError("the file is over 2 GB, which an ONNX model's own file cannot be")
        return ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise FormatError(f"the file cannot be read: {error.strerror}") from None
    except (DecodeError, UnicodeDecodeError):
        raise FormatError("the file is no ONNX model, or is cut short, corrupt or nested too deeply") from None


def _import(
    model: ModelProto,
    path: Path | None,
    constants: Mapping[str, Any],
    keep_unknown: bool,
    sizes: Mapping[str, int],
    example: Mapping[str, Array],
) -> ImportedModel:
    graph = model.graph
    if not graph.output:
        raise FormatError("the model has no graph with outputs")
    if model.ir_version > onnx.IR_VERSION:
        raise UnsupportedError(f"the model has IR version {model.ir_version}; the newest known is {onnx.IR_VERSION}")
    importer = Importer(model, path)
    frame = Frame(importer, opsets_of(model.opset_import))
    importer.meanings.check_all_known(model, frame.opsets, keep_unknown)
    program = importer.program
    with program, scope.located(Location()):
        _add_inputs(frame, model, constants, sizes, example)
        frame.add_initializers(graph, constants)
        for declared, item in zip(graph.output, frame.run_graph(graph), strict=True):
            result = _checked_output(declared, item)
            if declared.name not in program.outputs:
                program.output(declared.name, result)
    importer.static.fold(program.entry)
    relied_on = importer.static.relied_on
    program.frozen |= {name for name, value in program.parameters.items() if value in relied_on}
    values = {name: x.value for name, x in frame.names.items() if isinstance(x, Tensor) and x.value.block}
    return ImportedModel(program, values, frozenset(name for name, x in program.inputs.items() if x in relied_on))


def fed_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """The inputs that a run must be given: old models list their initializers too."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in stored]


def input_dtype(value: ValueInfoProto) -> DType:
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise FormatError(f"the input {value.name!r} has no type")
    if kind != "tensor_type":
        raise UnsupportedError(f"the input {value.name!r} is of {kind.replace('_', ' ')}, and only tensors can be fed")
    return element_type(value.type.tensor_type.elem_type, f"the input {value.name!r}")


def _add_inputs(
    frame: Frame,
    model: ModelProto,
    constants: Mapping[str, Any],
    sizes: Mapping[str, int],
    example: Mapping[str, Array],
) -> None:
    declared = {value.name: value for value in model.graph.input}
    for name in constants:
        if name not in declared:
            raise ArgumentError(f"constants: the model has no input {name!r}{did_you_mean(name, map(str, declared))}")
    arrays = {
        name: as_array(data, input_dtype(declared[name]), f"constant {name!r}") for name, data in constants.items()
    }
    used = [declared[name] for name in arrays] + [value for value in fed_inputs(model) if value.name not in arrays]
    types = {value.name: _input_type(value, {**example, **arrays}.get(value.name)) for value in used}
    if len(types) != len(used):
        raise FormatError("the model has two inputs of one name")
    bound = _given_sizes(sizes, types)
    types = {name: each.with_shape(dims.substitute(size, bound) for size in each.shape) for name, each in types.items()}
    bound = bind_sizes({name: types[name] for name in arrays}, [array.shape for array in arrays.values()])
    for name, input_type in types.items():
        if name in arrays:
            frame.names[name] = constant(arrays[name])
            continue
        shape = tuple(dims.substitute(size, bound) for size in input_type.shape)
        check_shape(shape, f"the input {name!r}")
        frame.names[name] = x = frame.importer.program.input(name, shape, input_type.dtype)
        if name in example and len(shape) <= 1 and example[name].shape == shape and example[name].size <= MAX_DIMS:
            frame.importer.static.assume(x.value, example[name].copy())


def _given_sizes(sizes: Mapping[str, int], types: Mapping[str, TensorType]) -> dims.Sizes:
    symbols = {str(size.name): size for each in types.values() for size in each.symbols}
    for name, size in sizes.items():
        if name not in symbols:
            hint = did_you_mean(name, symbols) or f"; it has {', '.join(sorted(symbols)) or 'none'}"
            raise ArgumentError(f"the model has no dynamic size {name!r}{hint}")
        if size < 0:
            raise ShapeError(f"the size {name} must not be negative, but is {size}")
    return {symbols[name]: int(size) for name, size in sizes.items()}


def _input_type(value: ValueInfoProto, array: Array | None) -> TensorType:
    dtype, tensor_type = input_dtype(value), value.type.tensor_type
    if not tensor_type.HasField("shape"):
        if array is None:
            raise UnsupportedError(f"the input {value.name!r} has no declared rank; give it a shape in the model")
        return TensorType(dtype, array.shape)
    shape: list[Dim] = []
    for axis, size in enumerate(tensor_type.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        else:
            name = f"{value.name}_{axis}" if size.dim_param in _ANONYMOUS else str(size.dim_param)
            shape.append(dims.symbol(f"_{name}" if name.startswith("$") else name))
    return TensorType(dtype, tuple(shape))


def _checked_output(declared: ValueInfoProto, item: Item) -> Tensor:
    what = f"the output {declared.name!r}"
    if not isinstance(item, Tensor) or declared.type.WhichOneof("value") not in (None, "tensor_type"):
        raise UnsupportedError(f"{what} is a sequence or an optional, and only tensors can be returned")
    if (code := declared.type.tensor_type.elem_type) and (dtype := element_type(code, what)) != item.dtype:
        raise FormatError(f"{what} is declared as {dtype}, but its node gives {item.dtype}")
    return item
