"""How a built-in rewrite is registered, and what it may ask about the op that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from inspect import BoundArguments
from typing import Any, Literal, Protocol, TypeVar

from pir import Operation, Tensor, Value, dtypes, scope
from pir.composite import COMPOSITE_TABLE
from pir.dtypes import Array, DType
from pir.rewrite import Custom, Match, Rewrite, uniform_value
from pir.rewrite.folding import constant_value
from pir.rule_arguments import call_arguments
from pir.types import TensorType

_Function = TypeVar("_Function", bound=Callable[..., Any])

Role = Literal["identity", "widening", "shape", "dtype"]
"""The last two give the same op in another shape or dtype, and are tried only where a limit refuses that op."""


class Destination(Protocol):
    """What a rewrite may know of the target."""

    keeps_requirements: bool

    def stored(self, dtype: DType) -> DType: ...


destination: ContextVar[Destination | None] = ContextVar("pirkit_rewrite_destination", default=None)
contents: ContextVar[Callable[[Value], Array | None]] = ContextVar("pirkit_rewrite_contents", default=constant_value)
"""Gives the numbers of a value that is fixed. For a target that may fold weights, those are fixed too."""


class Lowering(Rewrite):
    """A Rewrite of every op of one name, with what the search needs to know of it."""

    def __init__(
        self,
        op_name: str,
        function: Callable[..., Any],
        role: Role = "identity",
        *,
        needs: Sequence[str] = (),
        last_resort: bool = False,
        label: str = "",
        bound: str = "",
        takes_narrow: bool = True,
    ) -> None:
        super().__init__(function, [Custom([op_name], _call_of if takes_narrow else _call_unless_narrow)])
        self.op_name, self.role = op_name, role
        self.needs = frozenset(needs)
        """Composites that it builds, and that it makes sense to build only for a target that has them."""
        self.last_resort = last_resort
        """Whether any other way is better, whatever that costs."""
        self.name, self.bound = label or self.name, bound
        """For an approximation, how far off it may be."""
        if bound:
            self.exactness = "approximate"


def _call_of(op: Operation) -> tuple[Match]:
    tensors = [Tensor(operand) for operand in op.operands]
    covered = (op,) if (target := destination.get()) is None or target.keeps_requirements else ()
    if op.body is None or op.name not in COMPOSITE_TABLE:
        return (Match(op.results, op, tensors, op.attributes, covered),)
    call = BoundArguments(COMPOSITE_TABLE[op.name].signature, call_arguments(op, tensors))
    return (Match(op.results, op, call.args, call.kwargs, covered),)


def _call_unless_narrow(op: Operation) -> tuple[Match, ...]:
    return () if any(x.dtype in dtypes.NARROW for x in (*op.operands, *op.results)) else _call_of(op)


BUILT_IN: dict[str, list[Lowering]] = {}


def rewrite(*names: str, label: str, role: Role = "identity", **details: Any) -> Callable[[_Function], _Function]:
    """Register an identity of real numbers that keeps finite results finite, and NaN and inf in place.

    The function is called as a composite's rule is, or with a primitive's operands and attributes. None declines.
    `label` says what the op is written as, in reports and in the reference. Since it may compute, it sees a
    narrow dtype only if it `takes_narrow`, as those that change just a shape or widen do.
    """
    details.setdefault("takes_narrow", role in ("shape", "widening"))

    def register(function: _Function) -> _Function:
        for name in names:
            BUILT_IN.setdefault(name, []).append(Lowering(name, function, role, label=label, **details))
        return function

    return register


def adapter(*names: str, role: Role = "shape", **details: Any) -> Callable[[_Function], _Function]:
    return rewrite(*names, role=role, **details)


def approximation(name: str, label: str, bound: str, **details: Any) -> Callable[[_Function], _Function]:
    return rewrite(name, label=label, bound=bound, **details)


def replaced_op() -> Operation:
    op = scope.current_scope().before
    assert op is not None
    return op


def result_type() -> TensorType:
    """The type of the (first) result that the rewrite must give."""
    return replaced_op().results[0].type


def stored(dtype: DType) -> DType:
    """The dtype in which the target will hold a value of `dtype`."""
    target = destination.get()
    return dtype if target is None else target.stored(dtype)


def splat_value(x: Tensor) -> Any:
    """The number that every element of `x` is, or None."""
    scalar = uniform_value(x.value)
    return None if scalar is None else scalar.item()


def fixed_numbers(x: Tensor) -> Array | None:
    """Those of `x` before any broadcast, if they are known beforehand."""
    return contents.get()(before_broadcast(x).value)


def constant_last(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a commutative op, with a splat, if there is one, in second place."""
    return (y, x) if splat_value(y) is None and splat_value(x) is not None else (x, y)


def before_broadcast(x: Tensor) -> Tensor:
    while (op := x.value.op) and op.name == "broadcast":
        x = Tensor(op.operands[0])
    return x
