"""Writing one rank's program. Which collectives it has, and their order, is the same on every rank."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from passes.sharding.cuts import may_keep_terms
from passes.sharding.layout import (
    Layout,
    Split,
    Terms,
    has_terms,
    holds_value,
    local_type,
    nothing,
    own_spans,
    splits,
    symbols_of,
)
from passes.sharding.local_ops import Local, local_results, narrowed
from passes.sharding.mesh import Seat
from passes.sharding.moves import Move, moves
from passes.sharding.propagation import Propagation
from pir import Block, Operation, Program, Tensor, Value, dims, dtypes, scope
from pir.collector import collector_paused
from pir.ops import constant, full, pad_constant
from pir.primitive import requirements
from pir.primitives.collectives import TOKEN
from pir.rewrite import uniform_value
from pir.tensor import emit
from pir.types import TensorType


class Transfer(NamedTuple):
    """A collective: the values that it moves, how, and the op that first needs that."""

    values: tuple[Value, ...]
    moves: tuple[Move, ...]
    user: Operation
    in_region: bool


class RankProgram:
    """`program` takes and gives this rank's part of each input, output and piece of state, and has no data yet.

    It has one more input and one more output, both called `spare_name`: an empty tensor whose shape carries the
    whole sizes `symbols`, and the token of the last collective.
    """

    def __init__(self, propagation: Propagation, rank: int) -> None:
        self.propagation, self.seat = propagation, Seat(propagation.mesh, rank)
        self.transfers: list[Transfer] = []
        self.summed_windows: list[tuple[Value, Move, Operation]] = []
        self._layouts, self._needs = propagation.layouts, propagation.needs
        self._made: ChainMap[tuple[Value, Layout], Tensor] = ChainMap()
        self._unsummed: dict[Value, Move] = {}
        """The values of the open block that exist, and that some user will all-reduce."""
        whole = propagation.program
        self.symbols = sorted({symbol for value in whole.inputs.values() for symbol in value.type.symbols}, key=str)
        self.spare_name = "_" + "_" * max(map(len, [*whole.inputs, *whole.outputs, *whole.state]), default=0)
        with collector_paused(), Program() as self.program:
            self._declare_arguments(whole)
            self._token = constant(True)
            results = self._block(whole.entry)
            for name, result in zip(whole.outputs, results, strict=False):
                self.program.set_result("output", name, result.value)
            for name, result in zip(whole.updates, results[len(whole.outputs) :], strict=True):
                self.program.set_result("update", name, result.value)
            self.program.set_result("output", self.spare_name, self._token.value)

    @property
    def _is_in_region(self) -> bool:
        return len(self._made.maps) > 1

    def _declare_arguments(self, whole: Program) -> None:
        self.program.declare("input", self.spare_name, TensorType(dtypes.BOOL, (0, *self.symbols)))
        roles: dict[Any, Any] = {"input": whole.inputs, "parameter": whole.parameters, "buffer": whole.buffers}
        for role, arguments in roles.items():
            for name, value in arguments.items():
                self._define(value, self.program.declare(role, name, self._local_type(value)))
        if whole.random.argument:
            self._define(whole.random.argument, Tensor(self.program.random.key()))

    def _local_type(self, value: Value) -> TensorType:
        return local_type(self.seat, self._layouts[value], value.type)

    def _define(self, value: Value, local: Tensor) -> None:
        assert local.type == self._local_type(value), (value, local)
        home = self._layouts[value]
        self._made[value, home] = local
        if has_terms(home):
            firsts = (next(moves(home, self._needs[op][at], value.type), None) for op, at in value.uses)
            if move := next((move for move in firsts if move and move.collective == "all_reduce"), None):
                self._unsummed[value] = move

    def _block(self, block: Block) -> list[Tensor]:
        for op in self._scheduled(block):
            # A mark waits until its result is used, by when the sums of many gradients can share one collective.
            if op.name != "shard":
                with scope.at_location(op.location):
                    for result, local in zip(op.results, self._op(op), strict=True):
                        self._define(result, local)
        return self._operands(block.terminator)

    def _scheduled(self, block: Block) -> Iterator[Operation]:
        """Work on unsummed values comes as early as it can, so that their sums are due together."""
        done: set[Operation] = set()

        def is_ready(op: Operation) -> bool:
            if op.block is not block or not may_keep_terms(op) or not has_terms(self._layouts[op.result]):
                return False
            exist = all(x.op is None or x.op in done or uniform_value(x) is not None for x in op.operands)
            return exist and not any(map(dims.is_fresh, op.mentioned_symbols()))

        pending = block.ops[::-1]
        while pending:
            if (op := pending.pop()) not in done:
                done.add(op)
                yield op
                pending += [
                    user for x in op.results if has_terms(self._layouts[x]) for user in x.users if is_ready(user)
                ]

    def _op(self, op: Operation) -> Sequence[Tensor]:
        operands = self._operands(op)
        if op.regions:
            return self._control_flow(op, operands)
        layouts = [*self._needs[op], *(self._layouts[result] for result in op.results)]
        for requirement in requirements(op) if any(layouts) else ():
            scope.append_primitive("require", [], requirement.attributes)
        return local_results(op, Local(operands, [own_spans(self.seat, layout) for layout in layouts]))

    def _operands(self, op: Operation) -> list[Tensor]:
        return [self._fetch(value, need, op) for value, need in zip(op.operands, self._needs[op], strict=True)]

    def _control_flow(self, op: Operation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """The token becomes the first result, and the first variable of a loop."""
        self._fetch_captures(op)
        is_loop = op.name != "cond"
        regions = [
            self._region(region, is_loop, is_test=is_loop and region is not op.regions[-1]) for region in op.regions
        ]
        given = [operand.value for operand in ([self._token, *operands] if is_loop else operands)]
        attributes = {name: value + 1 if name == "carried" else value for name, value in op.attributes.items()}
        self._token, *results = map(Tensor, scope.append_primitive(op.name, given, attributes, regions).results)
        return results

    def _fetch_captures(self, op: Operation) -> None:
        """Move outer values before a loop, rather than in each iteration."""
        outer = set(op.captures())
        users = [
            user for region in op.regions for block in region.nested_blocks() for user in (*block, block.terminator)
        ]
        unknown = {symbol for user in (op, *users) for symbol in user.defines}
        for user in users if op.name != "cond" else ():
            for value, need in zip(user.operands, self._needs[user], strict=True):
                if value in outer and unknown.isdisjoint(symbols_of(need)):
                    self._fetch(value, need, user)

    def _region(self, region: Block, takes_token: bool, is_test: bool) -> Block:
        block = Block()
        with self._inside(block):
            if takes_token:
                self._token = Tensor(block.add_argument(TOKEN))
            for argument in region.arguments:
                self._define(argument, Tensor(block.add_argument(self._local_type(argument))))
            results = self._block(region)
            results = [emit("and", self._token, results[0])] if is_test else [self._token, *results]
            block.results = [result.value for result in results]
        return block

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer, made, unsummed, token = scope.current_scope(), self._made, self._unsummed, self._token
        self._made, self._unsummed = made.new_child(), {}
        with scope.entered(replace(outer, block=block, visible=outer.visible | {block})):
            yield
        self._made, self._unsummed, self._token = made, unsummed, token

    def _fetch(self, value: Value, want: Layout, user: Operation) -> Tensor:
        """This rank's part of `value` in the layout `want`."""
        if (value, want) in self._made:
            return self._made[value, want]
        if (scalar := uniform_value(value)) is not None:
            shape = local_type(self.seat, want, value.type).shape
            return full(shape, scalar if holds_value(self.seat, want) else nothing(value.dtype))
        self._carry_out_marks(value)
        have = self._layouts[value]
        if not has_terms(want):
            # An all-reduce that another user needs makes a reduce-scatter needless.
            if value in self._unsummed:
                self._all_reduce(value, have, self._unsummed[value], user)
            summed = tuple(splits(have))
            have = summed if (value, summed) in self._made else have
        for move in moves(have, want, value.type):
            if (value, move.after) not in self._made:
                self._move(value, have, move, user)
            have = move.after
        return self._made[value, want]

    def _carry_out_marks(self, value: Value) -> None:
        marks = []
        while (value, self._layouts[value]) not in self._made:
            assert value.op is not None
            marks.append(value.op)
            value = value.op.operands[0]
        for mark in reversed(marks):
            self._define(mark.result, self._operands(mark)[0])

    def _move(self, value: Value, have: Layout, move: Move, user: Operation) -> None:
        if move.collective == "all_reduce":
            self._all_reduce(value, have, move, user)
            return
        x = self._made[value, have]
        if move.collective:
            self.transfers.append(Transfer((value,), (move,), user, self._is_in_region))
            (moved,) = self._collective(
                move.collective, [x], over=move.over, **self._collective_attributes(value, move)
            )
        else:
            if move.old:
                self.summed_windows.append((value, move, user))
            moved = self._moved_alone(value, x, move)
        self._made[value, move.after] = moved

    def _collective(self, name: str, operands: Sequence[Tensor], **attributes: Any) -> list[Tensor]:
        op = scope.append_primitive(f"mesh_{name}", [x.value for x in (self._token, *operands)], attributes)
        self._token, *results = map(Tensor, op.results)
        return results

    def _collective_attributes(self, value: Value, move: Move) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        if isinstance(move.old, Split):
            attributes |= {"axis": move.old.axis, "spans": _plain(move.old), "size": value.shape[move.old.axis]}
        if isinstance(move.new, Split):
            prefix = "new_" if attributes else ""
            attributes |= {f"{prefix}axis": move.new.axis, f"{prefix}spans": _plain(move.new)}
            attributes["position"] = self.seat.position(move.over)
        return attributes

    def _moved_alone(self, value: Value, x: Tensor, move: Move) -> Tensor:
        position = self.seat.position(move.over)
        if isinstance(move.new, Split):
            return narrowed(x, {move.new.axis: move.new.spans[position]})
        if isinstance(move.old, Split):
            axis, (start, size) = move.old.axis, move.old.spans[position]
            ends = [(start, value.shape[axis] - start - size) if each == axis else (0, 0) for each in range(x.ndim)]
            low, high = zip(*ends, strict=True)
            return pad_constant(x, low, high, constant(nothing(x.dtype)))
        return x if position == 0 else full(x.shape, nothing(x.dtype))

    def _all_reduce(self, value: Value, have: Layout, move: Move, user: Operation) -> None:
        """Every other sum of its kind that is ready goes with it."""
        assert isinstance(move.old, Terms)
        batch = {value: (have, move)}
        if self._unsummed.get(value) == move:
            del self._unsummed[value]
        for other, due in list(self._unsummed.items()):
            if other is not value and (due.over, due.old, other.dtype) == (move.over, move.old, value.dtype):
                batch[other] = self._layouts[other], self._unsummed.pop(other)
        terms = [self._made[each, layout] for each, (layout, _) in batch.items()]
        totals = self._collective("all_reduce", terms, over=move.over, combine=move.old.combine)
        steps = tuple(step for _, step in batch.values())
        for each, step, total in zip(batch, steps, totals, strict=True):
            self._made[each, step.after] = total
        self.transfers.append(Transfer(tuple(batch), steps, user, self._is_in_region))


def _plain(split: Split) -> tuple[tuple[Any, ...], ...]:
    return tuple(map(tuple, split.spans))
