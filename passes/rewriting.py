"""rewrite and apply_rewrites: the user's way into the rewrite engine."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import prim_rules  # noqa: F401  (registers the names that a rewrite may be for)
from pir import Program
from pir.collector import collector_paused
from pir.composite import COMPOSITE_TABLE, op_name_of
from pir.errors import ArgumentError, RuleError, did_you_mean
from pir.primitive import PRIMITIVE_TABLE
from pir.program import check_program
from pir.rewrite import ByName, Driver, Matcher, Pattern, Rewrite, RewriteSet, Transaction


@dataclass
class RewriteReport:
    """What `apply_rewrites` did. The wording of its text may change."""

    applied: Counter[str] = field(default_factory=Counter)
    """How many times each rewrite was applied, by name."""
    approximations: dict[str, float] = field(default_factory=dict)
    """The error bound of each approximate rewrite among those."""

    def __str__(self) -> str:
        lines = [f"applied {self.applied.total()} rewrites" + ":" * bool(self.applied)]
        for name, count in self.applied.most_common():
            bound = self.approximations.get(name)
            lines.append(f"  {count:>5} {name}" + (f": absolute error at most {bound:g}" if bound else ""))
        return "\n".join(lines)


def rewrite(
    pattern: Callable[..., Any] | str, *, bitwise: bool = False, error_bound: float | None = None
) -> Callable[[Callable[..., Any]], Rewrite]:
    """Make a Rewrite of a function that takes what `pattern` takes, and returns the same result or None to decline.

    `pattern` is a function of tensors, or the name of one op. The rewrite is exact, unless it is declared `bitwise`,
    or approximate with `error_bound` as its largest absolute error.
    """
    matcher = _matcher(op_name_of(pattern))
    if error_bound is not None:
        if isinstance(error_bound, bool) or not isinstance(error_bound, Real) or not 0 < error_bound <= math.inf:
            raise RuleError(f"the error_bound of a rewrite must be a positive number, but is {error_bound!r}")
        if bitwise:
            raise RuleError("a rewrite cannot both be bitwise and have an error_bound")

    def make(function: Callable[..., Any]) -> Rewrite:
        if isinstance(function, Rewrite):  # stacked decorators: one function for several patterns, of the weakest class
            return Rewrite(
                function.function,
                [make(function.function).matchers[0], *function.matchers],
                bitwise=bitwise and function.exactness == "bitwise",
                error_bound=max(error_bound or 0, function.error_bound or 0) or None,
            )
        if not callable(function):
            raise RuleError(f"a rewrite must be a function, but is {function!r}")
        made = Rewrite(function, [matcher], bitwise=bitwise, error_bound=error_bound)
        if isinstance(matcher, Pattern):
            _check_signature(made, matcher)
        return made

    return make


REGISTERED: list[Rewrite] = []
"""The rewrites that users have offered to every target, the latest first."""


def register_rewrite(
    op: str, *, error_bound: float | None = None, bitwise: bool = False
) -> Callable[[Callable[..., Any]], Rewrite]:
    """Offer another way to compute the primitive or composite `op`, for a target that lacks it.

    The function takes the op's operands and attributes, and returns its result, or None where it does not apply.
    With `error_bound`, its largest absolute error, it is an approximation: used only when allowed, and reported.
    The decorator returns a Rewrite, which `apply_rewrites` and `op_check` take too.
    """
    if not isinstance(op, str):
        raise RuleError(f"register_rewrite needs the name of an op, but got {op!r}")
    make = rewrite(op, bitwise=bitwise, error_bound=error_bound)

    def register(function: Callable[..., Any]) -> Rewrite:
        made = make(function)
        REGISTERED.insert(0, made)
        return made

    return register


def own_rewrites(given: Iterable[Rewrite] | Rewrite) -> list[Rewrite]:
    """A user's rewrites for one legalisation: these, and then the registered ones."""
    return list(dict.fromkeys([*_listed(given, "legalize"), *REGISTERED]))


def has_pattern(way: Rewrite) -> bool:
    """Whether it may match several ops."""
    return not all(isinstance(matcher, ByName) for matcher in way.matchers)


def matched_sources(prog: Program, ways: Iterable[Rewrite]) -> set[str]:
    """Where the ops come from that these rewrites could replace. The program stays as it is."""
    rewrites, sources = RewriteSet(ways), set[str]()
    for op in list(prog.walk()):
        for replacement in rewrites.each(op):
            sources.update(each.location.source for each in (op, *replacement.covered))
            replacement.discard()
    return sources


def _listed(rewrites: Any, function: str) -> list[Rewrite]:
    listed = list(rewrites) if isinstance(rewrites, Iterable) and not isinstance(rewrites, str) else [rewrites]
    for each in listed:
        if not isinstance(each, Rewrite):
            raise ArgumentError(f"{function} takes what pk.rewrite or pk.register_rewrite has made, not {each!r}")
    return listed


def _matcher(pattern: Any) -> Matcher:
    if callable(pattern):
        return Pattern(pattern)
    known = {name for name, primitive in PRIMITIVE_TABLE.items() if not primitive.structural} | COMPOSITE_TABLE.keys()
    if not isinstance(pattern, str) or pattern not in known:
        raise RuleError(f"a rewrite needs a pattern or an op's name, but got {pattern!r}{did_you_mean(pattern, known)}")
    return ByName(pattern)


def _check_signature(made: Rewrite, pattern: Pattern) -> None:
    try:
        inspect.signature(made.function).bind(*pattern.tensors, **pattern.attributes)
    except TypeError as error:
        taken = ", ".join([*pattern.tensors, *pattern.attributes])
        raise RuleError(f"rewrite {made.name!r} must take what its pattern takes, ({taken}): {error}") from None


def apply_rewrites(prog: Program, rewrites: Iterable[Rewrite] | Rewrite) -> RewriteReport:
    """Apply `rewrites` in place and through regions, until none applies. At each op the first that applies wins.

    What they leave unused is removed. A failure leaves the program as it was.
    """
    check_program(prog, "apply_rewrites")
    checked = _listed(rewrites, "apply_rewrites")
    with collector_paused(), Transaction() as transaction:
        driver = Driver(checked, transaction, erase_dead=True)
        driver.run(prog.entry.ops)
    report = RewriteReport()
    for each, count in driver.applied.items():
        report.applied[each.name] += count
        if each.error_bound:
            report.approximations[each.name] = max(each.error_bound, report.approximations.get(each.name, 0))
    return report
