"""A model's inputs, and what the caller binds them to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import ModelProto, ValueInfoProto

from pir import dims
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import ArgumentError, FormatError, UnsupportedError, did_you_mean
from pir.feed import as_array, bind_sizes
from pir.ops import constant
from pir.types import TensorType
from pirkit.formats.dim_arithmetic import MAX_DIMS
from pirkit.formats.dynamic_dims import sizes_by_symbol
from pirkit.formats.limits import check_shape
from pirkit.formats.onnx_import.graph import Frame
from pirkit.formats.onnx_import.tensors import element_type

_ANONYMOUS = ("", "?", "*", "-1", "None")


class Bindings(NamedTuple):
    constants: Mapping[str, Any]
    sizes: Mapping[str, int]
    example: Mapping[str, Array]
    exact_shapes: bool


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


def add_inputs(frame: Frame, model: ModelProto, bindings: Bindings) -> None:
    constants, sizes, example, exact_shapes = bindings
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
    bound = sizes_by_symbol(sizes, types.values())
    types = {name: each.with_shape(dims.substitute(size, bound) for size in each.shape) for name, each in types.items()}
    bound = bind_sizes({name: types[name] for name in arrays}, [array.shape for array in arrays.values()])
    for name, input_type in types.items():
        if name in arrays:
            frame.names[name] = constant(arrays[name])
            continue
        shape = tuple(dims.substitute(size, bound) for size in input_type.shape)
        if exact_shapes and len(shape) == example[name].ndim:  # a fixed size stays, and refuses a wrong feed
            shape = tuple(
                size if isinstance(size, int) else n for size, n in zip(shape, example[name].shape, strict=True)
            )
        check_shape(shape, f"the input {name!r}")
        frame.names[name] = x = frame.importer.program.input(name, shape, input_type.dtype)
        if name in example and len(shape) <= 1 and example[name].shape == shape and example[name].size <= MAX_DIMS:
            frame.importer.static.assume(x.value, as_array(example[name], x.dtype, f"input {name!r}").copy())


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
