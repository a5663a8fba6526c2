"""Deciding where every value of a lowered program lies.

A forward sweep cuts each op along the splits of its operands. A backward sweep then cuts each op that still works on
copies, and places each unmarked argument, where all the users take the same part of it. That part is all that they
would have kept, so this saves work and memory and adds no traffic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from passes.lowering import to_prim
from passes.pruning import carried_count
from passes.sharding.cuts import RESULT, Anchor, Cut, cut_from, linear_cut, may_keep_terms
from passes.sharding.layout import (
    SUM,
    WHOLE,
    Layout,
    Split,
    as_layout,
    evened,
    has_room,
    has_terms,
    marked_layout,
    mesh_axes,
    splits,
    symbols_of,
)
from passes.sharding.marks import marks_of, mesh_of, placements_on
from passes.sharding.mesh import Over, ProcessMesh
from passes.sharding.moves import estimated_cost, moves
from passes.simplification import simplify
from pir import Block, Operation, Program, Value, dims
from pir.primitives.collectives import is_home_mark
from pir.program import copy_program

_SOURCES_OF_TERMS = frozenset({"matmul", "conv", "reduce_sum", "gather", "scatter"})


class Propagation:
    """The layouts of `program`, a lowered copy of `prog`, on `mesh` or else on that of the marks.

    With `even_outputs`, outputs are split exactly as Shard says, rather than as they happen to be.
    """

    def __init__(self, prog: Program, mesh: ProcessMesh | None = None, even_outputs: bool = False) -> None:
        self.mesh = mesh_of(prog, mesh)
        self.program = lowered = copy_program(prog, prog.state)
        to_prim(lowered)
        # Before simplifying, which could turn the mark of a computed value into that of an argument.
        homes = {op.operands[0]: self._marked(op) for op in reversed(marks_of(lowered)) if is_home_mark(op)}
        self.marked = frozenset(homes)
        """The arguments that the user placed."""
        _keep_only_the_run(lowered)
        self.layouts: dict[Value, Layout] = dict.fromkeys(lowered.entry.arguments, WHOLE)
        self.needs: dict[Operation, list[Layout]] = {}
        """The layout in which each op, a block's yield included, takes each operand."""
        self._cuts: dict[Operation, list[Cut]] = {}
        self._paid: set[tuple[Value, Layout]] = set()
        self.layouts |= homes
        self._forward(lowered.entry)

        state = {**lowered.parameters, **lowered.buffers}
        updated = [state[name] for name in lowered.updates]
        outputs = [self._output_layout(value, even_outputs) for value in lowered.entry.results[: len(lowered.outputs)]]
        self.outputs = dict(zip(lowered.outputs, outputs, strict=True))
        self.needs[lowered.entry.terminator] = [*outputs, *(self.layouts[argument] for argument in updated)]
        self._undecided = {place for place, argument in enumerate(updated, len(outputs)) if argument not in homes}
        self._backward(lowered.entry)

        new_values = dict(zip(updated, lowered.entry.results[len(outputs) :], strict=True))
        for argument in lowered.entry.arguments:
            if argument not in homes:
                self.layouts[argument] = self._argument_layout(argument, new_values.get(argument))
        self.needs[lowered.entry.terminator] = [*outputs, *(self.layouts[argument] for argument in updated)]

    def _marked(self, mark: Operation) -> Layout:
        return marked_layout(self.mesh, placements_on(self.mesh, mark), mark.result.type)

    def _output_layout(self, value: Value, is_even: bool) -> Layout:
        layout = self.layouts[value]
        is_placed = value.op is None or value.op.name == "shard"
        if is_even:
            return layout if is_placed else evened(self.mesh, layout, value.type)
        # The runtime puts the parts together, and knows only the sizes of the inputs.
        kept = layout if is_placed else splits(layout)
        return tuple(entry for entry in kept if not any(map(dims.is_fresh, symbols_of((entry,)))))

    def _argument_layout(self, argument: Value, new_value: Value | None) -> Layout:
        wanted = self._wanted_by_all(argument)
        if new_value is not None and not argument.users:
            wanted = self.layouts[new_value]
        return tuple(entry for entry in evened(self.mesh, wanted, argument.type) if entry in wanted)

    def _forward(self, block: Block) -> None:
        for op in block.ops:
            if op.name == "shard":
                self.layouts[op.result] = self._marked(op)
                self.needs[op] = [self.layouts[op.result]]
            elif op.name == "cond":
                self._branches(op)
            elif op.regions:
                self._loop(op)
            else:
                options = list(_largest_combinations(self._candidates(op)))
                self._apply(op, min(options, key=lambda cuts: self._cost(op, cuts)) if options[1:] else options[0])
            for operand, need in zip(op.operands, self.needs[op], strict=True):
                self._paid.update((operand, move.after) for move in moves(self.layouts[operand], need, operand.type))

    def _candidates(self, op: Operation) -> list[Cut]:
        found: list[Cut | None] = []
        for position, operand in enumerate(op.operands):
            for over, part in self.layouts[operand]:
                if isinstance(part, Split):
                    found.append(cut_from(op, Anchor(self.mesh, over, position, part)))
                elif part == SUM and self._may_postpone_sum(op, over):
                    found.append(linear_cut(op, over, position))
        return list(dict.fromkeys(filter(None, found)))

    def _may_postpone_sum(self, op: Operation, over: Over) -> bool:
        """Whether nothing else waits for the sum, and summing later may merge it with another."""
        terms = [operand for operand in op.operands if (over, SUM) in self.layouts[operand]]
        others = [operand for operand in op.operands if operand not in terms]
        if any(operand.users != [op] for operand in terms):
            return False
        if any(over[0] in mesh_axes(self.layouts[operand]) for operand in others):
            return False
        return not others or (op.name in ("add", "mul") and self._accumulates(op.result))

    def _accumulates(self, value: Value) -> bool:
        """Whether more terms may be added to it, here or in a loop's next iteration."""
        while [user.name for user in value.users] == ["add"]:
            (add,) = value.users
            if any(self._may_be_terms(operand) for operand in add.operands if operand is not value):
                return True
            value = add.result
        return value.block is not self.program.entry and [user.name for user in value.users] == ["yield"]

    def _may_be_terms(self, value: Value) -> bool:
        """A guess, if the sweep has yet to reach the value."""
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if value in self.layouts or value.op is None:
                if has_terms(self.layouts.get(value, WHOLE)):
                    return True
            elif may_keep_terms(value.op) and value.op.name != "reduce_sum":
                pending += [operand for operand in value.op.operands if operand not in seen]
                seen.update(value.op.operands)
            elif value.op.regions or value.op.name in _SOURCES_OF_TERMS:
                return True
        return False

    def _cost(self, op: Operation, cuts: Sequence[Cut]) -> tuple[bool, int]:
        """A way that moves no operand wins outright, since that is what the marks asked for."""
        moved = sum(
            estimated_cost(self.mesh, move, operand.type)
            for position, operand in enumerate(op.operands)
            for move in moves(self.layouts[operand], _layout_at(cuts, position), operand.type)
            if (operand, move.after) not in self._paid
        )
        result, result_type = _layout_at(cuts, RESULT), op.result.type
        summed = moves(result, tuple(splits(result)), result_type)
        return moved > 0, moved + sum(estimated_cost(self.mesh, move, result_type) for move in summed)

    def _apply(self, op: Operation, cuts: Sequence[Cut]) -> None:
        self._cuts[op] = list(cuts)
        self.needs[op] = [_layout_at(cuts, position) for position in range(len(op.operands))]
        self.layouts |= dict.fromkeys(op.results, _layout_at(cuts, RESULT))

    def _crossing(self, op: Operation, value: Value, outside: Value) -> Layout:
        """The layout in which `value` can enter or leave a region: even, and whole where the size may vary."""
        layout = evened(self.mesh, self.layouts[value], outside.type)
        return tuple(
            (over, s) for over, s in splits(layout) if dims.symbols(outside.shape[s.axis]).isdisjoint(op.defines)
        )

    def _branches(self, op: Operation) -> None:
        for region in op.regions:
            self._forward(region)
        for result, *given in zip(op.results, *(region.results for region in op.regions), strict=True):
            self.layouts[result] = _merged(*(self._crossing(op, value, result) for value in given))
        self.needs[op] = [WHOLE]
        self.needs |= {region.terminator: [self.layouts[result] for result in op.results] for region in op.regions}

    def _loop(self, op: Operation) -> None:
        """A variable keeps one layout, which grows until an iteration adds nothing to it."""
        body, count = op.regions[-1], carried_count(op)
        carried = [self._crossing(op, op.operands[place], op.results[place]) for place in range(count)]
        steps = [_shifted(self._crossing(op, x, x), -1) for x in op.operands[count:]]
        while True:
            for region in op.regions:
                self.layouts.update(zip(region.arguments, [*carried, *steps], strict=True))
                self._forward(region)
            grown = []
            for layout, new, result in zip(carried, body.results, op.results, strict=False):
                sums = tuple(entry for entry in self.layouts[new] if entry[1] == SUM)
                grown.append(_merged(layout, self._crossing(op, new, result) + sums))
            if grown == carried:
                break
            carried = grown
        stacked = [self._crossing(op, y, y) for y in body.results[count:]]
        self.needs[op] = [*carried, *(_shifted(layout, 1) for layout in steps)]
        self.needs |= {test.terminator: [WHOLE] for test in op.regions[:-1]}
        self.needs[body.terminator] = [*carried, *stacked]
        self.layouts.update(zip(op.results, [*carried, *(_shifted(layout, 1) for layout in stacked)], strict=True))

    def _backward(self, block: Block) -> None:
        for op in reversed(block.ops):
            for region in op.regions:
                self._backward(region)
            if op not in self._cuts or len(op.results) != 1:
                continue
            for over, split in splits(self._wanted_by_all(op.result)):
                if has_room(self.layouts[op.result], over, split):
                    cut = cut_from(op, Anchor(self.mesh, over, RESULT, split))
                    if cut and _are_compatible([*self._cuts[op], cut]):
                        self._apply(op, [*self._cuts[op], cut])

    def _wanted_by_all(self, value: Value) -> Layout:
        """The splits that every user takes. The update of unmarked state has no say, as the state will follow it."""
        end = self.program.entry.terminator
        needs = [self.needs[op][at] for op, at in value.uses if op is not end or at not in self._undecided]
        shared = [entry for entry in splits(needs[0]) if all(entry in need for need in needs)] if needs else []
        # A size that a later op finds in its data is not known yet.
        return tuple(e for e in shared if not any(map(dims.is_fresh, symbols_of((e,)) - value.type.symbols)))


def _keep_only_the_run(prog: Program) -> None:
    """Drop what only gradients need, and list the updates after the outputs."""
    for op in prog.walk():
        if op.name in ("custom_vjp", "stop_gradient"):
            op.replace_with(*op.operands[: len(op.results)])
    simplify(prog)
    updates = prog.updates
    prog.remove_results("update", updates)
    for name, value in updates.items():
        prog.set_result("update", name, value)


def _layout_at(cuts: Sequence[Cut], position: int) -> Layout:
    return as_layout((cut.over, cut.parts[position]) for cut in cuts)


def _are_compatible(cuts: Sequence[Cut]) -> bool:
    return not any(_clash(first, second) for first, second in itertools.combinations(cuts, 2))


def _clash(first: Cut, second: Cut) -> bool:
    pairs = zip(first.parts, second.parts, strict=True)
    share_axis = any(isinstance(a, Split) and isinstance(b, Split) and a.axis == b.axis for a, b in pairs)
    return share_axis or not set(first.over).isdisjoint(second.over)


def _largest_combinations(candidates: Sequence[Cut], chosen: tuple[Cut, ...] = ()) -> Iterator[tuple[Cut, ...]]:
    """The compatible sets of cuts that no other candidate can join, some of them more than once."""
    if not candidates:
        yield chosen
    for cut in candidates:
        yield from _largest_combinations([other for other in candidates if not _clash(cut, other)], (*chosen, cut))


def _merged(first: Layout, second: Layout) -> Layout:
    return as_layout([*first, *(entry for entry in second if has_room(first, *entry))])


def _shifted(layout: Layout, by: int) -> Layout:
    """For a tensor that gains or loses a first axis, which is whole."""
    return tuple((over, split.on_axis(split.axis + by)) for over, split in splits(layout) if split.axis + by >= 0)
