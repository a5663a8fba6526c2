"""Composites that a model spells out in smaller ops, and that lose digits in that form."""

from __future__ import annotations

from pir import Operation, Program, Tensor, Value, insert_before
from prim_rules.activations import log_softmax


def restore_log_softmax(program: Program) -> None:
    """Make one op of s - log(sum(exp(s))) with s = x - max(x), which rounds the log of a probability near 1 to 0."""
    for op in program.walk():
        if op.name != "sub" or not (
            normaliser := _made_by(op.operands[1], "broadcast", "log", "reshape", "reduce_sum")
        ):
            continue
        shifted, total = op.operands[0], normaliser[-1]
        weights, shift = _made_by(total.operands[0], "exp"), _made_by(shifted, "sub")
        if not weights or not shift or weights[0].operands[0] is not shifted:
            continue
        x, subtrahend = shift[0].operands
        largest = _made_by(subtrahend, "broadcast", "reshape", "reduce_max")
        if not largest or largest[-1].operands[0] is not x or largest[-1].attributes != total.attributes:
            continue
        axis, *others = total.attributes["axes"]
        kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if others or any(chain[-2].result.shape != kept for chain in (normaliser, largest)):
            continue
        with insert_before(op):
            op.replace_with(log_softmax(Tensor(x), axis))
        for part in (*normaliser, *weights, *shift, *largest):
            if not part.result.users:
                part.erase()


def _made_by(value: Value, *names: str) -> list[Operation]:
    """The ops of these names that lead back from `value`, each by its first operand; none if it is made otherwise."""
    chain = []
    for name in names:
        if value.op is None or value.op.name != name:
            return []
        chain.append(value.op)
        value = value.op.operands[0]
    return chain
