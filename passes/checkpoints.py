"""Choosing what to recompute, by a minimum cut through the values that are alive when memory peaks."""

from __future__ import annotations

import heapq
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from passes.pruning import remove_dead_ops
from pir import Operation, Program, Tensor, Value, insert_before
from pir.copying import Copier
from pir.program import copy_program
from pir.tensor import emit

_PRICES = tuple(4**power for power in range(7))
"""What a saved byte is worth, in units of work: from only the cheapest ops to large matrix products."""
_ANY_PRICE = 2**40
_SEGMENT_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)


class Costs(NamedTuple):
    """What a backend pays."""

    memory: Callable[[Value], int]
    """The bytes of a value that is stored."""
    work: Callable[[Operation], int]
    """The time to run an op: 0 for a view or a constant, which is never stored."""


class _Plan(NamedTuple):
    work: int
    recomputed: frozenset[Value]


def recomputing_variants(prog: Program, costs: Costs) -> Iterator[Program]:
    """Copies of a lowered program that share its state and store less, in order of the work that they add.

    A cut alone treats equal layers alike, so it saves all of a chain's values or none. The second family of
    variants therefore keeps checkpoints between segments, and recomputes one segment at a time.
    """
    if not prog.entry.ops:
        return
    graph = _JointGraph(prog, costs)
    by_price = (graph.cut(price, set()) for price in _PRICES)
    splits = dict.fromkeys(borders for count in _SEGMENT_COUNTS for borders in graph.segmentations(count))
    by_segments = (graph.cut(_ANY_PRICE, graph.checkpoints(borders)) for borders in splits)
    tried: set[frozenset[Value]] = set()
    for plan in heapq.merge(by_price, by_segments, key=lambda plan: plan.work):
        if plan.work and plan.recomputed not in tried:
            tried.add(plan.recomputed)
            yield graph.rewritten(plan)


def _used(op: Operation) -> list[Value]:
    return [*op.operands, *op.captures()]


class _JointGraph:
    """The program, split where most bytes are alive. In a training step that is where the backward part begins."""

    def __init__(self, prog: Program, costs: Costs) -> None:
        self._prog, self._ops = prog, prog.entry.ops
        self._position = {result: i for i, op in enumerate(self._ops) for result in op.results}
        self._work: dict[Value, int] = {}
        self._base: dict[Value, Value] = {}
        for op in self._ops:
            if len(op.results) == 1 and not op.regions and not op.defines:
                self._work[op.result] = work = costs.work(op)
                if work == 0 and op.operands:
                    self._base[op.result] = self._stored(op.operands[0])
        # Arguments and results are in memory whatever is decided.
        resident = set(map(self._stored, prog.entry.results))
        self._bytes = {
            value: costs.memory(value)
            for value in self._position
            if value not in resident and self._work.get(value) != 0
        }
        alive = self._bytes_alive(len(self._ops))
        self._split = max(range(len(alive)), key=alive.__getitem__)
        late_uses = (value for op in self._ops[self._split :] for value in _used(op))
        self._crossing = [value for value in dict.fromkeys(late_uses) if self._is_early(self._stored(value))]

    def cut(self, price: int, kept: set[Value]) -> _Plan:
        """The plan that minimises `price * saved bytes + recomputed work`, and recomputes none of `kept`.

        Each value is an edge, cut if it is saved. A value on the sink's side of its edge is recomputed:
        that cuts the edge from the source which carries its work, and makes its operands needed.
        """
        import networkx as nx  # it takes as long to load as the whole backend

        network = nx.DiGraph()
        network.add_nodes_from(["source", "sink"])
        needed = dict.fromkeys(map(self._stored, self._crossing))
        network.add_edges_from((("needed", self._node(value)), "sink") for value in needed)
        pending = list(needed)
        while pending:
            value = pending.pop()
            made = ("made", self._node(value))
            network.add_edge(made, ("needed", self._node(value)), capacity=price * self._bytes[value])
            if value in kept or value not in self._work:
                network.add_edge("source", made)
                continue
            network.add_edge("source", made, capacity=self._work[value])
            for operand in filter(self._is_early, map(self._stored, self._ops[self._position[value]].operands)):
                network.add_edge(("needed", self._node(operand)), made)
                if operand not in needed:
                    needed[operand] = None
                    pending.append(operand)
        _, (_, sink_side) = nx.minimum_cut(network, "source", "sink", flow_func=nx.flow.boykov_kolmogorov)
        recomputed = frozenset(value for value in needed if ("made", self._node(value)) in sink_side)
        return _Plan(sum(self._work[value] for value in recomputed), recomputed)

    def segmentations(self, segments: int) -> list[tuple[int, ...]]:
        """Borders where few bytes pass: evenly spaced, which suits layers, and tapered, which suits long chains.

        A later segment is recomputed while one more checkpoint is alive, so tapering makes it that much smaller.
        """
        saved = [0] * self._split
        for value in set(map(self._stored, self._crossing)):
            saved[self._position[value]] += self._bytes[value]
        *progress, total = itertools.accumulate(saved, initial=0)
        passing = self._bytes_alive(self._split)

        def spaced(taper: float) -> tuple[int, ...]:
            found = []
            for count in range(1, segments):
                target = count * total / segments + taper * count * (segments - count) / 2
                next_size = total / segments + taper * ((segments - 1) / 2 - count)
                places = ((passing[i], abs(done - target), i) for i, done in enumerate(progress))
                if near := [place for place in places if place[1] <= next_size / 2]:
                    found.append(min(near)[2])
            return tuple(found)

        even = spaced(0)
        checkpoint = statistics.median([passing[border] for border in even] or [0])
        return [even, spaced(min(checkpoint, 2 * total / (segments * (segments + 1))))]

    def checkpoints(self, borders: tuple[int, ...]) -> set[Value]:
        """What passes between segments, and all of the last one, which is needed at once."""
        last_use = self._last_uses(self._split)
        return {
            value
            for value in self._bytes
            if self._position[value] >= max(borders, default=0)
            or any(self._position[value] < border <= last_use.get(value, 0) for border in borders)
        }

    def rewritten(self, plan: _Plan) -> Program:
        twin = copy_program(self._prog, self._prog.state)
        ops = twin.entry.ops
        copies = {
            old: new for a, b in zip(self._ops, ops, strict=True) for old, new in zip(a.results, b.results, strict=True)
        }
        views = (value for value, work in self._work.items() if work == 0)
        again = _Recomputation({copies[value] for value in (*plan.recomputed, *views)}, ops)
        crossing = {copies[value] for value in self._crossing if self._position[value] < self._split}
        for op in ops[self._split :]:
            again.supply(op, crossing)
        remove_dead_ops(twin.entry)
        return twin

    def _stored(self, value: Value) -> Value:
        return self._base.get(value, value)

    def _is_early(self, stored: Value) -> bool:
        return stored in self._bytes and self._position[stored] < self._split

    def _node(self, value: Value) -> tuple[int, int]:
        position = self._position[value]
        return position, self._ops[position].results.index(value)

    def _last_uses(self, end: int) -> dict[Value, int]:
        return {self._stored(value): i for i, op in enumerate(self._ops[:end]) for value in _used(op)}

    def _bytes_alive(self, end: int) -> list[int]:
        """Just before each of the first `end` ops, the bytes that it and the rest of them still need."""
        change = [0] * (end + 1)
        for value, last in self._last_uses(end).items():
            if value in self._bytes:
                change[self._position[value] + 1] += self._bytes[value]
                change[last + 1] -= self._bytes[value]
        return list(itertools.accumulate(change[:end]))


class _Recomputation:
    """Puts each recomputed op just before its first late user, behind barriers on the values that are saved."""

    def __init__(self, recomputed: set[Value], ops: Iterable[Operation]) -> None:
        self._recomputed = recomputed
        self._order = {op: position for position, op in enumerate(ops)}
        self._copier = Copier()

    def supply(self, user: Operation, early: set[Value]) -> None:
        late = self._copier.values
        needed: dict[Operation, None] = {}
        pending = [value for value in _used(user) if value in early]
        while pending:
            value = pending.pop()
            if value in late or value.op in needed:
                continue
            if value.op and value in self._recomputed:
                needed[value.op] = None
                pending += value.op.operands
            else:
                with insert_before(user):
                    late[value] = emit("barrier", Tensor(value)).value
        assert user.block is not None
        for op in sorted(needed, key=self._order.__getitem__):
            self._copier.op(op, user.block, user)
        blocks = [block for region in user.regions for block in region.nested_blocks()]
        for op in (user, *(inner for block in blocks for inner in (*block, block.terminator))):
            op.set_operands([late[value] if value in early else value for value in op.operands])
