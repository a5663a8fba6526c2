"""Making ONNX nodes that fit the target: its ops, its opset's signatures and its types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pir import dtypes
from pir.attributes import attribute_key
from pir.dims import Shape
from pir.dtypes import Array, DType
from pir.errors import Location
from pir.ops.stretching import joint_size
from pir.types import TensorType
from pirkit.formats.onnx_export.graph import Graph, Node, Term, Wire, as_term
from pirkit.formats.onnx_export.target import DTYPES_BY_SPELLING, Lacking, Target, first_opset, schema_of

_Formal = TypeVar("_Formal")

_ELEMENTWISE = frozenset(
    "Abs Add And Atan BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Cos Div Equal Erf Exp "  # noqa: SIM905
    "Expm1 Floor Greater GreaterOrEqual Less LessOrEqual Log Log1p Max Min Mod Mul Neg Not Or Pow Reciprocal Round "
    "Sigmoid Sin Sqrt Sub Sum Tanh Where Xor".split()
)

# The standard allows these, but onnxruntime has no kernel for them. They are used only where nothing else fits.
_SELDOM_IMPLEMENTED = {
    op_type: frozenset(map(dtypes.as_dtype, names.split()))
    for op_types, names in {
        "Where": "bool int16 uint16 uint64",
        "Max Min Pad Clip": "int16 uint16",
        "ReduceSum ReduceProd ReduceMean CumSum": "uint32 uint64",
        "ReduceMax ReduceMin": "bool uint32 uint64",
        "ArgMax ArgMin": "int16 uint16 uint32 uint64",
        "TopK": "uint16 uint32 uint64",
        "Conv": "float64",
        "Relu": "int16 int64",
        "Gemm Einsum": "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    }.items()
    for op_type in op_types.split()
}


class Signature(NamedTuple):
    input_names: list[str]
    input_variables: list[str]
    """Such as "T". Inputs with the same one must have the same dtype."""
    inputs: list[frozenset[DType]]
    outputs: list[frozenset[DType]]
    attributes: frozenset[str]


@functools.cache
def _signature(op_type: str, opset: int) -> Signature | None:
    schema = schema_of(op_type, opset)
    if schema is None:
        return None
    inputs, outputs = (
        [frozenset(dtype for name, dtype in DTYPES_BY_SPELLING.items() if name in formal.types) for formal in formals]
        for formals in (schema.inputs, schema.outputs)
    )
    names, variables = [formal.name for formal in schema.inputs], [formal.type_str for formal in schema.inputs]
    return Signature(names, variables, inputs, outputs, frozenset(schema.attributes))


def joint_shape(shapes: Sequence[Shape]) -> Shape:
    """What shapes that are known to fit broadcast to."""
    if len(set(shapes)) == 1:
        return shapes[0]
    return tuple(
        joint_size(shape[axis] for shape in shapes if len(shape) >= -axis)
        for axis in range(-max(map(len, shapes), default=0), 0)
    )


class Builder:
    """Adds nodes to the graph that is open, and shares equal ones."""

    def __init__(self, target: Target, spell_out: Callable[[Term], Term]) -> None:
        self.target = target
        self.graph = Graph()
        self.location = Location()
        self.portable = True
        """Whether to avoid the dtypes that runtimes seldom implement."""
        self.wanted_opset = target.opset
        """The first opset with every op that the user named and that a form asked for."""
        self._spell_out = spell_out
        self._shared: list[dict[Hashable, Node]] = [{}]
        self._constants: dict[Hashable, Wire] = {}

    @contextmanager
    def subgraph(self) -> Iterator[Graph]:
        outer, self.graph = self.graph, Graph()
        self._shared.append({})
        try:
            yield self.graph
        finally:
            self.graph = outer
            self._shared.pop()

    def constant(self, array: Array) -> Term:
        return as_term(self._constant_wire(array, array.dtype), TensorType(array.dtype, array.shape))

    def signature(self, op_type: str) -> Signature:
        """Raises Lacking unless the target has the op."""
        signature = _signature(op_type, self.target.opset)
        if signature is None:
            later = first_opset(op_type, self.target.opset)
            if later and self.target.names(op_type):
                self.wanted_opset = max(self.wanted_opset, later)
            raise Lacking(op_type, f"{op_type} is new in opset {later}", opset=later)
        if not self.target.has(op_type):
            raise Lacking(op_type)
        return signature

    def node(
        self, op_type: str, operands: Mapping[int | str, Term], plain: Mapping[str, Any], gives: Sequence[TensorType]
    ) -> list[Term]:
        signature = self.signature(op_type)
        inputs, attributes = self._placed(op_type, signature, operands, plain)
        stored_as = self._input_dtypes(op_type, signature, inputs)
        outputs = [self._fitting(op_type, signature.outputs, i, result.dtype) for i, result in enumerate(gives)]
        shapes = [result.shape for result in gives]
        if op_type in _ELEMENTWISE and (self.target.opset > 7 or op_type not in ("Max", "Min", "Sum")):
            shapes = [joint_shape([term.stored for term in inputs.values()])]
        elif not (op_type == "MatMul" and _batches_broadcast(inputs[0], inputs[1], gives[0])):
            inputs = {i: self._spell_out(term) for i, term in inputs.items()}
        if op_type == "Cast":
            return [Term(self.converted(inputs[0].wire, outputs[0]), gives[0], shapes[0])]
        wires: list[Wire | None] = [None] * (max(inputs, default=-1) + 1)
        for i, term in inputs.items():
            is_index = op_type.startswith(("Gather", "Scatter")) and i == 1
            narrow = _before_widening(term.wire, signature.inputs[1]) if is_index else None
            wires[i] = narrow or self.converted(term.wire, stored_as[i])
        made = self.shared_node(op_type, wires, outputs, attributes)
        return [Term(*each) for each in zip(made.outputs, gives, shapes, strict=True)]

    def converted(self, wire: Wire, dtype: DType) -> Wire:
        if wire.dtype == dtype:
            return wire
        if wire.data is not None and wire.name is None:
            return self._constant_wire(wire.data, dtype)
        if (original := _before_widening(wire, frozenset({dtype}))) is not None:
            return original
        self.signature("Cast")
        return self.shared_node("Cast", [wire], [dtype], {"to": dtype}).outputs[0]

    def shared_node(
        self, op_type: str, inputs: Sequence[Wire | None], outputs: Sequence[DType], attributes: Mapping[str, Any]
    ) -> Node:
        key = op_type, tuple(inputs), len(outputs), attribute_key(attributes) if attributes else None
        for shared in self._shared:
            if key in shared:
                return shared[key]
        made = self._shared[-1][key] = self.new_node(op_type, inputs, outputs, attributes)
        return made

    def new_node(
        self, op_type: str, inputs: Sequence[Wire | None], outputs: Sequence[DType], attributes: Mapping[str, Any]
    ) -> Node:
        return Node(op_type, inputs, outputs, attributes, self.graph, self.location)

    def _constant_wire(self, array: Array, dtype: DType) -> Wire:
        key = dtype, attribute_key(array)
        if key not in self._constants:
            self._constants[key] = Wire(dtype, data=array, location=self.location)
        return self._constants[key]

    def _placed(
        self, op_type: str, signature: Signature, operands: Mapping[int | str, Term], plain: Mapping[str, Any]
    ) -> tuple[dict[int, Term], dict[str, Any]]:
        """Many attributes became inputs in a later opset."""
        inputs = {slot: term for slot, term in operands.items() if isinstance(slot, int)}
        attributes = {}
        named = {slot: term for slot, term in operands.items() if isinstance(slot, str)}
        for name, value in {**named, **plain}.items():
            if name in signature.input_names:
                term = value if name in named else self.constant(np.array(value, dtypes.INT64))
                inputs[signature.input_names.index(name)] = term
            elif name not in signature.attributes:
                raise Lacking(op_type, f"{op_type} has no {name} in opset {self.target.opset}")
            elif name not in named:
                attributes[name] = self.target.stored(value) if isinstance(value, np.dtype) else value
            elif value.wire.data is None or value.wire.is_fed:
                raise Lacking(op_type, f"{op_type} takes only a constant {name} in opset {self.target.opset}")
            else:
                attributes[name] = np.broadcast_to(value.wire.data, value.type.shape).tolist()
        return inputs, attributes

    def _input_dtypes(self, op_type: str, signature: Signature, inputs: Mapping[int, Term]) -> dict[int, DType]:
        stored_as = {i: self._fitting(op_type, signature.inputs, i, term.type.dtype) for i, term in inputs.items()}
        bound: dict[str, DType] = {}
        for i, dtype in stored_as.items():
            if (other := bound.setdefault(_formal_at(signature.input_variables, i), dtype)) != dtype:
                raise Lacking(op_type, f"{op_type} cannot mix {other} and {dtype}", about_dtype=True)
        data_dtype = stored_as.get(1 if op_type == "Where" else 0)
        if self.portable and data_dtype in _SELDOM_IMPLEMENTED.get(op_type, ()):
            raise Lacking(op_type, f"{op_type} on {data_dtype} is seldom implemented", about_dtype=True)
        return stored_as

    def _fitting(self, op_type: str, formals: Sequence[frozenset[DType]], position: int, dtype: DType) -> DType:
        """The dtype in which the op takes or gives a value. Shapes stay int64 where the standard says so."""
        allowed = _formal_at(formals, position)
        for candidate in (self.target.stored(dtype), dtype):
            if candidate in allowed:
                return candidate
        raise Lacking(op_type, f"{op_type} has no {dtype} in opset {self.target.opset}", about_dtype=True)


def _formal_at(formals: Sequence[_Formal], position: int) -> _Formal:
    """The last one may be variadic."""
    return formals[min(position, len(formals) - 1)]


def _batches_broadcast(x: Term, y: Term, result: TensorType) -> bool:
    matrices_whole = all(term.stored[-2:] == term.type.shape[-2:] for term in (x, y))
    return matrices_whole and joint_shape([x.stored[:-2], y.stored[:-2]]) == result.shape[:-2]


def _before_widening(wire: Wire, allowed: frozenset[DType]) -> Wire | None:
    """The int32 wire that `wire` is a mere int64 copy of, if that is allowed in its place."""
    source = wire.node.inputs[0] if wire.node and wire.node.op_type == "Cast" else None
    return source if source and wire.dtype == dtypes.INT64 and source.dtype in allowed & {np.dtype("int32")} else None
