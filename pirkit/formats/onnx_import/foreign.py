"""Ops that pirkit cannot run, carried from one ONNX model to another as they are."""

from __future__ import annotations

import base64

from onnx import AttributeProto, TensorProto, ValueInfoProto, numpy_helper

from pir import Tensor, dims, scope
from pir.dims import SymDim
from pir.dtypes import DType
from pirkit.formats.onnx_import.meanings import unknown_ops_error
from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_import.tensors import element_type
from pirkit.formats.onnx_nodes import names_read, subgraphs
from pirkit.formats.onnx_schemas import domain_of


def keep_foreign(node: Node) -> list[Tensor | None]:
    proto, inputs = node.proto, node.inputs
    declared, unknown = node.frame.declared, node.frame.importer.meanings.unknown
    outputs = list(filter(None, proto.output))
    for name in outputs:
        if name not in declared or not declared[name].type.tensor_type.HasField("shape"):
            remark = f"{proto.op_type} could pass through if the model declared the type and rank of {name!r}. "
            raise unknown_ops_error(unknown, remark)
    if names_read(proto) - set(proto.input):
        raise unknown_ops_error(unknown, f"{proto.op_type} cannot pass through: its subgraph reads outer values. ")
    types = tuple(_result_type(declared[name]) for name in outputs)
    attributes = {
        "domain": domain_of(proto.domain),
        "op_type": proto.op_type,
        "version": node.frame.opsets.get(domain_of(proto.domain), 1),
        "attributes": tuple(_encoded(node, name) for name in node.attributes),
        "inputs": tuple(x is not None for x in inputs),
        "outputs": tuple(map(bool, proto.output)),
        "types": types,
        "defines": tuple(size for _, shape in types for size in shape),
        "inner_ops": _inner_ops(node),
    }
    results = iter(scope.append_primitive("foreign", [x.value for x in inputs if x is not None], attributes).results)
    return [Tensor(next(results)) if name else None for name in proto.output]


def _result_type(value: ValueInfoProto) -> tuple[DType, tuple[SymDim, ...]]:
    """Only the dtype and the rank count. Declared sizes are often stale, and runtimes do not hold a model to them."""
    tensor = value.type.tensor_type
    return element_type(tensor.elem_type, repr(value.name)), tuple(dims.fresh_symbol() for _ in tensor.shape.dim)


def _inner_ops(node: Node) -> tuple[tuple[str, str, int], ...]:
    """The domain, type and opset of the nodes in its subgraphs, which keep their meaning only under those."""
    meanings, found = node.frame.importer.meanings, set()
    pending = [graph for each in node.attributes.values() for graph in (each.g, *each.graphs)]
    while pending:
        for inner in pending.pop().node:
            if meanings.is_function(inner) or any(each.ref_attr_name for each in inner.attribute):
                remark = f"{node.op_type} cannot pass through: its subgraph depends on a function of the model. "
                raise unknown_ops_error(meanings.unknown, remark)
            found.add((domain_of(inner.domain), inner.op_type, node.frame.opsets.get(domain_of(inner.domain), 1)))
            pending += subgraphs(inner)
    return tuple(sorted(found))


def _encoded(node: Node, name: str) -> str:
    attribute = AttributeProto()
    attribute.CopyFrom(node.attributes[name])
    attribute.name = name
    if attribute.type == AttributeProto.TENSOR and attribute.t.data_location == TensorProto.EXTERNAL:
        attribute.t.CopyFrom(numpy_helper.from_array(node[name]))
    return base64.b64encode(attribute.SerializeToString()).decode()
