"""A model's inputs, and what the caller binds them to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import ModelProto, ValueInfoProto

from pir import Tensor, dims
from pir.dtypes import Array, DType
from pir.errors import FormatError, UnsupportedError
from pir.feed import as_array, bind_sizes
from pir.ops import constant
from pir.types import TensorType
from pirkit.formats.constant_inputs import check_are_inputs
from pirkit.formats.dim_arithmetic import MAX_DIMS
from pirkit.formats.dynamic_dims import declared_dim, sizes_by_symbol
from pirkit.formats.limits import check_shape
from pirkit.formats.onnx_import.containers import Lengths, tensor_inputs
from pirkit.formats.onnx_import.graph import Frame, Importer
from pirkit.formats.onnx_import.tensors import element_type


class Bindings(NamedTuple):
    constants: Mapping[str, Any]
    sizes: Mapping[str, int]
    example: Mapping[str, Array]
    exact_shapes: bool
    lengths: Lengths | None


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
        remedy = "; pirkit.onnx_backend takes it" * (kind in ("sequence_type", "optional_type"))
        what = f"the input {value.name!r} is of {kind.replace('_', ' ')}"
        raise UnsupportedError(f"{what}, and only tensors can be fed{remedy}")
    return element_type(value.type.tensor_type.elem_type, f"the input {value.name!r}")


def add_inputs(frame: Frame, model: ModelProto, bindings: Bindings) -> None:
    """Give each input its meaning: a constant if it is bound, else an input of the program."""
    declared = {value.name: value for value in model.graph.input}
    check_are_inputs(bindings.constants, declared)
    arrays = {
        name: as_array(data, input_dtype(declared[name]), f"constant {name!r}")
        for name, data in bindings.constants.items()
    }
    used = [declared[name] for name in arrays] + [value for value in fed_inputs(model) if value.name not in arrays]
    if bindings.lengths is not None:
        used = [each for value in used for each in tensor_inputs(value, bindings.lengths)]
    types = {value.name: _input_type(value, {**bindings.example, **arrays}.get(value.name)) for value in used}
    if len(types) != len(used):
        raise FormatError("the model has two inputs of one name")
    types = _with_sizes(types, sizes_by_symbol(bindings.sizes, types.values()))
    types = _with_sizes(types, bind_sizes({name: types[name] for name in arrays}, [x.shape for x in arrays.values()]))
    for name, each in types.items():
        frame.names[name] = constant(arrays[name]) if name in arrays else _declare(frame.importer, name, each, bindings)
    for name, length in (bindings.lengths or {}).items():
        members: list[Any] = [frame.names.pop(each.name) for each in tensor_inputs(declared[name], {name: length})]
        frame.names[name] = None if length is None else members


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
            raise UnsupportedError(f"the input {value.name!r} has no declared rank; give it a shape in the model")
        return TensorType(dtype, array.shape)
    sizes = (size.dim_value if size.HasField("dim_value") else str(size.dim_param) for size in tensor_type.shape.dim)
    return TensorType(dtype, tuple(declared_dim(size, value.name, axis) for axis, size in enumerate(sizes)))
