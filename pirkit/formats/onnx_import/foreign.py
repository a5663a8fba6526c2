"""Ops that pirkit cannot run, carried from one ONNX model to another as they are."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress

from onnx import AttributeProto, NodeProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from pir import Tensor, dims, dtypes, scope
from pir.dims import Dim
from pir.types import TensorType
from pirkit.formats.dim_arithmetic import is_small
from pirkit.formats.onnx_foreign import PLACEHOLDER
from pirkit.formats.onnx_import.meanings import unknown_ops_error
from pirkit.formats.onnx_import.node import Node
from pirkit.formats.onnx_import.opaque import is_plain
from pirkit.formats.onnx_import.tensors import element_type, read_in
from pirkit.formats.onnx_nodes import element_code, graphs_within, names_read
from pirkit.formats.onnx_schemas import domain_of


def keep_foreign(node: Node, is_known: bool) -> list[Tensor | None]:
    """`is_known` says that the op has a meaning, and only works on something opaque."""
    importer, domain = node.frame.importer, domain_of(node.proto.domain)
    proto = NodeProto(op_type=node.proto.op_type, domain=domain, input=node.proto.input, output=node.proto.output)
    proto.attribute.extend(_standalone(node, name) for name in node.attributes)
    inner_ops = _inner_ops(node)
    captures = sorted(names_read(NodeProto(attribute=proto.attribute)))
    node.items = [*node.items, *map(node.frame.look_up, captures)]
    inputs = node.inputs
    if any(x is None for x in inputs[len(proto.input) :]):
        raise node.unsupported("a subgraph that reads an empty optional")
    operands = [x.value for x in inputs if x is not None]
    sizes = {str(size): size for x in operands for size in x.shape}
    found = _output_types(node, proto, dict(zip([*proto.input, *captures], inputs, strict=True)), is_known)
    flags = [not _is_ranked_tensor(each) for each in found.values()]
    pairs = zip(found.items(), flags, strict=True)
    types = [PLACEHOLDER if is_opaque else _tensor_type(name, each, sizes) for (name, each), is_opaque in pairs]
    attributes = {
        "domain": domain,
        "op_type": proto.op_type,
        "version": node.frame.opsets.get(domain, 1),
        "attributes": tuple(base64.b64encode(each.SerializeToString()).decode() for each in proto.attribute),
        "inputs": tuple(x is not None for x in inputs),
        "outputs": tuple(map(bool, proto.output)),
        "types": tuple((each.dtype, each.shape) for each in types),
        "defines": tuple(
            size for each in types for size in each.shape if dims.symbols(size) and str(size) not in sizes
        ),
        "inner_ops": inner_ops,
        "captures": tuple(captures),
        "opaque": (*(x in importer.opaque for x in operands), *flags),
    }
    results = scope.append_primitive("foreign", operands, attributes).results
    importer.opaque |= {x: each for x, each, is_opaque in zip(results, found.values(), flags, strict=True) if is_opaque}
    given = dict(zip(found, map(Tensor, results), strict=True))
    return [given.get(name) for name in proto.output]


def _output_types(
    node: Node, proto: NodeProto, inputs: Mapping[str, Tensor | None], is_known: bool
) -> dict[str, TypeProto]:
    """What ONNX infers, or else what the model declares. Declared sizes are often stale, so they are left out."""
    importer, declared = node.frame.importer, node.frame.declared
    inferred, found = _inferred(node, proto, inputs), {}
    for name in filter(None, proto.output):
        candidates = [
            inferred.get(name, TypeProto()),
            _unsized(declared[name].type if name in declared else TypeProto()),
        ]
        ranked = (x for x in candidates if x.tensor_type.elem_type and x.tensor_type.HasField("shape"))
        found[name] = each = next(ranked, next((x for x in candidates if x.WhichOneof("value")), TypeProto()))
        is_tensor = _is_ranked_tensor(each)
        # Every node that reads a tensor of unknown rank stays too, so that is only for want of a better way.
        if not (is_tensor or (importer.keeps_opaque and (is_known or name in inferred or not is_plain(each)))):
            remark = f"{proto.op_type} could pass through if the model declared the type and rank of {name!r}. "
            raise unknown_ops_error(importer.meanings.unknown, remark)
    return found


def _is_ranked_tensor(declared: TypeProto) -> bool:
    return is_plain(declared) and declared.tensor_type.HasField("shape")


def _inferred(node: Node, proto: NodeProto, inputs: Mapping[str, Tensor | None]) -> dict[str, TypeProto]:
    opaque, opsets = node.frame.importer.opaque, node.frame.opsets
    given = {name: x for name, x in inputs.items() if x is not None}
    types = {name: opaque[x.value] if x.value in opaque else _type_proto(x) for name, x in given.items()}
    data = {
        name: numpy_helper.from_array(node.static.peek(x.value).array.astype(x.dtype))  # type: ignore[union-attr]
        for position, (name, x) in enumerate(zip(proto.input, node.inputs, strict=False))
        if x is not None and x.dtype == dtypes.INT64 and is_small(x.value) and node.is_known(position)
    }
    with suppress(defs.SchemaError, checker.ValidationError, shape_inference.InferenceError):
        schema = defs.get_schema(proto.op_type, opsets.get(proto.domain, 1), proto.domain)
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        found = shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
        # No runtime holds a subgraph or a sequence's members to their declared sizes.
        is_sound = not (proto.domain or any(graphs_within(proto.attribute)))
        is_sound &= all(each.HasField("tensor_type") for each in types.values())
        return found if is_sound else {name: _unsized(each) for name, each in found.items()}
    return {}


def _type_proto(x: Tensor) -> TypeProto:
    return helper.make_tensor_type_proto(element_code(x.dtype), [n if isinstance(n, int) else str(n) for n in x.shape])


def _unsized(given: TypeProto) -> TypeProto:
    result = TypeProto()
    result.CopyFrom(given)
    for size in result.tensor_type.shape.dim:
        size.Clear()
    return result


def _tensor_type(name: str, given: TypeProto, sizes: Mapping[str, Dim]) -> TensorType:
    shape: Sequence[Dim] = [
        size.dim_value if size.HasField("dim_value") else sizes.get(size.dim_param) or dims.fresh_symbol()
        for size in given.tensor_type.shape.dim
    ]
    return TensorType(element_type(given.tensor_type.elem_type, repr(name)), tuple(shape))


def _inner_ops(node: Node) -> tuple[tuple[str, str, int], ...]:
    """The domain, type and opset of the nodes in its subgraphs, which keep their meaning only under those."""
    meanings, found = node.frame.importer.meanings, set()
    for inner in (inner for graph in graphs_within(node.attributes.values()) for inner in graph.node):
        if meanings.is_function(inner) or any(each.ref_attr_name for each in inner.attribute):
            remark = f"{node.op_type} cannot pass through: its subgraph depends on a function of the model. "
            raise unknown_ops_error(meanings.unknown, remark)
        found.add((domain_of(inner.domain), inner.op_type, node.frame.opsets.get(domain_of(inner.domain), 1)))
    return tuple(sorted(found))


def _standalone(node: Node, name: str) -> AttributeProto:
    """A copy that needs no file of weights."""
    attribute = AttributeProto()
    attribute.CopyFrom(node.attributes[name])
    attribute.name = name
    graphs = list(graphs_within([attribute]))
    holders = [attribute, *(each for graph in graphs for inner in graph.node for each in inner.attribute)]
    tensors = [tensor for each in holders for tensor in (each.t, *each.tensors)]
    for tensor in tensors + [tensor for graph in graphs for tensor in graph.initializer]:
        read_in(tensor, node.frame.importer.files)
    return attribute
