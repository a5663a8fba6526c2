"""What a target lacks for a model, and the error that says so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pir.errors import Location, UnsupportedError

_MOST_SOURCES = 8

FIX_SIZES = "or fix the model's dynamic sizes with --shape DIM=SIZE"


class Gap(NamedTuple):
    """An op that no form could write."""

    op: str
    add: tuple[str, ...] = ()
    """The op types that together would close the gap."""
    alternatives: tuple[str, ...] = ()
    """Op types, each of which would do alone."""
    reason: str = ""
    """Why adding ops is not enough."""
    opset: int | None = None
    """A later opset that may close it."""
    hint: str = ""
    whole_as: str = ""
    """An op type that would keep the composite around it whole."""


class TargetError(UnsupportedError):
    """The model cannot be written in the target's ops."""

    def __init__(self, message: str, missing: Sequence[dict[str, list[str]]] = (), add: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)
        """For each missing op: its name, the source nodes that need it, and what to add."""
        self.add = list(add)
        """Op types that together close every gap that op types can, none of them needless."""


def target_error(gaps: Iterable[tuple[Gap, Location]], add: Sequence[str]) -> TargetError:
    """The error for these gaps. Those with the same remedy are listed together."""
    groups: dict[tuple[tuple[str, ...], str], _Group] = {}
    for gap, location in gaps:
        group = groups.setdefault((gap.add, gap.reason), _Group([], []))
        group.gaps.append(gap)
        group.locations.append(location)
    lines = ["the model cannot be written in the target's ops, so nothing was written"]
    lines += [line for group in groups.values() for line in group.lines()]
    if add:
        lines.append(f"add to the target: {', '.join(add)}")
    return TargetError("\n".join(lines), [group.facts() for group in groups.values()], add)


class _Group(NamedTuple):
    gaps: list[Gap]
    locations: list[Location]

    def facts(self) -> dict[str, list[str]]:
        first = self.gaps[0]
        return {
            "ops": _distinct(gap.op for gap in self.gaps),
            "add": list(first.add),
            "alternatives": [op for op in first.alternatives if all(op in gap.alternatives for gap in self.gaps)],
            "sources": _distinct(location.source for location in self.locations),
        }

    def lines(self) -> Iterator[str]:
        ops, add, alternatives, sources = self.facts().values()
        rules = _distinct(location.rules[0] for location in self.locations if location.rules)
        heading = f"missing {_listed(add)}" if add else "no form"
        yield f"  {heading}, for {', '.join(ops)}" + (f" in {', '.join(rules)}" if rules else "")
        if sources:
            more = f", and {len(sources) - _MOST_SOURCES} more" if len(sources) > _MOST_SOURCES else ""
            yield f"    needed by {', '.join(sources[:_MOST_SOURCES])}{more}"
        if reason := self.gaps[0].reason:
            yield f"    {reason}"
        if add:
            choice = "one of " if len(alternatives) > 1 else ""
            yield f"    add {_listed(add)}" + (f", or {choice}{', '.join(alternatives)}" if alternatives else "")
        whole_as = _distinct(gap.whole_as for gap in self.gaps)
        if whole_as and whole_as != add:
            which = "these nodes" if all(gap.whole_as for gap in self.gaps) else "some of these nodes"
            yield f"    or add {_listed(whole_as)}, to keep {which} whole"
        yield from (f"    {hint}" for hint in _distinct(gap.hint for gap in self.gaps))


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
