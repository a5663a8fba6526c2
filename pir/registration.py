"""Registering a rule: which name it gets, and what becomes of a rule that had that name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar, overload

from pir.composite import BUILT_IN, COMPOSITE_TABLE, DISPLACED, Composite
from pir.errors import RuleError
from pir.primitive import PRIMITIVE_TABLE
from pir.reserved import RESERVED, composite_name
from pir.tensor import FUNCTIONS

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Origin(NamedTuple):
    """What registered a rule."""

    place: tuple[Any, ...]
    """The module and the function's name."""
    run: CodeType | None
    """The module's or the notebook cell's code. It is compiled anew each time that it runs."""

    @classmethod
    def of(cls, rule: Callable[..., Any]) -> Origin:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        module = frame.f_globals if frame else {}
        return cls((module.get("__name__"), getattr(rule, "__qualname__", None)), frame.f_code if frame else None)

    def repeats(self, earlier: Origin | None) -> bool:
        return earlier is not None and self.place == earlier.place and self.run is not earlier.run


def composites() -> frozenset[str]:
    """The names of the registered composites."""
    return frozenset(COMPOSITE_TABLE)


@overload
def register_composite(name: _Rule) -> _Rule: ...


@overload
def register_composite(
    name: str | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    override: bool = False,
) -> Callable[[_Rule], _Rule]: ...


def register_composite(name: Any = None, *, reference: Any = None, vjp: Any = None, override: bool = False) -> Any:
    """Register a rule, and return the function that emits it as one op.

    The rule runs at each call, and the op keeps the body that it gave then. It cannot write to a parameter or buffer.
    `reference` computes the op from arrays, for `op_check`. `vjp(cotangent, output, *args, **attributes)`
    replaces the gradient that would follow from the rule. `override` replaces a rule, for ops built from now on.
    So does running again the notebook cell that defined it. On arrays, with no program open, the op runs at once.
    """

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        op_name = getattr(rule, "__name__", None) if name is None or callable(name) else name
        if not isinstance(op_name, str) or not op_name or op_name == "<lambda>" or not callable(rule):
            raise RuleError(f"register_composite needs a function and a name, but got {rule!r} and {op_name!r}")
        if not all(function is None or callable(function) for function in (reference, vjp)):
            raise RuleError(f"the reference and the vjp of rule {op_name!r} must be functions")
        if op_name == "yield" or (op_name in PRIMITIVE_TABLE and op_name in RESERVED):
            raise RuleError(f"rule {op_name!r} cannot be registered: that is the name of a primitive")
        op_name = composite_name(op_name)
        new = Composite(op_name, rule, reference, vjp, origin=Origin.of(rule))
        if op_name in COMPOSITE_TABLE:
            _make_room(new, COMPOSITE_TABLE[op_name], override)
        elif new.origin and str(new.origin.place[0]).startswith("prim_rules."):
            BUILT_IN[op_name] = new
        COMPOSITE_TABLE[op_name] = new
        emit_op = new.emitter()
        FUNCTIONS.setdefault(op_name, emit_op)
        return emit_op

    return register(name) if callable(name) else register


def _make_room(new: Composite, old: Composite, override: bool) -> None:
    if override or (new.origin and new.origin.repeats(old.origin)):
        new.displaced = old.displaced
    elif old.is_built_in and old.name not in RESERVED:
        new.displaced = Composite(DISPLACED + old.name, old.rule, old.reference, old.vjp)
    else:
        raise RuleError(f"rule {new.name!r} is already registered; pass override=True to replace it")
    for other in (*COMPOSITE_TABLE.values(), new):
        other.traces.clear()  # they may hold the old rule's body
        if other.displaced:
            other.displaced.traces.clear()
