"""Reading and writing variables, attributes and items, and iterating."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pir import Tensor, Value, ops
from pir.tensor import root_of
from pirkit.capture.breaks import OWN_PACKAGES, UnsetVariableError, here
from pirkit.capture.runtime.aliasing import Group
from pirkit.capture.runtime.invocation import call_foreign, call_op, call_python, special_method
from pirkit.capture.runtime.merging import Unusable
from pirkit.capture.runtime.numbers import Number
from pirkit.capture.runtime.session import Capture, active
from pirkit.capture.runtime.values import ATOMS, MISSING, SIZES, a_kind, holds, is_opaque, may_run_code
from pirkit.capture.state import Parameter, Stateful

STABLE_PACKAGES = OWN_PACKAGES | {"numpy", "math", "operator", "functools", "itertools"}
"""Packages whose attributes may be replaced, but have no insides that a cached graph need check."""


def load(value: Any) -> Any:
    """The value of a local variable."""
    if type(value) is Unusable:
        if value.unset:
            raise UnsetVariableError(
                f"the variable {value.name!r} is read on line {here('').line}, but is set on only one side of the "
                f"branch on line {value.cause.line}, which tests a tensor; give it a value before that"
            ).at(here("").location)
        if capture := active():
            capture.give_up(f"{value.cause.reason} (line {value.cause.line})")
    return value.handle if isinstance(value, Parameter) and active() else value


def load_global(value: Any, name: str) -> Any:
    """The value of a global or a built-in."""
    capture, frame = active(), sys._getframe(1)
    if capture is None or name not in frame.f_code.co_names:  # else it is the variable of a comprehension
        return value
    rely_on_global(capture, frame, name)
    return capture.seen(value)


def rely_on_global(capture: Capture, frame: FrameType, name: str) -> None:
    namespace = frame.f_globals
    if is_built_in := name not in namespace:
        capture.relies_on_entry(namespace, name)  # it must not be shadowed
        namespace = frame.f_builtins
    value = namespace.get(name, MISSING)
    if _is_stable(value) or (is_built_in and isinstance(value, BuiltinFunctionType | type)):
        capture.relies_on_entry(namespace, name)
    else:
        capture.relies_on((id(namespace), name), functools.partial(namespace.get, name, MISSING), name=name)


def _is_stable(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in STABLE_PACKAGES


def attribute(owner: Any, name: str) -> Any:
    capture = active()
    if capture is None or type(owner) in ATOMS or isinstance(owner, Value):
        return getattr(owner, name)
    if _is_stable(owner):
        try:
            return getattr(owner, name)
        finally:  # by now a lazy module has stored it
            capture.relies_on_entry(vars(owner), name)
    if isinstance(owner, Tensor):
        return _tensor_attribute(capture, owner, name)
    if isinstance(owner, enum.Enum) and name in ("name", "value"):
        name = f"_{name}_"  # the plain attribute behind the descriptor
    if isinstance(owner, SIZES):
        return getattr(capture.real(owner, f".{name}"), name)
    if not is_opaque(owner) and type(owner).__module__ in ("builtins", "collections", "numpy") and not callable(owner):
        return getattr(owner, name)
    return capture.seen(_object_attribute(capture, owner, name))


def _tensor_attribute(capture: Capture, tensor: Tensor, name: str) -> Any:
    if isinstance(tensor, Number) and hasattr(0.0 if tensor.dtype.kind == "f" else 0, name):
        return getattr(capture.real(tensor, f".{name}"), name)
    if name == "trainable":
        return capture.binding.parameter_of(tensor).trainable
    if hasattr(Tensor, name) or not hasattr(np.ndarray, name):
        return getattr(tensor, name)
    if callable(getattr(np.ndarray, name)):
        return functools.partial(_array_method, name, tensor)
    if name in ("itemsize", "nbytes"):
        return tensor.dtype.itemsize * (tensor.size if name == "nbytes" else 1)
    return call_foreign(capture, operator.attrgetter(name), [tensor], {}, f".{name}")


def _array_method(name: str, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A method that only NumPy's arrays have."""
    capture = active()
    assert capture is not None
    return call_foreign(capture, lambda x, *a, **k: getattr(x, name)(*a, **k), [tensor, *args], kwargs, f".{name}()")


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _rely_on_class(capture: Capture, kind: type, name: str) -> None:
    capture.relies_on((id(kind), name), functools.partial(getattr, kind, name, MISSING))


def _inherited_attribute(capture: Capture, proxy: Any, name: str) -> Any:
    """`super().name`."""
    of_class = super(proxy.__thisclass__, proxy.__self_class__)  # it leaves a property unevaluated
    read = functools.partial(getattr, of_class, name, MISSING)
    capture.relies_on((id(proxy.__thisclass__), id(proxy.__self_class__), name), read)
    if isinstance(inherited := read(), property) and isinstance(inherited.fget, FunctionType):
        return call_python(capture, inherited.fget, [proxy.__self__])
    return getattr(proxy, name)


def _object_attribute(capture: Capture, owner: Any, name: str) -> Any:
    if isinstance(owner, super):
        return _inherited_attribute(capture, owner, name)
    kind = type(owner)
    declared = _class_attribute(kind, name)
    if isinstance(_class_attribute(kind, "__getattribute__"), FunctionType):
        capture.effect(f"reading an attribute of a {kind.__name__}")
        return getattr(owner, name)
    if isinstance(declared, property) and isinstance(declared.fget, FunctionType):
        _rely_on_class(capture, kind, name)
        return call_python(capture, declared.fget, [owner])
    is_own = name in getattr(owner, "__dict__", ())
    if isinstance(getattr(type(declared), "__get__", None), FunctionType) and not is_own:
        capture.effect(f"computing the attribute {name}")
        return getattr(owner, name)
    has_fallback = isinstance(_class_attribute(kind, "__getattr__"), FunctionType) and not isinstance(owner, type)
    if declared is MISSING and not is_own and has_fallback:
        _rely_on_class(capture, kind, name)
        if not capture.is_made(owner):
            capture.relies_on((id(owner), name), lambda: name in getattr(owner, "__dict__", ()))
        return special_method(capture, owner, "__getattr__", name)
    if not is_own and (isinstance(owner, Stateful) or capture.is_made(owner)):
        _rely_on_class(capture, kind, name)
    if not capture.is_made(owner):
        capture.relies_on((id(owner), name), functools.partial(getattr, owner, name, MISSING), owner, name)
    return getattr(owner, name)


class Attributes:
    """Stands for an object in `owner.name = value`, as a mapping of its attributes."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        capture, owner = active(), self._owner
        declared, setter = _class_attribute(type(owner), name), type(owner).__setattr__
        if capture is None:
            setattr(owner, name, value)
        elif isinstance(declared, property) and isinstance(declared.fset, FunctionType):
            _rely_on_class(capture, type(owner), name)
            call_python(capture, declared.fset, [owner, value])
        elif isinstance(setter, FunctionType):
            call_python(capture, setter, [owner, name, value])
        # `owner.name += x` has written to the tensor by now, and stores the same one back.
        elif not (isinstance(value, Tensor) and getattr(owner, "__dict__", {}).get(name) is value):
            capture.changing(owner, f"setting the attribute {name}", value)
            setattr(owner, name, value)

    def __delitem__(self, name: str) -> None:
        if capture := active():
            capture.changing(self._owner, f"deleting the attribute {name}")
        delattr(self._owner, name)


class Variables:
    """Stands for the scope of a global or nonlocal variable, which the lambda that it is given reads."""

    def __init__(self, reader: Any) -> None:
        self._cell = reader.__closure__[0] if reader.__closure__ else None
        self._read, self._namespace = reader, reader.__globals__

    def __getitem__(self, name: str) -> Any:
        self._announce(name, None)  # it is read only to be updated
        return load(self._read())

    def __setitem__(self, name: str, value: Any) -> None:
        self._announce(name, value)
        if self._cell is None:
            self._namespace[name] = value
        else:
            self._cell.cell_contents = value

    def __delitem__(self, name: str) -> None:
        self[name]
        if self._cell is None:
            del self._namespace[name]
        else:
            del self._cell.cell_contents

    def _announce(self, name: str, value: Any) -> None:
        if capture := active():
            holder = self._namespace if self._cell is None else self._cell
            capture.changing(holder, f"setting the outer variable {name}", value)


class Items:
    """Stands for a container in `container[index]`."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, index: Any) -> Any:
        capture, container = active(), self._container
        if capture is None:
            return container[index]
        if isinstance(container, Tensor):
            return call_op(capture, operator.getitem, (container, index), {})
        if may_run_code(container, "__getitem__") and hasattr(type(container), "__getitem__"):
            return capture.seen(special_method(capture, container, "__getitem__", index))
        if isinstance(container, np.ndarray) and holds(index, lambda leaf: isinstance(leaf, Tensor)):
            return _look_up(capture, container, index)
        item = container[_real_index(capture, index, f"indexing {a_kind(container)}")]
        is_new = isinstance(index, slice) if isinstance(container, list) else isinstance(container, np.ndarray)
        return capture.made(item) if is_new else capture.seen(item)

    def __setitem__(self, index: Any, value: Any) -> None:
        capture, container = active(), self._container
        if capture is None:
            container[index] = value
        elif isinstance(container, Tensor):
            call_op(capture, container.__setitem__, (index, value), {})
        elif is_opaque(container) and hasattr(type(container), "__setitem__"):
            special_method(capture, container, "__setitem__", index, value)
        else:
            how = f"setting an item of {a_kind(container)}"
            index = _real_index(capture, index, how)
            if isinstance(container, np.ndarray):
                value = inspected(value, how)
            elif isinstance(container, list) and isinstance(index, slice):
                value = list(iterate(value))
            elif isinstance(value, Tensor) and _item_or_missing(container, index) is value:
                return  # `container[index] += x` has written to the tensor by now
            capture.changing(container, how, value)
            container[index] = value
            capture.ran_python()

    def __delitem__(self, index: Any) -> None:
        if capture := active():
            how = f"deleting an item of {a_kind(self._container)}"
            index = _real_index(capture, index, how)
            capture.changing(self._container, how)
        del self._container[index]


def _real_index(capture: Capture, index: Any, how: str) -> Any:
    capture.looking_at(index, ("__index__", "__array__"), how)
    return capture.real(index, how)


def _item_or_missing(container: Any, index: Any) -> Any:
    try:
        return container[index]
    except (LookupError, TypeError):
        return MISSING


def _look_up(capture: Capture, table: Any, index: Any) -> Any:
    """`table[index]`, for a NumPy array and an index that holds a tensor."""
    item = call_op(capture, operator.getitem, (ops.constant(table), index), {})
    if item._view:  # NumPy's result would share the table's memory
        if not capture.optimistic:
            return table[capture.real(index, "indexing a NumPy array")]
        capture.freeze(table)
        capture.aliases.add(root_of(item), group=Group(has_constant=True))
    return item


def iterate(iterable: Any) -> Any:
    """Something with the same items, which Python may take from it without further ado."""
    capture = active()
    if capture is None:
        return iterable
    if isinstance(iterable, Tensor) and iterable.ndim:
        return map(iterable.__getitem__, range(capture.real(iterable.shape[0], "iteration")))
    if not may_run_code(iterable, "__iter__"):
        return iterable
    if not isinstance(iterable, Iterator):
        found = special_method(capture, iterable, "__iter__")
        iterable = iterable if found is NotImplemented else found
    if type(iterable).__module__ in ("builtins", "itertools"):
        capture.changing(iterable, "taking an item from an iterator")
    else:
        capture.effect(f"taking an item from a {type(iterable).__name__}")
    return iterable


def unpacked(value: Any, targets: tuple[Any, ...]) -> Any:
    """The items for `a, (b, c) = value`. `targets` has the targets inside each one, here `((), ((), ()))`."""
    if not targets:
        return value
    if not any(targets):
        return iterate(value)
    if None in targets:  # a starred target takes what the others leave
        value, star = list(iterate(value)), targets.index(None)
        targets = (*targets[:star], *[()] * (len(value) - len(targets) + 1), *targets[star + 1 :])
    return map(unpacked, iterate(value), itertools.chain(targets, itertools.repeat(())))


def each_unpacked(iterable: Any, targets: tuple[Any, ...]) -> Any:
    """The items for `for a, (b, c) in iterable`."""
    return map(unpacked, iterate(iterable), itertools.repeat(targets)) if targets else iterate(iterable)


def spread(mapping: Any) -> Any:
    """The operand of `**`."""
    if (capture := active()) and is_opaque(mapping):
        capture.effect(f"reading {a_kind(mapping)}")
    return mapping


def inspected(value: Any, wanted_by: str) -> Any:
    """A value that Python is about to look into in ways that are not followed."""
    capture = active()
    if capture is None:
        return value
    value = capture.real(value, wanted_by)
    if holds(value, is_opaque):
        capture.effect(f"{wanted_by} with an object")
    return value
