"""Programs whose form depends on the feed: on which sizes broadcast or change a rank, and on fed weights.

Each case that a call meets is compiled by itself, so the usual one pays nothing for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from pir import Operation, Program, Tensor, dims, insert_before, scope
from pir.dims import Dim, Sizes, SymDim
from pir.dtypes import Array
from pir.errors import PirError, ShapeError
from pir.forks import ForkSafe
from pir.ops import broadcast_to, with_shape
from pir.ops.operands import may_equal, simplest
from pir.primitive import requirements
from pir.program import copy_program, with_weights_fed
from pir.variants import assumed_margins, sizes_that_break
from pirkit.backend.budget import BudgetedExecutable
from pirkit.backend.pickling import Recompilable
from pirkit.backend.runtime.inputs import Inputs

_Pair = tuple[Dim, Dim]
"""A size, and the one that it broadcasts to."""

_MOST_VARIANTS = 64


class Compiled(Protocol):
    threads: int
    compile_again: Callable[[], Any] | None

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]: ...

    def peak_bytes(self, feed: Mapping[str, Any]) -> int: ...

    def source(self) -> str: ...


class Case(NamedTuple):
    fed: frozenset[str] = frozenset()
    grown: frozenset[_Pair] = frozenset()
    """The sizes that are 1 and grow. Every other equals its partner."""
    among: Cases | None = None
    """The cases of the model as it was read again, if these sizes need that."""


class Cases:
    """The cases of one program."""

    def __init__(self, prog: Program) -> None:
        self._prog = prog
        self._inputs = Inputs(prog.inputs)
        pairs = [pair for op in prog.walk() if op.name == "stretch" for pair in _pairs(op)]
        pairs += [(member, want) for _, want in pairs for member in dims.broadcast_members(want)]
        self._pairs = {pair for pair in pairs if _follows_from_inputs(pair)}
        self._variants = prog.variants if prog.variants and prog.variants.stand_for(prog) else None
        self._reread: dict[frozenset[tuple[str, int]], _Reread] = {}

    def __bool__(self) -> bool:
        return bool(self._pairs or self._prog.feedable or self._variants)

    def of(self, feed: Mapping[str, Any]) -> Case:
        fed = self._prog.weights_in(feed)
        if not (self._pairs or self._variants):
            return Case(fed)
        _, sizes = self._inputs.bind({name: feed[name] for name in feed if name not in fed} if fed else feed)
        cases = self._holding_at(sizes) if self._variants else self
        size = dims.evaluator(sizes)
        grown = frozenset(pair for pair in cases._pairs if size(pair[0]) == 1 != size(pair[1]))
        return Case(fed, grown, None if cases is self else cases)

    def _holding_at(self, sizes: Sizes) -> Cases:
        """These, or those of the model with as few sizes fixed as make it hold."""
        assert self._variants
        cases, fixed, state = self, dict[str, int](), self._prog.state
        while cases._prog.variants and (more := cases._prog.variants.sizes_to_fix(sizes)):
            fixed |= more
            known = self._reread.get(key := frozenset(fixed.items()))
            if known is None or any(state.has_changed(name, known.version) for name in known.built_in):
                version = state.version
                try:
                    prog = self._variants.program(fixed, state)
                except PirError:
                    if sizes_that_break(assumed_margins(cases._prog.entry), sizes):
                        raise
                    return cases  # what it assumes is in a branch or a loop, which may not run
                known = _Reread(Cases(prog), state.keys() - prog.parameters.keys() - prog.buffers.keys(), version)
                _remember(self._reread, key, known)
            cases = known.cases
        return cases

    def program(self, case: Case) -> Program:
        """A copy that holds for this case alone. Only a stretch that depends on data is left in it."""
        if case.among is not None:
            return case.among.program(case._replace(among=None))
        general = with_weights_fed(self._prog, case.fed)
        copy = copy_program(general, general.state, self._sizes_in(case))
        stretches = ([op for op in each.walk() if op.name == "stretch"] for each in (general, copy))
        try:
            for original, op in zip(*stretches, strict=True):
                if self._pairs.issuperset(_pairs(original)):
                    axes = zip(original.operands[0].shape, original.result.shape, strict=True)
                    _resolve(op, [pair in case.grown for pair in axes])
        except ShapeError:  # the case is impossible, or fails; a run will say where
            return general
        return copy

    def _sizes_in(self, case: Case) -> dict[SymDim, Dim]:
        sizes: dict[SymDim, Dim] = {}
        for size in sorted({want for _, want in self._pairs}, key=lambda want: len(str(want))):
            if full := [member for member in dims.broadcast_members(size) if (member, size) not in case.grown]:
                assert isinstance(size, SymDim)
                sizes[size] = simplest([dims.substitute(member, sizes) for member in full])
        return sizes


class _Reread(NamedTuple):
    cases: Cases
    built_in: set[str]
    """The weights that it does not read from the state, whose `version` it was made at."""
    version: int


class SpecialisingExecutable(Recompilable):
    """An executable that runs, for each feed, the variant of the program for its case."""

    def __init__(self, prog: Program, build: Callable[[Program], Compiled]) -> None:
        self._cases, self._build = Cases(copy_program(prog, prog.state)), build
        self._latest = build(self._cases.program(Case()))
        self._variants = {Case(): self._latest}
        self.threads = self._latest.threads
        self._turns = ForkSafe()

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._variant_for(feed)(feed)

    def peak_bytes(self, feed: Mapping[str, Any]) -> int:
        """The planned peak of a run on `feed`."""
        return self._variant_for(feed).peak_bytes(feed)

    def source(self) -> str:
        """The kernels of the variant that was chosen last."""
        return self._latest.source()

    def _variant_for(self, feed: Mapping[str, Any]) -> Compiled:
        with self._turns.lock:
            case = self._cases.of(feed)
            if case not in self._variants:
                _remember(self._variants, case, self._build(self._cases.program(case)))
            if isinstance(self._latest, BudgetedExecutable) and self._latest is not self._variants[case]:
                self._latest.release_memory()  # the variants share the budget
            self._latest = self._variants[case]
            return self._latest


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    table[key] = value
    if len(table) > _MOST_VARIANTS:
        del table[next(iter(table))]


def _pairs(stretch: Operation) -> list[_Pair]:
    return [
        (have, want) for have, want in zip(stretch.operands[0].shape, stretch.result.shape, strict=True) if have != want
    ]


def _follows_from_inputs(pair: _Pair) -> bool:
    return may_equal(*pair) and not any(dims.is_fresh(symbol) for size in pair for symbol in dims.symbols(size))


def _resolve(stretch: Operation, grows: list[bool]) -> None:
    shape = stretch.result.shape
    with insert_before(stretch):
        for requirement in requirements(stretch):
            scope.append_primitive("require", [], requirement.attributes)
        given = [1 if is_one else size for is_one, size in zip(grows, shape, strict=True)]
        stretch.replace_with(
            broadcast_to(with_shape(Tensor(stretch.operands[0]), given, "to broadcast, an operand"), shape)
        )
