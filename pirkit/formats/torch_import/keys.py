"""Drawing random numbers from a key that is an ordinary value, so that another graph can repeat the draw."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count

from pir import Value, scope


class KeyedRandom:
    """A random source whose key is asked for at each draw."""

    def __init__(self, key: Callable[[], Value]) -> None:
        self._key, self._sites = key, count()

    def key(self) -> Value:
        return self._key()

    def next_site(self) -> int:
        return next(self._sites)


def drawing_from(source: KeyedRandom) -> AbstractContextManager[scope.Scope]:
    return scope.entered(replace(scope.current_scope(), random=source))
