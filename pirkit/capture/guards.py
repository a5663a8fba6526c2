"""What a trace relied on outside its arguments' types, as checks that are quick to repeat."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from pir.dtypes import Array
from pirkit.capture.runtime.values import ATOMS, MUTABLE_CONTAINERS, children, is_container, parts, same_value
from pirkit.capture.state import ATTRIBUTE_CLOCK, Binding, Stateful

_Check = tuple[Callable[[], Any], Any]


class Guards:
    def __init__(self, binding: Binding) -> None:
        self.watched: dict[int, Any] = {}
        """Every object that the trace could reach from outside."""
        self.arrays: list[Array] = []
        self._binding = binding
        self._keys: set[Hashable] = set()
        self._checks: list[_Check] = []
        # A model has hundreds of attributes, so these are skipped while no layer has had one set.
        self._layer_checks: list[_Check] = []
        self._layers_checked_at = ATTRIBUTE_CLOCK.now

    def add(self, key: Hashable, read: Callable[[], Any], owner: Any = None, name: str = "") -> None:
        """Check that `read()` stays what it is, insides included."""
        if key in self._keys:
            return
        self._keys.add(key)
        try:
            value = read()
        except ValueError:  # an empty cell, which the function cannot have read
            return
        (self._layer_checks if isinstance(owner, Stateful) else self._checks).append((read, value))
        self.watch(value, name)

    def watch(self, value: Any, name: str) -> None:
        """Check the insides of a container or an array. An object's attributes are checked as they are read."""
        pending = [(name, value)]
        while pending:
            name, value = pending.pop()
            if type(value) in ATOMS or id(value) in self.watched:
                continue
            self.watched[id(value)] = value
            if isinstance(value, np.ndarray):
                self.arrays.append(value)
                self._checks.append((_array_check(value), True))
            elif is_container(value):
                if type(value) in MUTABLE_CONTAINERS or not isinstance(value, tuple | frozenset | slice):
                    self._checks.append((functools.partial(_has_items, value, list(children(value))), True))
                items = parts(value) or dict(enumerate(children(value)))
                pending += reversed([(f"{name}.{key}" if name else str(key), x) for key, x in items.items()])
            elif isinstance(value, Stateful):
                self._watch_layer(value, name)
            elif isinstance(value, MethodType | BuiltinMethodType):
                pending.append((name, value.__self__))
            elif isinstance(value, functools.partial):
                pending += [(name, part) for part in (value.func, *value.args, *value.keywords.values())]

    def _watch_layer(self, layer: Stateful, name: str) -> None:
        if not self._binding.has_adopted(layer):
            self._binding.adopt(layer, "" if name == "self" else name)
            self._layer_checks.append((lambda: tuple(layer.walk()), tuple(layer.walk())))

    def watch_trainability(self) -> None:
        parameters = list(self._binding.parameters.values())
        self._layer_checks.append(
            (lambda: tuple(p.trainable for p in parameters), tuple(p.trainable for p in parameters))
        )

    def hold(self) -> bool:
        now = ATTRIBUTE_CLOCK.now
        if now != self._layers_checked_at:
            if not _pass(self._layer_checks):
                return False
            self._layers_checked_at = now
        return _pass(self._checks)


def _pass(checks: list[_Check]) -> bool:
    try:
        for read, expected in checks:
            if (value := read()) is not expected and not same_value(value, expected):
                return False
    except ValueError:  # a cell has been emptied
        return False
    return True


def _has_items(container: Any, items: list[Any]) -> bool:
    present = list(children(container))
    return len(present) == len(items) and (
        all(map(operator.is_, present, items)) or all(map(same_value, present, items))
    )


def _array_check(array: Array) -> Callable[[], bool]:
    layout, content = (array.shape, array.dtype), array.tobytes()
    if array.flags.c_contiguous and not array.dtype.hasobject:
        memory = array.reshape(-1).view(np.uint8).data  # compared in place, with no copy
        return lambda: (array.shape, array.dtype) == layout and content.startswith(memory)
    return lambda: (array.shape, array.dtype) == layout and array.tobytes() == content
