"""Calls of Python's and NumPy's own functions that are known to have no side effect."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pir import Tensor
from pirkit.capture.runtime.access import iterate
from pirkit.capture.runtime.invocation import Keywords, call_foreign, name_of
from pirkit.capture.runtime.session import Capture
from pirkit.capture.runtime.values import COMPARING_METHODS, holds, is_opaque, overrides, replace_leaves

_ALL = slice(None)
_TO_NUMBERS = ("__int__", "__float__", "__index__", "__array__")

ITERATED_ARGUMENTS: dict[Any, slice] = {
    **dict.fromkeys([list, tuple, set, frozenset, sorted, enumerate, iter, next, any, all, min, max], slice(1)),
    **dict.fromkeys([itertools.islice, itertools.pairwise, itertools.cycle, itertools.combinations], slice(1)),
    **dict.fromkeys([zip, itertools.chain, itertools.product, itertools.zip_longest], _ALL),
    **dict.fromkeys([filter, functools.reduce, itertools.starmap, itertools.takewhile], slice(1, 2)),
    **dict.fromkeys([functools.partial, itertools.count, itertools.repeat, callable, super, slice, id], slice(0)),
    map: slice(1, None),
}
"""Functions that pass items on without looking at them, and which of their arguments they take items from."""

OF_VALUES = frozenset({
    int, float, bool, complex, str, bytes, repr, format, round, divmod, pow, chr, ord, hash, bin, hex, range,
    issubclass,
})  # fmt: skip
"""Built-in functions of plain values."""

_SET_ALGEBRA = frozenset(
    {"union", "intersection", "difference", "symmetric_difference", "issubset", "issuperset", "isdisjoint"}
)
_READING_METHODS = _SET_ALGEBRA | {"get", "keys", "values", "items", "copy", "index", "count"}
_NUMPY_EFFECTS = ("load", "save", "fromfile", "fromregex", "genfrom", "memmap", "set", "get", "tofile", "dump", "info")
_NUMPY_MODULES = ("numpy.linalg", "numpy.fft", "numpy._core", "numpy.lib")


def is_pure_numpy(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return function.types != [f"{'O' * function.nin}->{'O' * function.nout}"]  # as frompyfunc's are
    module, owner = getattr(function, "__module__", None), getattr(function, "__self__", None)
    name = getattr(function, "__name__", "at")
    if name == "at" or name.startswith(_NUMPY_EFFECTS):
        return False
    is_method = isinstance(owner, np.generic | np.ufunc | np.dtype) or type(owner) is np.ndarray
    return is_method or module == "numpy" or (isinstance(module, str) and module.startswith(_NUMPY_MODULES))


def call_on_values(capture: Capture, function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> Any:
    """Call a function that only computes, though NumPy's may write to an array that it is given."""

    def is_unknown(leaf: Any) -> bool:
        if isinstance(leaf, Iterator) and type(leaf).__module__ == "builtins":
            return not capture.may_change(leaf)
        return isinstance(leaf, Tensor) or is_opaque(leaf) or overrides(leaf, _TO_NUMBERS)

    if holds((args, kwargs), is_unknown):
        return call_foreign(capture, function, args, kwargs)
    args, kwargs = capture.real((tuple(args), dict(kwargs)), f"{name_of(function)}()")
    owner = getattr(function, "__self__", None)

    def protected(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and not capture.may_change(leaf):
            leaf = leaf.view()
            leaf.flags.writeable = False
        return leaf

    guarded = getattr(protected(owner), function.__name__) if isinstance(owner, np.ndarray) else function
    safe_args, safe_kwargs = replace_leaves((args, kwargs), protected)
    try:
        result = guarded(*safe_args, **safe_kwargs)
    except ValueError:
        # If it only wanted to write to a protected array, that is a side effect and no error.
        if not capture.speculating and holds((owner, args, kwargs), lambda leaf: protected(leaf) is not leaf):
            capture.give_up(f"{name_of(function)}() on an array that depends on an earlier branch or loop")
        capture.effect(f"the call of {name_of(function)}()")
        raise
    capture.ran_python()
    return capture.made(result)  # a view of an outer array counts as that array, whatever is noted of it


def call_container_method(capture: Capture, method: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """A method of a list, a dict or a set. Their values may be tensors, but what they search for may not."""
    container, name = method.__self__, method.__name__
    how = f"{type(container).__name__}.{name}()"
    if name == "extend" or name.endswith("update") or name in _SET_ALGEBRA:
        if any(is_opaque(each) and hasattr(each, "keys") for each in args):
            capture.effect(how)
        args = [each if hasattr(each, "keys") else list(iterate(each)) for each in args]
    if isinstance(container, set | frozenset):
        args = capture.real(args, how)
    elif args and name not in ("append", "extend", "update"):
        args = [capture.real(args[0], how), *args[1:]]
    if isinstance(container, list | tuple) and name in ("index", "count", "remove"):
        capture.looking_at((container, args), COMPARING_METHODS, how)
    if name in ("index", "count"):
        method = getattr(capture.real(container, how), name)
    if name not in _READING_METHODS:
        capture.changing(container, how, (args, kwargs))
    result = method(*args, **kwargs)
    return capture.seen(result) if name in ("get", "pop", "setdefault") else capture.made(result)
