"""to_prim: replace composite ops by their rules' bodies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import prim_rules  # noqa: F401  (registers the names that a blacklist may hold)
from pir import Block, Operation, Program, ops
from pir.attributes import Slot
from pir.collector import collector_paused
from pir.composite import COMPOSITE_TABLE, MAX_NESTING, Composite, op_name_of
from pir.copying import inline
from pir.errors import ArgumentError, PirError, RuleError, did_you_mean
from pir.ir import RuleBody
from pir.primitive import PRIMITIVE_TABLE
from pir.rule_arguments import call_arguments


@dataclass
class LoweringReport:
    """What `to_prim` did. The wording of its text may change."""

    lowered: Counter[str] = field(default_factory=Counter)
    """How many ops of each name were lowered, those inside other rules included."""
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many composite ops were left, by name and reason."""

    def __str__(self) -> str:
        lines = [f"lowered {self.lowered.total()} ops" + ":" * bool(self.lowered)]
        lines += [f"  {count:>5} {name}" for name, count in self.lowered.most_common()]
        lines.append(f"left {self.left.total()} composite ops" + ":" * bool(self.left))
        lines += [f"  {count:>5} {name}: {reason}" for (name, reason), count in self.left.most_common()]
        return "\n".join(lines)


def to_prim(
    target: Program | Block | Sequence[Block],
    blacklist: Iterable[str] = (),
    whitelist: Iterable[str] = (),
    start_idx: int = -1,
    backward_length: int = -1,
    *,
    rules: Mapping[str, Callable[..., Any]] | None = None,
) -> LoweringReport:
    """Lower composite ops to primitives: in place, through regions, until none is left that may be lowered.

    An op is lowered if `whitelist` is empty or names it, and `blacklist` does not. `start_idx=k` covers a block's
    ops from k on, and `backward_length=n` spares its last n. `rules` replaces rules for this call alone.
    Tensors and Values stay valid, and a failure leaves the program as it was.
    """
    blocks = _outermost_blocks(target)
    lowering = _Lowering(
        op_names(blacklist, "to_prim: the blacklist"),
        op_names(whitelist, "to_prim: the whitelist"),
        _replacements(rules),
    )
    lowering.check_names(blocks)
    covered, spared = [], []
    for block in blocks:
        listed = block.ops
        first, end = _covered_range(len(listed), start_idx, backward_length)
        covered += listed[first:end]
        spared += [(op, "before start_idx") for op in listed[:first]]
        spared += [(op, "within backward_length of the end") for op in listed[end:]]
    if lowering.replacements:
        for op in covered:
            lowering.rehearse(op, 0)
    with collector_paused():
        for op in covered:
            lowering.lower(op)
    for op, reason in spared:
        inside = [op, *(inner for region in op.regions for inner in region.walk())]
        lowering.report.left.update((each.name, reason) for each in inside if each.body)
    return lowering.report


def lower_with_rules(ops: Sequence[Operation], rules: Mapping[str, Callable[..., Any]]) -> None:
    """`to_prim(rules=)` for some ops of a block that is still being built."""
    lowering = _Lowering(frozenset(), frozenset(), _replacements(rules))
    for op in ops:
        lowering.rehearse(op, 0)
    for op in ops:
        lowering.lower(op)


def _outermost_blocks(target: Any) -> list[Block]:
    given = [target.entry] if isinstance(target, Program) else target if isinstance(target, Sequence) else [target]
    if not given or not all(isinstance(block, Block) and block.program for block in given):
        raise ArgumentError(f"to_prim takes a Program, or one or more of its Blocks, but got {target!r}")
    blocks = dict.fromkeys(given)
    return [block for block in blocks if not any(outer in blocks for outer in block.ancestors()[1:])]


def op_names(names: Any, what: str) -> frozenset[str]:
    several = isinstance(names, Iterable) and not isinstance(names, str)
    listed = list(names) if several else [names] if names else []
    found = [op_name_of(name) for name in listed]
    if not all(isinstance(name, str) for name in found):
        raise ArgumentError(f"{what} must hold op names, but is {names!r}")
    return frozenset(found)


def _replacements(rules: Any) -> dict[str, Composite]:
    rules = rules or {}
    if not isinstance(rules, Mapping) or not all(map(callable, rules.values())):
        raise ArgumentError(f"to_prim: rules must map op names to functions, but is {rules!r}")
    return {name: Composite(name, rule) for op, rule in rules.items() for name in op_names([op], "to_prim: the rules")}


def _covered_range(count: int, start_idx: int, backward_length: int) -> tuple[int, int]:
    for name, given in (("start_idx", start_idx), ("backward_length", backward_length)):
        if not isinstance(given, Integral) or not -1 <= given <= count:
            raise ArgumentError(f"to_prim: {name} must be -1, or from 0 to the block's {count} ops, but is {given!r}")
    first = max(start_idx, 0)
    return first, max(count - max(backward_length, 0), first)


class _Lowering:
    def __init__(
        self, blacklist: frozenset[str], whitelist: frozenset[str], replacements: dict[str, Composite]
    ) -> None:
        self.blacklist, self.whitelist = blacklist, whitelist
        self.replacements = replacements
        self.report = LoweringReport()
        self._replaced: dict[RuleBody, RuleBody] = {}
        self._rehearsed: set[RuleBody] = set()

    def check_names(self, blocks: Sequence[Block]) -> None:
        for name in self.replacements:
            if name in PRIMITIVE_TABLE:
                raise ArgumentError(f"to_prim: {name!r} is a primitive, which no rule lowers")
        known = {*COMPOSITE_TABLE, *PRIMITIVE_TABLE}
        if unknown := (self.blacklist | self.whitelist | self.replacements.keys()) - known:
            known |= composite_names(block.ancestors()[-1] for block in blocks)  # a file brings its own rules
            for name in sorted(unknown - known):
                raise ArgumentError(f"to_prim: no op is named {name!r}{_hint(name, known)}")

    def rehearse(self, op: Operation, depth: int) -> None:
        """Trace every replacement rule that lowering `op` will need, before anything is edited."""
        inner = [each for region in op.regions for each in region]
        if op.body and not self._reason_to_leave(op) and op.body not in self._rehearsed:
            if depth > MAX_NESTING:
                raise RuleError(f"rule {op.name!r} recurses forever: its result holds {op.name} again").at(op.location)
            if op.name in self.replacements:
                self._replaced[op.body] = self._traced_replacement(op, op.body)
            inner = self._replaced.get(op.body, op.body).block.ops
        try:
            for each in inner:
                self.rehearse(each, depth + bool(op.body))
        except PirError as error:
            error.location = error.location.within(op.location, op.name) if op.body else error.location
            raise
        if op.body:
            self._rehearsed.add(op.body)

    def lower(self, op: Operation) -> None:
        if op.body is None:
            inner = [each for region in op.regions for each in region]
        elif reason := self._reason_to_leave(op):
            self.report.left[op.name, reason] += 1
            return
        else:
            self.report.lowered[op.name] += 1
            inner = inline(op, self._replaced.get(op.body))
        for each in inner:
            if each.body or each.regions:
                self.lower(each)

    def _reason_to_leave(self, op: Operation) -> str | None:
        if op.name in self.blacklist:
            return "in the blacklist"
        return "not in the whitelist" if self.whitelist and op.name not in self.whitelist else None

    def _traced_replacement(self, op: Operation, old: RuleBody) -> RuleBody:
        types = [operand.type for operand in op.operands[: len(op.operands) - old.takes_key]]
        arguments = call_arguments(op, [Slot(position) for position in range(len(types))])
        try:
            new = self.replacements[op.name].retrace(arguments, types)
        except PirError as error:
            error.location = error.location.within(op.location, op.name)
            raise
        wanted, given = ([value.type for value in values] for values in (op.results, new.block.results))
        if given != wanted:
            raise RuleError(f"rule {op.name!r} must give {wanted}, as the op does, but gives {given}").at(op.location)
        if new.takes_key and not old.takes_key:
            raise RuleError(f"rule {op.name!r} draws random numbers, but the op does not").at(op.location)
        return new


def _hint(name: str, known: set[str]) -> str:
    if callable(getattr(ops, name, None)):
        return f"; pk.{name} is no composite, but emits primitives itself"
    return did_you_mean(name, known) or did_you_mean(name.rpartition(".")[2], known)  # as in Paddle's pd_op.gelu


def composite_names(blocks: Iterable[Block]) -> set[str]:
    """The names of the composites in these blocks, and in their bodies."""
    names: set[str] = set()
    seen: set[RuleBody] = set()
    pending = list(blocks)
    while pending:
        for op in pending.pop().walk():
            if op.body and op.body not in seen:
                names.add(op.name)
                seen.add(op.body)
                pending.append(op.body.block)
    return names
