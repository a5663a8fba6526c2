"""The page with a model's ops, the nodes that `lower` writes for a target, and their partitions."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto

from passes.legalize.report import Approximation
from pir import Program
from pir.tensor_names import inner_names
from pir.text.listing import readable, rows_of
from pirkit.formats.detection import detect_format
from pirkit.formats.onnx_import.ordering import label
from pirkit.formats.onnx_nodes import origin_of, subgraphs
from pirkit.formats.onnx_parsing import parse_model
from pirkit.viewer.onnx_listing import data_flow, declared_types, node_items, type_text
from pirkit.viewer.page import filled_page, op_item

_Item = dict[str, Any]


def target_page(source: Path, prog: Program, lowered: Path, report: Mapping[str, Any]) -> str:
    """`prog` was read from `source` and written to `lowered`, and `report` is that of `pirkit lower --json`."""
    model, origins = _parsed(lowered), _Origins()
    sources = [item | {"origin": origins.add(origin)} for origin, item in _source_items(source, prog)]
    columns = _Columns(model, report, origins)
    fed = [each for each in model.graph.input if each.name in prog.inputs]
    data = {
        "title": readable(source.name),
        "inputs": [readable(f"{each.name}: {type_text(each)}") for each in fed],
        "outputs": [readable(f"{each.name}: {type_text(each)}") for each in model.graph.output],
        "sources": sources,
        "primitives": columns.nodes,
        "steps": columns.steps,
        "origins": _remarks(report, origins),
    }
    return filled_page("target.js", ("Target's graph", "Partitions"), data)


class _Origins:
    """Numbers the source's nodes or lines of code. They are all that links a written node to the source."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def add(self, source: str) -> int | None:
        return self.numbers.setdefault(_one_line(source), len(self.numbers)) if source else None

    def find(self, source: str) -> int | None:
        """What comes from inside a function of the source belongs to its call."""
        source = _one_line(source)
        calls = (source[: found.start()] for found in re.finditer(" > ", source))
        return next((self.numbers[each] for each in (source, *calls) if each in self.numbers), None)


class _Columns:
    """The written nodes in running order, and the steps that hold them: partitions, and what the host runs."""

    def __init__(self, model: ModelProto, report: Mapping[str, Any], origins: _Origins) -> None:
        self.nodes: list[_Item] = []
        self.steps: list[_Item] = []
        self._origins, self._on_host = origins, dict[str, int]()
        self._left_out: dict[str, list[Mapping[str, str]]] = defaultdict(list)
        for each in report["left_out"]:
            self._left_out[_one_line(each["source"])].append(each)
        graph, functions = model.graph, {each.name: each for each in model.functions}
        partitions = {each["name"] for each in report["partitions"]}.intersection(functions)
        types = declared_types(graph)
        if not partitions and not self._left_out:
            inputs, outputs = ([each.name for each in values] for values in (graph.input, graph.output))
            self._add_nodes(graph.node, types, self._add_partition("the whole model", inputs, outputs, types))
            return
        for node in graph.node:
            if node.op_type in partitions:
                step = self._add_partition(node.op_type, node.input, node.output, types)
                self._add_nodes(functions[node.op_type].node, declared_types(functions[node.op_type]), step)
            else:
                self._add_nodes([node], types, self._host_step(origin_of(node).source, node))
        for source in self._left_out:  # one that equals another has no node of its own
            self._host_step(source)

    def _add_partition(self, name: str, inputs: Iterable[str], outputs: Iterable[str], types: Mapping[str, str]) -> int:
        self.steps.append({"name": readable(name), "kind": "partition", **data_flow(inputs, outputs, types)})
        return len(self.steps) - 1

    def _host_step(self, source: str, node: NodeProto | None = None) -> int:
        if source not in self._on_host:
            self._on_host[source] = len(self.steps)
            left_out, op_type = self._left_out.get(source, []), re.search(r" \((\w+)\)$", source)
            step = {"kind": "host", "types": readable(source), "origin": self._origins.find(source)}
            if left_out:
                reasons = dict.fromkeys(readable(each["reason"]) for each in left_out)
                step |= {"name": readable(op_type[1] if op_type else left_out[0]["op"]), "remarks": "\n".join(reasons)}
            elif node:
                step |= {"name": readable(node.op_type), "summary": _purpose(node)}
            self.steps.append(step)
        return self._on_host[source]

    def _add_nodes(self, nodes: Iterable[NodeProto], types: Mapping[str, str], step: int) -> None:
        is_on_host = self.steps[step]["kind"] == "host"
        for node, item in node_items(nodes, types):
            source, rules = origin_of(node).source, origin_of(node).rules
            item["step"] = self._host_step(source) if is_on_host and source in self._left_out else step
            item |= {"label": readable(node.name), "rules": readable(" > ".join(rules))}
            self.nodes.append(item | {"location": readable(source), "origin": self._origins.find(source)})


def _purpose(node: NodeProto) -> str:
    """Of a node on the host that was not itself left out."""
    if any(subgraphs(node)):
        return "it holds a node that is left out"
    return "it converts a dtype at a partition's edge" if node.op_type == "Cast" else "it serves a node on the host"


def _source_items(source: Path, prog: Program) -> Iterator[tuple[str, _Item]]:
    """An ONNX model's own nodes, or else the program's ops, each with its origin."""
    if detect_format(source) != "onnx":
        yield from ((row.op.location.source, op_item(row)) for row in rows_of(prog))
        return
    types = {name: str(value.type) for name, value in (inner_names(prog) | dict(prog.outputs)).items() if value}
    for node, item in node_items(_parsed(source).graph.node, types):
        yield label(node), item | {"location": readable(label(node)), "composite": False}


def _remarks(report: Mapping[str, Any], origins: _Origins) -> list[list[str]]:
    """What the report says of each origin."""
    said = [(each["source"], f"left out: {each['reason']}") for each in report["left_out"]]
    said += [(source, str(Approximation(**each))) for each in report["approximations"] for source in each["sources"]]
    said += [(source, "its numbers are beyond float16") for source in report["overflows"]]
    remarks: list[list[str]] = [[] for _ in origins.numbers]
    for source, remark in dict.fromkeys(said):
        if (number := origins.find(source)) is not None:
            remarks[number].append(readable(remark))
    return remarks


def _one_line(source: str) -> str:
    """As a node's doc string has it."""
    return " ".join(source.splitlines())


def _parsed(path: Path) -> ModelProto:
    with path.open("rb") as file:
        return parse_model(file, path.name)
