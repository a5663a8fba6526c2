"""What the user asks of a comparison."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from pir.errors import ArgumentError
from pirkit.check.narrowing import Narrowing


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Mapping[str, Any]] = ()
    """Feeds to use in place of generated ones."""
    shape: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    tolerance: float | None = None
    narrowed: Narrowing = Narrowing.NONE
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Of the source's inputs that declare none."""


def checked_request(inputs: Any, shape: Any, ranges: Any, tolerance: Any) -> Request:
    feeds = [] if inputs is None else [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(feeds, Sequence) or not all(isinstance(feed, Mapping) for feed in feeds):
        raise ArgumentError("inputs must map input names to arrays, or be a list of such mappings")
    if inputs is not None and not feeds:
        raise ArgumentError("inputs is an empty list; leave it out to have inputs generated")
    for name, given in (("shape", shape), ("ranges", ranges)):
        if given is not None and not isinstance(given, Mapping):
            raise ArgumentError(f"{name} must be a mapping from names, but is a {type(given).__name__}")
        if given and feeds:
            raise ArgumentError(f"{name} is for generated inputs, so it cannot be given with inputs")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise ArgumentError(f"tolerance must be a number from 0 up, but is {tolerance!r}")
    bounds = {name: _checked_range(name, pair) for name, pair in (ranges or {}).items()}
    return Request(feeds, shape or {}, bounds, None if tolerance is None else float(tolerance))


def _checked_range(name: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = (bound if isinstance(bound, int) else float(bound) for bound in pair)
        if low <= high and low < math.inf and high > -math.inf and not isinstance(pair, str):
            return low, high
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"the range of {name!r} must be a low and a high number, in that order, but is {pair!r}")
