"""A Rewrite: where it applies, the function that builds the replacement, and how near that is to the original."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from pir.ir import Operation, Value

Exactness = Literal["bitwise", "exact", "approximate"]


class Match(NamedTuple):
    """A place where a Rewrite may apply."""

    values: Sequence[Value]
    """What the function's results replace."""
    before: Operation
    """Where the new ops go."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}
    covered: Sequence[Operation] = ()
    """The ops whose requirements on sizes must outlive them."""
    given: Collection[Value] | None = None
    """The values in the arguments of a user's function, which is checked for using a value before its definition."""


Finder = Callable[[Operation], Iterable[Match]]


class Matcher(Protocol):
    @property
    def roots(self) -> Collection[str] | None:
        """The names of the ops at which a match can end; None for any."""

    @property
    def reach(self) -> int:
        """How many ops above a root an edit can change the outcome. With 0, an op is looked at only once."""

    def finder(self) -> Finder:
        """What gives the matches at an op, best first. It serves one pass, and may remember what it has traced."""


class Rewrite:
    """Another way to compute something. Calling it calls its function."""

    def __init__(
        self,
        function: Callable[..., Any],
        matchers: Sequence[Matcher],
        *,
        bitwise: bool = False,
        error_bound: float | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.matchers = function, tuple(matchers)
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.exactness: Exactness = "approximate" if error_bound else "bitwise" if bitwise else "exact"
        """Its class: `"bitwise"`, `"exact"` or `"approximate"`."""
        self.error_bound = error_bound
        """The largest absolute error of an approximate rewrite, or None."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Rewrite {self.name}, {self.exactness}>"
