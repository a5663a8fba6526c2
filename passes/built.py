"""Sharing what a rewrite builds among the ops that need it."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from pir import Tensor, scope


class Built:
    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}

    def once(self, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        """The tensor built for `key` before, unless that was inside a region which has since ended."""
        if key not in self._tensors or self._tensors[key].value.block not in scope.current_scope().visible:
            self._tensors[key] = build()
        return self._tensors[key]
