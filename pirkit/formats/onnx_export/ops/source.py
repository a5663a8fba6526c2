"""The nodes of a source model, which stay as they are if the target takes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from passes.legalize.target import Refusal
from pir import Operation, Tensor
from pir.rewrite import Custom, Match, Rewrite
from pirkit.formats.exporting import emitted, result_types
from pirkit.formats.onnx_export.nodes import NODE, PREFIX, Node, converts, nodes, target
from pirkit.formats.onnx_foreign import written_ops
from pirkit.formats.onnx_functions import Call
from pirkit.formats.onnx_nodes import SOURCE, SourceNode
from pirkit.formats.onnx_schemas import find_schema
from prim_rules.rewrites.registry import replaced_op

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.target import OnnxTarget


@converts(SOURCE)
def _as_it_was(*operands: Tensor, source: SourceNode) -> list[Tensor] | None:
    op, goal = replaced_op(), target()
    attributes = source.attributes_in(goal.opset, op)
    if not goal.keeps(source.op_type) or attributes is None:
        return None
    given = dict(zip(source.inputs, operands, strict=False))
    inputs = [given.get(position) for position in range(max(source.inputs, default=-1) + 1)]
    # Two nodes that draw must differ; others are merged only when the weights are frozen, to simplify.
    identity = id(op) if not goal.constants.frozen or source.draws else None
    like = Node(source.op_type, (), source.outputs, identity, is_source=True)
    return nodes(source.op_type, *inputs, gives=result_types(), like=like, defines=op.defines or None, **attributes)


@converts("foreign")
def _passed_through(*operands: Tensor, **fields: Any) -> list[Tensor]:
    inputs, outputs = (
        tuple(i for i, is_filled in enumerate(fields[side]) if is_filled) for side in ("inputs", "outputs")
    )
    node = Node(fields["op_type"], inputs, outputs, id(replaced_op()), True, fields)
    attributes = {NODE: node, "defines": fields["defines"], "opaque": fields.get("opaque")}
    return emitted(PREFIX + node.op_type, operands, result_types(), **attributes)


def _as_function(op: Operation) -> list[Tensor]:
    call = Call.of(op)
    made = Node(target().listed[op.name], call.inputs, tuple(range(len(op.results))), op.body, call=call)
    attributes = {**op.attributes, NODE: made, "defines": op.defines}
    return emitted(PREFIX + made.op_type, [*map(Tensor, op.operands)], result_types(), **attributes)


AS_FUNCTION = Rewrite(_as_function, [Custom(None, lambda op: (Match(op.results, op, (op,)),))], bitwise=True)


def foreign_refusal(foreign: Mapping[str, Any], goal: OnnxTarget) -> Refusal | None:
    if goal.dtypes is not None and any(foreign.get("opaque", ())):
        return Refusal(
            foreign["op_type"], "it works on strings, containers or the like, which the target's dtypes lack"
        )
    for domain, op_type, opset in written_ops(foreign):
        if not goal.has(op_type) and op_type != "Constant":
            return Refusal(op_type)
        schemas = (find_schema(op_type, each) for each in (opset, goal.opset))
        if not domain and len({schema and schema.definition.since_version for schema in schemas}) > 1:
            return Refusal(
                op_type, f"pirkit has no rule for {foreign['op_type']}, so it can pass through only in opset {opset}"
            )
    return None
