"""What a benchmark case is."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import bench

OURS = "pirkit"

Call = Callable[[], Any]
"""The work that is measured: from NumPy arrays to NumPy arrays, through the library's public API."""
Setup = Callable[[], Call]
"""Imports a library and builds a Call. It is not measured."""


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    setups: Mapping[str, Setup]
    """By library: OURS and its peers."""
    must_reach: float | None = None
    """The least acceptable ratio of the best peer's figure to ours."""
    measure: Literal["steady time", "first time", "peak memory"] = "steady time"
    """The last two take one call in each new process."""
    primed: bool = False
    """Whether a process that is not measured goes first, to fill the caches on disk."""
    fetch: Callable[[], Any] | None = None
    """Downloads or exports the files that the setups read, in a process of its own."""
    digest: Callable[[Any], Sequence[Any]] = list
    """Turns what a Call returns into the arrays on which all libraries must agree."""
    tolerance: float = 1e-4
    """The largest difference allowed, as a share of an array's largest magnitude."""
    norm: Literal["largest", "root mean square"] = "largest"
    """What stands for "largest" in that."""
    flops: int = 0
    bytes_moved: int = 0
    """With `flops`, the least work that the case needs, which gives its share of the machine's limit."""


def cases_of(module: str) -> dict[str, Case]:
    return {case.name: case for case in getattr(importlib.import_module(module), "CASES", ())}


def all_cases() -> list[tuple[str, Case]]:
    """Every case, with the name of its module."""
    modules = [f"bench.{found.name}" for found in pkgutil.iter_modules(bench.__path__) if found.name != "__main__"]
    return [(module, case) for module in modules for case in cases_of(module).values()]
