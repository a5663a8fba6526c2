"""The nodes of a source model, which stay as they are if the target takes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from passes.legalize.search import Legalizer
from passes.legalize.target import Refusal
from passes.legalize.ways import INLINE
from pir import Operation, Tensor
from pirkit.formats.onnx_export.nodes import NODE, PREFIX, Node, converts, emitted, nodes, result_types, target
from pirkit.formats.onnx_export.schemas import signature_of
from pirkit.formats.onnx_nodes import SOURCE, SourceNode, coded_shape
from prim_rules.rewrites.registry import replaced_op

if TYPE_CHECKING:
    from pirkit.formats.onnx_export.target import OnnxTarget

# The opsets at which an op came to mean something else, or to take its arguments in another way than by name.
_CHANGED_AT = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13,)),
    **dict.fromkeys(("Clip", "Pad", "Resize"), (11,)),
    "Attention": (24,), "BatchNormalization": (9, 14), "DFT": (20,), "Dropout": (10, 12), "GridSample": (20,),
    "GroupNormalization": (21,), "RoiAlign": (16,), "Split": (18,), "TopK": (10,),
}  # fmt: skip
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _means_the_same(op: Operation, source: SourceNode, opset: int) -> bool:
    if source.version > opset:
        return False
    op_type, attributes = source.op_type, source.attributes
    if not any(source.version < change <= opset for change in _CHANGED_AT.get(op_type, ())):
        return True
    if op_type.endswith("max"):
        return attributes.get("axis", 1) in (-1, op.operands[0].ndim - 1) and "axis" in attributes
    if op_type == "BatchNormalization":
        return len(op.results) == 1 and "spatial" not in attributes
    return op_type == "Split" and ("split" in attributes or len(source.inputs) > 1)


@converts(SOURCE)
def _as_it_was(*operands: Tensor, source: SourceNode) -> list[Tensor] | None:
    op, goal = replaced_op(), target()
    if not goal.keeps(source.op_type) or not _means_the_same(op, source, goal.opset):
        return None
    if source.attributes.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn" and goal.opset > 12:
        return None
    given = dict(zip(source.inputs, operands, strict=False))
    inputs = [given.get(position) for position in range(max(source.inputs, default=-1) + 1)]
    # Two nodes that draw must differ; others are merged only when the weights are frozen, to simplify.
    identity = id(op) if not goal.constants.frozen or source.draws else None
    like = Node(source.op_type, (), source.outputs, identity, is_source=True)
    return nodes(
        source.op_type, *inputs, gives=result_types(), like=like, defines=op.defines or None, **source.attributes
    )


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
        versions = {getattr(signature_of(op_type, each), "since", each) for each in (opset, goal.opset)}
        if not domain and len(versions) > 1:
            return Refusal(
                op_type, f"pirkit has no rule for {foreign['op_type']}, so it can pass through only in opset {opset}"
            )
    return None
