"""Making one op of several: the inverse of `inline`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.ir import Block, Operation, Value


def outlined(
    ops: Sequence[Operation],
    make: Callable[[Sequence[Value], Block], Operation],
    operands: Sequence[Value] = (),
    results: Sequence[Value] | None = None,
) -> Operation:
    """Move `ops` into a block of their own, and put the op that `make` gives for its operands and that block there.

    The operands are `operands`, then whatever else the ops read. By default the results are the values that other
    ops use. The new op takes over those very Values, so handles to them stay valid.
    """
    last, members = ops[-1], set(ops)
    block, place = last.block, last.next
    assert block is not None
    inside = [
        each for op in ops for region in op.regions for b in region.nested_blocks() for each in (*b, b.terminator)
    ]
    members.update(inside)
    if results is None:
        results = [x for op in ops for x in op.results if not members.issuperset(x.users)]
    read = (x for op in ops for x in (*op.operands, *op.captures()) if x.op not in members)
    outer = [*operands, *(x for x in dict.fromkeys(read) if x not in operands)]
    body = Block(x.type for x in outer)
    inner = dict(reversed(list(zip(outer, body.arguments, strict=True))))
    inner |= {x: Value(x.type, x.op) for x in results}
    for op in ops:
        op.move_before(body.terminator)
        op.results = tuple(inner.get(x, x) for x in op.results)
    for op in (*ops, *inside):
        if not inner.keys().isdisjoint(op.operands):
            op.set_operands([inner.get(x, x) for x in op.operands])
    body.results = [inner[x] for x in results]
    new = block.insert(make(outer, body), place)
    new.adopt(dict(zip(new.results, results, strict=True)))
    return new
