"""An ONNX file's nodes as they stand, for a model that cannot become a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, helper

from pir.text.listing import readable
from pirkit.formats.onnx_import.inputs import fed_inputs
from pirkit.formats.onnx_import.weight_files import WeightFiles
from pirkit.formats.onnx_nodes import all_nodes, subgraphs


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
        yield from (f"  {readable(f'{x.name}: {helper.printable_type(x.type)}')}" for x in values)
    counts = Counter(map(_title, all_nodes(model)))
    yield f"initializers: {len(model.graph.initializer)}"
    yield f"nodes: {counts.total()}"
    yield from (f"{count:>7} {readable(title)}" for title, count in counts.most_common())


def _title(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)
