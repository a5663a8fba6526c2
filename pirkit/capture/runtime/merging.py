"""Joining the values that a variable has on different paths.

A template is a value with a `Slot` wherever the paths differ; the slots become the results of a region.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from pir import Tensor, dims, dtypes, ops
from pir.tensor import root_of, serial_numbers
from pir.types import TensorType
from pirkit.capture.breaks import Break, here
from pirkit.capture.runtime import numbers
from pirkit.capture.runtime.aliasing import NO_ARRAY, Group
from pirkit.capture.runtime.session import Abandon, Capture, symbols_of
from pirkit.capture.runtime.values import (
    MUTABLE_CONTAINERS,
    SIZES,
    assembled,
    holds,
    is_opaque,
    parts,
    same_value,
)
from pirkit.capture.state import Parameter

UNBOUND = object()
"""In place of the value of a variable that has none."""
IRRELEVANT = object()
"""In place of a value that nothing will read on this path."""

Outcome = dict[str, Any]


class Unusable(NamedTuple):
    """What a variable holds when its values could not be joined. Reading it raises."""

    name: str
    cause: Break
    unset: bool
    """Whether a branch left it without a value, which is the user's mistake and no reason for a graph break."""


@dataclass(frozen=True)
class Slot:
    kind: Literal["number", "scalar", "array"]
    type: TensorType
    """Its sizes are those on one of the paths."""
    group: Group = field(default_factory=Group, compare=False)


@dataclass(eq=False)
class Nest:
    kind: type
    items: dict[Any, Any]
    is_copy: bool = False
    """Whether it stands, on some path, for a list or dict that has another name too."""


class _Conflict(Exception):
    pass


class Merger:
    """The templates of the variables that leave one region. Make it before the region is traced."""

    def __init__(self, capture: Capture, is_loop: bool) -> None:
        self.made: dict[int, Any] = {}
        """The objects that were made inside the region."""
        self.templates: Outcome = {}
        self.first_serial = next(serial_numbers)
        self._capture, self._is_loop = capture, is_loop

    def add(self, outcome: Outcome) -> bool:
        """Take in one more path. Gives whether a template changed."""
        changed = False
        for name, value in outcome.items():
            before = self.templates.get(name, IRRELEVANT)
            self.templates[name] = self._join_variable(name, before, value)
            changed |= self.templates[name] is not before
        return changed

    def slots(self) -> list[Slot]:
        return [slot for template in self.templates.values() for slot, _ in self._pairs(template, IRRELEVANT, set())]

    def flatten(self, outcome: Outcome) -> list[tuple[Slot, Tensor, Any]]:
        """For each slot, the tensor that fills it on this path, and that tensor's tag."""
        seen: set[int] = set()
        pairs = (pair for name, each in self.templates.items() for pair in self._pairs(each, outcome[name], seen))
        return [(slot, *self._filled(slot, value)) for slot, value in pairs]

    def rebuild(self, results: Iterator[Tensor]) -> Outcome:
        """The variables, given a tensor for each slot and, for an array, its tag right after it."""
        return {name: self._rebuilt(template, results) for name, template in self.templates.items()}

    def _join_variable(self, name: str, template: Any, value: Any) -> Any:
        for either in (template, value):
            if isinstance(either, Unusable):
                return either
        try:
            return self._join(template, value)
        except _Conflict as conflict:
            where = "in a loop on a tensor" if self._is_loop else "across a branch on a tensor"
            cause = here(f"{name} {conflict} {where}")
            unset = not self._is_loop and (template is UNBOUND or value is UNBOUND)
            if not unset and not self._capture.optimistic:
                raise Abandon(cause.reason) from None
            return Unusable(name, cause, unset)

    def _join(self, template: Any, value: Any) -> Any:
        value = value.handle if isinstance(value, Parameter) else value
        if value is IRRELEVANT or same_value(template, value):
            return template
        if template is IRRELEVANT:
            return self._lifted(value)
        if template is UNBOUND or value is UNBOUND:
            raise _Conflict("is set on only some paths")
        items = parts(value)
        if items is None:
            joined = _unified(template if isinstance(template, Slot) else self._slot(template), self._slot(value))
            return template if isinstance(template, Slot) and joined == template else joined
        kind, old = (template.kind, template.items) if isinstance(template, Nest) else (type(template), parts(template))
        if kind is not type(value) or old is None or list(old) != list(items):
            raise _Conflict("changes its structure")
        new = {key: self._join(old[key], items[key]) for key in items}
        unchanged = isinstance(template, Nest) and all(new[key] is old[key] for key in new)
        return template if unchanged else Nest(kind, new)

    def _lifted(self, value: Any) -> Any:
        """The template of a value that only one path has: what the region computes becomes a slot."""
        if not holds(value, self._is_inner):
            return value
        items = parts(value)
        if items is None:
            return self._slot(value)
        return Nest(type(value), {key: self._join(IRRELEVANT, item) for key, item in items.items()})

    def _is_inner(self, leaf: Any) -> bool:
        if isinstance(leaf, SIZES):
            return any(map(dims.is_fresh, symbols_of(leaf)))
        if isinstance(leaf, Tensor):
            return leaf._serial >= self.first_serial
        return is_opaque(leaf) and id(leaf) in self.made

    def _slot(self, value: Any) -> Slot:
        if numbers.is_number(value):
            return Slot("number", TensorType(numbers.number_dtype(value), ()))
        if isinstance(value, Tensor):
            return Slot("scalar" if self._capture.aliases.is_scalar(value) else "array", value.type)
        if isinstance(value, np.ndarray | np.generic) and value.dtype in dtypes.STORABLE:
            return Slot("array" if isinstance(value, np.ndarray) else "scalar", TensorType(value.dtype, value.shape))
        held = value.kind if isinstance(value, Nest) else type(value)
        raise _Conflict(f"is a {held.__name__} on one path and something else on another")

    def _pairs(self, template: Any, value: Any, seen: set[int]) -> Iterator[tuple[Slot, Any]]:
        if isinstance(template, Slot):
            yield template, value.handle if isinstance(value, Parameter) else value
        elif isinstance(template, Nest):
            items = {} if value is IRRELEVANT else parts(value) or {}
            if type(value) in MUTABLE_CONTAINERS and (id(value) not in self.made or id(value) in seen):
                self._allow_copy(f"which {type(value).__name__} a variable names depends on a tensor")
                self._capture.freeze(value)
                template.is_copy = True
            seen.add(id(value))
            for key, item in template.items.items():
                yield from self._pairs(item, items.get(key, IRRELEVANT), seen)

    def _allow_copy(self, reason: str) -> None:
        if not self._capture.optimistic:
            raise Abandon(reason)

    def _filled(self, slot: Slot, value: Any) -> tuple[Tensor, Any]:
        dtype, shape = slot.type
        if value is IRRELEVANT:
            return ops.zeros([0 if any(map(dims.is_fresh, dims.symbols(n))) else n for n in shape], dtype), NO_ARRAY
        if isinstance(value, np.ndarray):
            self._allow_copy("a variable is a NumPy array on one path and a tensor on another")
            self._capture.freeze(value)
            slot.group.find().has_constant = True
        if slot.kind != "array" or not isinstance(value, Tensor) or numbers.is_number(value):
            return ops.constant(value, dtype), NO_ARRAY
        aliases, root = self._capture.aliases, root_of(value)
        if value._view and (not self._is_inner(root) or aliases.has_company(root)):
            self._allow_copy("a variable is a view of another tensor on one path")
        aliases.join(value, slot.group)
        return value.copy(), aliases.tag(value)

    def _rebuilt(self, template: Any, results: Iterator[Tensor]) -> Any:
        if isinstance(template, Nest):
            items = {key: self._rebuilt(item, results) for key, item in template.items.items()}
            container = self._capture.made(assembled(template.kind, items))
            if template.is_copy:
                self._capture.freeze(container)
            return container
        if not isinstance(template, Slot):
            return template
        handle = next(results)
        if template.kind == "array":
            self._capture.aliases.add(handle, next(results), template.group)
        return numbers.Number(handle.value) if template.kind == "number" else handle


def _unified(a: Slot, b: Slot) -> Slot:
    if a.kind == b.kind == "number":
        return max(a, b, key=lambda slot: numbers.kind_of(slot.type.dtype))
    if "number" in (a.kind, b.kind):
        number, tensor = (a, b) if a.kind == "number" else (b, a)
        if tensor.type.ndim == 0 and numbers.kind_of(number.type.dtype) <= numbers.kind_of(tensor.type.dtype):
            return tensor
        raise _Conflict(f"is a Python number on one path and {tensor.type} on another")
    if a.type.dtype != b.type.dtype or a.type.ndim != b.type.ndim:
        raise _Conflict(f"is {a.type} on one path and {b.type} on another")
    return a if a.kind == b.kind else replace(a, kind="array")
