"""Which operands of ONNX's ops broadcast against each other, so that a dynamic size of 1 among them does too."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor
from pir.ops.stretching import stretched_to, stretched_together
from pirkit.formats.source_node import Item

_ALL_OPERANDS = frozenset(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "  # noqa: SIM905
    "Mod Mul Or Pow Sub Sum Where Xor".split()
)
_TO_THE_FIRST = frozenset({"PRelu", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
_MATRICES_AT = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
"""The position of the second operand, whose batch axes broadcast against the first one's."""


def stretched_operands(op_type: str, items: Sequence[Item]) -> list[Item]:
    """A node's inputs, stretched as its op broadcasts them. An op with rules of its own does that in its converter."""
    tensors = {position: item for position, item in enumerate(items) if isinstance(item, Tensor)}
    if 0 not in tensors or not any(x.type.symbols for x in tensors.values()):
        return list(items)
    if op_type in _ALL_OPERANDS:
        tensors = dict(zip(tensors, stretched_together(list(tensors.values())), strict=True))
    elif op_type in _TO_THE_FIRST:
        tensors = {position: stretched_to(x, tensors[0].shape) for position, x in tensors.items()}
    elif (second := _MATRICES_AT.get(op_type)) in tensors:
        tensors[0], tensors[second] = stretched_together([tensors[0], tensors[second]], core=2)
    return [tensors.get(position, item) for position, item in enumerate(items)]
