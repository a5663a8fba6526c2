"""Where new ops go: the stack of open programs, regions and rule bodies."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Protocol

from pir.errors import InvalidProgramError, Location, PirError, TraceError
from pir.ir import Block, Insertions, Operation, Value
from pir.primitive import PRIMITIVE_TABLE

_OWN_PACKAGES = ("pir", "prim_rules", "passes", "pirkit", "contextlib")


class RandomSource(Protocol):
    """What gives the random ops of a scope their key, and each its own site."""

    def key(self) -> Value: ...

    def next_site(self) -> int: ...


@dataclass(frozen=True)
class Scope:
    block: Block
    visible: frozenset[Block]
    """The blocks whose values may be used."""
    random: RandomSource | None = None
    before: Operation | None = None
    location: Location | None = None
    """Given to every new op; None stands for the user's line."""
    first_serial: int = 0
    """In a region: Tensors with a lower serial number live outside it."""
    outer_writes: dict[Any, Any] = field(default_factory=dict)
    """In a region: the outer Tensors written in it, and what they held before."""
    is_sketch: bool = False
    """The types are made up, so a composite that refuses them is added all the same, without a body."""


_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("pir_scopes", default=())
rule_depth: ContextVar[int] = ContextVar("pir_rule_depth", default=0)
"""How many rules are being traced, one inside the other."""


def open_scope() -> Scope | None:
    scopes = _scopes.get()
    return scopes[-1] if scopes else None


def current_scope() -> Scope:
    scopes = _scopes.get()
    if not scopes:
        raise TraceError(
            "no program is open: build ops inside `with pk.Program() as prog:`, reopen it `with prog:`, "
            "or in a pass use `with pk.insert_before(op):`"
        )
    return scopes[-1]


def push(scope: Scope) -> None:
    _scopes.set((*_scopes.get(), scope))


def pop() -> None:
    _scopes.set(_scopes.get()[:-1])


@contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    push(scope)
    try:
        yield scope
    finally:
        pop()


@contextmanager
def insert_before(op: Operation) -> Iterator[None]:
    """Inside this context new ops go just before `op`, and take its location."""
    if not isinstance(op, Operation) or op.block is None:
        raise InvalidProgramError(f"insert_before takes an Operation that is in a block, not {op!r}")
    ancestors = op.block.ancestors()
    # A loop's draws need the loop's own key, which only tracing the loop can add.
    in_loop = any(block.parent and block.parent.name != "cond" for block in ancestors)
    program = op.block.program
    random = program.random if program and not in_loop else None
    with entered(Scope(op.block, frozenset(ancestors), random, op, op.location)):
        yield


@contextmanager
def at_location(location: Location) -> Iterator[None]:
    """Inside this context new ops, and errors, have `location`."""
    with entered(replace(current_scope(), location=location)):
        try:
            yield
        except PirError as error:
            error.at(location)
            raise


@contextmanager
def all_or_nothing() -> Iterator[Insertions]:
    """Erase the ops added inside this context if it raises."""
    scope = current_scope()
    added = Insertions(scope.before or scope.block.terminator)
    try:
        yield added
    except BaseException:
        for op in reversed(added.ops()):
            if any(result.users for result in op.results):
                break
            op.erase()
        raise


def user_location() -> Location:
    """The innermost line on the stack that is not pirkit's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        frame = frame.f_back
    return Location(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "")


def current_location() -> Location:
    scope = open_scope()
    return user_location() if scope is None or scope.location is None else scope.location


def check_visible(value: Value, user: str) -> None:
    if value.block not in current_scope().visible:
        if value.block is None:
            cause = "a pass has removed it from its program"
        else:
            cause = (
                "it belongs to another program, or was made inside a branch or loop that did not return it, "
                "or a rule closes over it instead of taking it as an argument"
            )
        raise TraceError(f"{user} cannot use this {value.type} here: {cause}").at(current_location())


def append(name: str, operands: Sequence[Value], make: Callable[[Location], Operation]) -> Operation:
    """Insert the op that `make` builds, once its operands are known to be in scope."""
    scope = current_scope()
    for operand in operands:
        check_visible(operand, name)
    location = current_location()
    try:
        return scope.block.insert(make(location), scope.before)
    except PirError as error:
        error.at(location)
        raise


def append_primitive(
    name: str, operands: Sequence[Value], attributes: Mapping[str, Any], regions: Sequence[Block] = ()
) -> Operation:
    def make(location: Location) -> Operation:
        types = PRIMITIVE_TABLE[name].result_types([operand.type for operand in operands], attributes, regions)
        return Operation(name, operands, types, attributes, regions, location)

    return append(name, operands, make)
