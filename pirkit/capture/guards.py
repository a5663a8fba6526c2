"""What a trace relied on outside its arguments' types, as checks that are quick to repeat."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pir import Block
from pir.composite import COMPOSITE_TABLE
from pir.dtypes import Array
from pir.ir import RuleBody
from pirkit.capture.runtime.values import ATOMS, Wrapper, children, holds, is_container, is_opaque, parts, same_value
from pirkit.capture.state import ATTRIBUTE_CLOCK, Binding, Parameter, Stateful

_Check = tuple[Callable[[], Any], Any]


class Guards:
    def __init__(self, binding: Binding) -> None:
        self.watched: dict[int, Any] = {}
        """Every object that the trace could reach from outside."""
        self.arrays: list[Array] = []
        self._binding = binding
        self._keys: set[Hashable] = set()
        self._checks: list[_Check] = []
        self._tables: dict[int, _Entries] = {}
        self._objects: list[Any] = []
        self._classes: list[type] = []
        # A model has hundreds of attributes, so these are skipped while no layer has changed.
        self._layer_checks: list[_Check] = []
        self._layers_checked_at = ATTRIBUTE_CLOCK.now
        self._layers: list[Stateful] = []
        self._contents = _Contents([])

    def add(self, key: Hashable, read: Callable[[], Any], owner: Any = None, name: str = "") -> None:
        """Check that `read()` stays what it is, insides included."""
        if key in self._keys:
            return
        self._keys.add(key)
        value = read()
        (self._layer_checks if isinstance(owner, Stateful) else self._checks).append((read, value))
        if isinstance(owner, Stateful):
            self._layers.append(owner)
        self.watch(value, name)

    def add_test(self, test: Callable[[], bool]) -> None:
        self._checks.append((test, True))

    def add_entry(self, table: dict[str, Any], name: str) -> None:
        if id(table) not in self._tables:
            self._tables[id(table)] = _Entries(table)
            self._checks.append((self._tables[id(table)].hold, True))
        self._tables[id(table)].add(name)

    def watch(self, value: Any, name: str) -> None:
        """Check the insides of a container or an array. An object's attributes are checked as they are read."""
        pending = [(name, value)]
        while pending:
            name, value = pending.pop()
            if type(value) in ATOMS or id(value) in self.watched:
                continue
            self.watched[id(value)] = value
            if is_opaque(value) and hasattr(value, "__dict__") and not isinstance(value, FunctionType | ModuleType):
                self._objects.append(value)
                self._classes.append(type(value))
            if isinstance(value, np.ndarray):
                self.arrays.append(value)
                self._checks.append((_array_check(value), True))
            elif is_container(value):
                if not isinstance(value, tuple | frozenset | slice):
                    self._checks.append((functools.partial(_has_items, value, list(children(value))), True))
                items = parts(value) or dict(enumerate(children(value)))
                pending += reversed([(f"{name}.{key}" if name else str(key), x) for key, x in items.items()])
            elif isinstance(value, Stateful):
                self._watch_layer(value, name)
            elif isinstance(value, MethodType | BuiltinMethodType):
                pending.append((name, value.__self__))
            elif isinstance(value, functools.partial):
                pending.append((name, value.keywords))
                pending += [(name, part) for part in (value.func, *value.args, *value.keywords.values())]

    def _watch_layer(self, layer: Stateful, name: str) -> None:
        if not self._binding.has_adopted(layer):
            self._binding.adopt(layer, "" if name == "self" else name)
            self._add_layer_check(lambda: tuple(layer.walk()))
            self._layers += [each for _, each in layer.walk() if isinstance(each, Stateful)]

    def watch_program(self) -> None:
        """Once it is traced: check which of its parameters are frozen, and that none of its rules is overridden."""
        parameters = list(self._binding.parameters.values())
        self._add_layer_check(lambda: tuple(each.trainable for each in parameters))
        self._contents = _Contents(self._layers)
        for name in _rule_names(self._binding.program.entry, set()):
            self.add_entry(COMPOSITE_TABLE, name)

    def _add_layer_check(self, read: Callable[[], Any]) -> None:
        self._layer_checks.append((read, read()))

    def hold(self) -> bool:
        now = ATTRIBUTE_CLOCK.now
        if now != self._layers_checked_at or (self._layers and not self._contents.hold()):
            contents = _Contents(self._layers)
            if not _pass(self._layer_checks):
                return False
            self._layers_checked_at, self._contents = now, contents
        if self._objects and list(map(type, self._objects)) != self._classes:
            return False
        return _pass(self._checks)


class _Contents:
    """What layers hold, which can change with no assignment: through `__dict__`, or in a list or dict of sublayers."""

    def __init__(self, layers: list[Stateful]) -> None:
        tables = [vars(layer) for layer in {id(layer): layer for layer in layers}.values()]
        found: dict[int, Any] = {id(table): table for table in tables}
        pending = [item for table in tables for item in table.values()]
        while pending:
            item = pending.pop()
            is_new = isinstance(item, list | tuple | dict) and id(item) not in found
            if is_new and (not item or holds(item, lambda leaf: isinstance(leaf, Stateful | Parameter | Wrapper))):
                found[id(item)] = item
                pending += children(item)
        self._holders = [item.values() if isinstance(item, dict) else item for item in found.values()]
        self._lengths, self._items = list(map(len, self._holders)), list(itertools.chain(*self._holders))

    def hold(self) -> bool:
        same_lengths = list(map(len, self._holders)) == self._lengths
        return same_lengths and all(map(operator.is_, itertools.chain(*self._holders), self._items))


class _Entries:
    """Names in one dict, checked all at once: a trace uses dozens of built-ins and rules, and they hardly change."""

    def __init__(self, table: dict[str, Any]) -> None:
        self._table, self._names = table, table.keys()
        self._absent: set[str] = set()
        self._present: set[str] = set()
        self._look_up: Callable[[dict[str, Any]], Any] | None = None
        self._expected: Any = None

    def add(self, name: str) -> None:
        if name not in self._table:
            self._absent.add(name)
        elif name not in self._present:
            self._present.add(name)
            self._look_up = operator.itemgetter(*self._present)
            self._expected = self._look_up(self._table)

    def hold(self) -> bool:
        if self._absent and not self._names.isdisjoint(self._absent):
            return False
        try:
            found = self._look_up and self._look_up(self._table)
            return found is self._expected or (type(found) is tuple and found == self._expected)
        except Exception:  # a name is gone, or now holds something like an array, whose == gives no bool
            return False


def _pass(checks: list[_Check]) -> bool:
    for read, expected in checks:  # noqa: SIM110  (a generator would slow every call)
        if (value := read()) is not expected and not same_value(value, expected):
            return False
    return True


def _rule_names(block: Block, seen: set[RuleBody]) -> Iterator[str]:
    for op in block.walk():
        if op.body and op.body not in seen:
            seen.add(op.body)
            yield op.name
            yield from _rule_names(op.body.block, seen)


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
