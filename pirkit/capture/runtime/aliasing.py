"""Which array a variable names, when that depends on the path taken.

After `if c: y = x * 2` a write to `y` reaches the old `y` only if `c` was false. So each tensor that leaves a
region carries a tag, an int64 that identifies the array, and joins a group with all that it may be. A write to one
member is repeated on each other member where the tags are equal. Without such a write the tags are dead code.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from pir import Tensor, ops, scope
from pir.ops.operands import may_equal
from pir.tensor import root_of, serial_numbers

NO_ARRAY = -(2**62)
"""The tag of a NumPy scalar, which nothing can write to."""

Tag = int | Tensor


@dataclass(eq=False)
class Group:
    """Handles that may be one array. It is a node of a union-find forest."""

    members: dict[int, _Member] = field(default_factory=dict)
    has_view: bool = False
    """Whether a member may be a view of another, which tags cannot express."""
    has_constant: bool = False
    """Whether a member may be a NumPy array, which the program cannot write."""
    parent: Group | None = None

    def find(self) -> Group:
        top = self
        while top.parent:
            top = top.parent
        if top is not self:
            self.parent = top
        return top

    def absorb(self, other: Group) -> None:
        mine, its = self.find(), other.find()
        if mine is not its:
            mine.members |= its.members
            mine.has_view |= its.has_view
            mine.has_constant |= its.has_constant
            its.members, its.parent = {}, mine

    def handles(self) -> list[Tensor]:
        """The members that code in the present scope can still name."""
        visible = scope.current_scope().visible
        found = []
        for member in list(self.find().members.values()):
            handle = member.handle()
            parts = [] if handle is None else [x for x in (handle, member.tag) if isinstance(x, Tensor)]
            if handle is not None and all(part._value.block in visible for part in parts):
                found.append(handle)
        return found


@dataclass(eq=False)
class _Member:
    handle: weakref.ref[Tensor]
    tag: Tag
    group: Group


class Aliases:
    def __init__(self, give_up: Callable[[str], NoReturn]) -> None:
        self.writes = 0
        self._give_up = give_up
        self._members: dict[int, _Member] = {}
        self._first_serial = next(serial_numbers)
        self._declared_tags = itertools.count(NO_ARRAY + 1)
        self._following = True

    def reserve_tags(self, count: int) -> int:
        """The first of `count` new tags, which exceed those of all the tensors that there are."""
        first, *_ = itertools.islice(serial_numbers, count + 1)
        return first - self._first_serial

    def add(self, handle: Tensor, tag: Tag | None = None, group: Group | None = None) -> _Member:
        """Note that a handle, no view, is an array with an identity."""
        key = id(handle)
        if key not in self._members:
            if tag is None:  # inputs and state all have the serial number 0
                tag = handle._serial - self._first_serial if handle._serial else next(self._declared_tags)
            reference = weakref.ref(handle, lambda _: self._members.pop(key).group.find().members.pop(key))
            member = self._members[key] = _Member(reference, tag, group or Group())
            member.group.find().members[key] = member
        return self._members[key]

    def is_scalar(self, handle: Tensor) -> bool:
        """Whether NumPy would give a scalar here, such as the result of a sum, and not a 0-d array."""
        return not (handle.ndim or handle._view or handle._on_write or id(handle) in self._members)

    def has_company(self, handle: Tensor) -> bool:
        return id(handle) in self._members and len(self._members[id(handle)].group.handles()) > 1

    def tag(self, handle: Tensor) -> Tag:
        return NO_ARRAY if handle._view or self.is_scalar(handle) else self.add(handle).tag

    def join(self, handle: Tensor, group: Group) -> None:
        """Note that what `group` holds may be this handle."""
        if not self.is_scalar(handle):
            group.absorb(self.add(root_of(handle)).group)
            group.find().has_view |= handle._view is not None

    @contextmanager
    def following(self, enabled: bool) -> Iterator[None]:
        """Turned off while a region's results are put in place, since they agree with each other already."""
        before, self._following = self._following, enabled
        try:
            yield
        finally:
            self._following = before

    def wrote(self, handle: Tensor) -> None:
        if not self._following:
            return
        self.writes += 1
        member = self._members.get(id(handle))
        if member is None:
            return
        group = member.group.find()
        others = [other for other in group.handles() if other is not handle]
        if group.has_constant or (group.has_view and others):
            shared = "be a NumPy array" if group.has_constant else "overlap another through a view"
            self._give_up(f"a write to a tensor that may {shared}, depending on an earlier branch or loop")
        with self.following(False):
            for other in others:
                self._repeat_write(handle, member.tag, other)

    def _repeat_write(self, written: Tensor, tag: Tag, other: Tensor) -> None:
        other_tag = self._members[id(other)].tag
        fits = other.dtype == written.dtype and other.ndim == written.ndim
        if not fits or not all(map(may_equal, other.shape, written.shape)):
            return
        if isinstance(tag, Tensor) or isinstance(other_tag, Tensor):
            same = ops.equal(tag, other_tag) & ops.not_equal(tag, NO_ARRAY)
            if other.shape == written.shape:
                other._write(ops.where(same, written, other).value)
            else:
                other._write(ops.cond(same, lambda: ops.with_shape(written, other.shape, "an alias"), other.copy).value)
