"""The ways to run a function under capture: converted, as one of pirkit's ops, or on real values."""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.dims import SymbolicSizeError
from pir.errors import PirError, ShapeError
from pirkit.capture.breaks import OWN_PACKAGES, GraphBreakError, UnsetVariableError
from pirkit.capture.runtime import numbers
from pirkit.capture.runtime.session import Capture
from pirkit.capture.runtime.values import (
    MISSING,
    SIZES,
    cell_reader,
    copy_back,
    holds,
    holds_traced,
    replace_in_place,
    replace_leaves,
)
from pirkit.capture.syntax.conversion import convert

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
_BUILDING_MODULES = ("pir.", "prim_rules.", "passes.", "pirkit.training", "pirkit.capture.")
_RUNNING_MODULES = ("pir.interpreter", "pir.running", "pir.program", "pir.state", "pir.text")
_CONVERTED_MODULES = ("pirkit.capture.layers",)

Keywords = Mapping[str, Any]


def name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__))


def _package(item: Any) -> str:
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def builds_ops(function: FunctionType) -> bool:
    """Whether this is one of pirkit's functions that only add to the open program."""
    module = function.__globals__.get("__name__", "")
    return bool(module.startswith(_BUILDING_MODULES) and not module.startswith(_RUNNING_MODULES + _CONVERTED_MODULES))


def _is_library(function: FunctionType) -> bool:
    """Whether it belongs to Python, to the rest of pirkit, or to an installed package that does not use pirkit."""
    module, file = function.__globals__.get("__name__", ""), function.__code__.co_filename
    package = module.partition(".")[0]
    if package in OWN_PACKAGES:
        return module not in _CONVERTED_MODULES
    if file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file:
        kinds = (ModuleType, FunctionType, type)
        return not any(isinstance(x, kinds) and _package(x) in OWN_PACKAGES for x in function.__globals__.values())
    return package in sys.stdlib_module_names and file.startswith(("<frozen", sysconfig.get_path("stdlib")))


def call_python(capture: Capture, function: FunctionType, args: Sequence[Any], kwargs: Keywords | None = None) -> Any:
    kwargs = kwargs or {}
    if builds_ops(function):
        return function(*args, **kwargs)
    if _is_library(function):
        return call_foreign(capture, function, args, kwargs)
    twin = convert(function, capture.runtime)
    if twin is None:
        names = _names_in(function.__code__)
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        capture.without_source(name_of(function), [*named, *(function.__closure__ or ()), *args, *kwargs.values()])
        # NumPy's ufuncs refuse a Tensor, and there is no source in which to catch them.
        uses_numpy = "numpy" not in names and any(each is np for each in named)
        if uses_numpy and not capture.optimistic:
            return call_foreign(capture, function, args, kwargs)
        return function(*args, **kwargs)
    if not capture.is_made(function):
        _rely_on_surroundings(capture, function)
    result = twin(*args, **kwargs)
    return capture.made(result) if inspect.isgeneratorfunction(twin) else result


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _rely_on_surroundings(capture: Capture, function: FunctionType) -> None:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        capture.relies_on(id(cell), cell_reader(cell), name=name)
    for name in ("__code__", "__defaults__", "__kwdefaults__"):  # a notebook's autoreload replaces the code
        if getattr(function, name):
            capture.relies_on((id(function), name), functools.partial(getattr, function, name))


def call_foreign(
    capture: Capture, function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords, name: str | None = None
) -> Any:
    """Call code that knows nothing of tensors. It gets arrays, and what it writes to them is taken back."""
    name = name or f"{name_of(function)}()"
    handed: dict[int, tuple[Any, Any]] = {}

    def hand_over(leaf: Any) -> Any:
        if id(leaf) not in handed:
            handed[id(leaf)] = leaf, capture.real_leaf(leaf, name)
        return handed[id(leaf)][1]

    copies: list[tuple[Any, Any]] = []
    real_args, real_kwargs = replace_leaves((tuple(args), dict(kwargs)), hand_over, copies)
    capture.effect(f"the call of {name}")
    tensors = {id(x): (leaf, x) for leaf, x in handed.values() if isinstance(leaf, Tensor) and type(x) is np.ndarray}
    for tensor, array in tensors.values():
        capture.lend(tensor, array)
    result = function(*real_args, **real_kwargs)

    def take_back(leaf: Any) -> Any:
        return tensors[id(leaf)][0] if id(leaf) in tensors else leaf

    restored = copy_back(copies, take_back)
    capture.ran_python()
    return replace_in_place(result, take_back, restored) if tensors else result


def call_op(capture: Capture, function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> Any:
    """Call one of pirkit's ops. If it cannot take a number or a size that is symbolic, hand it the real one."""
    capture.converting((args, kwargs))
    result = _call_with_retry(capture, function, args, kwargs)
    capture.built_op()
    return result


def _call_with_retry(capture: Capture, function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> Any:
    try:
        return function(*args, **kwargs)
    except (GraphBreakError, UnsetVariableError):
        raise
    except PirError as error:
        if isinstance(error, SymbolicSizeError) and capture.can_fix(error.dim):
            capture.real(error.dim, name_of(function))
        wants_sizes = isinstance(error, ShapeError)
        if not holds((args, kwargs), functools.partial(_is_symbolic, wants_sizes)):
            raise
        wanted_by = f"{name_of(function)} ({error.args[0]})"

    def concrete(leaf: Any) -> Any:
        if not _is_symbolic(wants_sizes, leaf):
            return leaf
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf.reshape(capture.real(leaf.shape, wanted_by))
        return capture.real_leaf(leaf, wanted_by)

    args, kwargs = replace_leaves((tuple(args), dict(kwargs)), concrete)
    return function(*args, **kwargs)


def _is_symbolic(wants_sizes: bool, leaf: Any) -> bool:
    if not isinstance(leaf, Tensor):
        return isinstance(leaf, SIZES)
    may_be_size = wants_sizes and not leaf.ndim and leaf.dtype in dtypes.INTEGERS
    return may_be_size or isinstance(leaf, numbers.Number) or holds_traced(leaf.shape)


def class_method(capture: Capture, owner: Any, name: str) -> Any:
    """What the object's class has under this name, which is where Python looks for a special method."""
    read = functools.partial(getattr, type(owner), name, MISSING)
    capture.relies_on((id(type(owner)), name), read)
    return read()


def special_method(capture: Capture, owner: Any, name: str, *args: Any) -> Any:
    """Call the `__name__` of an object of some class of the user's or a library's. NotImplemented if it has none."""
    method = class_method(capture, owner, name)
    if method is None or method is getattr(object, name, MISSING):
        return NotImplemented
    if isinstance(method, FunctionType):
        return call_python(capture, method, [owner, *args])
    return call_foreign(capture, method, [owner, *args], {})
