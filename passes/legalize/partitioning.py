"""Gathering the ops that the target takes into as few composite ops as leave no cycle through the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from pir import Block, Operation, Value
from pir.attributes import Slot
from pir.dims import SymDim
from pir.errors import Location
from pir.ir import RuleBody
from pir.outlining import outlined


def partition(block: Block, is_on_host: Callable[[Operation], bool]) -> list[Operation]:
    """Reorder the block into turns of the host and of the target, and make one op of each of the target's."""
    ops = [op for op in block.ops if op.name != "constant"]
    sides = {op: is_on_host(op) for op in ops if op.name != "require"}
    turns = min((_turns(ops, sides, host_first) for host_first in (False, True)), key=lambda each: _count(each, sides))
    for op in block.ops:
        if op.name == "constant":
            op.move_before(ops[0] if ops else block.terminator)
    partitions: list[Operation] = []
    for turn in turns:
        for op in sorted(turn, key=lambda each: each.name == "require"):
            op.move_before(block.terminator)
        if members := [op for op in turn if not sides.get(op, True)]:
            partitions.append(_as_one_op(members, f"partition_{len(partitions)}"))
    return partitions


def _turns(ops: Sequence[Operation], sides: dict[Operation, bool], host_first: bool) -> list[list[Operation]]:
    """Each op in the first turn of its side by which all that it reads is there."""
    turn_of: dict[Operation, int] = {}
    definers: dict[SymDim, Operation] = {}
    turns = defaultdict(list)
    for op in ops:
        inside = [op, *(inner for region in op.regions for inner in region.walk())]
        earlier = [value.op for value in (*op.operands, *op.captures())]
        earlier += [definers.get(size) for each in (inside if definers else ()) for size in each.mentioned_symbols()]
        turn = max((turn_of.get(each, 0) for each in earlier if each), default=0)
        is_hosts_turn = (turn % 2 == 0) == host_first
        turn_of[op] = turn + (sides.get(op, is_hosts_turn) != is_hosts_turn)
        definers |= dict.fromkeys(op.defines, op)
        turns[turn_of[op]].append(op)
    return [turns[turn] for turn in sorted(turns)]


def _count(turns: Sequence[Sequence[Operation]], sides: dict[Operation, bool]) -> int:
    return sum(any(not sides.get(op, True) for op in turn) for turn in turns)


def _as_one_op(members: Sequence[Operation], name: str) -> Operation:
    """Constants are copied into it, so that its body says all that the target's ops need to know."""
    first = members[0]
    assert first.block is not None
    copies: dict[Value, Operation] = {}
    for op in [each for member in members for each in (member, *(x for r in member.regions for x in _with_yields(r)))]:
        for position, value in enumerate(op.operands):
            if value.op and value.op.name == "constant" and value.block is first.block:
                if value not in copies:
                    copies[value] = Operation("constant", (), [value.type], value.op.attributes, (), value.op.location)
                    first.block.insert(copies[value], first)
                op.splice_operand(position, copies[value].result)

    def make(operands: Sequence[Value], body: Block) -> Operation:
        rule = RuleBody(body, {"operands": tuple(map(Slot, range(len(operands))))}, False)
        return Operation(name, operands, [x.type for x in body.results], {}, (), Location(name), rule)

    return outlined([*copies.values(), *members], make)


def _with_yields(block: Block) -> list[Operation]:
    return [op for each in block.nested_blocks() for op in (*each.ops, each.terminator)]
