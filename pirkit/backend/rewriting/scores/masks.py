"""Which scores add nothing to a pass, and from that the span of columns that each row needs.

It assumes that scores are far smaller in size than what hides them. What is hidden takes no part, not even a NaN.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pir import Tensor, Value, dtypes
from pir.ops import iota, where
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast, cast
from pir.rewrite import uniform_value
from pir.tensor import emit
from pirkit.backend.rewriting.quantized import INT32, unbroadcast
from pirkit.backend.rewriting.scores.regions import Exit, Region

_HIDING = -1e8  # the exp of a score below it is 0
_FAR_LOWER = 1e22  # the factor by which a number from data must be lower still, since scores may make up for it


class Test(NamedTuple):
    """A leaf of a condition: that a bool tensor equals `bound`, or that a float tensor is at most that, or 0."""

    value: Value
    bound: bool | float


class Joined(NamedTuple):
    operator: Callable[[Any, Any], Any]
    parts: tuple[Condition, ...]


Condition = bool | Test | Joined


def _joined(function: Callable[[Any, Any], Any], *parts: Condition) -> Condition:
    """Kept short, since a long formula would be stored: a & (a | b) is a."""
    deciding = function is operator.or_
    if any(part is deciding for part in parts):
        return deciding
    flat = [each for part in parts if not isinstance(part, bool) for each in _parts(part, function)]
    kept = [part for part in dict.fromkeys(flat) if not any(_absorbs(flat, each, function) for each in _others(part))]
    return Joined(function, tuple(kept)) if kept[1:] else kept[0] if kept else not deciding


def _parts(condition: Condition, function: Callable[[Any, Any], Any]) -> tuple[Condition, ...]:
    return condition.parts if isinstance(condition, Joined) and condition.operator is function else (condition,)


def _others(condition: Condition) -> tuple[Condition, ...]:
    return condition.parts if isinstance(condition, Joined) else ()


def _absorbs(flat: list[Condition], condition: Condition, function: Callable[[Any, Any], Any]) -> bool:
    return all(part in flat for part in _parts(condition, function))


_all, _any = (functools.partial(_joined, function) for function in (operator.and_, operator.or_))


def conditions_of(region: Region, exits: Sequence[Exit]) -> tuple[Condition, ...]:
    """First where no exit depends on the scores. A row counts in full if any of the conditions holds all along it."""
    wary = _Masks(region, _HIDING, is_wary=True)
    wary.idle(exits)
    # A bias that is too large to look at may push all the rest of a row below any finite fill.
    masks = _Masks(region, -math.inf if True in wary.shifted else _HIDING)
    idle, shifted = masks.idle(exits), (masks if True in wary.shifted else wary).shifted
    if isinstance(idle, bool) or True in shifted:
        return ()
    return idle, *(each for each in shifted if _any(idle, each) != idle)


class _Masks:
    """Finds where scores are surely at most `hiding`, or where they may be if it `is_wary`."""

    def __init__(self, region: Region, hiding: float, is_wary: bool = False) -> None:
        self._region, self._hiding, self._is_wary = region, hiding, is_wary
        self._known: dict[tuple[Value, float], Condition] = {}
        self.shifted: dict[Condition, None] = {}
        """Where what is measured against its row's maximum is hidden."""

    def idle(self, exits: Sequence[Exit]) -> Condition:
        return _all(*map(self._is_idle, exits))

    def _is_idle(self, each: Exit) -> Condition:
        if each.op.name == "reduce_max":
            return self._is_low_in_its_row(each.scores, self._hiding)
        return each.op.name in ("matmul", "reduce_sum") and self._is(each.scores, 0.0)

    def _is_low_in_its_row(self, value: Value, bound: float) -> Condition:
        self.shifted[condition := self._is(value, bound)] = None
        return condition

    def _is(self, value: Value, bound: float) -> Condition:
        """Where it is 0, if `bound` is; otherwise where it is at most `bound`."""
        if (value, bound) not in self._known:
            self._known[value, bound] = self._derived(value, bound)
        return self._known[value, bound]

    def _derived(self, value: Value, bound: float) -> Condition:
        if (number := uniform_value(value)) is not None:
            return bool(number <= bound if bound else number == 0)
        if value not in self._region.scores:
            return value.dtype in dtypes.FLOATS and self._leaf(value, bound)
        op = value.op
        assert op
        first, last = op.operands[0], op.operands[-1]
        if op.name in ("reshape", "identity") or (op.name == "cast" and {first.dtype, value.dtype} <= dtypes.FLOATS):
            return self._is(first, bound)
        if op.name == "select":
            chosen, other = (self._is(operand, bound) for operand in op.operands[1:])
            if first in self._region.scores or _is_random(first):
                return _all(chosen, other)
            if chosen is True or other is True:
                return _any(Test(first, chosen is True), other if chosen is True else chosen)
            return _any(_all(Test(first, True), chosen), _all(Test(first, False), other))
        return self._is_low(op.name, first, last, bound) if bound else self._is_zero(op.name, first, last)

    def _leaf(self, value: Value, bound: float) -> Condition:
        if not bound:
            return _is_repeated(value) and _is_cast(value) and Test(value, bound)
        if not _is_repeated(value):
            return self._is_wary
        return Test(value, bound if self._is_wary or _has_fill(value, bound) else bound * _FAR_LOWER)

    def _is_zero(self, name: str, first: Value, last: Value) -> Condition:
        if name == "exp":
            return self._is(first, self._hiding)
        if name in ("mul", "add", "sub"):
            return (_any if name == "mul" else _all)(self._is(first, 0.0), self._is(last, 0.0))
        return name in ("neg", "div") and self._is(first, 0.0)

    def _is_low(self, name: str, first: Value, last: Value, bound: float) -> Condition:
        if name == "add":
            return _any(self._is(first, bound), self._is(last, bound))
        if name in ("mul", "div") and (factor := uniform_value(last)) is not None and factor > 0:
            return self._is(first, bound / float(factor) if name == "mul" else bound * float(factor))
        if name == "sub" and self._is_wary and not _is_one_for_a_row(last):
            return True
        return name == "sub" and self._is_low_in_its_row(first, bound)


def _is_repeated(value: Value) -> bool:
    """Or looking at it would take as long as the pass."""
    return value.op is not None and value.op.name == "broadcast"


def _is_one_for_a_row(value: Value) -> bool:
    return value.op is not None and _is_repeated(value) and value.op.operands[0].shape[-1:] in ((), (1,))


def _is_cast(value: Value) -> bool:
    """From bool, to be multiplied by."""
    while value.op and value.op.name in ("broadcast", "reshape", "cast"):
        value = value.op.operands[0]
    return value.dtype == dtypes.BOOL


def _has_fill(value: Value, bound: float, depth: int = 8) -> bool:
    """Whether the program itself names so low a number, as it does for a mask."""
    if (op := value.op) and op.name == "constant" and value.dtype in dtypes.FLOATS:
        array = op.attributes["value"].astype("float64")
        return bool((least := array.min(initial=0)) <= bound and ((array == least) | (array == 0)).all())
    return bool(op and depth and any(_has_fill(x, bound, depth - 1) for x in op.operands))


def _is_random(value: Value, depth: int = 6) -> bool:
    op = value.op
    return bool(op and depth and (op.name == "random_bits" or any(_is_random(x, depth - 1) for x in op.operands)))


def tests_in(condition: Condition) -> list[Test]:
    if isinstance(condition, Joined):
        return [test for part in condition.parts for test in tests_in(part)]
    return [] if isinstance(condition, bool) else [condition]


def span(
    conditions: Sequence[Condition], shape: Sequence[Any], is_turned: bool, anew: Callable[[Value], Tensor]
) -> list[Tensor]:
    """For each row of a pass, its first column that counts and the one after its last, to be broadcast.

    `anew` computes a mask once more, since one with several users would be stored.
    """

    def emitted(condition: Condition, leaves: dict[Value, Tensor]) -> Tensor:
        if isinstance(condition, Joined):
            return functools.reduce(condition.operator, (emitted(part, leaves) for part in condition.parts))
        assert isinstance(condition, Test)
        if condition.value not in leaves:
            whole = anew(condition.value)
            leaves[condition.value] = whole if (small := unbroadcast(whole.value)) is None else small
        x = leaves[condition.value]
        if x.dtype == dtypes.BOOL:
            return x if condition.bound else ~x
        return cast(x, dtypes.FLOAT32) <= condition.bound if condition.bound else x == 0

    def counts(condition: Condition) -> Tensor:
        x = ~emitted(condition, {})
        return broadcast(x, (*x.shape[:-1], shape[-1]), "mask")

    def end(name: str, places: Callable[[Tensor], Tensor], otherwise: Any) -> Tensor:
        # A row that is all hidden has even weights, or NaN, and so all of it counts.
        x = counts(conditions[0]) | is_blank
        axis = x.ndim - 1 - is_turned
        x = broadcast(x, (*x.shape[:-2], *shape[-2:]), "mask") if is_turned else x
        numbers = reshaped(cast(iota([shape[axis]], 0), INT32), [shape[axis], *[1] * is_turned])
        return emit(name, where(x, places(numbers), otherwise), axes=(axis,))

    is_blank = functools.reduce(operator.or_, (~counts(each).max(-1, keepdim=True) for each in conditions))
    return [end("reduce_min", lambda n: n, dtypes.highest(INT32)), end("reduce_max", lambda n: n + 1, 0)]
