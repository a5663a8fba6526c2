"""Whether a part of a program computes just what a traced pattern does."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pir.attributes import attribute_key
from pir.ir import Operation, RuleBody, Value
from pir.rewrite.folding import constant_value
from pir.rewrite.sketch import COMMUTATIVE
from pir.sameness import same_body

_DEEPEST_CONSTANT = 6

SameBodies = dict[tuple[RuleBody, RuleBody], bool]


def before_broadcast(value: Value) -> Value:
    """The value that `value` only repeats. Axes of size 1 in front change nothing about how it broadcasts."""
    while (op := value.op) and op.name in ("broadcast", "reshape"):
        source = op.operands[0]
        if op.name == "reshape" and value.shape != (1,) * (value.ndim - source.ndim) + source.shape:
            break
        value = source
    return value


class Comparison:
    """Compares a trace whose arguments stand for the values in `bound` with the program above `root`."""

    def __init__(self, bound: Mapping[Value, Value], root: Operation, bodies: SameBodies) -> None:
        self.covered: list[Operation] = []
        """The ops of the program that were found equal to the trace's."""
        self._bound, self._root, self._bodies = bound, root, bodies
        self._known: dict[tuple[Value, Value], bool] = {}

    def same(self, traced: Value, value: Value) -> bool:
        if traced.type != value.type:
            return False
        pair = before_broadcast(traced), before_broadcast(value)
        if pair not in self._known:
            self._known[pair] = self._same_source(*pair)
        return self._known[pair]

    def _same_source(self, traced: Value, value: Value) -> bool:
        if traced.op is None:
            return before_broadcast(self._bound[traced]) is value
        wanted = constant_value(traced, _DEEPEST_CONSTANT)
        if wanted is not None and (found := constant_value(value, _DEEPEST_CONSTANT)) is not None:
            wanted, found = np.broadcast_arrays(wanted, found)
            return wanted.tobytes() == found.tobytes()
        own, op = traced.op, value.op
        if op is None or traced.type != value.type or own.results.index(traced) != op.results.index(value):
            return False
        if not _same_op(own, op, self._bodies) or op.regions or not self._runs_as_often_as_root(op):
            return False
        orders = (op.operands, op.operands[::-1]) if op.name in COMMUTATIVE else (op.operands,)
        if not any(all(map(self.same, own.operands, operands)) for operands in orders):
            return False
        self.covered.append(op)
        return True

    def _runs_as_often_as_root(self, op: Operation) -> bool:
        """A match that reached out of a loop would pull work into it, and sizes may mean other numbers there."""
        block = self._root.block
        while block is not op.block and block and block.parent and block.parent.name == "cond":
            block = block.parent.block
        return block is op.block


def _same_op(a: Operation, b: Operation, bodies: SameBodies) -> bool:
    """Composites are compared by their bodies: axis -1 is the last axis, and a file may bring another rule."""
    if a.name != b.name or len(a.operands) != len(b.operands):
        return False
    if a.body is None or b.body is None:
        keys = [attribute_key(sorted(op.attributes.items())) for op in (a, b)]
        return a.body is b.body and keys[0] == keys[1]
    if (a.body, b.body) not in bodies:
        bodies[a.body, b.body] = same_body(a.body, b.body)
    return bodies[a.body, b.body]
