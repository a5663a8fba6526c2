"""The functions by which the standard defines some ops. They are often unstable, so a converter is always preferred."""

from __future__ import annotations

from onnx import FunctionProto, NodeProto, TypeProto, helper

from pir import Tensor
from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_schemas import Schema


def has_standard_body(schema: Schema) -> bool:
    return bool(_body_versions(schema))


def _body_versions(schema: Schema) -> set[int]:
    return {*schema.definition.function_opset_versions, *schema.definition.context_dependent_function_opset_versions}


def standard_body(node: Node, schema: Schema) -> FunctionProto:
    """The body for the newest opset up to the node's, or else the oldest that there is."""
    definition, versions = schema.definition, _body_versions(schema)
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    if version in definition.function_opset_versions:
        data = definition.get_function_with_opset_version(version)
    else:
        resolved = NodeProto(op_type=node.op_type, input=node.proto.input, output=node.proto.output)
        resolved.attribute.extend(node.attributes.values())
        for attribute, name in zip(resolved.attribute, node.attributes, strict=True):
            attribute.name = name
        types = [_type_proto(x).SerializeToString() for x in node.inputs]
        data = definition.get_context_dependent_function_with_opset_version(
            version, resolved.SerializeToString(), types
        )
    if not data:
        raise node.unsupported("this combination of attributes and types")
    return FunctionProto.FromString(data)


def _type_proto(x: Tensor | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
