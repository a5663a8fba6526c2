"""Graph breaks: the record of one, the report of all, and the errors about them."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from pir.errors import Location, TraceError

OWN_PACKAGES = frozenset({"pir", "prim_rules", "passes", "pirkit"})


class Break(NamedTuple):
    """A place where the function cannot be one graph, and why."""

    file: str
    line: int
    reason: str

    @property
    def location(self) -> Location:
        return Location(f"{self.file}:{self.line}")

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


def here(reason: str) -> Break:
    """A break on the innermost line of the stack that is not pirkit's own."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in {*OWN_PACKAGES, "contextlib"}:
        frame = frame.f_back
    reason = re.sub(r"\$\d+", "?", reason)  # a data-dependent size has a new name at each call
    return Break(os.path.basename(frame.f_code.co_filename), frame.f_lineno, reason)


class Explanation(list[Break]):
    """A function's graph breaks. `effects` has what makes its Python run at every call, though it needs no data."""

    def __init__(self, breaks: Iterable[Break], effects: Iterable[Break]) -> None:
        super().__init__(breaks)
        self.effects = list(effects)

    def __str__(self) -> str:
        if self:
            return "\n".join(map(str, self))
        return "\n".join(["one graph", *(f"{effect}, so Python runs at every call" for effect in self.effects)])


class GraphBreakError(TraceError):
    """The function has to be one graph, and is not."""

    def __init__(self, demand: str, cause: Break) -> None:
        super().__init__(f"{demand}, but there is a graph break on line {cause.line}: {cause.reason}")
        self.at(cause.location)

    def __reduce__(self) -> tuple[type[TraceError], tuple[str]]:
        return TraceError, (str(self),)


class UnsetVariableError(TraceError, UnboundLocalError):
    """A variable is read that only some of the paths to it set."""
