"""What a target lacks for a program, and the error that says so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from passes.legalize.search import IllegalOp, Legalizer
from passes.legalize.target import Refusal, Target
from passes.legalize.ways import Ways
from pir import Operation
from pir.errors import Location, UnsupportedError
from pir.rewrite import Rewrite
from prim_rules.rewrites.registry import Lowering

_MOST_SOURCES = 8
_MOST_ALTERNATIVES = 12
_MOST_ADDED = 12


class Unsupported(NamedTuple):
    """An op that no way could legalise."""

    op: Operation
    illegal: IllegalOp
    around: Sequence[Refusal]
    """Why the target refused the composites that it is part of, outermost first."""


class _Remedy(NamedTuple):
    add: tuple[str, ...] = ()
    """The ops that together would do."""
    alternatives: tuple[str, ...] = ()
    """Ops, each of which would do alone."""
    limit: str = ""
    hints: tuple[str, ...] = ()


class TargetError(UnsupportedError):
    """The model cannot be written in the target's ops."""

    def __init__(self, message: str, missing: Sequence[dict[str, list[str]]] = (), add: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)
        """For each missing op: its name, the source nodes that need it, what to add, and the limit that it broke."""
        self.add = list(add)
        """Ops that together close every gap that ops can, none of them needless."""


def bound_of(way: Rewrite) -> str:
    return way.bound if isinstance(way, Lowering) else f"absolute error at most {way.error_bound:g}"


def reason_of(illegal: IllegalOp) -> str:
    """In one line, for the report of what fell back."""
    refusal = illegal.own or illegal.refusal
    return "no rewrite applies" if refusal is None else refusal.limit or f"the target lacks {refusal.op}"


class Diagnosis:
    """Finds out what would help, by trying richer targets."""

    def __init__(self, legalizer: Legalizer) -> None:
        self._base = legalizer
        self._richer: dict[tuple[frozenset[str], bool], Legalizer] = {}

    def error(self, gaps: Sequence[Unsupported]) -> TargetError:
        remedies: dict[object, _Remedy] = {}
        groups: dict[tuple[tuple[str, ...], str], _Group] = {}
        needs: dict[IllegalOp, tuple[Operation, tuple[str, ...]]] = {}
        for gap in gaps:
            op = gap.op
            kind = op.name, gap.illegal.own, tuple((x.dtype, bool(x.type.symbols)) for x in op.operands)
            if kind not in remedies or (gap.illegal not in needs and not self._closes(op, remedies[kind].add)):
                remedies[kind] = self._remedy(gap)
            remedy = remedies[kind]
            needs.setdefault(gap.illegal, (op, remedy.add))
            limit = remedy.limit or next((refusal.limit for refusal in gap.around if refusal.limit), "")
            groups.setdefault((remedy.add, limit), _Group(self._base.target, limit, [], [])).note(gap, remedy)
        add = self._enough([each for each in needs.values() if each[1]])
        lines = ["the model cannot be written in the target's ops, so nothing was written"]
        lines += [line for group in groups.values() for line in group.lines()]
        lines += [f"add to the target: {', '.join(add)}"] if add else []
        return TargetError("\n".join(lines), [group.facts() for group in groups.values()], add)

    def _legalizer(self, added: Iterable[str], approximate: bool = False) -> Legalizer:
        key, base = (frozenset(added), approximate), self._base
        if key not in self._richer:
            ways = Ways(base.ways.own, True) if approximate else base.ways
            self._richer[key] = Legalizer(base.progress, base.target.with_ops(key[0]), ways)
        return self._richer[key]

    def _attempt(self, op: Operation, legalizer: Legalizer) -> tuple[IllegalOp | None, list[str]]:
        """What is still wrong, and the approximations that it took. The program stays as it is."""
        progress = legalizer.progress
        savepoint, before = progress.edits.savepoint(), len(progress.approximated)
        del progress.target_of[op]
        try:
            is_used = not any(legalizer.target.broken_limit(result.type) for result in op.results)
            illegal = legalizer.attempt(op, is_used)
            used = [f"{each.op} by {each.way.name}, {bound_of(each.way)}" for each in progress.approximated[before:]]
            return illegal, _distinct(used)
        finally:
            progress.edits.roll_back(savepoint)
            progress.target_of[op] = None

    def _closes(self, op: Operation, added: Sequence[str]) -> bool:
        return bool(added) and self._attempt(op, self._legalizer(added))[0] is None

    def _remedy(self, gap: Unsupported) -> _Remedy:
        op, plain = gap.op, self._legalizer(())
        plain.forget_failures()
        illegal, _ = self._attempt(op, plain)
        candidates, add = list(plain.asked_for), list[str]()
        while illegal and (lack := illegal.refusal) and not lack.limit and lack.op not in add[:_MOST_ADDED]:
            add.append(lack.op)
            illegal, _ = self._attempt(op, self._legalizer(add))
        own = gap.illegal.own
        limit = own.limit if own else ""
        hints = []
        if not self._base.ways.allow_approximate:
            still, offers = self._attempt(op, self._legalizer((), approximate=True))
            if offers and not still:
                hints.append(f"or pass allow_approximate=True or --allow-approximate, for {'; '.join(offers)}")
        if illegal:
            last = illegal.own if illegal.own and illegal.own.limit else illegal.refusal
            limit = limit or (last and last.limit) or f"no rewrite of {op.name} fits these operands"
            return _Remedy(limit=limit, hints=(*hints, self._base.target.hint(op, ())))
        for name in add[::-1]:
            if self._closes(op, rest := [other for other in add if other != name]):
                add = rest
        others = [name for name in candidates[:_MOST_ALTERNATIVES] if [name] != add and self._closes(op, [name])]
        return _Remedy(tuple(add), tuple(others), limit, (*hints, self._base.target.hint(op, add)))

    def _enough(self, needs: Sequence[tuple[Operation, tuple[str, ...]]]) -> list[str]:
        """The ops to add, without those that the others make needless, as Cos does Sin."""
        needed = sorted({name for _, add in needs for name in add})
        for name in needed[::-1]:
            rest = [other for other in needed if other != name]
            if all(self._closes(op, rest) for op, add in needs if not set(add) <= set(rest)):
                needed = rest
        return needed


class _Group(NamedTuple):
    """Gaps with one remedy."""

    target: Target
    limit: str
    gaps: list[Unsupported]
    remedies: list[_Remedy]

    def note(self, gap: Unsupported, remedy: _Remedy) -> None:
        self.gaps.append(gap)
        self.remedies.append(remedy)

    def facts(self) -> dict[str, list[str]]:
        first = self.remedies[0]
        return {
            "ops": _distinct(self.target.name_of(gap.op) for gap in self.gaps),
            "add": list(first.add),
            "alternatives": [op for op in first.alternatives if all(op in each.alternatives for each in self.remedies)],
            "sources": _distinct(gap.op.location.source for gap in self.gaps),
            "limits": _distinct([self.limit]),
        }

    def lines(self) -> Iterator[str]:
        ops, add, alternatives, sources, limits = self.facts().values()
        locations: list[Location] = [gap.op.location for gap in self.gaps]
        rules = _distinct(location.rules[0] for location in locations if location.rules)
        heading = "past a limit" if limits or not add else f"missing {_listed(add)}"
        yield f"  {heading}, for {', '.join(ops)}" + (f" in {', '.join(rules)}" if rules else "")
        if sources:
            more = f", and {len(sources) - _MOST_SOURCES} more" if len(sources) > _MOST_SOURCES else ""
            yield f"    needed by {', '.join(sources[:_MOST_SOURCES])}{more}"
        yield from (f"    {limit}" for limit in limits)
        if add:
            choice = "one of " if len(alternatives) > 1 else ""
            yield f"    add {_listed(add)}" + (f", or {choice}{', '.join(alternatives)}" if alternatives else "")
        wholes = [next((each.op for each in gap.around if not each.limit), "") for gap in self.gaps]
        if _distinct(wholes) not in ([], add):
            which = "these nodes" if all(wholes) else "some of these nodes"
            yield f"    or add {_listed(_distinct(wholes))}, to keep {which} whole"
        yield from (f"    {hint}" for hint in _distinct(hint for remedy in self.remedies for hint in remedy.hints))


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
