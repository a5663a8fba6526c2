"""Python's operators and truth tests, on values of which some are traced."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pir import Tensor, dtypes, ops
from pir.dims import SymbolicSizeError
from pir.errors import ShapeError
from pir.ops.operands import located
from pirkit.capture.runtime import faults, numbers, regions
from pirkit.capture.runtime.access import inspected, iterate, load, spread
from pirkit.capture.runtime.aliasing import NO_ARRAY
from pirkit.capture.runtime.invocation import call_op, special_method
from pirkit.capture.runtime.numbers import COMPARISONS, Number
from pirkit.capture.runtime.session import Abandon, Capture, active
from pirkit.capture.runtime.values import (
    ATOMS,
    COMPARING_METHODS,
    MUTABLE_CONTAINERS,
    SIZES,
    TRACED,
    a_kind,
    holds,
    is_container,
    is_opaque,
    may_run_code,
)

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_ON_SIZES = frozenset({"add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "neg", "lt", "le", "gt", "ge"})


def _function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(operator, f"__{name}__")
    return function


def operate(name: str, *operands: Any) -> Any:
    """The operator whose special method is `__name__`."""
    capture, function = active(), _function(name)
    if capture is None or all(type(operand) in ATOMS for operand in operands):
        return function(*operands)
    if any(isinstance(operand, enum.Enum | tuple) or is_opaque(operand) for operand in operands):
        for owner, method, others in _candidates(name, operands):
            result = special_method(capture, owner, method, *others)
            if result is not NotImplemented:
                return result
    if any(isinstance(operand, Tensor) and not isinstance(operand, Number) for operand in operands):
        if not isinstance(operands[0], str):
            has_number = any(isinstance(operand, Number) for operand in operands)
            return numbers.operate(name, operands) if has_number else call_op(capture, function, operands, {})
    elif all(map(numbers.is_number, operands)):
        return _on_numbers(capture, name, operands)
    elif any(isinstance(operand, np.ndarray | np.generic) for operand in operands) and any(
        isinstance(operand, Number) for operand in operands
    ):
        return numbers.operate(name, operands)
    return _on_python_values(capture, name, operands)


def _candidates(name: str, operands: Sequence[Any]) -> list[tuple[Any, str, Sequence[Any]]]:
    """The operands' special methods that must be followed, in the order in which Python tries them."""
    found = [(operands[0], f"__{name}__", operands[1:])]
    if len(operands) == 2:
        left, right = operands
        overrides = type(right) is not type(left) and isinstance(right, type(left))
        found.insert(0 if overrides else 1, (right, f"__{_MIRRORED.get(name, 'r' + name)}__", [left]))
    return [candidate for candidate in found if may_run_code(*candidate[:2])]


def _on_numbers(capture: Capture, name: str, operands: Sequence[Any]) -> Any:
    if not any(isinstance(operand, Number) for operand in operands):
        if name in ("eq", "ne") and operands[0] is operands[1]:
            return name == "eq"
        try:
            if name in _ON_SIZES:
                return _function(name)(*operands)
        except (SymbolicSizeError, TypeError):
            pass  # it cannot be told from the formulas
        if all(capture.can_fix(operand) for operand in operands if isinstance(operand, SIZES)):
            return _function(name)(*capture.real(operands, "an operator"))
        return numbers.operate(name, operands)
    result = numbers.operate(name, operands)
    if capture.fault is not None and isinstance(result, Number):
        faults.record(capture.fault, name, operands, result)
        capture.built_op()
    return result


def _on_python_values(capture: Capture, name: str, operands: Sequence[Any]) -> Any:
    if name in ("eq", "ne") and all(type(operand) is tuple for operand in operands):
        left, right = operands
        if len(left) == len(right) and holds(operands, lambda leaf: isinstance(leaf, SIZES)):
            equal: Any = True
            for a, b in zip(left, right, strict=True):
                equal = operate("and", equal, predicate(operate("eq", a, b)))
            return equal if name == "eq" else negate(equal)
    is_traced = any(isinstance(operand, TRACED) for operand in operands)
    if is_traced and name in ("eq", "ne") and any(each is None or isinstance(each, str) for each in operands):
        return name == "ne"
    # Joining and repeating sequences only moves their items; all else looks at them.
    moves = name in ("add", "mul", "or") and not any(isinstance(x, np.ndarray | np.generic) for x in operands)
    if name in COMPARISONS:
        capture.looking_at(operands, COMPARING_METHODS, "a comparison")
    capture.looking_at([x for x in operands if not is_container(x)], ["__index__"], "an operator")
    operands = [x if moves and is_container(x) else capture.real(x, "an operator") for x in operands]
    if name == "mod" and isinstance(operands[0], str) and holds(operands[1], is_opaque):
        capture.effect("formatting an object")
    return capture.made(_function(name)(*operands))


def update(name: str, target: Any, value: Any) -> Any:
    """`target op= value`."""
    capture, function = active(), _function("i" + name)
    if capture is None:
        return function(target, value)
    if isinstance(target, Tensor) and not isinstance(target, Number) and not capture.aliases.is_scalar(target):
        value = numbers.beside(value, target.dtype) if isinstance(value, Number) else value
        if not target.ndim and isinstance(tag := capture.aliases.tag(target), Tensor):
            return _update_scalar_or_array(capture, target, tag, operate(name, target, value))
        return function(target, value)
    if isinstance(target, np.ndarray) or type(target) in MUTABLE_CONTAINERS:
        how = f"an in-place operator on {a_kind(target)}"
        if isinstance(target, np.ndarray):
            value = inspected(value, how)
        else:
            value = iterate(value) if isinstance(target, list) and name == "add" else spread(value)
        capture.changing(target, how, value)
        result = function(target, value)
        capture.ran_python()
        return result
    method = f"__i{name}__"
    result = special_method(capture, target, method, value) if may_run_code(target, method) else NotImplemented
    return operate(name, target, value) if result is NotImplemented else result


def _update_scalar_or_array(capture: Capture, target: Tensor, tag: Tensor, result: Tensor) -> Tensor:
    """The target is a 0-d array on some paths, where it is written, and maybe a scalar on others."""
    if result.type != target.type:
        capture.give_up(f"an in-place operator that makes {result.type} of what may be a scalar {target.type}")
    target._write(ops.where(tag != NO_ARRAY, result, target).value)
    capture.aliases.join(target, capture.aliases.add(result, tag).group)
    return result


def compare(names: Sequence[str], left: Any, right: Any, *later: Callable[[], Any]) -> Any:
    """A chain of comparisons. The operands after the second are evaluated only if they are reached."""
    result = _compared(names[0], left, right)
    return both(result, lambda: compare(names[1:], right, later[0](), *later[1:])) if later else result


def _compared(name: str, left: Any, right: Any) -> Any:
    if name in COMPARISONS:
        return operate(name, left, right)
    holds_true = _identical(left, right) if name.startswith("is") else _contains(right, left)
    return negate(holds_true) if "not" in name else holds_true


def _identical(left: Any, right: Any) -> Any:
    capture = active()
    if capture is None or left is right:
        return left is right
    for number, other in ((left, right), (right, left)):
        if isinstance(number, Number) and number.dtype == dtypes.BOOL and isinstance(other, bool):
            return number == other
    if is_container(left) and type(left) is type(right):
        return capture.is_same_argument(left, right)
    arrays = [x for x in (left, right) if isinstance(x, Tensor | np.ndarray) and not isinstance(x, Number)]
    if len(arrays) < 2 or all(isinstance(x, np.ndarray) for x in arrays):
        return False
    tags = [capture.aliases.tag(x) for x in arrays if isinstance(x, Tensor)]
    if len(tags) == 2 and any(isinstance(tag, Tensor) for tag in tags):
        return Number((ops.equal(*tags) & ops.not_equal(tags[0], NO_ARRAY)).value)
    return capture.is_same_argument(left, right)


def _contains(container: Any, item: Any) -> Any:
    capture = active()
    if capture is None:
        return item in container
    if isinstance(container, Tensor):
        return Number(operate("eq", container, item).any().value)
    if isinstance(container, Iterator):
        capture.changing(container, "taking an item from an iterator")
    elif may_run_code(container, "__contains__"):
        found = special_method(capture, container, "__contains__", item)
        if found is not NotImplemented:
            return predicate(found)
        capture.effect(f"a search of a {type(container).__name__}")
    elif isinstance(container, tuple | list) and holds((item, container), lambda leaf: isinstance(leaf, TRACED)):
        result: Any = False
        for each in container:
            result = operate("or", result, each is item or predicate(operate("eq", item, each)))
        return result
    elif isinstance(container, tuple | list):
        capture.looking_at((item, container), COMPARING_METHODS, "a search")
    return capture.real(item, "a search") in container


def predicate(value: Any) -> Any:
    """The truth of a value: a bool, or a Number that stands for one."""
    capture = active()
    if capture is None or type(value) in ATOMS:
        return bool(value)
    if isinstance(value, SIZES):
        return operate("ne", value, 0)
    if isinstance(value, Tensor):
        if capture.real(value.size, "a truth test") != 1:
            raise located(ShapeError(f"the truth of a {value.type} tensor is ambiguous; use .any() or .all()"))
        return Number(ops.cast(value.reshape(()), dtypes.BOOL).value)
    for method in ("__bool__", "__len__"):
        result = special_method(capture, value, method) if may_run_code(value, method) else NotImplemented
        if result is not NotImplemented:
            return predicate(result)
    return bool(value)


def decide(test: Any) -> bool:
    """The outcome of a test where no region can stand: in a generator, a comprehension or an assert."""
    return bool(test._data("a test in a generator, a comprehension or an assert") if isinstance(test, Tensor) else test)


class Decided:
    """An operand of an `and` or `or` that Python itself evaluates."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __bool__(self) -> bool:
        return decide(predicate(self.value))


def negate(test: Any) -> Any:
    return Number(ops.logical_not(test).value) if isinstance(test, Tensor) else not test


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], origin: Any = None) -> Any:
    """`then() if test else otherwise()`."""
    capture = active()
    if capture and isinstance(test, Tensor):
        name, origin = "the value of an expression", origin or then
        try:
            merged = regions.branch(capture, origin, test, [lambda: {name: then()}, lambda: {name: otherwise()}])
        except Abandon as abandoned:
            failure = abandoned
        else:
            return load(merged[name])
        test = regions.fall_back(capture, origin, "an expression", failure, test)
    return then() if test else otherwise()


def both(left: Any, right: Callable[[], Any]) -> Any:
    return choose(predicate(left), right, lambda: left, right)


def either(left: Any, right: Callable[[], Any]) -> Any:
    return choose(predicate(left), lambda: left, right, right)
