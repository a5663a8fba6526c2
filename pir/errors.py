"""The errors that pirkit raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NamedTuple, Self


class Location(NamedTuple):
    """Where an op came from: a user's line or a model's node, then the rules that produced it."""

    source: str = ""
    rules: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [f"at {self.source}"] if self.source else []
        if self.rules:
            shown = self.rules if len(self.rules) <= 8 else (*self.rules[:4], "...", *self.rules[-3:])
            parts.append("in rule " + " > ".join(shown))
        return ", ".join(parts)

    def within(self, outer: Location, rule: str) -> Location:
        """This location of a rule's body, seen from the rule's call at `outer`."""
        return Location(outer.source, (*outer.rules, rule, *self.rules))


class PirError(Exception):
    """The base of every error that pirkit raises on purpose."""

    location = Location()
    operands = ""
    """The tensors given to the innermost rule that failed."""

    def at(self, location: Location) -> Self:
        """Say where the error happened, unless that is known already."""
        if not any(self.location):
            self.location = location
        return self

    def __str__(self) -> str:
        message = str(self.args[0]) if self.args else ""
        return "\n  ".join([message, *filter(None, (self.operands, str(self.location)))])


class ArgumentError(PirError, ValueError):
    """An argument has a value that the function does not accept."""


class CallError(ArgumentError, TypeError):
    """The arguments do not fit an op's signature."""


class ShapeError(PirError, ValueError):
    """Shapes do not fit."""


class DTypeError(PirError, TypeError, ValueError):
    """A dtype is unknown, or is not one that the op takes."""


class OutOfRangeError(PirError, IndexError, ValueError):
    """An index or an axis is out of range."""


class IndexKindError(OutOfRangeError, DTypeError):
    """Something that is no index was used as one; NumPy raises IndexError for that."""


class NonFiniteError(PirError, FloatingPointError):
    """An op has made a NaN or an inf, in a run that looks for one."""


class TraceError(PirError, TypeError):
    """Python asked for something that is known only when the program runs, or used a Tensor out of its scope."""


class RuleError(PirError, ValueError):
    """A composite rule cannot be registered, or failed."""


class InvalidProgramError(PirError, ValueError):
    """A program breaks the IR's invariants, or an edit would make it so."""


class FormatError(PirError, ValueError):
    """A file or a text cannot be read."""


class UnsupportedError(PirError, NotImplementedError):
    """The input is valid, but pirkit cannot do this with it."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that suggests the known name nearest to a misspelt one, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
