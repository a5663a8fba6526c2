"""What a host op may do with the memory that it is given."""

from __future__ import annotations

from pir import Block, Operation, Value
from pirkit.backend.fusion.storage import ALIASES, WRITES, runs_on_host


def may_come_back(op: Operation) -> list[Value]:
    """The values from outside `op` whose memory may be among its results."""
    found = list(op.operands)
    for region in op.regions:
        pending, seen = list(region.results), set()
        while pending:
            value = pending.pop()
            if value.block is not region:
                found.append(value)
            elif (maker := value.op) and maker not in seen and (maker.name in ALIASES or runs_on_host(maker)):
                seen.add(maker)
                pending += may_come_back(maker)
    return found


def written_by_branches(cond: Operation) -> dict[int, Value]:
    """For the position of a result, the outer value that a branch writes into and then returns there."""
    sources = [(_written_source(branch, place), place) for branch in cond.regions for place in range(len(cond.results))]
    return {place: source for source, place in sources if source and source.type == cond.results[place].type}


def passed_on_by_branches(cond: Operation) -> dict[int, Value]:
    """For the position of a result, the outer value that a branch returns there as it is."""
    return {
        place: value
        for branch in cond.regions
        for place, value in enumerate(branch.results)
        if value.block is not branch
    }


def _written_source(branch: Block, place: int) -> Value | None:
    value, is_written = branch.results[place], False
    while value.block is branch and (op := value.op):
        if op.name == "cond":
            inner = (_written_source(region, op.results.index(value)) for region in op.regions)
            if (source := next(filter(None, inner), None)) is None:
                return None
            value, is_written = source, True
        elif op.name in ("while", "scan") and not op.defines:
            if (position := op.results.index(value)) >= op.attributes.get("carried", len(op.results)):
                return None
            value, is_written = op.operands[position], True
        elif op.name in WRITES or op.name in ALIASES:
            value, is_written = op.operands[0], is_written or op.name in WRITES
        else:
            return None
    return value if is_written else None
