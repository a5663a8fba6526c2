"""Giving each pass its own copy of the scores, transposed if it sums over their rows."""

from __future__ import annotations

import itertools
from collections.abc import Container

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Tensor, Value
from pir.ops.movement import reshaped, swapaxes
from pir.ops.operands import broadcast
from pir.rewrite import Driver, peephole
from pir.tensor import emit
from pirkit.backend.fusion.storage import is_elementwise
from pirkit.backend.rewriting.packing import backend_op
from pirkit.backend.rewriting.scores.masks import Condition, conditions_of, span, tests_in
from pirkit.backend.rewriting.scores.regions import Exit, Region, regions_in

SCORES = "scores"
"""A matmul with which the pass of some `number` starts. Under a mask, two more operands are each row's span."""

_DEEPEST_MASK = 32  # ops; what lies behind them is stored once

Spans = dict[tuple[tuple[Condition, ...], bool], list[Tensor]]


def in_passes(entry: Block, by_weights: Container[Operation]) -> None:
    numbers = itertools.count()
    for block in entry.nested_blocks():
        spans: Spans = {}
        for region in list(regions_in(block, by_weights)):
            for exits in region.passes(block.ops):
                _Copies(region, exits, next(numbers), spans).replace_exits()
    if next(numbers):
        remove_dead_ops(entry)


class _Copies:
    def __init__(self, region: Region, exits: list[Exit], number: int, spans: Spans) -> None:
        self._region, self._exits, self._number, self._spans = region, exits, number, spans
        self._is_turned = exits[0].is_turned
        self._copies: dict[tuple[Value, bool], Tensor] = {}
        self._own_span: list[Tensor] = []
        self._depth = 0
        """How far the present copy is from the scores."""

    def replace_exits(self) -> None:
        by_op = {each.op: each for each in self._exits}

        @peephole(*{op.name for op in by_op}, keeps_requirements=True)
        def from_copy(op: Operation, *operands: Tensor, **attributes: object) -> Tensor | None:
            if op not in by_op:
                return None
            if not self._copies:
                self._own_span = self._span(op)
            scores = self._copy(by_op[op].scores, self._is_turned)
            if op.name != "matmul":
                return emit(op.name, scores, axes=(scores.ndim - 1,))
            left, right = operands
            if left.shape[-2] in self._region.shape[-2:]:
                return emit("matmul", scores, right)
            return swapaxes(emit("matmul", scores, swapaxes(left, -1, -2)), -1, -2)

        Driver([from_copy], once=True).run(list(by_op))

    def _span(self, first_exit: Operation) -> list[Tensor]:
        conditions, shape = conditions_of(self._region, self._exits), self._region.shape
        tests = [test for condition in conditions for test in tests_in(condition)]
        scores, *others = {test.value.shape for test in tests} or [()]
        are_heads_stacked = self._is_turned and scores[-2:] != shape[-2:]  # each would need a span of its own
        is_by_columns = any(each.is_turned and each.op.name != "matmul" for each in self._region.exits)
        if (
            not tests
            or is_by_columns
            or others
            or are_heads_stacked
            or not _precede({test.value for test in tests}, first_exit)
        ):
            return []
        if (key := (conditions, self._is_turned)) not in self._spans or not _precede(
            {self._spans[key][1].value}, first_exit
        ):
            self._spans[key] = span(conditions, scores, self._is_turned, lambda x: self._copy(x, False, {}))
        rows = (*scores[:-2], scores[-1 if self._is_turned else -2])
        return [broadcast(end, rows, "mask") for end in self._spans[key]]

    def _copy(self, value: Value, turned: bool, copies: dict[tuple[Value, bool], Tensor] | None = None) -> Tensor:
        copies = self._copies if copies is None else copies
        if (value, turned) not in copies:
            self._depth += (step := value not in self._region.scores)
            copies[value, turned] = self._new_copy(value, turned, copies)
            self._depth -= step
        return copies[value, turned]

    def _new_copy(self, value: Value, turned: bool, copies: dict[tuple[Value, bool], Tensor]) -> Tensor:
        """What is as large as one matrix of scores is copied too, such as a mask. The rest is shared."""
        op, region = value.op, self._region
        if op and value in region.scores and op.name == "matmul":
            left, right = map(Tensor, op.operands)
            x, y = (swapaxes(right, -1, -2), swapaxes(left, -1, -2)) if turned else (left, right)
            result = x.type.with_shape((*x.shape[:-1], y.shape[-1]))
            return backend_op(SCORES, [x, y, *self._own_span], result, number=self._number)
        if op and value in region.scores and turned:
            if op.name == "reshape":
                return self._copy(op.operands[0], True, copies)
            return emit(op.name, *(self._turned_operand(x, copies) for x in op.operands), **op.attributes)
        is_square = value.ndim >= 2 and 1 not in value.shape[-2:] and value.shape[-1] == region.shape[-1]
        if op is None or not (is_square or value in region.scores) or self._depth > _DEEPEST_MASK:
            return swapaxes(Tensor(value), -1, -2) if turned else Tensor(value)
        if is_elementwise(op) or (op.name in ("reshape", "broadcast") and not turned):
            return emit(op.name, *(self._copy(x, turned, copies) for x in op.operands), **op.attributes)
        if op.name == "broadcast" and op.operands[0].ndim >= 2:
            shape = (*value.shape[:-2], *value.shape[:-3:-1])
            return emit("broadcast", self._copy(op.operands[0], True, copies), shape=shape)
        return swapaxes(self._copy(value, False, copies), -1, -2) if turned else Tensor(value)

    def _turned_operand(self, value: Value, copies: dict[tuple[Value, bool], Tensor]) -> Tensor:
        if value in self._region.scores or value.shape == self._region.shape:
            return self._copy(value, True, copies)
        return swapaxes(reshaped(self._copy(value, False, copies), self._region.shape), -1, -2)


def _precede(values: set[Value], op: Operation) -> bool:
    """Whether they are all computed by then."""
    assert op.block
    later = False
    for other in op.block:
        later |= other is op
        if later and not values.isdisjoint(other.results):
            return False
    return True
