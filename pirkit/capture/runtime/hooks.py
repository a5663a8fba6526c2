"""The names that converted code uses."""

from __future__ import annotations

import contextlib
import importlib
import sys
import traceback
from builtins import slice
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.errors import TraceError
from pirkit.capture.breaks import GraphBreakError, UnsetVariableError
from pirkit.capture.runtime.access import (
    STABLE_PACKAGES,
    Attributes,
    Items,
    Variables,
    attribute,
    each_unpacked,
    inspected,
    iterate,
    load,
    load_global,
    rely_on_global,
    spread,
    unpacked,
)
from pirkit.capture.runtime.calls import call, call_privately, call_to_loop, followed, made
from pirkit.capture.runtime.frame import Frame
from pirkit.capture.runtime.operators import (
    Decided,
    both,
    choose,
    compare,
    decide,
    either,
    negate,
    operate,
    predicate,
    update,
)
from pirkit.capture.runtime.session import Abandon, Signal, active

__all__ = [
    "Attributes", "Decided", "Frame", "Items", "Variables", "attempt", "attribute", "both", "call", "call_privately",
    "call_to_loop", "choose", "compare", "decide", "each_unpacked", "either", "entering", "followed", "handling",
    "importing", "inspected", "iterate", "load", "load_global", "made", "made_cells", "matching", "negate", "operate",
    "predicate", "slice", "spread", "unfollowed", "unpacked", "update", "updater",
]  # fmt: skip


def made_cells(variables: Any) -> None:
    """Note the function's own variables, which the functions inside it may write."""
    for cell in variables.__closure__ or ():
        made(cell)


def updater(name: str, container: Any, key: Any) -> Callable[[Any], None]:
    """The first half of `container[key] op= value`, which reads the place before the value is computed."""
    old = container[key]
    return lambda value: container.__setitem__(key, update(name, old, value))


def unfollowed(what: str, value: Any = None) -> Any:
    if capture := active():
        capture.effect(what)
    return value


def importing(module: str, *names: str) -> None:
    if module.partition(".")[0] not in STABLE_PACKAGES:
        unfollowed(f"importing from {module}")
        return
    for name in names:
        with contextlib.suppress(AttributeError):  # the import will tell whether it is a submodule or missing
            attribute(importlib.import_module(module), name)


def matching(read: Callable[[], Any]) -> None:
    """Read a name that a pattern has, where no hook can stand. The `match` may never reach it."""
    with contextlib.suppress(NameError, AttributeError):
        inspected(read(), "a pattern")


def entering(manager: Any) -> Any:
    if not isinstance(manager, np.errstate | contextlib.nullcontext):
        unfollowed(f"entering a {type(manager).__name__}")
    return manager


def attempt() -> contextlib.AbstractContextManager[None]:
    capture = active()
    return capture.attempt() if capture else contextlib.nullcontext()


def handling() -> None:
    """The start of a handler, which must not get what Python would not have raised."""
    error, capture = sys.exception(), active()
    if isinstance(error, Signal | GraphBreakError | UnsetVariableError):
        raise error
    if capture and capture.speculating and isinstance(error, TraceError):
        raise Abandon(f"a handler would catch what only tracing raises ({error.args[0]})")
    if capture and type(error) is NameError and error.name:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        rely_on_global(capture, frame, error.name)
