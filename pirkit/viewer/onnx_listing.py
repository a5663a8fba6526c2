"""An ONNX file's nodes as they stand: for the page of a target, and for a model that cannot become a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from pir.text.listing import readable
from pirkit.formats.onnx_import.inputs import fed_inputs
from pirkit.formats.onnx_import.meanings import Meanings, opsets_of
from pirkit.formats.onnx_import.ordering import label
from pirkit.formats.onnx_import.tensors import ELEMENT_TYPES
from pirkit.formats.onnx_import.weight_files import WeightFiles
from pirkit.formats.onnx_nodes import all_nodes, names_read, subgraphs
from pirkit.viewer.graphviz import DotGraph
from pirkit.viewer.page import filled_page


def read_nodes(path: Path) -> ModelProto:
    with closing(WeightFiles(path)) as files:
        return files.open_model()


def node_lines(graph: GraphProto, indent: str = "") -> Iterator[str]:
    for node in graph.node:
        outputs, inputs = (", ".join(map(str, names)) for names in (node.output, node.input))
        yield indent + readable(f"{outputs} = {_title(node)}({inputs})")
        for inner in subgraphs(node):
            yield from node_lines(inner, indent + "  ")


def summary_lines(model: ModelProto) -> Iterator[str]:
    for heading, values in (("inputs", fed_inputs(model)), ("outputs", model.graph.output)):
        yield f"{heading}:"
        yield from (f"  {_declaration(x)}" for x in values)
    counts = Counter(map(_title, all_nodes(model)))
    yield f"initializers: {len(model.graph.initializer)}"
    yield f"nodes: {counts.total()}"
    yield from (f"{count:>7} {readable(title)}" for title, count in counts.most_common())


def nodes_page(model: ModelProto, title: str) -> str:
    """Each kind of unknown op is linked to its nodes."""
    graph, meanings, opsets = model.graph, Meanings(model), opsets_of(model.opset_import)
    sources, unknown = list[dict[str, Any]](), dict[str, list[int]]()
    for node, item in node_items(graph.node, declared_types(graph)):
        if meanings.find(node, opsets) is None:
            unknown.setdefault(_title(node), []).append(len(sources))
        sources.append(item | {"location": readable(label(node)), "composite": False})
    data = {
        "title": readable(title),
        "inputs": list(map(_declaration, fed_inputs(model))),
        "outputs": list(map(_declaration, graph.output)),
        "sources": sources,
        "primitives": [],
        "steps": [{"name": readable(name), "kind": "unknown", "sources": places} for name, places in unknown.items()],
    }
    return filled_page("nodes.js", ("Primitives", "Unknown ops"), data)


def nodes_graph(model: ModelProto) -> str:
    """In Graphviz's language. A node with subgraphs is one box."""
    dot, graph = DotGraph(), model.graph
    lines = [dot.node("input", f"input {_declaration(x)}", made=[x.name]) for x in fed_inputs(model)]
    lines += [dot.node("parameter", f"initializer {x.name}", made=[x.name]) for x in graph.initializer]
    for node in graph.node:
        lines.append(dot.node("composite", _title(node), sorted(names_read(node)), filter(None, node.output)))
    return dot.text(lines + [dot.node("output", f"output {_declaration(x)}", [x.name]) for x in graph.output])


def node_items(
    nodes: Iterable[NodeProto], types: Mapping[str, str], depth: int = 0
) -> Iterator[tuple[NodeProto, dict[str, Any]]]:
    """Each node, before those of its subgraphs."""
    for node in nodes:
        attributes = readable(", ".join(str(helper.printable_attribute(each)) for each in node.attribute))
        item = {"name": readable(node.op_type), "depth": depth, "attributes": attributes}
        yield node, item | data_flow(node.input, node.output, types)
        for graph in subgraphs(node):
            yield from node_items(graph.node, declared_types(graph), depth + 1)


def data_flow(inputs: Iterable[str], outputs: Iterable[str], types: Mapping[str, str]) -> dict[str, Any]:
    outputs = list(outputs)
    lists = {"operands": inputs, "results": outputs, "types": [types[name] for name in outputs if name in types]}
    return {key: readable(", ".join(map(str, texts))) for key, texts in lists.items()}


def declared_types(graph: GraphProto | FunctionProto) -> dict[str, str]:
    outputs = graph.output if isinstance(graph, GraphProto) else ()
    return {each.name: type_text(each) for each in (*graph.value_info, *outputs) if each.type.tensor_type.elem_type}


def type_text(value: ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    if tensor.elem_type not in ELEMENT_TYPES:
        return str(helper.printable_type(value.type))
    sizes = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim)
    return f"{helper.tensor_dtype_to_np_dtype(tensor.elem_type).name}[{', '.join(map(str, sizes))}]"


def _declaration(value: ValueInfoProto) -> str:
    return readable(f"{value.name}: {helper.printable_type(value.type)}")


def _title(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)
