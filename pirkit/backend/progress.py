"""Telling a caller how far the compilation of kernels has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Callback = Callable[[int, int], None]

listener: ContextVar[Callback | None] = ContextVar("pirkit_progress", default=None)


@contextmanager
def reporting(callback: Callback) -> Iterator[None]:
    """Inside this context, `callback(done, total)` counts the kernels that the cache lacks."""
    token = listener.set(callback)
    try:
        yield
    finally:
        listener.reset(token)
