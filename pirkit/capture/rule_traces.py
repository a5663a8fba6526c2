"""One call of a rule as a program, for a caller that keeps it: with the sizes that it serves, and what it has read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pir import PirError, Program
from pir.composite import RuleCall, Trace
from pir.dims import Dim, SizeFormula, SymbolicSizeError, SymDim
from pirkit.capture.guards import Guards
from pirkit.capture.named_reads import guard_named_reads
from pirkit.capture.rules import followed_guards, still_gives
from pirkit.capture.runtime import hooks
from pirkit.capture.runtime.session import Capture, Signal, symbols_of
from pirkit.capture.sizes import Sizes


class GuardedTrace(NamedTuple):
    program: Program
    result: Any
    sizes: Sizes
    guards: Guards


class _Inspected(Signal):
    """The rule has looked at these sizes."""

    def __init__(self, symbols: frozenset[SymDim]) -> None:
        self.symbols = symbols


class _Tracer(Capture):
    def __init__(self, sizes: Sizes, needs_symbols: bool) -> None:
        super().__init__(Program(), hooks)
        self.guards = Guards(self.binding)
        self._sizes, self._needs_symbols, self._in_rule = sizes, needs_symbols, False

    def run_rule(self, call: RuleCall) -> Trace:
        if self._in_rule:  # the guards of the outermost rule cover those that it calls
            return call.trace()
        self._in_rule = True
        try:
            trace = call.trace()
        finally:
            self._in_rule = False
        found = followed_guards(self, self.guards, call, trace)
        if found is None and self._sizes.inferred and not self._needs_symbols:
            raise _Inspected(frozenset(self._sizes.inferred))  # it may have compared one unnoticed
        for add_guard in found or ():
            add_guard()
        if found is None and not guard_named_reads(self.guards, call):
            self.guards.add_test(functools.partial(still_gives, call, trace))
        return trace

    def can_fix(self, size: Dim | SizeFormula) -> bool:
        return symbols_of(size) <= self._sizes.inferred.keys()

    def size(self, size: SymDim, wanted_by: str) -> int:
        if self.can_fix(size):
            raise _Inspected(size.symbols)
        return super().size(size, wanted_by)


def guarded_trace(build: Callable[[Program], Any], sizes: Sizes, needs_symbols: bool) -> GuardedTrace:
    """`build` declares inputs of `sizes.shapes` and calls the rule. Sizes are fixed until it succeeds.

    With `needs_symbols`, a rule whose Python cannot be followed is trusted to hold for symbolic sizes.
    """
    while True:
        tracer = _Tracer(sizes, needs_symbols)
        try:
            with tracer.program, tracer.running():
                result = build(tracer.program)
        except _Inspected as inspected:
            sizes.fix(inspected.symbols)
        except PirError as error:
            is_fixed = isinstance(error, SymbolicSizeError) and sizes.fix(symbols_of(error.dim))
            if not is_fixed and not sizes.fix_more(keep_specs=True):
                raise
        else:
            if not sizes.learn_from(tracer.program):
                tracer.guards.watch_program()
                return GuardedTrace(tracer.program, result, sizes, tracer.guards)
