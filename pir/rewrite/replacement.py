"""Trying Rewrites on an op. The new ops stand unused beside the old ones until an Editor applies them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from pir import dims, habits, scope, trees
from pir.composite import COMPOSITE_TABLE
from pir.errors import PirError, RuleError
from pir.ir import Block, Insertions, Operation, Value
from pir.primitive import PRIMITIVE_TABLE, requirements
from pir.requirement import Requirement
from pir.rewrite.definition import Finder, Match, Rewrite
from pir.tensor import Tensor


class Replacement(NamedTuple):
    rewrite: Rewrite
    old: Sequence[Value]
    new: Sequence[Value]
    ops: Sequence[Operation]
    """What the rewrite built, in order."""
    covered: Sequence[Operation] = ()
    """The ops that it matched."""

    def discard(self) -> None:
        """Leave the program as it was before the attempt."""
        _erase(self.ops)


class RewriteSet:
    """Rewrites in their order of preference, indexed by the ops at which they can apply. It serves one pass."""

    def __init__(self, rewrites: Iterable[Rewrite], accepts: Callable[[Replacement], bool] | None = None) -> None:
        self._accepts = accepts
        self._all = [(each, matcher.roots, matcher) for each in rewrites for matcher in each.matchers]
        self._finders = [matcher.finder() for _, _, matcher in self._all]
        self.reach = max((matcher.reach for _, _, matcher in self._all), default=0)
        self._by_root: dict[str, list[tuple[Rewrite, Finder]]] = {}
        self._visible: dict[Block, frozenset[Block]] = {}

    def first(self, op: Operation) -> Replacement | None:
        for rewrite, find in self._at(op.name):
            for match in find(op):
                if replacement := self._built(rewrite, match):
                    return replacement
        return None

    def each(self, op: Operation) -> Iterator[Replacement]:
        """Every way to replace `op`, for a search. Discard one, or roll it back, before taking the next."""
        for rewrite, find in self._at(op.name):
            yield from filter(None, (self._built(rewrite, match) for match in find(op)))

    def _at(self, name: str) -> list[tuple[Rewrite, Finder]]:
        if name not in self._by_root:
            entries = zip(self._all, self._finders, strict=True)
            self._by_root[name] = [(each, find) for (each, roots, _), find in entries if roots is None or name in roots]
        return self._by_root[name]

    def _built(self, rewrite: Rewrite, match: Match) -> Replacement | None:
        before, block = match.before, match.before.block
        assert block is not None
        if block not in self._visible:
            self._visible[block] = frozenset(block.ancestors())
        added = Insertions(before)
        scope.push(scope.Scope(block, self._visible[block], _NO_DRAWS, before, before.location))
        try:
            returned = rewrite.function(*match.args, **match.kwargs)
            if returned is None:
                _erase(added.ops())
                return None
            new = _checked_results(returned, match)
            if match.given is not None:
                _check_order(new, added.ops(), match)
            if match.covered:
                keep_requirements(match.covered, () if match.given is None else needed_ops(added.ops(), new))
            replacement = Replacement(rewrite, match.values, new, added.ops(), match.covered)
            if self._accepts and not self._accepts(replacement):
                replacement.discard()
                return None
            return replacement
        except BaseException as error:
            _erase(added.ops())
            _raise_from_rewrite(error, rewrite, match)
        finally:
            scope.pop()


class _NoDraws:
    def key(self) -> NoReturn:
        raise RuleError("it cannot draw random numbers, since they would be other numbers than the program's")

    next_site = key


_NO_DRAWS = _NoDraws()


def needed_ops(ops: Sequence[Operation], results: Iterable[Value]) -> list[Operation]:
    """Those of `ops`, in their order, that the results are computed by."""
    values, needed = set(results), []
    for op in reversed(ops):
        if not values.isdisjoint(op.results):
            values.update(op.operands)
            needed.append(op)
    return needed[::-1]


def _erase(ops: Sequence[Operation]) -> None:
    for op in reversed(ops):
        op.erase()


def _raise_from_rewrite(error: BaseException, rewrite: Rewrite, match: Match) -> NoReturn:
    name, op = rewrite.name, match.before
    if isinstance(error, PirError):
        error.args = (f"rewrite {name!r}: {error.args[0] if error.args else ''}", *error.args[1:])
        raise error.at(op.location)
    if not isinstance(error, Exception) or isinstance(error, MemoryError):
        raise error
    hint = habits.error_hint(error)
    if isinstance(error, TypeError) and not _takes(rewrite.function, match):
        operands = [f"x{position}" for position in range(len(match.args))]
        names = (
            COMPOSITE_TABLE[op.name].signature.parameters if op.name in COMPOSITE_TABLE else [*operands, *match.kwargs]
        )
        hint = f"; it must take the operands and attributes of {op.name}, ({', '.join(names)})"
    raise RuleError(f"rewrite {name!r} raised {type(error).__name__}: {error}{hint}").at(op.location) from error


def _takes(function: Callable[..., Any], match: Match) -> bool:
    try:
        inspect.signature(function).bind(*match.args, **match.kwargs)
    except TypeError:
        return False
    return True


def _checked_results(returned: Any, match: Match) -> list[Value]:
    leaves = [returned] if isinstance(returned, Tensor) else trees.leaves(returned)
    values = [leaf.value if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    wanted = [value.type for value in match.values]
    given = [value.type if isinstance(value, Value) else type(value).__name__ for value in values]
    if given != wanted:
        expected, found = (", ".join(map(str, types)) or "nothing" for types in (wanted, given))
        raise RuleError(f"it must give {expected}, the type of what it replaces, but gives {found}")
    for value in values:
        scope.check_visible(value, "its result")
    return values


def _check_order(results: Sequence[Value], ops: Sequence[Operation], match: Match) -> None:
    """A function that closes over a tensor of the program could use it above its definition."""
    used = {*results, *(value for op in ops for value in (*op.operands, *op.captures()))}
    for value in used.difference(match.given or (), *(op.results for op in ops)):
        if value.op and not _precedes(value.op, match.before):
            raise RuleError(f"it uses a {value.type} that the program computes only after what it replaces")


def _precedes(first: Operation, second: Operation) -> bool:
    while second.block is not first.block:
        assert second.block and second.block.parent  # the scope has checked that `first` is in a block around it
        second = second.block.parent
    assert first.block is not None
    while (second := second.previous) is not first.block.terminator:
        if second is first:
            return True
    return False


def keep_requirements(old: Sequence[Operation], new: Sequence[Operation] = ()) -> None:
    """The program must go on refusing the sizes that it refused, so state what the new ops do not."""
    if needed := requirements_of(old):
        stated = requirements_of(new)
        for condition, requirement in needed.items():
            if condition not in stated or requirement.assumed:
                scope.append_primitive("require", [], requirement.attributes)


def requirements_of(ops: Iterable[Operation]) -> dict[Requirement, Requirement]:
    """Each under itself without its message."""
    found: dict[Requirement, Requirement] = {}
    for op in ops:
        if op.body:
            for condition, requirement in requirements_of(op.body.block).items():
                if (dims.symbols(condition.left) | dims.symbols(condition.right)).isdisjoint(op.defines):
                    found.setdefault(condition, requirement)
        elif op.name in PRIMITIVE_TABLE and not op.defines:
            for requirement in requirements(op):
                found.setdefault(requirement._replace(message=""), requirement)
    return found
