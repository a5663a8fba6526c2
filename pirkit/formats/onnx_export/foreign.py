"""Ops that pirkit has no meaning for, which pass from the source model to the exported one untouched."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pir import Operation
from pirkit.formats.onnx_export.gaps import Gap
from pirkit.formats.onnx_export.graph import Term, as_term
from pirkit.formats.onnx_export.target import Lacking, schema_of

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.translation import Translator


def pass_through(translator: Translator, op: Operation, operands: Sequence[Term], _: Any) -> list[Term]:
    builder, op_type = translator.builder, op.attributes["op_type"]
    types = [translator.type_of(result) for result in op.results]
    terms = [translator.spelt_out(term) for term in operands]
    try:
        inputs = [builder.converted(term.wire, term.type.dtype) for term in terms]  # it is not narrowed
    except Lacking as lack:
        return translator.search.placeholder(Gap(op_type, (lack.op_type,)), terms, types)
    node = builder.new_node(op_type, inputs, [each.dtype for each in types], {})
    node.foreign, node.types = op, types
    if not builder.target.has(op_type):
        node.gap = Gap("an op that pirkit has no rule for", (op_type,), hint="or give it a rule with --rules")
    elif not op.attributes["domain"]:
        source = op.attributes["version"]
        versions = {getattr(schema_of(op_type, each), "since_version", each) for each in (source, builder.target.opset)}
        if len(versions) > 1:
            node.gap = Gap(op_type, reason=f"pirkit has no rule for it, so it can pass through only in opset {source}")
    return list(map(as_term, node.outputs, types))
