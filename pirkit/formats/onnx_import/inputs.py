"""A model's inputs, and what the caller binds them to."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from pir import Tensor, dims
from pir.dtypes import Array, DType
from pir.errors import FormatError
from pir.feed import as_array, bind_sizes
from pir.ops import constant
from pir.types import TensorType
from pirkit.formats.constant_inputs import check_are_inputs
from pirkit.formats.dim_arithmetic import MAX_DIMS
from pirkit.formats.dynamic_dims import declared_dim, sizes_by_symbol
from pirkit.formats.file_errors import UnknownTypeError
from pirkit.formats.limits import check_shape
from pirkit.formats.onnx_foreign import PLACEHOLDER
from pirkit.formats.onnx_import.containers import Lengths, input_item, members_of, tensor_inputs
from pirkit.formats.onnx_import.graph import Frame, Importer
from pirkit.formats.onnx_import.opaque import opaque_arguments
from pirkit.formats.onnx_import.ranks import input_ranks, no_rank_error, with_rank
from pirkit.formats.onnx_import.tensors import element_type


class Bindings(NamedTuple):
    constants: Mapping[str, Any]
    sizes: Mapping[str, int]
    example: Mapping[str, Array]
    exact_shapes: bool
    lengths: Lengths | None
    ranks: Mapping[str, int]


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
        raise UnknownTypeError(f"the input {value.name!r} is of {kind.replace('_', ' ')}, where a tensor is needed")
    return element_type(value.type.tensor_type.elem_type, f"the input {value.name!r}")


def add_inputs(frame: Frame, model: ModelProto, bindings: Bindings) -> None:
    """Give each input its meaning: a constant if it is bound, else an input of the program."""
    declared = {value.name: value for value in model.graph.input}
    check_are_inputs(bindings.constants, declared)
    constants, lengths = dict(bindings.constants), dict(bindings.lengths or {})
    used = [declared[name] for name in constants] + [x for x in fed_inputs(model) if x.name not in constants]
    ranks = input_ranks(model.graph, bindings.ranks)
    used = [x if x.name in constants or x.name in bindings.example else with_rank(x, ranks.get(x.name)) for x in used]
    containers = [x for x in used if x.type.WhichOneof("value") != "tensor_type"] * (bindings.lengths is not None)
    for value in (value for value in containers if value.name in constants):
        members, length = members_of(value, constants.pop(value.name))
        lengths |= length
        constants.update(zip((each.name for each in tensor_inputs(value, lengths)), members, strict=True))
    if bindings.lengths is not None:
        used = [each for value in used for each in tensor_inputs(value, lengths)]
    opaque = _opaque_types(model, constants) if frame.importer.has_opaque else {}
    used += [ValueInfoProto(name=name) for name in opaque if all(value.name != name for value in used)]
    arrays = {
        x.name: as_array(constants[x.name], input_dtype(x), f"constant {x.name!r}") for x in used if x.name in constants
    }
    given = {**bindings.example, **arrays}
    types = {x.name: PLACEHOLDER if x.name in opaque else _input_type(x, given.get(x.name)) for x in used}
    if len(types) != len(used):
        raise FormatError("the model has two inputs of one name")
    types = _with_sizes(types, sizes_by_symbol(bindings.sizes, types.values()))
    types = _with_sizes(types, bind_sizes({name: types[name] for name in arrays}, [x.shape for x in arrays.values()]))
    for name, each in types.items():
        frame.names[name] = constant(arrays[name]) if name in arrays else _declare(frame.importer, name, each, bindings)
    frame.importer.opaque |= {frame.importer.program.inputs[name]: each for name, each in opaque.items()}
    for value in containers:
        tensors: list[Any] = [frame.names.pop(each.name) for each in tensor_inputs(value, lengths)]
        frame.names[value.name] = input_item(value, lengths, tensors)


def _opaque_types(model: ModelProto, bound: Container[str]) -> dict[str, TypeProto]:
    inputs, tensors = opaque_arguments(model.graph)
    types = {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in tensors}
    return types | {value.name: value.type for value in inputs if value.name not in bound}


def _with_sizes(types: Mapping[str, TensorType], sizes: dims.Sizes) -> dict[str, TensorType]:
    return {name: each.with_shape(dims.substitute(size, sizes) for size in each.shape) for name, each in types.items()}


def _declare(importer: Importer, name: str, input_type: TensorType, bindings: Bindings) -> Tensor:
    shape, example = input_type.shape, bindings.example.get(name)
    if example is not None and bindings.exact_shapes and len(shape) == example.ndim:
        # A fixed size stays, and refuses a wrong feed.
        shape = tuple(size if isinstance(size, int) else n for size, n in zip(shape, example.shape, strict=True))
    check_shape(shape, f"the input {name!r}")
    x = importer.program.input(name, shape, input_type.dtype)
    if example is not None and example.shape == shape and example.ndim <= 1 and example.size <= MAX_DIMS:
        importer.static.assume(x.value, as_array(example, x.dtype, f"input {name!r}").copy())
    return x


def _input_type(value: ValueInfoProto, array: Array | None) -> TensorType:
    dtype, tensor_type = input_dtype(value), value.type.tensor_type
    if not tensor_type.HasField("shape"):
        if array is None:
            raise no_rank_error(value.name)
        return TensorType(dtype, array.shape)
    return TensorType(dtype, declared_shape(tensor_type, value.name))


def declared_shape(declared: TypeProto.Tensor, input_name: str) -> tuple[dims.Dim, ...]:
    sizes = (size.dim_value if size.HasField("dim_value") else str(size.dim_param) for size in declared.shape.dim)
    return tuple(declared_dim(size, input_name, axis) for axis, size in enumerate(sizes))
