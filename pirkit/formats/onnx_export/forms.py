"""Forms: the ways in which an op can be written for a target, and the language that they are written in.

A form is a rule. It takes the op's operands and attributes, and gives its result, or None where it does not
apply. Besides pirkit's own ops, whose forms are searched in turn, it may call `node` for one ONNX op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from passes.pruning import remove_dead_ops
from passes.rewrites import uniform_value
from pir import Block, Operation, Tensor, scope, trees
from pir.dims import Dim, SymDim
from pir.dtypes import INT64, Array
from pir.errors import Location, PirError, RuleError
from pir.ops import concatenate, constant, full
from pir.types import TensorType
from pirkit.formats.onnx_export.target import Target

_Function = TypeVar("_Function", bound=Callable[..., Any])

NODE = "onnx.node"
SIZE = "onnx.size"
SIZE_TYPE = TensorType(INT64, (1,))

# Jobs that have forms though they are no op of a program. Errors show these names.
EXTENT = "a dynamic size"
SIZE_FORMULA = "arithmetic on dynamic sizes"
COPY = "an output that repeats another value"
NARROWING = "narrowing to 32 bits"
ASSERTION = "the check of an assumption"
GATE = "an output that waits for a check"
FRESH_KEY = "a new random key"
LOOP_ITEM = "a scan's input"
LOOP_STACK = "a scan's output"

Kind = Literal["row", "user", "rewrite"]


@dataclass(frozen=True, eq=False)
class Form:
    function: Callable[..., Any]
    kind: Kind
    """Rows, which are the op's own ONNX node, are tried first; then users' rewrites; then the built-in ones."""
    bound: str | None = None
    """For an approximation, how far off it may be."""
    label: str = ""
    """For reports."""
    whole_as: str = ""
    """For a composite's row, the op type that it stays whole as."""
    widens: bool = False
    """Whether it is the same op in a wider dtype."""


FORMS: dict[str, list[Form]] = {}


def _registering(names: Iterable[str], kind: Kind, **details: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for name in names:
            FORMS.setdefault(name, []).append(Form(function, kind, **details))
        return function

    return register


def row(*names: str) -> Callable[[_Function], _Function]:
    """The op as the ONNX op that is made for it."""
    return _registering(names, "row")


def whole(op_type: str, *names: str) -> Callable[[_Function], _Function]:
    """A composite as one ONNX op, where its arguments fit that op."""
    return _registering(names, "row", whole_as=op_type)


def rewrite(*names: str) -> Callable[[_Function], _Function]:
    """An identity that holds for every input, NaN and inf included. Only rounding may differ."""
    return _registering(names, "rewrite")


def approximation(name: str, label: str, bound: str) -> Callable[[_Function], _Function]:
    return _registering([name], "rewrite", bound=bound, label=label)


def widening(name: str) -> Callable[[_Function], _Function]:
    """The same op in a wider dtype. Where a row fails for its dtype, this goes before the other rewrites."""
    return _registering([name], "rewrite", widens=True)


class _Tracing(NamedTuple):
    results: Sequence[TensorType]
    target: Target


_tracing: ContextVar[_Tracing] = ContextVar("pirkit_form_being_traced")


def wanted() -> TensorType:
    """The type of the (first) result that the form must give."""
    return _tracing.get().results[0]


def wanted_all() -> Sequence[TensorType]:
    return _tracing.get().results


def target() -> Target:
    return _tracing.get().target


def known(x: Tensor) -> Any:
    """The number that every element of `x` is, or None."""
    scalar = uniform_value(x.value)
    return None if scalar is None else scalar.item()


def constant_last(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a commutative op, with one that is `known`, if there is any, in second place."""
    return (y, x) if known(y) is None else (x, y)


def nodes(op_type: str, *inputs: Tensor | None, gives: Sequence[TensorType], **named: Any) -> list[Tensor]:
    """One ONNX node. Each of `named` is an attribute or an input, whichever the opset makes it; None leaves it out."""
    slots: dict[int | str, Tensor] = {i: x for i, x in enumerate(inputs) if x is not None}
    slots |= {name: x for name, x in named.items() if isinstance(x, Tensor)}
    plain = {name: x for name, x in named.items() if x is not None and name not in slots}
    operands = [x.value for x in slots.values()]
    attributes = {"op_type": op_type, "slots": tuple(slots), "plain": plain}
    op = scope.append(op_type, operands, lambda at: Operation(NODE, operands, gives, attributes, (), at))
    return [Tensor(result) for result in op.results]


def node(op_type: str, *inputs: Tensor | None, gives: TensorType | None = None, **named: Any) -> Tensor:
    """`nodes` for one result, by default of the type that the form must give."""
    return nodes(op_type, *inputs, gives=[gives or wanted()], **named)[0]


def size(dim: Dim) -> Tensor:
    """A size as int64[1], the shape in which ONNX's ops take it."""
    if not isinstance(dim, SymDim):
        return constant([dim], INT64)
    return Tensor(scope.append(SIZE, (), lambda at: Operation(SIZE, (), [SIZE_TYPE], {"dim": dim}, (), at)).result)


def sizes(dims: Iterable[Dim]) -> Tensor:
    dims = list(dims)
    return constant(np.array(dims, INT64)) if is_static(dims) else concatenate([size(dim) for dim in dims])


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, SymDim) for dim in dims)


def traced(
    form: Form,
    call: Callable[[Callable[..., Any], list[Tensor]], Any],
    operands: Sequence[TensorType],
    uniform: Sequence[Array | None],
    results: Sequence[TensorType],
    target: Target,
) -> Block | None:
    """The ops of a form, or None if it does not apply. The form sees the operands that are `uniform` as constants."""
    block = Block(operands)
    token = _tracing.set(_Tracing(results, target))
    try:
        with scope.entered(scope.Scope(block, frozenset({block}), location=Location())):
            pairs = zip(block.arguments, uniform, strict=True)
            returned = call(form.function, [Tensor(x) if value is None else full(x.shape, value) for x, value in pairs])
            if returned is None:
                return None
            given = trees.leaves(returned)
            types = [getattr(result, "type", result) for result in given]
            if not all(isinstance(result, Tensor) for result in given) or types != list(results):
                raise RuleError(f"{form.label or form.function} must give {list(results)}, but gives {types}")
            block.results = [result.value for result in given]
    except Exception as error:
        if form.kind != "user" or isinstance(error, PirError):
            raise
        raise RuleError(f"{form.label} raised {type(error).__name__}: {error}") from error
    finally:
        _tracing.reset(token)
    remove_dead_ops(block)
    return block
