"""The control flow of one call of a converted function.

On Python's own values each statement does what Python does. On a tensor it is traced into a region; if that
cannot be done, the graph breaks and Python decides after all.
"""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, GeneratorType
from typing import Any, NamedTuple

from pir import Tensor, ops
from pirkit.capture.runtime import regions
from pirkit.capture.runtime.access import iterate, load
from pirkit.capture.runtime.merging import IRRELEVANT, UNBOUND, Outcome
from pirkit.capture.runtime.numbers import Number, as_number
from pirkit.capture.runtime.operators import predicate
from pirkit.capture.runtime.session import Abandon, Capture, active

Body = Callable[..., Any]
Site = tuple[tuple[str, ...], ...]
"""The names that a statement writes; then, for each kind of `Jump`, those of them that are live after it."""

_JUMP, _RESULT = "the jump", "the returned value"
_MAX_UNROLLED = 4
"""A range that a tensor may leave early becomes a loop if more than this is left of it."""
_MAX_GUARDED = 1024
"""The most iterations that are unrolled, each under a test of whether a tensor has ended the loop."""


class Jump(enum.IntEnum):
    NONE = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3
    EXHAUSTED = 4
    """A loop's test has failed."""


class Flow(NamedTuple):
    """The jump that is under way: one of `kinds`. If there are several, `code` is a Number that says which."""

    kinds: frozenset[Jump]
    code: Any

    @staticmethod
    def among(kinds: Any, code: Any = None) -> Flow:
        kinds = frozenset(kinds)
        return Flow(kinds, code if len(kinds) > 1 else int(next(iter(kinds))))

    @property
    def is_undecided(self) -> bool:
        """Whether it takes a tensor to tell if a jump is under way."""
        return Jump.NONE in self.kinds and len(self.kinds) > 1

    def renamed(self, old: Jump, new: Jump) -> Flow:
        if old not in self.kinds:
            return self
        kinds = self.kinds - {old} | {new}
        return Flow.among(kinds, len(kinds) > 1 and Number(ops.where(self.code == int(old), int(new), self.code).value))


_STRAIGHT = Flow.among([Jump.NONE])


class CountedLoop(NamedTuple):
    """`range(start, stop, step)`, whose bounds may be tensors or symbolic sizes."""

    start: Any
    stop: Any
    step: int
    item: Callable[[Any], Any] = lambda position: position


class Private(NamedTuple):
    """An iterator that only its `for` statement can see, and that runs no code."""

    iterator: Any


class Frame:
    def __init__(self, variables: Callable[[], Any]) -> None:
        self._cells = dict(zip(variables.__code__.co_freevars, variables.__closure__ or (), strict=True))
        self._cells[_RESULT] = CellType()
        self._flow = _STRAIGHT

    def result(self) -> Any:
        return load(self._cells[_RESULT].cell_contents)

    def leave_function(self, value: Any) -> None:
        self._cells[_RESULT].cell_contents, self._flow = value, Flow.among([Jump.RETURN])

    def leave_loop(self) -> None:
        self._flow = Flow.among([Jump.BREAK])

    def leave_iteration(self) -> None:
        self._flow = Flow.among([Jump.CONTINUE])

    def resume(self) -> None:
        """An exception cancels the jump that was under way."""
        self._flow = _STRAIGHT

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """A `finally` clause runs whatever jump is under way."""
        pending, self._flow = self._flow, _STRAIGHT
        returning = self._read(_RESULT)
        yield
        self._flow = pending
        self._assign({_RESULT: returning})

    def branch(self, site: Site, test: Any, then: Body, otherwise: Body) -> None:
        if isinstance(test, Tensor):
            try:
                return self._trace_branch(site, then, test, [then, otherwise])
            except Abandon as abandoned:
                failure = abandoned
            test = regions.fall_back(_capture(), then, "a branch", failure, test)
        (then if test else otherwise)()

    def unless_jumped(self, site: Site, body: Body) -> None:
        self._split(site, body, body, lambda: None)

    def while_loop(self, site: Site, else_site: Site | None, test: Body, body: Body, orelse: Body) -> None:
        def iteration() -> None:
            self._iterate(body)
            self._split(site, test, lambda: self._go_on_if(test()), lambda: None)

        self._go_on_if(test())
        while Jump.NONE in self._flow.kinds:
            if not self._flow.is_undecided:
                iteration()
            elif failure := self._trace_loop(site, body, iteration):
                self._decide_flow(body, "a loop", failure)
        self._end_loop(else_site, orelse)

    def for_loop(self, site: Site, else_site: Site | None, iterable: Any, body: Body, orelse: Body) -> None:
        capture = active()
        if capture and isinstance(iterable, Tensor) and iterable.ndim:
            length = iterable.shape[0]
            if not isinstance(length, int) and not capture.can_fix(length):
                iterable = CountedLoop(0, length, 1, iterable.__getitem__)
        if isinstance(iterable, CountedLoop):
            self._counted_loop(site, iterable, body)
        else:
            self._python_loop(site, iterable, body)
        self._flow = self._flow.renamed(Jump.NONE, Jump.EXHAUSTED)
        self._end_loop(else_site, orelse)

    def _counted_loop(self, site: Site, count: CountedLoop, body: Body) -> None:
        if failure := self._trace_counted_loop(site, count, body):
            capture = _capture()
            start, stop = (regions.fall_back(capture, body, "a loop", failure, as_number(x)) for x in count[:2])
            self._python_loop(site, Private(map(count.item, range(start, stop, count.step))), body)

    def _python_loop(self, site: Site, iterable: Any, body: Body) -> None:
        iterator = iterable.iterator if isinstance(iterable, Private) else iter(iterate(iterable))
        # Once a tensor may have ended the loop, taking another item must do nothing that can be noticed.
        is_private = isinstance(iterable, Private) or not (iterator is iterable or isinstance(iterator, GeneratorType))
        is_rolled = isinstance(iterable, range)
        for done, item in enumerate(iterator, 1):
            self._split(site, body, functools.partial(self._iterate, body, item), lambda: None)
            if self._flow.is_undecided and is_rolled and len(rest := iterable[done:]) > _MAX_UNROLLED:
                is_rolled = False
                limit = len(rest) if rest.stop != sys.maxsize else None
                if not self._trace_counted_loop(site, CountedLoop(rest.start, rest.stop, rest.step), body, limit):
                    return
            if self._flow.is_undecided and not is_private:
                self._decide_flow(body, "a loop", Abandon("it may leave an iterator half used"))
            elif self._flow.is_undecided and done >= _MAX_GUARDED:
                self._decide_flow(body, "a loop", Abandon("it is too long to unroll, and Python needs its items"))
            if Jump.NONE not in self._flow.kinds:
                return

    def _trace_counted_loop(
        self, site: Site, count: CountedLoop, body: Body, limit: int | None = None
    ) -> Abandon | None:
        counter, stop = CellType(as_number(count.start)), as_number(count.stop)
        name = f"the counter {id(counter)}"
        self._cells[name] = counter
        site = ((*site[0], name), (*site[1], name), (*site[2], name), *site[3:])

        def advance() -> None:
            self._go_on_if(counter.cell_contents < stop if count.step > 0 else counter.cell_contents > stop)

        def iteration() -> None:
            position = counter.cell_contents
            counter.cell_contents = position + count.step
            self._iterate(body, count.item(position))
            advance()

        before = self._flow
        advance()
        failure = self._trace_loop(site, body, iteration, limit)
        del self._cells[name]
        if failure:
            self._flow = before
        return failure

    def _iterate(self, body: Body, *item: Any) -> None:
        body(*item)
        self._flow = self._flow.renamed(Jump.CONTINUE, Jump.NONE)

    def _go_on_if(self, test: Any) -> None:
        """Apply a loop's test, unless a jump is under way."""
        test = predicate(test)
        flow = self._flow
        if not isinstance(test, Tensor):
            self._flow = flow if test else flow.renamed(Jump.NONE, Jump.EXHAUSTED)
        elif Jump.NONE in flow.kinds:
            fails = ops.logical_and(ops.equal(flow.code, int(Jump.NONE)), ops.logical_not(test))
            code = ops.where(fails, int(Jump.EXHAUSTED), flow.code)
            self._flow = Flow(flow.kinds | {Jump.EXHAUSTED}, Number(code.value))

    def _end_loop(self, else_site: Site | None, orelse: Body) -> None:
        def after_break() -> None:
            self._flow = self._flow.renamed(Jump.BREAK, Jump.NONE)

        self._flow = self._flow.renamed(Jump.EXHAUSTED, Jump.NONE)
        if else_site is None:
            after_break()
        else:
            self._split(else_site, orelse, orelse, after_break)

    def _split(self, site: Site, origin: Body, straight: Body, jumped: Body) -> None:
        """Run `straight` if no jump is under way, else `jumped`."""
        flow = self._flow
        if flow.is_undecided:

            def knowing(known: Flow, arm: Body) -> None:
                self._flow = known
                arm()

            others = Flow.among(flow.kinds - {Jump.NONE}, flow.code)
            arms: list[Body] = [lambda: knowing(_STRAIGHT, straight), lambda: knowing(others, jumped)]
            try:
                return self._trace_branch(site, origin, flow.code == int(Jump.NONE), arms)
            except Abandon as abandoned:
                failure = abandoned
            self._decide_flow(origin, "code after a jump", failure)
        (straight if Jump.NONE in self._flow.kinds else jumped)()

    def _decide_flow(self, origin: Body, construct: str, failure: Abandon) -> None:
        self._flow = Flow.among([Jump(regions.fall_back(_capture(), origin, construct, failure, self._flow.code))])

    def _trace_branch(self, site: Site, origin: Body, test: Tensor, arms: list[Body]) -> None:
        kinds: set[Jump] = set()

        def traced(arm: Body) -> Outcome:
            with self._restoring(site):
                arm()
                kinds.update(self._flow.kinds)
                return self._outcome(site)

        merged = regions.branch(_capture(), origin, test, [functools.partial(traced, arm) for arm in arms])
        self._flow = Flow.among(kinds, merged.pop(_JUMP))
        self._assign(merged)

    def _trace_loop(self, site: Site, origin: Body, iteration: Body, limit: int | None = None) -> Abandon | None:
        """Make the rest of a loop one op. Gives what stood in the way, if anything did."""
        kinds = set(self._flow.kinds)

        def traced(variables: Outcome) -> Outcome:
            with self._restoring(site):
                del variables[_JUMP]
                self._flow = _STRAIGHT
                self._assign(variables)
                iteration()
                kinds.update(self._flow.kinds)
                return self._outcome(site)

        def goes_on(variables: Outcome) -> Any:
            return variables[_JUMP] == int(Jump.NONE)

        try:
            merged = regions.loop(_capture(), origin, self._outcome(site), goes_on, traced, limit)
        except Abandon as failure:
            return failure
        self._flow = Flow.among(kinds - {Jump.NONE}, merged.pop(_JUMP))
        self._assign(merged)
        return None

    def _outcome(self, site: Site) -> Outcome:
        live = {name for kind in self._flow.kinds for name in site[1 + kind]}
        live |= {_RESULT} if Jump.RETURN in self._flow.kinds else set()
        variables = {name: self._read(name) if name in live else IRRELEVANT for name in (*site[0], _RESULT)}
        return variables | {_JUMP: self._flow.code}

    @contextmanager
    def _restoring(self, site: Site) -> Iterator[None]:
        variables, flow = {name: self._read(name) for name in (*site[0], _RESULT)}, self._flow
        try:
            yield
        finally:
            self._flow = flow
            self._assign(variables)

    def _read(self, name: str) -> Any:
        with suppress(ValueError):
            return self._cells[name].cell_contents
        return UNBOUND

    def _assign(self, variables: Outcome) -> None:
        for name, value in variables.items():
            self._cells[name].cell_contents = value
            if value is UNBOUND or value is IRRELEVANT:
                del self._cells[name].cell_contents


def _capture() -> Capture:
    capture = active()
    assert capture is not None  # without one, `predicate` gives no tensor
    return capture
