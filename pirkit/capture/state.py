"""State that outlives programs: parameters, the objects that hold them, and their place in one program."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from pir import Program, Tensor, Value, scope
from pir.dims import Dim, Shape
from pir.dtypes import Array, DType
from pir.errors import ShapeError, TraceError
from pir.feed import as_array
from pir.program import ArgumentRole
from pir.state import State
from pir.types import TensorType, shape_text
from pirkit.capture.runtime.values import Wrapper


class Clock:
    """Moves whenever something changes, so that one comparison can stand for many."""

    def __init__(self) -> None:
        self._ticks = itertools.count(1)
        self.now = 0

    def tick(self) -> None:
        self.now = next(self._ticks)


DATA_CLOCK = Clock()
"""Moves when a parameter gets new data."""
ATTRIBUTE_CLOCK = Clock()
"""Moves when an attribute of a layer is set or deleted."""


def _of_handle(name: str) -> Any:
    return property(lambda self: getattr(self.handle, name), lambda self, value: setattr(self.handle, name, value))


class Parameter(Tensor):
    """A layer's parameter or buffer. In an open program it acts as that program's Tensor; elsewhere it has data."""

    __slots__ = ("_source", "_trainable", "_type", "role")

    _value, _serial, _version = _of_handle("_value"), _of_handle("_serial"), _of_handle("_version")
    _view, _on_write, _earlier = _of_handle("_view"), _of_handle("_on_write"), _of_handle("_earlier")

    def __init__(self, array: Any, role: ArgumentRole, trainable: bool = True) -> None:
        self.role, self._trainable = role, trainable
        array = as_array(array, None, f"a {role}").copy()
        array.flags.writeable = False  # programs share it
        self._type = TensorType(array.dtype, array.shape)
        self._source: Array | tuple[State, str] = array

    @property
    def array(self) -> Array:
        """The present data, which nothing will write to."""
        source = self._source
        return source[0].share(source[1]) if isinstance(source, tuple) else source

    @property
    def trainable(self) -> bool:
        """Whether an optimiser may change it."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._trainable = bool(trainable)
        ATTRIBUTE_CLOCK.tick()

    @property
    def handle(self) -> Tensor:
        return open_binding().handle(self)

    @property
    def value(self) -> Value:
        return self.handle.value

    @property
    def type(self) -> TensorType:
        return self._type

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def ndim(self) -> int:
        return self._type.ndim

    @property
    def size(self) -> Dim:
        return self._type.size

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    def fitted(self, data: Any, name: str) -> Array:
        """A private copy of `data`, which must be able to replace this one's."""
        array = as_array(data, self.dtype, name)
        if array.shape != self.shape:
            raise ShapeError(f"{name} must have shape {shape_text(self.shape)}, but has {list(array.shape)}")
        return array.copy()

    def take_over(self, array: Array) -> None:
        array.flags.writeable = False
        self._source = array
        DATA_CLOCK.tick()

    def follow(self, state: State, name: str) -> None:
        """Leave the data with the program that updates it, which writes in place for as long as nobody reads it."""
        self._source = state, name
        DATA_CLOCK.tick()

    def follows(self, state: State) -> bool:
        return isinstance(source := self._source, tuple) and source[0] is state

    def _write(self, value: Value) -> None:
        self.handle._write(value)

    def _data(self, wanted_by: str) -> Array:
        return self.handle._data(wanted_by) if scope.open_scope() else self.array

    def __getitem__(self, index: Any) -> Any:
        return self.handle[index] if scope.open_scope() else self.array[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if scope.open_scope():
            self.handle[index] = value
        else:
            array = self.array.copy()
            array[index] = value
            self.take_over(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.array, self.role, self.trainable)

    def __repr__(self) -> str:
        return f"<{self.role.capitalize()} {self.type}>"


def _on_data(name: str, in_place: bool = False) -> Any:
    """An operator that is NumPy's while no program is open."""
    traced = getattr(Tensor, name)

    def method(self: Parameter, *others: Any) -> Any:
        if scope.open_scope():
            return traced(self, *others)
        arrays = [other.array if isinstance(other, Parameter) else other for other in others]
        if not in_place:
            return getattr(self.array, name)(*arrays)
        self.take_over(getattr(operator, name)(self.array.copy(), *arrays))
        return self

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    for _prefix in ("", "r", "i"):
        setattr(Parameter, f"__{_prefix}{_name}__", _on_data(f"__{_prefix}{_name}__", in_place=_prefix == "i"))
for _name in ("neg", "abs", "lt", "le", "gt", "ge"):
    setattr(Parameter, f"__{_name}__", _on_data(f"__{_name}__"))


class Stateful:
    """An object that holds parameters and others of its kind as attributes, also in lists, tuples and dicts."""

    def walk(self) -> Iterator[tuple[str, Stateful | Parameter]]:
        """This object and each one that it holds, once, under its dotted name."""
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self)]
        while pending:
            name, item = pending.pop()
            item = item.__wrapped__ if isinstance(item, Wrapper) else item
            if not isinstance(item, _HOLDERS) or id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Stateful | Parameter):
                yield name, item
            if not isinstance(item, Parameter):
                inside: Any = vars(item) if isinstance(item, Stateful) else item
                pairs = inside.items() if isinstance(inside, dict) else enumerate(inside)
                held = [(f"{name}.{key}" if name else str(key), x) for key, x in pairs if isinstance(x, _HOLDERS)]
                pending += reversed(held)

    def named_state(self) -> dict[str, Parameter]:
        return {name: item for name, item in self.walk() if isinstance(item, Parameter)}


_HOLDERS = (Stateful, Parameter, Wrapper, list, tuple, dict)


class Binding:
    """The parameters that one program has declared, by their names there."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.parameters: dict[str, Parameter] = {}
        self._handles: dict[int, Tensor] = {}
        self._adopted: dict[int, Stateful] = {}

    def has_adopted(self, holder: Stateful) -> bool:
        return id(holder) in self._adopted

    def adopt(self, holder: Stateful, prefix: str = "") -> None:
        """Declare all the state of `holder`, used or not."""
        if self.has_adopted(holder):
            return
        items = dict(holder.walk())
        self._adopted.update((id(item), item) for item in items.values() if isinstance(item, Stateful))
        new = {name: x for name, x in items.items() if isinstance(x, Parameter) and id(x) not in self._handles}
        others = (f"{prefix or type(holder).__name__.lower()}_{number}." for number in itertools.count(1))
        prefixes = itertools.chain([f"{prefix}." if prefix else ""], others)
        free = next(each for each in prefixes if not any(self._is_taken(each + name) for name in new))
        for name, parameter in new.items():
            self._declare(free + name, parameter)

    def handle(self, parameter: Parameter) -> Tensor:
        if id(parameter) not in self._handles:
            self._declare(self.unused_name(parameter.role), parameter)
        return self._handles[id(parameter)]

    def parameter_of(self, tensor: Tensor) -> Any:
        """The parameter whose handle it is; else the tensor itself."""
        return next((each for each in self.parameters.values() if self._handles.get(id(each)) is tensor), tensor)

    def rebind(self, parameter: Parameter, value: Value) -> None:
        """`layer.name = tensor`: the parameter changes, but a handle that was read from it before does not."""
        self.handle(parameter)
        name = next(name for name, each in self.parameters.items() if each is parameter)
        new = self._handles[id(parameter)] = self.program.state_handle(name, renew=True)
        new._write(value)

    def own_state(self) -> list[tuple[str, Parameter | None, str]]:
        """What the program declared for itself, such as an optimiser's buffers: its name, its owner and its slot."""
        found = []
        for name in (*self.program.parameters, *self.program.buffers):
            if name not in self.parameters:
                prefix, _, slot = name.rpartition(".")
                owner = self.parameters.get(prefix)
                found.append((name, owner, name if owner is None else slot))
        return found

    def unused_name(self, wish: str) -> str:
        names = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(1)))
        return next(name for name in names if not self._is_taken(name))

    def _is_taken(self, name: str) -> bool:
        return name in self.program.state or name in self.program.inputs

    def _declare(self, name: str, parameter: Parameter) -> None:
        handle = self.program.declare(parameter.role, name, parameter.type, parameter.array, parameter.trainable)
        self.parameters[name], self._handles[id(parameter)] = parameter, handle


def binding_of(program: Program) -> Binding:
    # A table of programs, even a weak one, would keep them alive through their handles.
    if "_binding" not in vars(program):
        vars(program)["_binding"] = Binding(program)
    binding: Binding = vars(program)["_binding"]
    return binding


def open_binding() -> Binding:
    current = scope.open_scope()
    # A region has no parent until it is finished, but the entry block is visible from it.
    program = next(filter(None, (block._program for block in current.visible)), None) if current else None
    if program is None:
        remedy = "pass it to the rule as an argument" if current else "take its .numpy(), or work under to_static"
        raise TraceError(f"a layer's parameter is a tensor only in an open program; {remedy}")
    return binding_of(program)
