"""Finding, for each op, the cheapest way to ops that the target takes.

A way is tried for real, on the program, and taken back if what it built cannot be legalised in turn. So a predicate
always sees a real op with its real operands. What worked for one op is tried first on all that look like it.

Views and what depends on no input are *lazy*: they are legalised only when a legal op turns out to use them. By then
a broadcast may have been absorbed, two reshapes joined, and a chain of constants folded at its end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from passes.legalize.progress import Approximated, Progress
from passes.legalize.target import OP_COST, RELUCTANT, Refusal, Target
from passes.legalize.ways import Tier, Ways, is_last_resort, simplifications
from pir import Operation, Value, dtypes
from pir.attributes import attribute_key
from pir.dtypes import Array
from pir.errors import Location
from pir.rewrite import INLINE, Replacement, Rewrite, RewriteSet, uniform_value
from pir.types import TensorType
from prim_rules.rewrites.logic import AS_FLAG
from prim_rules.rewrites.registry import Lowering, contents, destination

_VIEWS = frozenset({"broadcast", "stretch", "reshape", "transpose"})
_BROADCASTS = frozenset({"broadcast", "stretch"})
_APPROXIMATE = RELUCTANT * 10**6
_MOST_REENTRIES = 2
_LOOKAHEAD = 4
"""How many rewrites deep the search looks for a cheaper way than one that it has."""
_MOST_TRIES = 20_000
"""For one op. Only a search that is bound to fail gets near it."""


class IllegalOp(Exception):
    """No way was found. The search catches it, and tries the next."""

    def __init__(self, refusal: Refusal | None = None, own: Refusal | None = None) -> None:
        self.refusal = refusal
        """What is most worth telling. None if the search only gave up here: in a cycle, or for the cost."""
        self.own = own
        """Why the target does not take the op itself."""


class _Lineage(NamedTuple):
    """The rewrites that led to an op, last first."""

    way: Rewrite
    replaced: Hashable
    """The signature of the op that it replaced."""
    earlier: _Lineage | None

    def steps(self) -> Iterator[_Lineage]:
        step: _Lineage | None = self
        while step:
            yield step
            step = step.earlier


class Legalizer:
    """The search for one target."""

    def __init__(self, progress: Progress, target: Target, ways: Ways) -> None:
        self.progress, self.target, self.ways = progress, target, ways
        self.asked_for: dict[str, None] = {}
        """The ops that the last search missed."""
        self._edits, self._constants, self._target_of = progress.edits, progress.constants, progress.target_of
        self._chosen: dict[Hashable, Rewrite | None] = {}
        self._failed: dict[Hashable, tuple[float, IllegalOp]] = {}
        self._hopeless: dict[Hashable, IllegalOp] = {}
        self._lineages: dict[Operation, _Lineage] = {}
        self._depth, self._horizon, self._tries_left = 0, math.inf, 0

    def attempt(self, op: Operation, is_used: bool = False) -> IllegalOp | None:
        """Legalise one op, or leave all as it was. If it `is_used`, so is a view that gives its result."""
        key = (self._signature(op, is_used, None), _user_names(op)) if self._hopeless else None
        if key in self._hopeless:
            return self._hopeless[key]
        self._failed.clear()
        self._lineages.clear()
        self._tries_left, self.asked_for = _MOST_TRIES, {}
        savepoint = self._edits.savepoint()
        try:
            with self.active():
                self._legalize(op, math.inf, is_used, None)
        except IllegalOp as illegal:
            self._edits.roll_back(savepoint)
            self._hopeless[self._signature(op, is_used, None), _user_names(op)] = illegal.with_traceback(None)
            return illegal
        return None

    def forget_failures(self) -> None:
        self._hopeless.clear()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside this context, rewrites are for this target."""
        of_target, of_contents = destination.set(self.target), contents.set(self._constants.contents)
        try:
            yield
        finally:
            destination.reset(of_target)
            contents.reset(of_contents)

    def is_lazy(self, op: Operation) -> bool:
        return op.name in _VIEWS or self._constants.waits(op) or self.target.is_lazy(op)

    def is_pending(self, value: Value) -> bool:
        return (op := value.op) is not None and op.name != "constant" and op not in self._target_of

    def tidy(self, op: Operation) -> None:
        """Join a lazy op with the one before it, or drop it, if that is possible."""
        for way in simplifications(op) if op.name in _VIEWS and op.block else ():
            if replacement := self.built(way, op):
                self._edits.apply(replacement)
                self._inherit(op, replacement.ops)
                for new in replacement.ops:
                    self.tidy(new)
                return

    def built(self, way: Rewrite, op: Operation) -> Replacement | None:
        finders = self.progress.finders
        if way not in finders:
            finders[way] = RewriteSet([way])
        return finders[way].first(op)

    def whole_as(self, op: Operation) -> str | None:
        """The target's name for the op, if it takes it as it stands."""
        target = self.target
        if target.refusal(op) is None:
            return op.name
        for way in self.ways.conversions(op, target):
            savepoint = self._edits.savepoint()
            if replacement := self.built(way, op):
                finals = [each for each in replacement.ops if target.is_final(each)]
                name = target.name_of(finals[-1]) if finals and not any(map(target.refusal, finals)) else None
                replacement.discard()
                self._edits.roll_back(savepoint)
                if name:
                    return name
        return None

    def _legalize(self, op: Operation, budget: float, is_used: bool, needed_by: Lowering | None) -> int:
        """The cost, which is below `budget`. After an IllegalOp the caller takes back the edits."""
        if op.block is None or op in self._target_of or op.name in ("constant", "debug_print"):
            return 0
        if self._constants.is_worth_folding(op) and self._fold(op):
            return 0
        for operand in op.operands:
            self._fold_if_worth_it(operand)
        if op.name == "require" or self._is_no_op(op):
            cost = self._demand_operands(op, budget)
            self.progress.assign(op, self.target)
            return cost
        refusal, savepoint = self.target.refusal(op), self._edits.savepoint()
        refusals = [refusal] if refusal and refusal.op else []
        if refusal is None:
            try:
                return self._accept(op, budget)
            except IllegalOp as illegal:
                self._edits.roll_back(savepoint)
                refusals += filter(None, [illegal.refusal])
                refusal = illegal.refusal and Refusal(op.name, illegal.refusal.limit)
        elif refusal and refusal.op and not refusal.limit:
            self.asked_for[refusal.op] = None
        if self.target.is_final(op):
            raise IllegalOp(refusals[0] if refusals else None, refusal)
        return self._search(op, budget, is_used, needed_by, refusals)

    def _is_no_op(self, op: Operation) -> bool:
        """Whether nothing is left of it once the dtypes are converted."""
        if op.name != "cast" or op.operands[0].dtype == op.result.dtype or op.result.dtype == np.bool_:
            return op.name == AS_FLAG
        return self.target.stored(op.operands[0].dtype) == self.target.stored(op.result.dtype)

    def _accept(self, op: Operation, budget: float) -> int:
        cost = self.target.cost(op)
        if cost >= budget:
            raise IllegalOp
        for operand in self.target.constant_operands(op):
            if not (operand.op is None or operand.op.name == "constant" or self._fold(operand.op)):
                raise IllegalOp(Refusal(op.name, "an operand that must be constant cannot be computed"))
        operands = op.operands
        cost += self._demand_operands(op, budget - cost)
        if op.operands != operands and self.target.keeps_requirements and (refusal := self.target.refusal(op)):
            raise IllegalOp(refusal)  # a predicate may look at what makes the operands
        self.progress.assign(op, self.target)
        return cost

    def _demand_operands(self, op: Operation, budget: float) -> int:
        cost = 0
        for position in range(len(op.operands)):
            if self.is_pending(op.operands[position]):
                cost += self._legalize(self.own_producer(op, position), budget - cost, True, None)
        return cost

    def own_producer(self, op: Operation, position: int) -> Operation:
        """What makes an operand. A broadcast is copied first, since its other users may yet absorb it."""
        view = op.operands[position].op
        assert view is not None
        if view.name not in _BROADCASTS or view.result.user_count == 1:
            return view
        copy = Operation(view.name, view.operands, [view.result.type], view.attributes, (), view.location)
        self.progress.insert(copy, op)
        self._inherit(view, [copy])
        self._edits.on_roll_back(functools.partial(op.splice_operand, position, view.result))
        op.splice_operand(position, copy.result)
        return copy

    def _search(
        self, op: Operation, budget: float, is_used: bool, needed_by: Lowering | None, refusals: list[Refusal]
    ) -> int:
        key = self._signature(op, is_used, needed_by)
        if any(step.replaced == key for step in self._steps_to(op)):
            raise IllegalOp
        if key in self._failed and budget <= self._failed[key][0]:
            raise self._failed[key][1].with_traceback(None)
        failures_before = len(self._failed)
        self._depth += 1
        try:
            if key in self._chosen:
                savepoint = self._edits.savepoint()
                try:
                    return self._take(self._chosen[key], op, key, budget, is_used)
                except IllegalOp as illegal:
                    self._edits.roll_back(savepoint)
                    if illegal.refusal is None and budget < RELUCTANT:
                        raise
            self._chosen[key], cost = self._cheapest(op, key, budget, is_used, needed_by, refusals)
        except IllegalOp as illegal:
            self._failed[key] = budget, illegal
            raise
        finally:
            self._depth -= 1
        while len(self._failed) > failures_before:  # they may have failed only for want of this op
            self._failed.popitem()
        return cost

    def _cheapest(
        self,
        op: Operation,
        key: Hashable,
        budget: float,
        is_used: bool,
        needed_by: Lowering | None,
        refusals: list[Refusal],
    ) -> tuple[Rewrite | None, int]:
        """Take the best way, and say which it is. None stands for folding the op, whatever that costs."""
        if self._depth > self._horizon or self._tries_left <= 0:
            raise IllegalOp
        own, best, outer_horizon = list(refusals), [], self._horizon
        savepoint = self._edits.savepoint()
        try:
            for number, tier in enumerate(self._tiers(op, needed_by, own)):
                for way in tier.ways:
                    self._tries_left -= 1
                    results = op.results
                    try:
                        cost = self._take(way, op, key, budget, is_used)
                        total = cost + self._cost_of_views(results)
                    except IllegalOp as illegal:
                        self._edits.roll_back(savepoint)
                        refusals += filter(None, [illegal.refusal])
                        own += filter(None, [illegal.refusal]) if number == 0 else ()
                        continue
                    if total < min(budget, RELUCTANT) and (tier.is_ordered or way is tier.ways[-1] or cost == 0):
                        return way, cost
                    self._edits.roll_back(savepoint)
                    if total < budget:
                        best, budget = [way], total
                    if budget < RELUCTANT:
                        self._horizon = min(self._horizon, self._depth + _LOOKAHEAD)
                if best and budget < RELUCTANT:
                    break
        finally:
            self._horizon = outer_horizon
        if best:
            return best[0], self._take(best[0], op, key, math.inf, is_used)
        raise IllegalOp(
            min(refusals, key=lambda refusal: bool(refusal.limit), default=None),
            next((each for each in own if each.version is None), None),
        )

    def _tiers(self, op: Operation, needed_by: Lowering | None, own: Sequence[Refusal]) -> Iterator[Tier]:
        """`own` fills up, while the first tier is tried, with the reasons for which the target refuses the op."""
        yield from self.ways.direct(op, self.target)
        is_fixed = op.results and self._constants.is_fixed(op.results[0])
        limits = [refusal for refusal in own if refusal.is_limit]
        is_limited = bool(limits)
        if is_fixed and (is_limited or op.name in _VIEWS) and not _grows(op):
            yield Tier([None], True)  # type: ignore[list-item]
        yield from self.ways.others(op, limits, needed_by)
        if is_fixed and not (needed_by and needed_by.role == "widening"):  # which is there to keep the op
            yield Tier([None], True)  # type: ignore[list-item]

    def _take(self, way: Rewrite | None, op: Operation, key: Hashable, budget: float, is_used: bool) -> int:
        results = op.results
        if way is None:
            cost = RELUCTANT * _unpacks(op)
            if (cost and cost >= budget) or not self._fold(op):
                raise IllegalOp
            return cost + sum(OP_COST + int(x.type.size) for x in results)
        cost = _APPROXIMATE * (way.exactness == "approximate") + RELUCTANT * is_last_resort(way)
        may_recur = way is INLINE or way in self.target.conversions_of(op) or way.exactness == "bitwise"
        if cost >= budget or (not may_recur and sum(step.way is way for step in self._steps_to(op)) >= _MOST_REENTRIES):
            raise IllegalOp
        if (replacement := self.built(way, op)) is None:
            raise IllegalOp
        self.apply(replacement, op)
        lowering = way if isinstance(way, Lowering) else None
        needs = lowering.needs if lowering else ()
        self._lineages.update(dict.fromkeys(replacement.ops, _Lineage(way, key, self._lineages.get(op))))
        for new in self._needed(replacement):
            if new.block and new.name not in needs and self.is_lazy(new):
                self.tidy(new)
            else:
                cost += self._legalize(new, budget - cost, False, lowering if new.name in needs else None)
        for result in results if is_used else ():
            if (value := result.current()) and value.op and self.is_pending(value):
                cost += self._legalize(value.op, budget - cost, True, None)
        return cost

    def _steps_to(self, op: Operation) -> Iterator[_Lineage]:
        return self._lineages[op].steps() if op in self._lineages else iter(())

    def _inherit(self, op: Operation, heirs: Sequence[Operation]) -> None:
        if op in self._lineages:
            self._lineages.update(dict.fromkeys(heirs, self._lineages[op]))

    def apply(self, replacement: Replacement, op: Operation) -> None:
        """Put it in the place of `op`, with the rewrite in its location and, if it is approximate, in the report."""
        way, here = replacement.rewrite, op.location
        rules: tuple[str, ...] = (op.name,) if op.body and way is not INLINE and "." not in op.name else ()
        if way.exactness == "approximate" or way in self.ways.own:
            rules = (*rules, f"{op.name} by {way.name}")
        for new in replacement.ops if rules else ():
            new.location = Location(here.source, here.rules + rules)
        self._edits.apply(replacement)
        if way.exactness == "approximate":
            self.progress.note(self.progress.approximated, Approximated(op.name, way, here))

    def _needed(self, replacement: Replacement) -> list[Operation]:
        values, needed = set(replacement.new), []
        for op in reversed(replacement.ops):
            if not values.isdisjoint(op.results) or op.defines:
                values.update(op.operands, op.captures())
                needed.append(op)
        return needed[::-1]

    def _cost_of_views(self, results: Sequence[Value]) -> int:
        """What the lazy ops that now give these results would cost a user that cannot absorb them."""
        total = 0
        for result in results:
            value = result.current()
            if value is None or value.op is None or not self.is_pending(value) or self.target.broken_limit(value.type):
                continue
            if value.op.name in _BROADCASTS:
                total += OP_COST
                continue
            savepoint = self._edits.savepoint()
            try:
                total += self._legalize(value.op, math.inf, True, None)
            except IllegalOp:
                total += RELUCTANT
            self._edits.roll_back(savepoint)
        return total

    def _fold_if_worth_it(self, value: Value) -> None:
        """Beneath a broadcast only, so that a splat stays one."""
        while value.op and value.op.name in _BROADCASTS:
            value = value.op.operands[0]
        if value.op and value.block and self.is_pending(value) and self._constants.is_worth_folding(value.op):
            self._fold(value.op)

    def _fold(self, op: Operation) -> bool:
        arrays = self._constants.arrays(op.results) if all(map(self._constants.is_fixed, op.results)) else None
        for result, array in zip(op.results, arrays, strict=True) if arrays else ():
            made = _constant(array, op.location, self.target.takes_strided_constants)
            self._edits.replace_uses(result, self.progress.insert(made, op).result)
        if arrays:
            self._edits.erase(op)
        return bool(arrays)

    def _signature(self, op: Operation, is_used: bool, needed_by: Lowering | None) -> Hashable:
        """All that the ways of an op are taken to depend on. One that is remembered is tried, not trusted."""
        what = op.body or attribute_key(op.attributes), tuple(result.type for result in op.results), op.regions
        return op.name, what, tuple(map(self._look, op.operands)), is_used, needed_by

    def _look(self, value: Value, depth: int = 2) -> Hashable:
        op = value.op
        if (splat := uniform_value(value)) is not None:
            return value.type, splat.tobytes(), op and op.name
        if op and depth and op.name in _VIEWS and op not in self._target_of:
            return value.type, op.name, op.attributes.get("axes"), self._look(op.operands[0], depth - 1)
        return value.type, self._constants.is_fixed(value), op.name if op and self.is_pending(value) else None


def _constant(array: Array, location: Location, may_be_strided: bool) -> Operation:
    data = array.view() if array.flags.c_contiguous or may_be_strided else np.array(array, order="C")
    data.flags.writeable = False
    return Operation("constant", (), [TensorType(data.dtype, data.shape)], {"value": data}, (), location)


def _unpacks(op: Operation) -> bool:
    """Whether folding it would store a narrow weight in more than a byte."""
    return any(x.dtype in dtypes.NARROW for x in op.operands) and any(x.dtype.itemsize > 1 for x in op.results)


def _grows(op: Operation) -> bool:
    return _unpacks(op) or sum(int(x.type.size) for x in op.results) > sum(int(x.type.size) for x in op.operands)


def _user_names(op: Operation) -> frozenset[Hashable]:
    return frozenset(
        user.body or user.name for result in op.results for user in result.users if op.name in ("div", "mul") or op.body
    )
