"""What a compiled program consists of, and where each part came from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pir import Operation, Program, Value
from pir.program import copy_program
from pirkit.backend.executable import Executable
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.preparation import lowered_copy
from pirkit.backend.runtime.runner import Runner
from pirkit.backend.runtime.segment import Segment
from pirkit.backend.specialising import Case, Cases

_LITERALS = ("constant", "dim_value", "iota")
_VIEWS = ("broadcast", "reshape", "transpose")


@dataclass(eq=False)
class Step:
    """A kernel, or an op between kernels: a branch, a loop, or one that NumPy computes."""

    name: str
    work: Kernel | Operation
    primitives: list[Operation]
    """The ops of the lowered program that it computes."""
    sources: list[Operation]
    """The ops of the source program that it does work for."""
    code: str
    """A kernel's generated source."""

    @property
    def results(self) -> list[Value]:
        return self.work.writes if isinstance(self.work, Kernel) else list(self.work.results)


class _Marked(str):
    """A location's source that also knows its op. Passes hand it on to what they make, and errors read as ever."""

    op: Operation


class Lineage:
    """A program at each stage of compiling. Nothing is compiled to machine code until `executable` is called."""

    def __init__(self, prog: Program, threads: int | None = None, feed: Mapping[str, Any] | None = None) -> None:
        """Without a `feed`, it is the usual case: no dynamic size broadcasts."""
        cases = Cases(_marked_copy(prog))
        self.lowered = lowered_copy(cases.program(Case() if feed is None else cases.of(feed)))
        self.source_of = {op: source for op in self.lowered.walk() if (source := _origin(op))}
        """For each op of `lowered`, the op of `prog` that it came from."""
        self.executable = Executable(_marked_copy(self.lowered), threads, plans_anew=True)
        self._places = {op: place for each in (prog, self.lowered) for place, op in enumerate(each.walk())}
        run = list(_work_of(self.executable._runner))
        setup = [work for runner in self.executable._weights.runners.values() for work in _work_of(runner)]
        self._computed = {op for work, _ in run + setup for op in _primitives_of(work)}
        self.steps = [self._step(number, *each) for number, each in enumerate(run)]
        """Those of each run, in order, those of regions included."""
        self.setup = [self._step(number, *each, is_setup=True) for number, each in enumerate(setup)]
        """Those that run only when the weights have changed."""

    def _step(self, number: int, work: Kernel | Operation, code: str, is_setup: bool = False) -> Step:
        kind = "setup" if is_setup else "kernel" if isinstance(work, Kernel) else "host"
        own = _primitives_of(work)
        primitives = self._in_order(own if is_setup else self._with_views(own))
        # Equal literals are shared by the whole program, so the op that first made one has no part in this work.
        telling = [op for op in primitives if not _is_literal(op)] or primitives
        return Step(f"{kind} {number}", work, primitives, self._in_order(map(self.source_of.get, telling)), code)

    def _with_views(self, ops: set[Operation]) -> set[Operation]:
        """A view that no step computes belongs to the steps that read through it."""
        found, pending = set(ops), list(ops)
        while pending:
            for maker in (operand.op for operand in pending.pop().operands):
                if maker and maker.name in _VIEWS and maker not in self._computed and maker not in found:
                    found.add(maker)
                    pending.append(maker)
        return found

    def _in_order(self, ops: Iterable[Operation | None]) -> list[Operation]:
        return sorted({op for op in ops if op}, key=self._places.__getitem__)


def _marked_copy(prog: Program) -> Program:
    copy = copy_program(prog, prog.state)
    for op, twin in zip(prog.walk(), copy.walk(), strict=True):
        source = _Marked(op.location.source)
        source.op = op
        twin.location = op.location._replace(source=source)
    return copy


def _origin(op: Operation) -> Operation | None:
    return op.location.source.op if isinstance(op.location.source, _Marked) else None


def _primitives_of(work: Kernel | Operation) -> set[Operation]:
    return {origin for op in (work.ops if isinstance(work, Kernel) else [work]) if (origin := _origin(op))}


def _is_literal(op: Operation) -> bool:
    while op.name in (*_VIEWS, "cast") and (maker := op.operands[0].op):
        op = maker
    return op.name in _LITERALS


def _work_of(runner: Runner) -> Iterator[tuple[Kernel | Operation, str]]:
    for step, _ in runner.steps:
        if isinstance(step, Segment):
            texts = (generated.text for generated in step.generated)
            yield from ((work, next(texts) if isinstance(work, Kernel) else "") for work in step.work)
        else:
            yield step.op, ""
            for region in step.regions:
                yield from _work_of(region)
