"""The values that an op's attributes may hold, and how to compare and rewrite them.

An attribute is None, a bool, int, float, str, dim, dtype, read-only array, slice or Ellipsis, or a tuple or
dict of those. A composite may also be given any other object, of which a saved program keeps only the name.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from pir.dims import SymDim


@dataclass(frozen=True)
class Slot:
    """Stands for an operand in the arguments of a composite."""

    index: int


@dataclass(frozen=True)
class Opaque:
    """What is left, in a saved program, of an attribute that is no plain data."""

    name: str


_COMMON_LEAVES = frozenset({int, float, bool, str, type(None), SymDim, Slot, np.ndarray})


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to everything in it but its containers."""
    if type(value) in _COMMON_LEAVES:
        return function(value)
    if isinstance(value, list):
        return [map_nested(function, item) for item in value]
    if isinstance(value, tuple):
        items = [map_nested(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, slice):
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    if isinstance(value, Mapping):
        return {name: map_nested(function, item) for name, item in value.items()}
    return function(value)


def nested_items(value: Any) -> list[Any]:
    """Everything in `value` but its containers."""
    found: list[Any] = []
    map_nested(found.append, value)
    return found


def map_dims(function: Callable[[SymDim], Any], value: Any) -> Any:
    return map_nested(lambda item: function(item) if isinstance(item, SymDim) else item, value)


def frozen(value: Any) -> Any:
    """`value` as it is stored: lists become tuples, NumPy's scalars Python's, and scalar types dtypes."""
    if isinstance(value, tuple | list | range):
        return tuple(map(frozen, value))
    if isinstance(value, slice):
        return slice(frozen(value.start), frozen(value.stop), frozen(value.step))
    if isinstance(value, Mapping):
        return {name: frozen(item) for name, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, type) and issubclass(value, np.number | np.bool_):
        return np.dtype(value)
    return value


def attribute_key(value: Any) -> Hashable:
    """Equal only for attributes that mean the same: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is int or kind is SymDim or value is None:
        return value
    if isinstance(value, tuple | list):
        return kind, *map(attribute_key, value)
    if isinstance(value, Mapping):
        return dict, *((name, attribute_key(item)) for name, item in value.items())
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes() if value.nbytes <= 64 else _digest(np.asarray(value))
    if isinstance(value, slice):
        return kind, *map(attribute_key, (value.start, value.stop, value.step))
    return (kind, value) if is_plain(value) else (kind, id(value))


def _digest(array: np.ndarray[Any, Any]) -> bytes:
    """A part at a time, since the array may be a large weight."""
    digest = hashlib.sha256()
    for part in parts_of(array):
        digest.update(part.tobytes())
    return digest.digest()


def parts_of(array: np.ndarray[Any, Any], size: int = 1 << 18) -> Iterator[np.ndarray[Any, Any]]:
    """Views of at most `size` elements, which hold all of them in row-major order."""
    if array.size <= size:
        yield array
    elif rows := size * len(array) // array.size:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        yield from (part for row in array for part in parts_of(row, size))


def is_plain(value: Any) -> bool:
    """Whether `value`, no container, is data that cannot change."""
    plain = int | float | str | range | type | SymDim | np.dtype | np.generic | Slot | Enum
    return value is None or value is Ellipsis or isinstance(value, plain)
