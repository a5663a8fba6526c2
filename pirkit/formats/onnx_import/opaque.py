"""Finding what a model has of types that the IR lacks: strings, complex numbers, maps, and containers at its edges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from pirkit.formats.file_errors import UnknownTypeError
from pirkit.formats.onnx_import.ordering import label
from pirkit.formats.onnx_import.tensors import ELEMENT_TYPES
from pirkit.formats.onnx_nodes import all_nodes, graphs_within, names_read
from pirkit.formats.onnx_schemas import domain_of

_LACKING = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED, *ELEMENT_TYPES}
_MAKE_CONTAINERS = ("SequenceEmpty", "SequenceConstruct", "SplitToSequence", "Optional")


def is_plain(declared: TypeProto) -> bool:
    """Whether it is a tensor of one of pirkit's dtypes, as far as it says."""
    return declared.WhichOneof("value") in (None, "tensor_type") and declared.tensor_type.elem_type not in _LACKING


def _lacking_in(declared: TypeProto) -> str:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _lacking_in(getattr(declared, kind).elem_type)
    if is_plain(declared):
        return ""
    return _element(declared.tensor_type.elem_type) if kind == "tensor_type" else f"the {str(kind).replace('_', ' ')}"


def _element(code: int) -> str:
    return f"the element type {TensorProto.DataType.Name(code)}" if code in _LACKING else ""


def _lacking_at_edges(graph: GraphProto) -> Iterator[tuple[str, str]]:
    """Each name, with what it has that pirkit lacks."""
    named = [(value.name, _lacking_in(value.type)) for value in (*graph.input, *graph.output)]
    named += [(tensor.name, _element(tensor.data_type)) for tensor in graph.initializer]
    return ((name, what) for name, what in named if what)


def _names_lacking_type(node: NodeProto, attributes: Iterable[AttributeProto]) -> str:
    for each in () if domain_of(node.domain) else attributes:
        code = each.i if each.name in ("to", "dtype") else each.t.data_type
        if what := _element(TensorProto.STRING if each.name in ("value_string", "value_strings") else code):
            return what
    return ""


def makes_opaque(node: NodeProto, attributes: Iterable[AttributeProto]) -> bool:
    """Whether it or a node within it makes a value of a lacking type, or a container."""
    graphs = list(graphs_within(attributes := list(attributes)))
    nodes = [(node, attributes), *((inner, list(inner.attribute)) for graph in graphs for inner in graph.node)]
    return any(any(_lacking_at_edges(graph)) for graph in graphs) or any(
        (each.op_type in _MAKE_CONTAINERS and not domain_of(each.domain)) or _names_lacking_type(each, own)
        for each, own in nodes
    )


def has_opaque(model: ModelProto) -> bool:
    nodes = list(all_nodes(model))
    graphs = [model.graph, *(each.g for node in nodes for each in node.attribute if each.HasField("g"))]
    return (
        not all(is_plain(value.type) for value in (*model.graph.input, *model.graph.output))
        or any(any(_lacking_at_edges(graph)) for graph in graphs)
        or any(_names_lacking_type(node, node.attribute) for node in nodes)
    )


def opaque_arguments(graph: GraphProto) -> tuple[list[ValueInfoProto], list[TensorProto]]:
    inputs = [value for value in graph.input if not is_plain(value.type)]
    return inputs, [tensor for tensor in graph.initializer if tensor.data_type in _LACKING]


def refuse_lacking_types(model: ModelProto) -> None:
    """Name the first node of the main graph that works on one."""
    lacking = dict(_lacking_at_edges(model.graph))
    for node in model.graph.node:
        touched = [name for name in (*sorted(names_read(node)), *node.output) if name in lacking] if lacking else []
        if what := lacking[touched[0]] if touched else _names_lacking_type(node, node.attribute):
            raise UnknownTypeError(
                f"{label(node)} works on {what}, which pirkit lacks. From ONNX to ONNX, "
                "`pirkit lower` and `pirkit simplify` keep such a node as it is"
            )
