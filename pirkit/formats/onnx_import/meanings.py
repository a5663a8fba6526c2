"""Finding what a node means, and listing the nodes that mean nothing to pirkit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto, OperatorSetIdProto

import pirkit.formats.onnx_import.converters  # noqa: F401  (fills the table)
from pir.composite import Composite
from pir.errors import FormatError, UnsupportedError
from pirkit.formats.file_errors import UnknownOpsError
from pirkit.formats.limits import MAX_NESTING, MAX_NODES
from pirkit.formats.onnx_functions import user_rule
from pirkit.formats.onnx_import.ordering import label
from pirkit.formats.onnx_import.standard_bodies import has_standard_body
from pirkit.formats.onnx_import.table import Conversion, find_converter
from pirkit.formats.onnx_nodes import subgraphs
from pirkit.formats.onnx_schemas import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    Schema,
    domain_of,
    find_schema,
    full_type,
    is_too_old,
    schema_of,
)
from pirkit.formats.onnxruntime_ops import SIGNATURES, unread_part

Meaning: TypeAlias = Conversion | Composite | FunctionProto | Schema | None
"""A converter, a user's rule, a function of the model, or a schema that has a function body."""

_FunctionKey: TypeAlias = tuple[str, str, str]

_WALKS_OF_A_LOOP = 4  # its body is imported again until its types converge


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry.domain): entry.version for entry in imports}
    if not 1 <= opsets.get("", 1) <= NEWEST_OPSET:
        raise UnsupportedError(
            f"the model has opset {opsets['']}, and opsets {OLDEST_OPSET} to {NEWEST_OPSET} are read"
        )
    return opsets


class Meanings:
    def __init__(self, model: ModelProto) -> None:
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self.unknown: list[tuple[NodeProto, int]] = []
        """The nodes without a meaning, each with its opset."""
        self.has_seeds = False
        """Whether any node draws from a seed of its own."""

    def is_function(self, node: NodeProto) -> bool:
        return (domain_of(node.domain), node.op_type, node.overload) in self._functions

    def find(self, node: NodeProto, opsets: Mapping[str, int]) -> Meaning:
        domain, op_type = domain_of(node.domain), node.op_type
        name, opset = full_type(node), opsets.get("", 0)
        own = user_rule(domain, op_type) or self._functions.get((domain, op_type, node.overload))
        if name in SIGNATURES:
            return own or (None if unread_part(name, node) else find_converter(name, 1))
        schema = schema_of(node, opset)
        if schema and is_too_old(op_type, opset):
            return None
        if meaning := (schema and find_converter(op_type, opset)) or own:
            return meaning
        return schema if schema and has_standard_body(schema) else None

    def check_all_known(self, model: ModelProto, opsets: Mapping[str, int], keep_unknown: bool) -> None:
        """Refuse a model that has ops without a meaning, or that would expand without end, before any work."""
        survey = _Survey(self)
        survey.count(model.graph.node, opsets, 0)
        self.unknown, self.has_seeds = survey.unknown, survey.has_seeds
        if survey.unknown and not keep_unknown:
            raise unknown_ops_error(survey.unknown)


class _Survey:
    def __init__(self, meanings: Meanings) -> None:
        self._meanings = meanings
        self._sizes: dict[_FunctionKey, int | None] = {}
        self.unknown: list[tuple[NodeProto, int]] = []
        self.has_seeds = False

    def count(self, nodes: Iterable[NodeProto], opsets: Mapping[str, int], depth: int) -> int:
        """How many nodes these are once functions are inlined."""
        check_depth(depth)
        total = 0
        for node in nodes:
            if not all(isinstance(text, str) for text in (node.op_type, node.domain, *node.input, *node.output)):
                raise FormatError(f"the node {label(node)} has a name that is not UTF-8")
            if not domain_of(node.domain) and "" not in opsets:
                raise FormatError(f"the model does not say in which opset {label(node)} is written")
            meaning = self._meanings.find(node, opsets)
            if meaning is None:
                self.unknown.append((node, opsets.get("", 0)))
            self.has_seeds |= any(attribute.name == "seed" for attribute in node.attribute)
            walks = _WALKS_OF_A_LOOP if node.op_type == "Loop" else 1
            total += 1 + walks * sum(self.count(graph.node, opsets, depth + 1) for graph in subgraphs(node))
            if isinstance(meaning, FunctionProto):
                total += self._function_size(meaning, opsets, depth + 1)
            check_node_count(total)
        return total

    def _function_size(self, function: FunctionProto, opsets: Mapping[str, int], depth: int) -> int:
        key = function.domain, function.name, function.overload
        if key not in self._sizes:
            self._sizes[key] = None
            self._sizes[key] = self.count(function.node, {**opsets, **opsets_of(function.opset_import)}, depth)
        size = self._sizes[key]
        if size is None:
            raise FormatError(f"the function {function.name!r} calls itself")
        return size


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise FormatError(f"subgraphs and functions are nested more than {MAX_NESTING} deep")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise FormatError(f"the model expands to more than {MAX_NODES:,} nodes")


def unknown_ops_error(unknown: Iterable[tuple[NodeProto, int]], remark: str = "") -> UnsupportedError:
    by_op: dict[str, list[str]] = {}
    for node, opset in unknown:
        domain = domain_of(node.domain)
        title = f"{node.op_type} of the domain {domain}" if domain else f"{node.op_type} in opset {opset}"
        if not domain and find_schema(node.op_type, opset) and is_too_old(node.op_type, opset):
            title += f" (convert the model to opset {OLDEST_OPSET} or later)"
        if full_type(node) in SIGNATURES:
            title += f", with {unread_part(full_type(node), node)}"
        by_op.setdefault(title, []).append(label(node).removesuffix(f" ({node.op_type})"))
    lines = [
        f"  {title}: at {', '.join(nodes[:8])}" + (f" and {len(nodes) - 8} more" if len(nodes) > 8 else "")
        for title, nodes in by_op.items()
    ]
    advice = "To supply an op, register a composite under its name (on the command line, with --rules FILE)."
    return UnknownOpsError("\n".join(["the model has unsupported ops:", *lines, remark + advice]))
