"""Every call that converted code makes: deciding what the callee is, and so how it runs."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.dims import SymDim
from pir.dtypes import DType
from pirkit.capture.runtime import counting, numbers, pure_calls
from pirkit.capture.runtime.access import Attributes, Items, attribute, iterate
from pirkit.capture.runtime.frame import CountedLoop, Private
from pirkit.capture.runtime.invocation import (
    Keywords,
    builds_ops,
    call_foreign,
    call_op,
    call_python,
    class_method,
    special_method,
)
from pirkit.capture.runtime.operators import choose, operate, predicate
from pirkit.capture.runtime.session import Capture, active
from pirkit.capture.runtime.values import (
    ATOMS,
    COMPARING_METHODS,
    MISSING,
    MUTABLE_CONTAINERS,
    SIZES,
    TRACED,
    Wrapper,
    holds,
    holds_traced,
    is_opaque,
    may_run_code,
)

_ARRAY_MAKERS = frozenset({"zeros", "ones", "full", "constant", "zeros_like", "ones_like", "full_like", "where"})
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "neg", "abs", *numbers.COMPARISONS)
_TYPE_READERS = (np.shape, np.ndim, np.size)
_SIZE_READERS = frozenset({"shape", "size", "len"})


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    capture = active()
    if capture is None:
        return function(*args, **kwargs)
    if isinstance(function, Wrapper):
        return call(function.__wrapped__, *args, **kwargs)
    if isinstance(function, MethodType):
        return call(function.__func__, function.__self__, *args, **kwargs)
    if type(function) is functools.partial:
        return call(function.func, *function.args, *args, **(function.keywords | kwargs))
    if isinstance(function, FunctionType) and builds_ops(function):
        return _call_pirkit(capture, function, args, kwargs)
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and any(function is f for f in _TYPE_READERS):
        return getattr(args[0], function.__name__)
    if pure_calls.is_pure_numpy(function):
        return pure_calls.call_on_values(capture, function, args, kwargs)
    if isinstance(function, FunctionType):
        return call_python(capture, function, args, kwargs)
    if isinstance(function, BuiltinMethodType | MethodWrapperType | type):
        return _call_built_in(capture, function, args, kwargs)
    if isinstance(type(function).__call__, FunctionType):
        return call(class_method(capture, function, "__call__"), function, *args, **kwargs)
    return call_foreign(capture, function, args, kwargs)


def call_to_loop(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call in `for item in function(...)`, whose result nothing else can see."""
    if active() and function is itertools.count and not kwargs and list(map(type, args)) in ([], [int], [int, int]):
        start, step = [*args, *(0, 1)[len(args) :]][:2]
        if step > 0 and start >= 0:
            return range(start, sys.maxsize, step)
    return call_privately(function, *args, **kwargs)


def call_privately(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call whose result goes to a `for` statement alone, maybe through `zip` and its kin."""
    capture = active()
    is_passive = any(function is kind for kind in (zip, enumerate, reversed))
    if capture:
        if function is range and 1 <= len(args) <= 3 and not kwargs and (loop := counting.counted_range(capture, args)):
            return loop
        if is_passive and not kwargs and (loop := counting.counted_call(capture, function, args)):
            return loop
        args = tuple(counting.as_iterable(capture, x) if isinstance(x, CountedLoop) else x for x in args)
    result = call(function, *(each.iterator if isinstance(each, Private) else each for each in args), **kwargs)
    return Private(result) if is_passive and not any(isinstance(each, Iterator) for each in args) else result


def followed(function: Any) -> Any:
    """A callback that will run under capture, though its caller is not converted."""
    return functools.partial(call, function)


def _followed_if_callback(argument: Any) -> Any:
    return followed(argument) if _is_callback(argument) else argument


def _is_callback(argument: Any) -> bool:
    return callable(argument) and not isinstance(argument, type)  # a class that an op is given is a dtype


def _judging(key: Any) -> Callable[[Any], Any]:
    """`key`, or the identity for None, where Python is going to compare the results or test their truth."""

    def judge(item: Any) -> Any:
        result = item if key is None else call(key, item)
        if capture := active():
            capture.looking_at(result, (*COMPARING_METHODS, "__bool__", "__len__"), "a comparison or a test")
        return result

    return judge


def _call_pirkit(capture: Capture, function: FunctionType, args: Sequence[Any], kwargs: Keywords) -> Any:
    if function.__globals__["__name__"] == "pir.eager":
        function = function.__wrapped__  # type: ignore[attr-defined]
    module = function.__globals__["__name__"]
    if module.startswith("pirkit.capture."):
        return function(*args, **kwargs)
    if hasattr(function, "op_name"):
        _fix_sizes_that_rule_reads(capture, function, (args, kwargs))
    elif any(map(_is_callback, (*args, *kwargs.values()))):
        keywords = {name: _followed_if_callback(each) for name, each in kwargs.items()}
        return function(*map(_followed_if_callback, args), **keywords)
    if any(isinstance(each, Iterator) for each in args):
        args = [list(iterate(each)) if isinstance(each, Iterator) else each for each in args]

    def apply(*values: Any) -> Any:
        weak = numbers.weakened(values, elementwise=module == "pir.ops.elementwise")
        result = function(*weak[: len(args)], **dict(zip(kwargs, weak[len(args) :], strict=True)))
        return numbers.narrowed(result, values)

    apply.__qualname__ = function.__name__
    result = call_op(capture, apply, [*args, *kwargs.values()], {})
    if isinstance(result, Tensor) and not result.ndim and not result._view:
        copies = function.__name__ in ("copy", "astype") and not capture.aliases.is_scalar(args[0])
        if copies or function.__name__ in _ARRAY_MAKERS:
            capture.aliases.add(result)
    return capture.made(result) if type(result) in MUTABLE_CONTAINERS else result


def _fix_sizes_that_rule_reads(capture: Capture, op: Any, arguments: Any) -> None:
    """A user's rule is not converted, so a comparison of a symbolic size in it would go unnoticed."""
    rule = getattr(op, "__wrapped__", None)
    if isinstance(rule, FunctionType) and not builds_ops(rule) and _SIZE_READERS & set(rule.__code__.co_names):

        def fix(leaf: Any) -> bool:
            sizes = leaf.shape if isinstance(leaf, Tensor) else [leaf]
            capture.real([n for n in sizes if isinstance(n, SIZES) and capture.can_fix(n)], "a rule")
            return False

        holds(arguments, fix)


def _call_built_in(capture: Capture, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    owner = None if isinstance(function, type) else function.__self__
    if owner is not None and not isinstance(owner, ModuleType):
        return _call_method(capture, function, owner, args, kwargs)
    if function in _SPECIAL and not kwargs:
        result = _SPECIAL[function](capture, *args)
        if result is not MISSING:
            return result
    if function in pure_calls.ITERATED_ARGUMENTS or function in (dict, OrderedDict, reversed):
        return _call_on_items(capture, function, list(args), dict(kwargs))
    if function in pure_calls.OF_VALUES or getattr(owner, "__name__", "") in ("math", "cmath"):
        return pure_calls.call_on_values(capture, function, args, kwargs)
    if isinstance(function, type):
        return _construct(capture, function, args, kwargs)
    return call_foreign(capture, function, args, kwargs)


def _call_method(capture: Capture, method: Any, owner: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    if type(owner) in MUTABLE_CONTAINERS or type(owner) in (tuple, frozenset):
        if method.__name__ == "sort":
            kwargs = {**kwargs, "key": _judging(kwargs.get("key"))}
        return pure_calls.call_container_method(capture, method, args, kwargs)
    if type(owner) in ATOMS:
        return pure_calls.call_on_values(capture, method, args, kwargs)
    if method.__name__ in ("__init__", "__setattr__") and getattr(method, "__objclass__", None) is object:
        capture.changing(owner, f"{method.__name__}()", args)
        return method(*args, **kwargs)
    return call_foreign(capture, method, args, kwargs)


def _call_on_items(capture: Capture, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    taken = pure_calls.ITERATED_ARGUMENTS.get(function, slice(1))
    source = args[0] if args else None
    if function is reversed and (isinstance(source, Tensor) or is_opaque(source)):
        args[0] = list(iterate(source)) if hasattr(type(source), "__getitem__") else source
    elif function in (dict, OrderedDict) and is_opaque(source) and hasattr(source, "keys"):
        capture.effect(f"reading a {type(source).__name__}")
    elif function is iter and len(args) > 1:
        capture.effect("iter() with a sentinel")
    elif function is not reversed and not (function in (min, max) and len(args) > 1):
        args[taken] = map(iterate, args[taken])
    if function in (sorted, min, max):
        kwargs["key"] = _judging(kwargs.get("key"))
    elif function in (any, all):
        args = [map(_judging(None), each) for each in args]
    elif taken.start and args:
        args[0] = _judging(source) if function in (filter, itertools.takewhile) else followed(source)
    result = function(*args, **kwargs)
    # These hand on an object that was there before.
    return result if function in (next, min, max, functools.reduce) or result is source else made(result)


def made(value: Any) -> Any:
    """Note an object that the function has just made, and so may change."""
    capture = active()
    if capture is None:
        return value
    if isinstance(value, set | frozenset | dict) and holds_traced(list(value)):
        keys = capture.real(list(value), "a key")
        value = type(value)(zip(keys, value.values(), strict=True) if isinstance(value, dict) else keys)
    return capture.made(value)


def _construct(capture: Capture, kind: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    if (kind.__module__ == "builtins" and issubclass(kind, BaseException)) or issubclass(kind, enum.Enum):
        return pure_calls.call_on_values(capture, kind, args, kwargs)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        if not _is_generated(kind.__new__):
            capture.effect(f"making a {kind.__name__}")
        return kind(*args, **kwargs)
    if kind.__new__ is not object.__new__ or type(kind).__call__ is not type.__call__:
        return call_foreign(capture, kind, args, kwargs)
    instance = capture.made(object.__new__(kind))
    initialise = class_method(capture, instance, "__init__")
    is_generated = dataclasses.is_dataclass(kind) and _is_generated(initialise)
    if is_generated and _init_calls_user_code(kind):
        capture.effect(f"making a {kind.__name__}")
    if is_generated or not isinstance(initialise, FunctionType):
        capture.changing(instance, f"making a {kind.__name__}", (args, kwargs))
        initialise(instance, *args, **kwargs)
    else:
        call_python(capture, initialise, [instance, *args], kwargs)
    return instance


def _is_generated(method: Any) -> bool:
    return isinstance(method, FunctionType) and method.__code__.co_filename == "<string>"


def _init_calls_user_code(dataclass: Any) -> bool:
    plain_factories = (dataclasses.MISSING, tuple, *MUTABLE_CONTAINERS)
    has_factory = any(field.default_factory not in plain_factories for field in dataclasses.fields(dataclass))
    return has_factory or hasattr(dataclass, "__post_init__")


def _length(capture: Capture, value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    length = special_method(capture, value, "__len__") if may_run_code(value, "__len__") else NotImplemented
    return len(value) if length is NotImplemented else length


def _stand_in(capture: Capture, value: Any) -> Any:
    """An object of the type that Python would have in place of a traced value."""
    if numbers.is_number(value):
        return np.zeros((), numbers.number_dtype(value)).item()
    if isinstance(value, Tensor):
        return np.zeros((), value.dtype)[() if capture.aliases.is_scalar(value) else ...]
    return value


def _is_instance(capture: Capture, value: Any, kinds: Any) -> bool:
    return isinstance(_stand_in(capture, value), kinds) or (not numbers.is_number(value) and isinstance(value, kinds))


def _get_attribute(capture: Capture, owner: Any, name: str, *default: Any) -> Any:
    try:
        return attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _converted_number(dtype: DType, capture: Capture, *args: Any) -> Any:
    """`bool`, `int` or `float` of a size or a Number. The int of a float may raise, so Python computes it."""
    if len(args) != 1 or not isinstance(value := args[0], numbers.Number | SymDim):
        return MISSING
    if dtype == dtypes.INT64 and numbers.number_dtype(value) != dtypes.BOOL:
        return value if numbers.number_dtype(value) == dtype else MISSING
    if isinstance(value, SymDim) and capture.can_fix(value):
        return MISSING
    return numbers.Number(numbers.as_number(value).astype(dtype).value)


def _extreme(comparison: str) -> Callable[..., Any]:
    def extreme(capture: Capture, *args: Any) -> Any:
        items = args[0] if len(args) == 1 else args
        if not isinstance(items, tuple | list) or not any(isinstance(item, TRACED) for item in items):
            return MISSING
        return functools.reduce(
            lambda best, item: choose(predicate(operate(comparison, item, best)), lambda: item, lambda: best), items
        )

    return extreme


_ABSENT = object()

_SPECIAL: dict[Any, Callable[..., Any]] = {
    len: _length,
    isinstance: _is_instance,
    type: lambda capture, *args: type(_stand_in(capture, args[0])) if len(args) == 1 else MISSING,
    getattr: _get_attribute,
    hasattr: lambda capture, owner, name: _get_attribute(capture, owner, name, _ABSENT) is not _ABSENT,
    setattr: lambda capture, owner, name, value: Attributes(owner).__setitem__(name, value),
    **{
        kind: functools.partial(_converted_number, dtype)
        for kind, dtype in zip((bool, int, float), numbers.KINDS, strict=True)
    },
    abs: lambda capture, value: operate("abs", value),
    sum: lambda capture, items, start=0: functools.reduce(functools.partial(operate, "add"), iterate(items), start),
    min: _extreme("lt"),
    max: _extreme("gt"),
    operator.getitem: lambda capture, container, index: Items(container)[index],
    **{getattr(operator, name): (lambda capture, *args, name=name: operate(name, *args)) for name in _OPERATORS},
}
"""Built-in functions that take traced values with no graph break. MISSING sends a call on to the general rules."""
