"""The kinds of Python values, and walks over the containers that nest them."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType, NoneType
from typing import Any

import numpy as np

from pir import Tensor
from pir.dims import SizeFormula, SymDim

ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, type(Ellipsis)})
"""Types whose values never change and hold nothing."""
MUTABLE_CONTAINERS = frozenset({list, dict, OrderedDict, set})
SIZES = (SymDim, SizeFormula)
TRACED = (Tensor, *SIZES)
"""Types that stand for a value that Python does not have."""
MISSING = object()
"""In place of a variable, an attribute or an item that is not there."""
COMPARING_METHODS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")

_VIEWS = frozenset(
    type(getattr(kind(), view)()) for kind in (dict, OrderedDict) for view in ("keys", "values", "items")
)
_CONTAINERS = MUTABLE_CONTAINERS | _VIEWS | {tuple, frozenset, slice}
_BOUND_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)


class Wrapper:
    """A callable that, under capture, is just the function that it wraps."""

    __wrapped__: Callable[..., Any]


def is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_fields"))


def is_data(value: Any) -> bool:
    """Whether the value is a leaf on which Python's operators run no code of the user's."""
    if type(value) in ATOMS or isinstance(value, np.generic | np.dtype | type | enum.Enum):
        return True
    return type(value) is np.ndarray and not value.dtype.hasobject


def is_opaque(value: Any) -> bool:
    return not (is_data(value) or is_container(value) or isinstance(value, TRACED))


def may_run_code(value: Any, method: str) -> bool:
    """Whether this special method must be followed: that of an opaque value, or the user's own on an enum or tuple."""
    if isinstance(value, enum.Enum | tuple) and isinstance(own := getattr(type(value), method, None), FunctionType):
        return own.__module__ != "enum"
    return is_opaque(value)


def overrides(value: Any, methods: Iterable[str]) -> bool:
    """Whether an enum or an opaque value has its own of one of these special methods, whose answer may change."""
    if isinstance(value, enum.Enum):
        return any(may_run_code(value, name) for name in methods)
    if not is_opaque(value) or isinstance(value, _BOUND_METHODS):
        return False
    return any(getattr(type(value), name, None) is not getattr(object, name, None) for name in methods)


def cell_reader(cell: CellType) -> Callable[[], Any]:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    return read


def a_kind(value: Any) -> str:
    """The value's type in a message, such as "a list"."""
    name = "NumPy array" if isinstance(value, np.ndarray) else type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def children(container: Any) -> Iterable[Any]:
    if isinstance(container, slice):
        return container.start, container.stop, container.step
    return [*container, *container.values()] if isinstance(container, dict) else container


def holds(value: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether `wanted` is true of a leaf of `value`."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if not is_container(item):
            if wanted(item):
                return True
        elif id(item) not in seen:
            seen[id(item)] = item
            pending += children(item)
    return False


def holds_traced(value: Any) -> bool:
    return holds(value, lambda leaf: isinstance(leaf, TRACED))


def parts(value: Any) -> dict[Any, Any] | None:
    """The items of a tuple, list, slice or dict by position or key; None for anything else."""
    if type(value) in (dict, OrderedDict):
        return dict(value)
    ordered = is_container(value) and isinstance(value, tuple | list | slice)
    return dict(enumerate(children(value))) if ordered else None


def assembled(kind: type, items: dict[Any, Any]) -> Any:
    """The inverse of `parts`."""
    if issubclass(kind, dict):
        return kind(items)
    return kind(items.values()) if kind in (tuple, list) else kind(*items.values())


def replace_leaves(value: Any, change: Callable[[Any], Any], copies: list[tuple[Any, Any]] | None = None) -> Any:
    """`value` with its leaves changed. Only containers that change are copied; `copies` gains (original, copy)."""
    return _replaced(value, change, [] if copies is None else copies, {})


def _replaced(value: Any, change: Callable[[Any], Any], copies: list[tuple[Any, Any]], done: dict[int, Any]) -> Any:
    if id(value) in done:
        return done[id(value)]
    old = parts(value)
    if old is None:
        return change(value)
    done[id(value)] = value
    new = {key: _replaced(child, change, copies, done) for key, child in old.items()}
    if any(new[key] is not child for key, child in old.items()):
        done[id(value)] = assembled(type(value), new)
        copies.append((value, done[id(value)]))
    return done[id(value)]


def replace_in_place(value: Any, change: Callable[[Any], Any], done: dict[int, tuple[Any, Any]]) -> Any:
    """As `replace_leaves`, but lists and dicts are edited. `done` has (container, what it became) by id."""
    if id(value) in done:
        return done[id(value)][1]
    old = parts(value)
    if old is None:
        return change(value)
    done[id(value)] = value, value
    new = {key: replace_in_place(child, change, done) for key, child in old.items()}
    changed = [key for key, child in old.items() if new[key] is not child]
    if type(value) in MUTABLE_CONTAINERS:
        for key in changed:
            value[key] = new[key]
    elif changed:
        done[id(value)] = value, assembled(type(value), new)
    return done[id(value)][1]


def copy_back(copies: list[tuple[Any, Any]], change: Callable[[Any], Any]) -> dict[int, tuple[Any, Any]]:
    """Undo `replace_leaves`, doing to each original what was done to its copy. Gives `replace_in_place`'s table."""
    done = {id(copy): (copy, original) for original, copy in copies}
    for original, copy in copies:
        if type(original) in MUTABLE_CONTAINERS:
            items = {key: replace_in_place(x, change, done) for key, x in (parts(copy) or {}).items()}
            before = parts(original) or {}
            if list(items) != list(before) or any(items[key] is not before[key] for key in items):
                original.clear()
                original.update(items) if isinstance(original, dict) else original.extend(items.values())
    return done


def same_value(a: Any, b: Any) -> bool:
    """Whether nothing but `is` can tell the two apart: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, float | complex | range | np.generic):
        return repr(a) == repr(b)
    if isinstance(a, Wrapper):
        return same_value(a.__wrapped__, b.__wrapped__)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    return (type(a) in ATOMS or isinstance(a, (*_BOUND_METHODS, np.dtype))) and bool(a == b)
