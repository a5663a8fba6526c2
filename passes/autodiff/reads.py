"""What a loop reads from the tables that it fills, as in `y[i] = f(y[i - 1])`.

The gradient needs each iteration's variables. A copy of a table for each would take quadratic memory, so it records
what the iteration read instead. If nothing else needs the table, its copies are dead code.
"""

from __future__ import annotations

from collections.abc import Sequence

from passes.pruning import carried_count
from pir import Block, Operation, Tensor, Value, dims, dtypes, insert_before
from pir.copying import Copier, inline
from pir.ops import zeros
from pir.types import TensorType

_KEEPING = frozenset({"scatter", "update_slice", "reshape", "identity"})
"""Their result is another version of their first operand."""
_TAG = TensorType(dtypes.FLOAT32, ())


class RecordedBody:
    """A copy of a loop's body with more results, what it `reads`, and more arguments: the same as recorded, and a tag.

    Each read passes through a marker, which has the recorded value but sends its gradient to the read.
    """

    def __init__(self, loop: Operation) -> None:
        body, count = loop.regions[-1], carried_count(loop)
        places = [place for place in range(count) if _first_version(body.results[place], body) is body.arguments[place]]
        self.block, self._tag = Copier().block(body) if places else Block(), Value(_TAG)
        self._varying = {symbol for op in self.block.walk() for symbol in op.defines}
        self._versions = {self.block.arguments[place] for place in places}
        self.reads, recorded = self._mark(self.block)
        self.block.results = [*self.block.results, *self.reads]
        for value in (*recorded, self._tag):
            value.replace_uses(self.block.add_argument(value.type))

    def _mark(self, block: Block) -> tuple[list[Value], list[Value]]:
        """The block's reads, and for each a stand-in for its recorded value."""
        reads: list[Value] = []
        recorded: list[Value] = []
        pending = block.ops[::-1]
        while pending:
            op = pending.pop()
            if self._versions.isdisjoint((*op.operands, *op.captures())):
                continue
            if op.body:
                pending += inline(op)[::-1]
            elif op.name in ("cond", "scan"):
                found = self._mark_cond(op) if op.name == "cond" else self._mark_scan(op)
                reads, recorded = reads + found[0], recorded + found[1]
            elif op.name in _KEEPING and op.operands[0] in self._versions:
                self._versions.add(op.result)
            elif op.name in ("gather", "slice") and self._is_small_read(op):
                reads.append(op.result)
                recorded.append(Value(op.result.type))
                self._insert_marker(op, recorded[-1])
        return reads, recorded

    def _is_small_read(self, op: Operation) -> bool:
        table, read = op.operands[0], op.result.type
        is_smaller = not dims.is_nonnegative(read.size - table.type.size)
        return table in self._versions and is_smaller and self._varying.isdisjoint(read.symbols)

    def _insert_marker(self, read: Operation, recorded: Value) -> None:
        assert read.block
        backward = Block([recorded.type] * 3 + [_TAG])
        with insert_before(backward.terminator):
            backward.results = [backward.arguments[0], zeros((), _TAG.dtype).value]
        operands = [recorded, read.result, self._tag]
        marker = Operation("custom_vjp", operands, [recorded.type], {}, [backward], read.location)
        read.result.replace_uses(read.block.insert(marker, read.next).result)

    def _mark_cond(self, cond: Operation) -> tuple[list[Value], list[Value]]:
        (first, recorded), (second, more) = map(self._mark, cond.regions)
        for branch in cond.regions:
            self._versions |= {r for r, own in zip(cond.results, branch.results, strict=False) if own in self._versions}
            with insert_before(branch.terminator):
                given = [
                    read if read.block is branch else zeros(read.shape, read.dtype).value for read in first + second
                ]
            branch.results = [*branch.results, *given]
        return _extended(cond, [], [read.type for read in first + second]), recorded + more

    def _mark_scan(self, scan: Operation) -> tuple[list[Value], list[Value]]:
        (body,), length = scan.regions, scan.attributes["length"]
        if not self._varying.isdisjoint(dims.symbols(length)):
            return [], []
        for place in range(carried_count(scan)):
            if scan.operands[place] in self._versions:
                self._versions |= {body.arguments[place], scan.results[place]}
        reads, recorded = self._mark(body)
        body.results = [*body.results, *reads]
        for value in recorded:
            value.replace_uses(body.add_argument(value.type))
        stacks = [Value(read.type.with_shape((length, *read.shape))) for read in reads]
        return _extended(scan, stacks, [stack.type for stack in stacks]), stacks


def new_tag() -> Tensor:
    """What tells the markers in one replay of the body from all others."""
    return zeros((), _TAG.dtype)


def remove_markers(tag: Tensor, *, recall: bool) -> None:
    """Put the recorded values in their place, or else the reads themselves."""
    for marker in tag.value.users:
        marker.replace_with(marker.operands[0 if recall else 1])


def _extended(op: Operation, operands: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Give the op more operands and results."""
    added = [Value(each, op) for each in types]
    op.set_operands([*op.operands, *operands])
    op.results = (*op.results, *added)
    return added


def _first_version(value: Value, block: Block) -> Value:
    """What `value` was before the block's writes to it."""
    while value.block is block and (op := value.op):
        place = op.results.index(value)
        if op.body:
            source = _first_version(op.body.block.results[place], op.body.block)
            earlier = dict(zip(op.body.block.arguments, op.operands, strict=False)).get(source)
        elif op.name == "cond":
            sources = ((_first_version(branch.results[place], branch), branch) for branch in op.regions)
            earlier = next((source for source, branch in sources if source.block is not branch), None)
        elif op.name == "scan" and place < carried_count(op):
            is_table = _first_version(op.regions[0].results[place], op.regions[0]) is op.regions[0].arguments[place]
            earlier = op.operands[place] if is_table else None
        else:
            earlier = op.operands[0] if op.name in _KEEPING else None
        if earlier is None:
            break
        value = earlier
    return value
