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


def written_ops(op: Operation) -> list[tuple[str, str, int]]:
    """The domain, type and opset of each node that a `foreign` op puts in the file, those of its subgraphs too."""
    fields = op.attributes
    return [(fields["domain"], fields["op_type"], fields["version"]), *fields.get("inner_ops", ())]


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
    for domain, inner_type, source in [] if node.gap else written_ops(op):
        versions = {
            getattr(schema_of(inner_type, each), "since_version", each) for each in (source, builder.target.opset)
        }
        if not domain and len(versions) > 1:
            node.gap = Gap(op_type, reason=f"pirkit has no rule for it, so it can pass through only in opset {source}")
        elif not builder.target.has(inner_type) and inner_type != "Constant":
            node.gap = Gap(f"the subgraph of {op_type}", (inner_type,))
    return list(map(as_term, node.outputs, types))
