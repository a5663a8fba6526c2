"""simplify: constant folding, exact rewrites and common subexpressions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

import numpy as np

from passes.pruning import remove_dead_ops
from passes.rewrites import REWRITES, uniform_value
from pir import Block, Operation, PirError, Program, Tensor, insert_before
from pir.attributes import attribute_key
from pir.collector import collector_paused
from pir.interpreter import evaluate_primitive
from pir.ir import Insertions
from pir.ops import constant, full
from pir.primitive import PRIMITIVE_TABLE
from pir.program import check_program

_MOST_NEW_ELEMENTS = 64


def simplify(prog: Program) -> None:
    """Fold constants, share equal ops and drop those that change nothing; then remove what is dead.

    Every rewrite is exact, for NaN, inf and -0.0 too, and keeps gradients as they are.
    """
    check_program(prog, "simplify")
    with collector_paused():
        remove_dead_ops(prog.entry)
        _simplify_block(prog.entry, ChainMap())
        remove_dead_ops(prog.entry)


def _simplify_block(block: Block, available: ChainMap[Hashable, Operation]) -> None:
    for op in block:
        _simplify_op(op, available)


def _simplify_op(op: Operation, available: ChainMap[Hashable, Operation]) -> None:
    for region in op.regions:
        # A backward region sees no outer value, and in a loop that changes a size its symbol means another number.
        closed = op.name == "custom_vjp" or (op.name == "while" and op.defines)
        _simplify_block(region, ChainMap() if closed else available.new_child())
    if op.body is None and (op.name in REWRITES or _has_constant_operands(op)):
        insertions = Insertions(op)
        with insert_before(op):
            simpler = _folded(op) if _has_constant_operands(op) else None
            if simpler is None and op.name in REWRITES:
                simpler = REWRITES[op.name](op, *map(Tensor, op.operands), **op.attributes)
        if simpler is not None:
            added = insertions.ops()
            op.replace_with(simpler)
            for new in added:
                _simplify_op(new, available)
            return
    if (twin := available.setdefault(_op_key(op), op)) is not op:
        op.replace_with(*twin.results)


def _has_constant_operands(op: Operation) -> bool:
    sources = ("constant", "broadcast")
    return bool(op.operands) and all(operand.op and operand.op.name in sources for operand in op.operands)


def _folded(op: Operation) -> Tensor | None:
    """The result as a constant, unless that is larger than what it is made from, or an error."""
    primitive = PRIMITIVE_TABLE[op.name]
    if primitive.structural or op.defines or op.name == "broadcast":
        return None
    scalars = [scalar for operand in op.operands if (scalar := uniform_value(operand)) is not None]
    with np.errstate(all="ignore"):
        if primitive.scalar and len(scalars) == len(op.operands):
            return full(op.result.shape, evaluate_primitive(op, scalars, {})[0])
        if op.mentioned_symbols() or any(operand.type.symbols for operand in op.operands):
            return None
        arrays, stored = [], 0
        for operand in op.operands:
            assert operand.op is not None
            source = operand.op.operands[0].op if operand.op.name == "broadcast" else operand.op
            if source is None or source.name != "constant":
                return None
            arrays.append(np.broadcast_to(source.attributes["value"], [int(size) for size in operand.shape]))
            stored += source.attributes["value"].size
        sizes = [int(value.type.size) for value in (*op.operands, op.result)]
        if max(sizes) > max(stored, _MOST_NEW_ELEMENTS):
            return None
        try:
            return constant(evaluate_primitive(op, arrays, {})[0])
        except PirError:
            return None  # it is raised if and when the op runs


def _op_key(op: Operation) -> Hashable:
    if op.regions or op.name in ("barrier", "foreign"):
        # Regions are not worth comparing op by op, a barrier exists to stop sharing, and a foreign op may draw.
        return op
    return op.name, op.operands, op.body or attribute_key(op.attributes)
