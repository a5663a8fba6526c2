"""A matrix that is the same at every step of a loop is packed before the loop."""

from __future__ import annotations

from pir import Block, Operation, Value
from pir.copying import Copier
from pir.primitive import requirements
from pirkit.backend.loops.forms import PANEL_PRODUCT

_PACKING = frozenset({"constant", "cast", "pad", "reshape", "transpose"})


def pack_before_loops(entry: Block) -> None:
    """Leaves dead ops behind, inside the loops and before them."""
    for loop in [op for op in entry.walk() if op.name in ("while", "scan")]:
        assert loop.block
        body, outside = loop.regions[-1], Copier()
        varying = {symbol for op in (loop, *body.walk()) for symbol in op.defines}
        copies: dict[Value, Value] = outside.values
        for op in body.ops:
            if op.name == PANEL_PRODUCT and op.operands[1] in copies:
                op.set_operand(1, copies[op.operands[1]])
            reads_outside = all(operand in copies or operand.block is not body for operand in op.operands)
            if reads_outside and _only_rearranges(op) and varying.isdisjoint(op.mentioned_symbols()):
                outside.op(op, loop.block, loop)


def is_invariant(matrix: Value, product: Operation) -> bool:
    """Whether the product stands in a loop, before which its matrix can be packed."""
    body = product.block
    while matrix.block is body and matrix.op and matrix.op.name in _PACKING and matrix.op.operands:
        matrix = matrix.op.operands[0]
    return bool(body and body.parent and body.parent.name in ("while", "scan") and matrix.block is not body)


def _only_rearranges(op: Operation) -> bool:
    """So it cannot fail where the loop would have taken no step."""
    return op.name in _PACKING and not list(requirements(op))
