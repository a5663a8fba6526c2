"""The greedy driver: it applies Rewrites until none applies, in time that is linear in the program."""

from __future__ import annotations

from collections import ChainMap, Counter, deque
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import NamedTuple

from pir.attributes import attribute_key
from pir.errors import RuleError
from pir.ir import Operation, Value
from pir.primitive import PRIMITIVE_TABLE
from pir.primitives.collectives import is_home_mark
from pir.rewrite.definition import Rewrite
from pir.rewrite.editing import Editor, is_unused
from pir.rewrite.replacement import Replacement, RewriteSet

_SPARE_GENERATIONS = 1000

_Available = MutableMapping[Hashable, Operation]


class _Origin(NamedTuple):
    """The rewrites that led to an op, last first."""

    rewrite: Rewrite
    earlier: _Origin | None
    generation: int


class Driver:
    """Visits ops in program order, an op's regions before itself, and what a rewrite builds straight away.

    With `cse`, an op that no rewrite takes is replaced by an equal one above it. With `erase_dead`, what a rewrite
    leaves unused goes at once. With `once`, what a rewrite builds is not visited. `accepts` may turn it down.
    """

    def __init__(
        self,
        rewrites: Iterable[Rewrite],
        editor: Editor | None = None,
        *,
        cse: bool = False,
        erase_dead: bool = False,
        once: bool = False,
        accepts: Callable[[Replacement], bool] | None = None,
    ) -> None:
        self.applied: Counter[Rewrite] = Counter()
        self._rewrites, self._editor = RewriteSet(rewrites, accepts), editor or Editor()
        self._cse, self._erase_dead, self._once = cse, erase_dead, once
        self._reach = 0 if once else self._rewrites.reach
        self._visited: dict[Operation, _Origin | None] = {}
        self._worklist: deque[tuple[Operation, _Origin | None]] = deque()
        # A rewrite may move an op up through all those before it, a generation for each, and still converge.
        self._most_generations = _SPARE_GENERATIONS

    def run(self, ops: Sequence[Operation]) -> None:
        """Rewrite `ops`, which are in one block and in its order, and their regions."""
        self._visit(ops, {} if self._cse else None, None)
        while self._worklist:
            op, origin = self._worklist.popleft()
            self._visit([op], None, origin)  # out of order, so an equal op may be below it

    def _visit(self, ops: Sequence[Operation], available: _Available | None, origin: _Origin | None) -> None:
        pending = [(op, available, origin, bool(op.regions)) for op in reversed(ops)]
        while pending:
            op, available, origin, enters_regions = pending.pop()
            if op.block is None:
                continue
            if enters_regions:
                pending.append((op, available, origin, False))
                for region in reversed(op.regions):
                    inside = None if available is None else _available_inside(op, available)
                    pending += [(inner, inside, origin, bool(inner.regions)) for inner in reversed(region)]
                continue
            self._most_generations += origin is None
            if replacement := self._rewrites.first(op):
                origin = _Origin(replacement.rewrite, origin, origin.generation + 1 if origin else 1)
                self._apply(replacement)
                if origin.generation > self._most_generations:
                    raise _not_converging(origin).at(op.location)
                if not self._once:  # `op` stays if it has other results
                    pending += [(new, available, origin, bool(new.regions)) for new in (op, *reversed(replacement.ops))]
            elif available is not None and (twin := _twin(op, available)):
                for old, new in zip(op.results, twin.results, strict=True):
                    self._editor.replace_uses(old, new)
                self._editor.erase(op)
            elif self._reach:
                self._visited[op] = origin

    def _apply(self, replacement: Replacement) -> None:
        self.applied[replacement.rewrite] += 1
        if not self._reach and not self._erase_dead:
            return self._editor.apply(replacement)
        released = [operand for old in replacement.old if old.op for operand in old.op.operands]
        for old in replacement.old:
            self._revisit(old)
        self._editor.apply(replacement)
        released += [result for op in replacement.ops for result in op.results]
        while released:
            value = released.pop()
            if value.user_count == 1:  # a rewrite may have declined because the value had other users
                self._revisit(value)
            elif self._erase_dead and (op := value.op) and op.block and _is_dead(op):
                released += [*op.operands, *op.captures()]
                self._editor.erase(op)

    def _revisit(self, value: Value) -> None:
        """Visit again the ops whose matches may hold `value`."""
        ops = value.users
        for _ in range(self._reach):
            ops = [op for op in dict.fromkeys(ops) if op in self._visited]
            if not ops:
                return
            self._worklist += [(op, self._visited.pop(op)) for op in ops]
            ops = [user for op in ops for result in op.results for user in result.users]


def _is_dead(op: Operation) -> bool:
    return is_unused(op) and not op.defines and not is_home_mark(op) and not op.prints


def _available_inside(op: Operation, outside: _Available) -> _Available:
    # A backward region sees no outer value, and in a loop that changes a size its symbol means another number.
    closed = op.name == "custom_vjp" or (op.name == "while" and op.defines)
    return {} if closed else ChainMap({}, outside)


def _twin(op: Operation, available: _Available) -> Operation | None:
    """An equal op above this one. If there is none, this one is available from now on."""
    if op.regions or op.name in ("barrier", "foreign") or op.prints:
        # Regions are not worth comparing op by op, a barrier exists to stop sharing, and a foreign op may draw.
        return None
    key: tuple[Hashable, ...]
    key = op.name, op.operands, op.body or (attribute_key(op.attributes) if op.attributes else None)
    if op.body is None and op.name not in PRIMITIVE_TABLE:  # an op of a format may say what it gives by its type alone
        key += tuple(result.type for result in op.results)
    twin = available.setdefault(key, op)
    if twin.block is None:
        twin = available[key] = op
    return None if twin is op else twin


def _not_converging(last: _Origin) -> RuleError:
    names: set[str] = set()
    origin: _Origin | None = last
    while origin and origin.generation > last.generation // 2:  # the first few may only have led into the cycle
        names.add(origin.rewrite.name)
        origin = origin.earlier
    listed = " and ".join(map(repr, sorted(names)))
    subject = f"the rewrites {listed} do not converge" if len(names) > 1 else f"the rewrite {listed} does not converge"
    return RuleError(f"{subject}: what one step built was rewritten by the next, {last.generation} times in a row")
