"""Choosing the nodes of a source model that `--freeze` takes apart, so that the passes can simplify their meanings."""

from __future__ import annotations

from collections.abc import Sequence

from passes.legalize.search import Legalizer
from pir import Operation, Value
from pir.rewrite import INLINE, uniform_value
from pirkit.formats.onnx_nodes import SOURCE, SourceNode, coded_shape
from prim_rules.rewrites.axes import is_static

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")
_NEUTRAL = {"Mul": (1, (0, 1)), "Div": (1, (1,)), "And": (1, (0, 1)), "Or": (0, (0, 1))}
"""The number that changes nothing, and the inputs at which it may stand."""
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def loosen(legalizer: Legalizer) -> None:
    """Take apart the nodes that do nothing, and those that frozen weights let merge with the one before."""

    def kind(op: Operation | None) -> str:
        return op.attributes["source"].op_type if op and op.name == SOURCE else ""

    def varying_inputs(op: Operation) -> list[Value]:
        return [x for x in op.operands[: len(op.attributes["source"].inputs)] if not constants.is_plain(x)]

    constants, doomed = legalizer.progress.constants, dict[Operation | None, bool]()
    for op in legalizer.progress.prog.walk():
        if op.name != SOURCE or op.body is None:
            continue
        if same := _unchanged_operand(op):
            legalizer.progress.edits.replace_uses(op.result, same)
            legalizer.progress.edits.erase(op)
            continue
        varying = varying_inputs(op)
        before = varying[0].op if len(varying) == 1 or (varying and kind(op) in _RESHAPES) else None
        before = before if kind(before) and varying[0].user_count == 1 else None
        if before and (doomed.get(before) or _is_foldable(before, varying_inputs(before))) and _is_per_channel(op):
            doomed |= {before: True, op: True}
        elif before and kind(before) == kind(op) == "Transpose":
            doomed |= {before: False, op: False}
        elif before and kind(before) == "Pad" and kind(op) == "Conv" and _is_foldable(op, varying):
            is_constant = before.attributes["source"].attributes.get("mode", "constant") == "constant"
            doomed |= {before: False, op: True} if is_constant else {}
        elif kind(before) in _RESHAPES and kind(op) in _RESHAPES:
            assert before is not None
            old, new = before.operands[0].shape, op.results[0].shape
            if old == new or (legalizer.target.has("Reshape") and coded_shape(old, new, unambiguous=True) is not None):
                doomed |= {before: False, op: False}
        elif all(inner.name in ("identity", "constant") for inner in op.body.block):
            doomed[op] = False
    pending = list(filter(None, doomed))
    for op in pending:
        if replacement := legalizer.built(INLINE, op):
            legalizer.progress.edits.apply(replacement)
            pending += [inner for inner in replacement.ops if inner.name == "pad_nd"]


def _is_foldable(op: Operation, varying: Sequence[Value]) -> bool:
    """Whether it is a product whose weights can take a scale and a shift, and which can be put together again."""
    source: SourceNode = op.attributes["source"]
    given = source.attributes
    has_dynamic_padding = given.get("auto_pad", "").startswith("SAME") and not is_static(op.results[0].shape[2:])
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not has_dynamic_padding
    return source.op_type in _PRODUCTS and is_plain and list(varying) == [op.operands[0]]


def _unchanged_operand(op: Operation) -> Value | None:
    """The one that is also the result, since the other is neutral."""
    neutral, places = _NEUTRAL.get(op.attributes["source"].op_type, (None, ()))
    others = (op.operands[1 - place] for place in places if uniform_value(op.operands[place]) == neutral)
    return next((x for x in others if x.type == op.result.type), None)


def _is_per_channel(op: Operation) -> bool:
    op_type, y = op.attributes["source"].op_type, op.results[0]
    channels = (1, *y.shape[1:2], *[1] * (y.ndim - 2))
    is_vector = any(x.type.size == 1 or (1,) * (y.ndim - x.ndim) + x.shape == channels for x in op.operands[:2])
    return op_type == "BatchNormalization" or (op_type in ("Mul", "Add") and is_vector)
