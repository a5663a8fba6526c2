"""The nodes of a source model, which stay as they are if the target takes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from passes.legalize.search import Legalizer
from passes.legalize.target import Refusal
from passes.legalize.ways import INLINE
from pir import Operation, Tensor
from pirkit.formats.onnx_export.nodes import NODE, PREFIX, Node, converts, emitted, nodes, result_types, target
from pirkit.formats.onnx_nodes import SOURCE, SourceNode, coded_shape
from pirkit.formats.onnx_schemas import find_schema
from prim_rules.rewrites.registry import replaced_op

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.target import OnnxTarget

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


@converts(SOURCE)
def _as_it_was(*operands: Tensor, source: SourceNode) -> list[Tensor] | None:
    op, goal = replaced_op(), target()
    attributes = source.attributes_in(goal.opset, operands[0].ndim if operands else 0)
    if not goal.keeps(source.op_type) or attributes is None:
        return None
    given = dict(zip(source.inputs, operands, strict=False))
    inputs = [given.get(position) for position in range(max(source.inputs, default=-1) + 1)]
    # Two nodes that draw must differ; others are merged only when the weights are frozen, to simplify.
    identity = id(op) if not goal.constants.frozen or source.draws else None
    like = Node(source.op_type, (), source.outputs, identity, is_source=True)
    return nodes(source.op_type, *inputs, gives=result_types(), like=like, defines=op.defines or None, **attributes)


def loosen(legalizer: Legalizer) -> None:
    """Take apart the nodes that do nothing, and those that frozen weights let merge with the one before."""

    def kind(op: Operation | None) -> str:
        return op.attributes["source"].op_type if op and op.name == SOURCE else ""

    constants, doomed = legalizer.progress.constants, dict[Operation | None, bool]()
    for op in legalizer.progress.prog.walk():
        if op.name != SOURCE or op.body is None:
            continue
        varying = [x for x in op.operands[: len(op.attributes["source"].inputs)] if not constants.is_plain(x)]
        before = varying[0].op if varying and varying[0].user_count == 1 else None
        follows_product = kind(before) in _PRODUCTS or (before in doomed and doomed[before])
        if kind(op) in ("BatchNormalization", "Mul", "Add") and follows_product and len(varying) == 1:
            doomed |= {before: True, op: True}
        elif (kind(before), kind(op)) in (("Pad", "Conv"), ("Transpose", "Transpose")):
            doomed |= {before: False, op: kind(op) == "Conv"}
        elif kind(before) in _RESHAPES and kind(op) in _RESHAPES and legalizer.target.has("Reshape"):
            assert before is not None
            if coded_shape(before.operands[0].shape, op.results[0].shape, unambiguous=True) is not None:
                doomed |= {before: False, op: False}
        elif all(inner.name in ("identity", "constant") for inner in op.body.block):
            doomed[op] = False
    for op in filter(None, doomed):
        if replacement := legalizer.built(INLINE, op):
            legalizer.progress.edits.apply(replacement)


@converts("foreign")
def _passed_through(*operands: Tensor, **fields: Any) -> list[Tensor]:
    inputs, outputs = (
        tuple(i for i, is_filled in enumerate(fields[side]) if is_filled) for side in ("inputs", "outputs")
    )
    node = Node(fields["op_type"], inputs, outputs, id(replaced_op()), True, fields)
    return emitted(PREFIX + node.op_type, operands, result_types(), defines=fields["defines"], **{NODE: node})


def written_ops(foreign: Mapping[str, Any]) -> list[tuple[str, str, int]]:
    """The domain, type and opset of each node that a `foreign` op puts in the file, those of its subgraphs too."""
    return [(foreign["domain"], foreign["op_type"], foreign["version"]), *foreign.get("inner_ops", ())]


def foreign_refusal(foreign: Mapping[str, Any], goal: OnnxTarget) -> Refusal | None:
    for domain, op_type, opset in written_ops(foreign):
        if not goal.has(op_type) and op_type != "Constant":
            return Refusal(op_type)
        schemas = (find_schema(op_type, each) for each in (opset, goal.opset))
        if not domain and len({schema and schema.definition.since_version for schema in schemas}) > 1:
            return Refusal(
                op_type, f"pirkit has no rule for {foreign['op_type']}, so it can pass through only in opset {opset}"
            )
    return None
