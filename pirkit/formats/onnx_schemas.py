"""What the ONNX standard says of an op in each opset, and checking a node against that."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from pir import Operation, dtypes
from pir.dtypes import DType
from pir.errors import FormatError, did_you_mean
from pirkit.formats.onnxruntime_ops import MS, RETIRED, RETIRED_IN, SIGNATURES, definition_of, domain_and_type

OLDEST_OPSET = 7
NEWEST_OPSET = defs.onnx_opset_version()

ELEMENTWISE = frozenset(
    "Abs Add And Atan BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Cos Div Equal Erf Exp "  # noqa: SIM905
    "Expm1 Floor Greater GreaterOrEqual Less LessOrEqual Log Log1p Max Min Mod Mul Neg Not Or Pow Reciprocal Round "
    "Sigmoid Sin Sqrt Sub Sum Tanh Where Xor".split()
)
DTYPES_BY_NAME = dtypes.BY_NAME | {
    TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower(): dtype for dtype in dtypes.STORABLE
}
"""By pirkit's names and by ONNX's."""


class Formal(NamedTuple):
    name: str
    dtypes: frozenset[DType]
    variable: str | None
    """Such as "T". Inputs with the same one must have the same dtype."""


class Schema(NamedTuple):
    definition: Any
    """An `onnx.defs.OpSchema`, whose type stubs lack much of it."""
    attribute_types: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]
    required: frozenset[str]
    inputs: Sequence[Formal]
    outputs: Sequence[Formal]

    def formals(self, inputs: Iterable[int], outputs: Iterable[int]) -> list[Formal]:
        """Those at these places among a node's inputs, then among its outputs. The last of each may be variadic."""
        sides = (self.inputs, inputs), (self.outputs, outputs)
        return [formals[min(place, len(formals) - 1)] for formals, places in sides for place in places]


def domain_of(name: str) -> str:
    """A domain's name, with one spelling for the standard's own."""
    return "" if name == "ai.onnx" else name


@functools.lru_cache(1024)
def find_schema(op_type: str, opset: int) -> Schema | None:
    try:
        definition: Any = definition_of(op_type) if op_type in SIGNATURES else defs.get_schema(op_type, opset)
    except (defs.SchemaError, TypeError):
        return None
    attributes = definition.attributes
    return Schema(
        definition,
        {name: attribute.type.value for name, attribute in attributes.items()},
        {name: attribute.default_value for name, attribute in attributes.items() if attribute.default_value.type},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        list(map(_formal, definition.inputs)),
        list(map(_formal, definition.outputs)),
    )


def full_type(node: NodeProto) -> str:
    """What `find_schema` knows a node's op as. Empty if its domain has no schemas."""
    name = f"{node.domain}.{node.op_type}"
    if name in SIGNATURES and domain_and_type(name)[0] == node.domain:
        return name
    return "" if domain_of(node.domain) or node.op_type.startswith(MS) else node.op_type


def schema_of(node: NodeProto, opset: int) -> Schema | None:
    """onnxruntime had LayerNormalization before the standard took it over, and still writes it in any opset."""
    op_type = full_type(node)
    return find_schema(op_type, max(opset, 17) if op_type == "LayerNormalization" else opset)


def _formal(given: Any) -> Formal:
    taken = frozenset(dtype for name, dtype in DTYPES_BY_NAME.items() if f"tensor({name})" in given.types)
    return Formal(given.name, taken, given.type_str if given.is_homogeneous else None)


@functools.lru_cache(1024)
def current_schema(op_type: str, opset: int) -> Schema | None:
    """None also for an op that the opset has deprecated."""
    schema = None if op_type in RETIRED and opset >= RETIRED_IN else find_schema(op_type, opset)
    return None if schema is None or schema.definition.deprecated else schema


def first_opset(op_type: str, oldest: int = OLDEST_OPSET) -> int | None:
    """The first opset from `oldest` on that has the op."""
    return next((opset for opset in range(oldest, NEWEST_OPSET + 1) if current_schema(op_type, opset)), None)


@functools.cache
def standard_ops() -> dict[str, str]:
    return {schema.name.lower(): schema.name for schema in defs.get_all_schemas() if not schema.domain}


def standard_op(name: str) -> str | None:
    """ONNX's own spelling of an op type that is given in any letter case."""
    return name if name.isascii() and defs.has(name) else standard_ops().get(name.lower())


def dtype_problem(formals: Iterable[Formal], given: Iterable[DType]) -> str:
    """Why an op cannot have these dtypes, in words that follow its name. Empty if it can."""
    bound: dict[str, DType] = {}
    for formal, dtype in zip(formals, given, strict=True):
        if dtype not in formal.dtypes:
            return f"has no {dtype}"
        if formal.variable and (other := bound.setdefault(formal.variable, dtype)) != dtype:
            return f"cannot mix {other} and {dtype}"
    return ""


def opset_for(ops: Sequence[Operation], oldest: int, allowed: Collection[DType] | None) -> int:
    """The first opset from `oldest` on that has the narrow dtypes of these ops, as far as they are `allowed`."""
    used = {x.dtype for op in ops for x in (*op.operands, *op.results)}
    narrow = dtypes.NARROW.intersection(used, used if allowed is None else allowed)
    if narrow and any(op.attributes.get("block_size") for op in ops if op.name.endswith("quantize_linear")):
        oldest = max(oldest, 21)
    casts = ((opset, find_schema("Cast", opset)) for opset in range(oldest, NEWEST_OPSET + 1))
    return next(opset for opset, cast in casts if cast and narrow <= cast.inputs[0].dtypes)


def is_too_old(op_type: str, opset: int) -> bool:
    """Whether the op meant something else in `opset` than in the oldest opset that is read."""
    if opset >= OLDEST_OPSET:
        return False
    then, now = find_schema(op_type, opset), find_schema(op_type, OLDEST_OPSET)
    return not (then and now and then.definition.since_version == now.definition.since_version)


def check_node(node: NodeProto, attributes: Mapping[str, AttributeProto], schema: Schema) -> None:
    definition = schema.definition
    for what, count, low, high in (
        ("inputs", len(node.input), definition.min_input, definition.max_input),
        ("outputs", len(node.output), definition.min_output, definition.max_output),
    ):
        if not low <= count <= high:
            bound = f"at least {low}" if count < low else f"at most {high}"
            raise FormatError(f"{node.op_type} takes {bound} {what}, but has {count}")
    for name, attribute in attributes.items():
        wanted = schema.attribute_types.get(name)
        if wanted is None and not str(name).startswith("__"):
            hint = did_you_mean(name, schema.attribute_types)
            raise FormatError(f"{node.op_type}-{definition.since_version} has no attribute {name!r}{hint}")
        if wanted not in (None, attribute.type):
            kinds = [AttributeProto.AttributeType.Name(kind) for kind in (wanted, attribute.type)]
            raise FormatError(f"the attribute {name!r} of {node.op_type} must be {kinds[0]}, but is {kinds[1]}")
    if missing := schema.required - attributes.keys():
        raise FormatError(f"{node.op_type} needs the attribute {min(missing)!r}")
