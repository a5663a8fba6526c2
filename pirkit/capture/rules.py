"""Guards on what a user's rule reads besides its arguments, such as a global or the attribute of a setting.

A rule is not converted, since it must mean under `to_static` what it means elsewhere. So it is traced once more,
converted, only to see what it reads. If that cannot be followed, each call traces it and compares the bodies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pir import PirError, Program
from pir.attributes import nested_items
from pir.composite import RuleCall, Trace
from pir.dims import Dim, SizeFormula, SymDim
from pirkit.capture.guards import Guards
from pirkit.capture.runtime import hooks
from pirkit.capture.runtime.session import Abandon, Capture


def rule_guards(tracer: Capture, guards: Guards, call: RuleCall, trace: Trace) -> list[Callable[[], None]]:
    """What to add to `guards`, so that they fail once `call` would no longer give `trace`.

    A size that the rule inspects counts as inspected by the `tracer`'s own function.
    """
    found = followed_guards(tracer, guards, call, trace)
    return [lambda: guards.add_test(functools.partial(still_gives, call, trace))] if found is None else found


def followed_guards(tracer: Capture, guards: Guards, call: RuleCall, trace: Trace) -> list[Callable[[], None]] | None:
    """`rule_guards`, or None if what the rule reads cannot be followed."""
    reader = _Reader(tracer, guards)
    try:
        with reader.running():
            return reader.found if reader.run_rule(call).is_like(trace) else None
    except (Abandon, PirError):
        return None


def still_gives(call: RuleCall, trace: Trace) -> bool:
    try:
        return call.trace().is_like(trace)
    except PirError:
        return False


class _Reader(Capture):
    speculative = True

    def __init__(self, tracer: Capture, guards: Guards) -> None:
        super().__init__(Program(), hooks)
        self.found: list[Callable[[], None]] = []
        self._tracer, self._guards = tracer, guards

    def run_rule(self, call: RuleCall) -> Trace:
        rule, vjp = call.composite.rule, call.composite.vjp
        # A partial's arguments, and what a method's object or an argument holds, are read with no hook to see it.
        for each in (rule, vjp, *nested_items(call.arguments)):
            self.found.append(functools.partial(self._guards.watch, each, ""))
        converted = replace(call.composite, rule=_converted(rule), vjp=vjp and _converted(vjp))
        return call._replace(composite=converted).trace()

    def relies_on(self, key: Any, read: Callable[[], Any], owner: Any = None, name: str = "") -> None:
        self.found.append(functools.partial(self._guards.add, key, read, owner, name))

    def relies_on_entry(self, table: dict[str, Any], name: str) -> None:
        self.found.append(functools.partial(self._guards.add_entry, table, name))

    def can_fix(self, size: Dim | SizeFormula) -> bool:
        return self._tracer.can_fix(size)

    def size(self, size: SymDim, wanted_by: str) -> int:
        return self._tracer.size(size, wanted_by)

    def without_source(self, name: str, reachable: list[Any]) -> None:
        raise Abandon(f"{name} has no source")


def _converted(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        return hooks.call(function, *args, **kwargs)

    return converted
