"""What the ONNX standard says of an op, and checking a node against it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto, defs

from pir.errors import FormatError, did_you_mean

OLDEST_OPSET = 7
NEWEST_OPSET = defs.onnx_opset_version()


class Schema(NamedTuple):
    definition: Any
    """An `onnx.defs.OpSchema`, whose type stubs lack much of it."""
    attribute_types: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]
    required: frozenset[str]


def domain_of(name: str) -> str:
    """A domain's name, with one spelling for the standard's own."""
    return "" if name == "ai.onnx" else name


@functools.lru_cache(1024)
def find_schema(op_type: str, opset: int) -> Schema | None:
    try:
        definition: Any = defs.get_schema(op_type, opset)
    except (defs.SchemaError, TypeError):
        return None
    attributes = definition.attributes
    return Schema(
        definition,
        {name: attribute.type.value for name, attribute in attributes.items()},
        {name: attribute.default_value for name, attribute in attributes.items() if attribute.default_value.type},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
    )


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
