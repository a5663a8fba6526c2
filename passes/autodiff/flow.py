"""Which values a gradient can flow back to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import TypeAlias

from passes.pruning import carried_count
from passes.recomputation import is_recompute_marker
from pir import Block, Operation, Value, dtypes
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import uniform_value

Sources: TypeAlias = frozenset[Value]

_NOTHING: Sources = frozenset()


class GradientFlow:
    """Exact for each result, so that the backward part holds no arithmetic on zeros. It remembers each block."""

    def __init__(self) -> None:
        self._blocks: dict[Block, list[Sources]] = {}

    def of_op(self, op: Operation) -> list[Sources]:
        """For each result, the operands and captured values that its gradient reaches."""
        pairs = zip(op.results, self._of_any_dtype(op), strict=True)
        return [_real(sources) if result.dtype in dtypes.FLOATS else _NOTHING for result, sources in pairs]

    def of_block(self, block: Block) -> list[Sources]:
        """For each result, the arguments and outer values that its gradient reaches."""
        if block not in self._blocks:
            self._blocks[block] = self._reached_by_results(block)
        return self._blocks[block]

    def _reached_by_results(self, block: Block) -> list[Sources]:
        # Backwards, with a bit for each result: a set of sources for each value would be quadratic in a long block.
        feeds: defaultdict[Value, int] = defaultdict(int)
        for position, result in enumerate(block.results):
            feeds[result] |= 1 << position
        for op in reversed(block.ops):
            for result, sources in zip(op.results, self.of_op(op), strict=True):
                if bits := feeds.pop(result, 0):
                    for source in sources:
                        feeds[source] |= bits
        reached: list[list[Value]] = [[] for _ in block.results]
        for source, bits in feeds.items():
            while bits:
                position = bits.bit_length() - 1
                reached[position].append(source)
                bits ^= 1 << position
        return [_real(sources) for sources in reached]

    def of_iterations(self, loop: Operation) -> list[Sources]:
        """`of_block` for the loop's body, run any number of times."""
        body, carried = loop.regions[-1], carried_count(loop)
        one_step = self.of_block(body)
        previous = dict(zip(body.arguments[:carried], one_step, strict=False))
        closures = []
        for position, sources in enumerate(one_step):
            found = set(sources | _real(body.arguments[:carried][position : position + 1]))
            pending = list(found)
            while pending:
                earlier = previous.get(pending.pop(), _NOTHING) - found
                found |= earlier
                pending += earlier
            closures.append(frozenset(found))
        return closures

    def _of_any_dtype(self, op: Operation) -> Iterable[Iterable[Value]]:
        count = len(op.results)
        if op.body:
            return _seen_from_outside(self.of_block(op.body.block), op.body.block, op.operands)
        if op.name == "cond":
            return [a | b for a, b in zip(*map(self.of_block, op.regions), strict=True)]
        if op.name in ("while", "scan"):
            return _seen_from_outside(self.of_iterations(op), op.regions[-1], op.operands)
        if is_recompute_marker(op):
            return _seen_from_outside(self.of_block(op.regions[0]), op.regions[0], op.operands[count:])
        if op.name == "custom_vjp":
            pairs = zip(op.operands[count:], op.regions[0].results, strict=True)
            return [[operand for operand, gradient in pairs if uniform_value(gradient) != 0]] * count
        return [op.operands if PRIMITIVE_TABLE[op.name].vjp else ()] * count


def reached_before(ys: Iterable[Value], stops: Container[Value]) -> set[Value]:
    """The values that the gradient of `ys` reaches if it goes no further than `stops`."""
    flow, reached, pending = GradientFlow(), set[Value](), list(ys)
    while pending:
        if (value := pending.pop()) in reached:
            continue
        reached.add(value)
        if (op := value.op) and value not in stops:
            place = op.results.index(value)
            # A stop may lie inside a recomputed function, which the marker's own flow would jump over.
            pending += [op.operands[place]] if is_recompute_marker(op) else flow.of_op(op)[place]
    return reached


def _real(values: Iterable[Value]) -> Sources:
    return frozenset(value for value in values if value.dtype in dtypes.FLOATS)


def _seen_from_outside(reached: list[Sources], block: Block, operands: Iterable[Value]) -> list[list[Value]]:
    outside = dict(zip(block.arguments, operands, strict=True))
    return [[outside.get(source, source) for source in sources] for sources in reached]
