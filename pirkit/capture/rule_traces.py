"""One call of a rule as a program, for a caller that keeps it: with the sizes that it serves, and what it has read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pir import PirError, Program
from pir.composite import RuleCall, Trace
from pir.dims import SymbolicSizeError
from pirkit.capture.guards import Guards
from pirkit.capture.named_reads import guard_named_reads
from pirkit.capture.rules import followed_guards, still_gives
from pirkit.capture.runtime.session import symbols_of
from pirkit.capture.sizes import Sizes
from pirkit.capture.tracing import Fix, Tracer


class GuardedTrace(NamedTuple):
    program: Program
    result: Any
    sizes: Sizes
    guards: Guards


class _RuleTracer(Tracer):
    def __init__(self, sizes: Sizes, needs_symbols: bool) -> None:
        super().__init__(sizes, is_kept=True)
        self._needs_symbols = needs_symbols

    def _guard_rule(self, call: RuleCall, trace: Trace) -> None:
        found = followed_guards(self, self.guards, call, trace)
        if found is None and not self._needs_symbols:
            self._fix_all_sizes()  # it may have compared one unnoticed
        for add_guard in found or ():
            add_guard()
        if found is None and not guard_named_reads(self.guards, call):
            self.guards.add_test(functools.partial(still_gives, call, trace))


def guarded_trace(build: Callable[[Program], Any], sizes: Sizes, needs_symbols: bool) -> GuardedTrace:
    """`build` declares inputs of `sizes.shapes` and calls the rule. Sizes are fixed until it succeeds.

    With `needs_symbols`, a rule whose Python cannot be followed is trusted to hold for symbolic sizes.
    """
    while True:
        tracer = _RuleTracer(sizes, needs_symbols)
        try:
            with tracer.program, tracer.running():
                result = build(tracer.program)
        except Fix as inspected:
            sizes.fix(inspected.symbols)
        except PirError as error:
            is_fixed = isinstance(error, SymbolicSizeError) and sizes.fix(symbols_of(error.dim))
            if not is_fixed and not sizes.fix_more(keep_specs=True):
                raise
        else:
            if not sizes.learn_from(tracer.program):
                tracer.guards.watch_program()
                return GuardedTrace(tracer.program, result, sizes, tracer.guards)
