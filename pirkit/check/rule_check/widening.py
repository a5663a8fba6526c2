"""Noticing that a rule computes in float64 though its inputs are narrower, which is slow and seldom meant."""

from __future__ import annotations

from pir import Block, Operation, Value, dtypes
from pir.composite import COMPOSITE_TABLE
from pirkit.check.rule_check.call import Call

_NARROWER = dtypes.FLOATS - {dtypes.FLOAT64}


def first_widening(call: Call) -> str | None:
    if any(array.dtype == dtypes.FLOAT64 for array in call.arrays):
        return None
    found = _first(call.program().entry, ())
    if found is None:
        return None
    op, rules = found
    narrow = next(x.dtype for x in op.operands if x.dtype in _NARROWER)
    user = next((each for each in op.results[0].users if each.results), op) if op.name == "cast" else op
    sources = [x.op.operands[0] if x.op and x.op.name == "cast" else x for x in map(_unbroadcast, user.operands)]
    return (
        f"turns {narrow} into float64, for {user.name} of {' and '.join(str(x.dtype) for x in sources)} in rule "
        f"{' > '.join(rules)}. An integer tensor or a float64 array widens a float, as in NumPy; "
        "unless that is meant, cast it with .astype(x.dtype)"
    )


def _unbroadcast(value: Value) -> Value:
    return value.op.operands[0] if value.op and value.op.name == "broadcast" else value


def _first(block: Block, rules: tuple[str, ...]) -> tuple[Operation, tuple[str, ...]] | None:
    """A built-in rule may widen inside, and counts only by its results."""
    for op in block.walk():
        if op.body and not (op.name in COMPOSITE_TABLE and COMPOSITE_TABLE[op.name].is_built_in):
            if found := _first(op.body.block, (*rules, op.name)):
                return found
        elif not op.regions and _widens(op):
            return op, rules
    return None


def _widens(op: Operation) -> bool:
    return any(x.dtype == dtypes.FLOAT64 for x in op.results) and any(x.dtype in _NARROWER for x in op.operands)
