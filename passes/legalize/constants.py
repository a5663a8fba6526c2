"""What depends on no input, and whether it is worth computing beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pir import Block, Operation, Program, Value, dtypes
from pir.dtypes import Array
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import evaluated

_MOST_ELEMENTS = 1 << 28
_NEGLIGIBLE_BYTES = 1 << 14
_LONGEST_CHAIN = 48
"""An op waits for its user only up to this depth, since that user's demand is passed on by recursion."""


class _Facts(NamedTuple):
    has_weights: bool
    """Whether a weight that is not frozen goes into it."""
    is_dequantised: bool
    is_foreign: bool
    """Whether it is computed in float64, which the program does not otherwise have."""
    stored_bytes: int
    """Of the constants and weights that it is made from."""
    depth: int


class Constants:
    """The values of one program that follow from its constants and weights alone."""

    def __init__(self, prog: Program, frozen: bool, with_weights: bool) -> None:
        """Weights count as constants if `frozen`, and as something to fall back on if `with_weights`."""
        changing = {*prog.updates, *prog.feedable}
        declared = {**prog.parameters, **prog.buffers}
        self.weights = {x: name for name, x in declared.items() if name not in changing and (frozen or with_weights)}
        self.inputs, self.frozen = frozenset(prog.inputs.values()), frozen
        self._state = prog.state.copy()  # a weight that is unpacked here does not stay there
        self._slack = max(_NEGLIGIBLE_BYTES, sum(map(_bytes, declared.values())) // 100)
        self._has_float64 = any(x.dtype == dtypes.FLOAT64 for x in (*prog.entry.arguments, *prog.entry.results))
        self._facts: dict[Value, _Facts | None] = {}
        self._bodies: dict[Block, tuple[bool, bool, bool]] = {}

    def is_fixed(self, value: Value) -> bool:
        return self._facts_of(value) is not None

    def is_plain(self, value: Value) -> bool:
        """Whether it is fixed, and can be changed without touching a weight or a quantisation that has to stay."""
        facts = self._facts_of(value)
        return facts is not None and not facts.has_weights and not facts.is_dequantised

    def is_finite(self, value: Value) -> bool:
        return (array := self.contents(value)) is not None and bool(np.isfinite(array).all())

    def contents(self, value: Value) -> Array | None:
        arrays = self.arrays([value]) if self.is_fixed(value) else None
        return arrays[0] if arrays else None

    def waits(self, op: Operation) -> bool:
        """Whether the op is fixed, and so may yet be folded into its user."""
        facts = self._facts_of(op.results[0]) if op.results else None
        return facts is not None and facts.depth <= _LONGEST_CHAIN

    def is_worth_folding(self, op: Operation) -> bool:
        """Not if that makes the program clearly larger, or undoes a quantisation."""
        facts = self._facts_of(op.results[0]) if op.results else None
        if facts is None or facts.has_weights or facts.is_dequantised:
            return False
        return facts.is_foreign or sum(map(_bytes, op.results)) <= facts.stored_bytes + self._slack

    def arrays(self, values: Sequence[Value]) -> list[Array] | None:
        """The contents of fixed values. None if computing them fails, or takes too much memory."""
        known: dict[Value, Array] = {}
        for op in _producers(values):
            if not _evaluate(op, known, self._weight):
                return None
        return [np.broadcast_to(known[x] if x.op else self._weight(x), _shape(x)) for x in values]

    def _weight(self, value: Value) -> Array:
        return self._state[self.weights[value]]

    def _facts_of(self, value: Value) -> _Facts | None:
        if value in self._facts:
            return self._facts[value]
        pending = [value]
        while pending:
            top = pending[-1]
            if (op := top.op) is None:
                is_weight = top in self.weights
                self._facts[top] = _Facts(not self.frozen, False, False, _bytes(top), 0) if is_weight else None
            elif any(self._facts.get(x, True) is None for x in op.operands):
                self._facts[top] = None
            elif unknown := next((x for x in op.operands if x not in self._facts), None):
                pending.append(unknown)
                continue
            else:
                self._facts[top] = self._combined(op, [facts for x in op.operands if (facts := self._facts[x])])
            pending.pop()
        return self._facts[value]

    def _combined(self, op: Operation, operands: Sequence[_Facts]) -> _Facts | None:
        if op.name == "constant":
            return _Facts(False, False, False, _bytes(op.result), 0)
        is_pure, dequantises, has_float64 = self._nature(op)
        if not is_pure:
            return None
        return _Facts(
            any(facts.has_weights for facts in operands),
            dequantises or any(facts.is_dequantised for facts in operands),
            (has_float64 and not self._has_float64) or any(facts.is_foreign for facts in operands),
            sum(facts.stored_bytes for facts in dict(zip(op.operands, operands, strict=True)).values()),
            1 + max((facts.depth for facts in operands), default=0),
        )

    def _nature(self, op: Operation) -> tuple[bool, bool, bool]:
        """Whether the op can be evaluated, whether it dequantises, and whether it computes in float64."""
        if op.body:
            if (block := op.body.block) not in self._bodies:
                natures = [self._nature(inner) for inner in block if inner.name != "require"]
                pure, dequantises, wide = zip(*natures, strict=True)
                self._bodies[block] = all(pure), any(dequantises) or op.name == "dequantize_linear", any(wide)
            return self._bodies[block]
        primitive = PRIMITIVE_TABLE.get(op.name)
        is_pure = op.name == "custom_vjp" or bool(primitive and primitive.evaluate and not op.regions)
        widens = op.name == "cast" and op.operands[0].dtype.itemsize == 1 and op.operands[0].dtype != dtypes.BOOL
        return (
            is_pure and not op.name.startswith(("mesh_", "foreign")) and not op.mentioned_symbols(),
            widens and op.result.dtype.itemsize > 1 and op.result.type.size != 1,
            any(result.dtype == dtypes.FLOAT64 for result in op.results),
        )


def _shape(value: Value) -> list[int]:
    return [int(size) for size in value.shape]


def _bytes(value: Value) -> int:
    return int(value.type.size) * value.dtype.itemsize


def _producers(values: Iterable[Value]) -> list[Operation]:
    """The ops that compute these values, each after those that it reads."""
    ordered: dict[Operation, None] = {}
    pending = [value.op for value in values if value.op]
    while pending:
        op = pending[-1]
        if earlier := [x.op for x in op.operands if x.op and x.op not in ordered]:
            pending += earlier
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _evaluate(op: Operation, known: dict[Value, Array], argument: Callable[[Value], Array]) -> bool:
    """Add the op's results to `known`, as arrays that broadcast to their shapes."""
    operands = [known[x] if x.op else argument(x) for x in op.operands]
    if op.body:
        block, inside = op.body.block, dict[Value, Array]()
        given: Mapping[Value, Array] = dict(zip(block.arguments, operands, strict=True))
        if not all(_evaluate(inner, inside, given.__getitem__) for inner in block if inner.results):
            return False
        known.update(zip(op.results, map(inside.__getitem__, block.results), strict=True))
    elif op.name in ("broadcast", "custom_vjp", "barrier", "shard", "assert_range"):
        known.update(zip(op.results, operands, strict=False))
    elif op.name == "constant":
        known[op.result] = op.attributes["value"]
    elif (array := evaluated(op, operands, _MOST_ELEMENTS)) is not None:
        known[op.result] = array
    else:
        return False
    return True
