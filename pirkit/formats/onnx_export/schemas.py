"""What the standard says of its ops: in which opsets they exist, and what they take."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from onnx import defs, helper

from pir import dtypes
from pir.dtypes import DType

OLDEST_OPSET = 7
DEFAULT_OPSET = 18

_DTYPES = {f"tensor({name})": dtype for name, dtype in dtypes.BY_NAME.items()}
_DTYPES |= {"tensor(float)": dtypes.FLOAT32, "tensor(double)": dtypes.FLOAT64}


class Formal(NamedTuple):
    name: str
    dtypes: frozenset[DType]
    variable: str | None
    """Such as "T". Inputs with the same one must have the same dtype."""


class Signature(NamedTuple):
    since: int
    inputs: list[Formal]
    outputs: list[Formal]
    attributes: dict[str, Any]
    """The default of each, or None."""


@functools.cache
def schema_of(op_type: str, opset: int) -> defs.OpSchema | None:
    schema = defs.get_schema(op_type, opset) if defs.has(op_type, opset) else None
    return None if schema is None or schema.deprecated else schema


@functools.cache
def signature_of(op_type: str, opset: int) -> Signature | None:
    if (schema := schema_of(op_type, opset)) is None:
        return None
    inputs, outputs = (
        [
            Formal(
                x.name, frozenset(_DTYPES[t] for t in x.types if t in _DTYPES), x.type_str if x.is_homogeneous else None
            )
            for x in formals
        ]
        for formals in (schema.inputs, schema.outputs)
    )
    given = {name: each.default_value for name, each in schema.attributes.items()}
    defaults = {name: helper.get_attribute_value(each) if each.type else None for name, each in given.items()}
    return Signature(schema.since_version, inputs, outputs, defaults)


def formal_at(formals: list[Formal], position: int) -> Formal:
    """The last one may be variadic."""
    return formals[min(position, len(formals) - 1)]


def first_opset(op_type: str, oldest: int = OLDEST_OPSET) -> int | None:
    """The first opset from `oldest` on that has the op."""
    return next((opset for opset in range(oldest, defs.onnx_opset_version() + 1) if schema_of(op_type, opset)), None)


@functools.cache
def standard_ops() -> dict[str, str]:
    return {schema.name.lower(): schema.name for schema in defs.get_all_schemas() if not schema.domain}


def standard_op(name: str) -> str | None:
    """ONNX's own spelling of an op type that is given in any letter case."""
    return name if name.isascii() and defs.has(name) else standard_ops().get(name.lower())
