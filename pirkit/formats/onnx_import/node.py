"""A node of the graph, as a converter sees it."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from onnx import AttributeProto, NodeProto, helper

from pir import Tensor, Value, dtypes
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import UnsupportedError
from pirkit.formats.dim_arithmetic import is_small
from pirkit.formats.onnx_import.tensors import element_type, read_sparse_tensor, read_tensor
from pirkit.formats.onnx_schemas import Schema, full_type
from pirkit.formats.source_node import Item, SourceNode

if TYPE_CHECKING:
    from pirkit.formats.onnx_import.graph import Frame

_Meaning = TypeVar("_Meaning")


class Node(SourceNode):
    """Each method that reads a known input gives None if that input is omitted."""

    def __init__(
        self,
        proto: NodeProto,
        attributes: Mapping[str, AttributeProto],
        schema: Schema | None,
        items: Sequence[Item],
        frame: Frame,
    ) -> None:
        super().__init__(full_type(proto) if schema else proto.op_type, items, frame.importer.static)
        self.proto = proto
        self.opset = frame.opsets.get("", 0)
        self.attributes = attributes
        self.schema = schema
        self.frame = frame

    def as_op(self, op_type: str, items: Sequence[Item], opset: int) -> Node:
        """The node's attributes and outputs, for another op's converter to read with other inputs."""
        view = copy.copy(self)
        view.op_type, view.items, view.opset = op_type, items, opset
        return view

    def of_one_dtype(self, *positions: int) -> list[Tensor]:
        """Inputs, by default all, that must share a dtype. ONNX never promotes."""
        tensors = [self.input(position) for position in positions or range(max(len(self.items), 1))]
        if any(x.dtype != tensors[0].dtype for x in tensors):
            raise self.invalid(f"the inputs must have one dtype, but are {' and '.join(str(x.type) for x in tensors)}")
        return tensors

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def wants(self, position: int) -> bool:
        """Whether the node has this optional output."""
        return position < self.output_count and bool(self.proto.output[position])

    def __getitem__(self, name: str) -> Any:
        """An attribute's value, else its default in the standard, else None."""
        return self.get(name, None)

    def get(self, name: str, fallback: Any) -> Any:
        attribute = self.attributes.get(name)
        if attribute is None and self.schema:
            attribute = self.schema.defaults.get(name)
        if attribute is None:
            return fallback
        value, files = helper.get_attribute_value(attribute), self.frame.importer.files
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR:
                return read_tensor(value, files)
            case AttributeProto.TENSORS:
                return [read_tensor(tensor, files) for tensor in value]
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse_tensor(value, files)
        return value

    def choice(self, name: str, meanings: Mapping[Any, _Meaning], fallback: str | None = None) -> _Meaning:
        """What an attribute stands for, of the few values that it may have."""
        value = self.get(name, fallback)
        if value not in meanings:
            raise self.invalid(f"{name} must be one of {', '.join(map(repr, meanings))}, but is {value!r}")
        return meanings[value]

    def dtype(self, name: str) -> DType | None:
        """The dtype that an attribute names."""
        code = self[name]
        return element_type(code, f"the attribute {name!r} of {self.op_type}") if code else None

    def in_precision(self, x: Tensor, name: str) -> Tensor:
        """`x` as wide as an attribute asks. The rules compute in float32 at least, so only float64 needs a cast."""
        dtype = self.dtype(name)
        return x.astype(dtype) if dtype is not None and dtype == dtypes.FLOAT64 else x  # NumPy takes None for float64

    def is_known(self, position: int) -> bool:
        """Whether an input's numbers follow from the model alone."""
        tensor = self.optional(position)
        if tensor is None:
            return False
        content, program = self.static.peek(tensor.value), self.frame.importer.program
        return content.is_numeric and not any(map(program.may_be_fed, content.assumptions))

    def is_among(self, position: int, numbers: Container[float]) -> bool:
        """Whether an input is known to be one of these. A weight that is none of them stays a parameter."""
        if not self.is_known(position):
            return False
        array = self.static.peek(self.input(position).value).array
        return array is not None and array.size == 1 and array.item() in numbers

    def array(self, position: int) -> Any:
        """An input that must be known at import, as an array."""
        tensor = self.optional(position)
        if tensor is None:
            return None
        array: Array | None = self.static.numbers(tensor)
        if array is None:
            raise self._not_known(position, "must be known when the model is loaded")
        return array

    def ints(self, position: int) -> Any:
        """An input that must be known at import, as a list."""
        array = self.array(position)
        return None if array is None else [int(item) for item in array.flat]

    def number(self, position: int) -> Any:
        """An input of one element that must be known at import, as a Python number."""
        array = self.array(position)
        if array is not None and array.size != 1:
            raise self.invalid(f"input {position} must have one element, but has the shape {list(array.shape)}")
        return None if array is None else array.item()

    def scalar(self, position: int) -> Any:
        """An input of one element: a number if it is known, so that the op can specialise on it, else a 0-d tensor."""
        tensor = self.optional(position)
        return self.number(position) if tensor is None or self.is_known(position) else tensor.reshape(())

    def dims(self, position: int) -> Any:
        """An integer input as a list of dims. What only a run can tell becomes a new symbol, and cannot be negative."""
        return None if self.optional(position) is None else self.static.dims(self._sizes(position))

    def entries(self, position: int) -> list[Dim | Tensor]:
        """An integer input's elements: a dim where one is known, else a 0-d tensor."""
        return self.static.entries(self._sizes(position))

    def _sizes(self, position: int) -> Tensor:
        tensor = self.input(position)
        if tensor.dtype not in dtypes.INTEGERS:
            raise self.invalid(f"input {position} must hold integers, but is {tensor.type}")
        if tensor.type.symbols:
            raise self._not_known(position, "must have a fixed length")
        if not is_small(tensor.value):
            raise self.invalid(f"input {position} lists sizes, but is {tensor.type}")
        return tensor

    def _not_known(self, position: int, demand: str) -> UnsupportedError:
        sources = _arguments_behind(self.input(position).value)
        names = [name for name, value in self.frame.importer.program.inputs.items() if value in sources]
        bindings = ", ".join(f"{name!r}: ..." for name in names)
        cause = f"it depends on the model's inputs; bind them with constants={{{bindings}}} or --constants FILE.npz"
        return UnsupportedError(
            f"{self.op_type}: the input {self.proto.input[position]!r} {demand}, but "
            + (cause if names else "it depends on a dynamic size or on a loop")
        )


def _arguments_behind(value: Value) -> set[Value]:
    seen, pending = {value}, [value]
    while pending:
        if op := pending.pop().op:
            new = {*op.operands, *op.captures()} - seen
            seen |= new
            pending += new
    return {each for each in seen if each.op is None}
