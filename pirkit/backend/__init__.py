"""The CPU backend."""

import functools
from typing import Any

from pir import Program, interpret


__all__ = ["compile"]


def compile(prog: Program, *, threads: int | None = None) -> Any:
    return functools.partial(interpret, prog)
