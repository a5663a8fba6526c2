"""The handle that ops take and return."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from pir import habits, scope
from pir.attributes import attribute_key, map_nested
from pir.dims import Dim, Shape
from pir.dtypes import Array, DType, DTypeLike
from pir.errors import CallError, DTypeError, PirError, RuleError, ShapeError, TraceError
from pir.ir import Value
from pir.strides import dense_strides, is_dense
from pir.types import TensorType

_Function = TypeVar("_Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What Tensor's methods call, by name: the calling layer and the composites, which both stand above this file."""

serial_numbers = itertools.count(1)


class Host(Protocol):
    """What runs Python beside the program that it builds, and so can give a Tensor's data: `to_static`."""

    def created(self, tensor: Tensor) -> None: ...

    def wrote(self, tensor: Tensor) -> None: ...

    def data(self, tensor: Tensor, wanted_by: str) -> Array: ...

    def run_rule(self, call: Any) -> Any: ...


current_host: ContextVar[Host | None] = ContextVar("pir_host", default=None)


def backs_method(function: _Function) -> _Function:
    FUNCTIONS[function.__name__] = function
    return function


def _call(name: str, *args: Any, **kwargs: Any) -> Tensor:
    if name not in FUNCTIONS:
        raise RuleError(f"no rule named {name!r} is registered; import prim_rules or pirkit first")
    try:
        result: Tensor = FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        if not isinstance(error, PirError):
            habits.check_call(FUNCTIONS[name], args, kwargs)
        raise
    return result


def _operator(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: _call(name, self, other)


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """`x + y`, `y + x` and `x += y`."""
    return (
        _operator(name),
        lambda self, other: _call(name, other, self),
        lambda self, other: _call("assign", self, _call(name, self, other)),
    )


def _forwarded(name: str) -> Callable[..., Tensor]:
    return lambda self, *args, **kwargs: _call(name, self, *args, **kwargs)


def _reduction(name: str) -> Callable[..., Tensor]:
    """The method takes NumPy's `keepdims` as well as the op's `keepdim`."""

    def method(self: Tensor, *args: Any, keepdims: bool | None = None, **kwargs: Any) -> Tensor:
        if keepdims is not None and kwargs.setdefault("keepdim", keepdims) != keepdims:
            raise CallError(f"{name}: keepdim and keepdims are one argument, but they differ")
        return _call(name, self, *args, **kwargs)

    return method


@dataclass
class View:
    """Ties a Tensor to the one that NumPy would have it share memory with."""

    base: Tensor
    seen: Value
    """The base's value when the view last read it."""
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor] | None
    """(base, the view's new content) to the base's new content; None if the view cannot be written."""
    strides: Shape
    index: Hashable = None
    """The `index_key` of the index that made it, if one did."""
    root: Tensor = field(init=False)
    """Where the chain of views ends. While it still has `root_seen`, no view of the chain needs a look."""
    root_seen: Value = field(init=False)

    def __post_init__(self) -> None:
        self.root = root_of(self.base)
        self.saw(self.seen)

    def saw(self, base: Value) -> None:
        self.seen, self.root_seen = base, self.root.value


class Tensor:
    """A mutable handle on an immutable Value. A write points the handle at a new Value."""

    __slots__ = ("__weakref__", "_earlier", "_on_write", "_serial", "_value", "_version", "_view")
    __array_ufunc__ = None  # makes `array + tensor` reach __radd__

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise DTypeError(f"Tensor wraps a Value, but got {type(value).__name__}; use pk.constant for data")
        self._value = value
        self._serial = next(serial_numbers)
        self._version = 0
        self._earlier: list[Value] = []
        self._view: View | None = None
        self._on_write: Callable[[Value], None] | None = None
        if host := current_host.get():
            host.created(self)

    @property
    def value(self) -> Value:
        """The present IR Value."""
        if self._view is None:
            return self._value
        stale, handle = [], self
        while (view := handle._view) and view.root.value is not view.root_seen:
            stale.append((handle, view))
            handle = view.base
        value = handle._value
        for handle, view in reversed(stale):
            value = handle._read_again(view, value)
        return value

    def _read_again(self, view: View, base: Value) -> Value:
        if base is view.seen:
            return self._value
        current = scope.open_scope()
        if current is None and base.block:
            with scope.insert_before(base.block.terminator):
                return self._read_again(view, base)
        value = view.read(Tensor(base)).value
        if current and self._serial >= current.first_serial:  # what a region computes must not outlive it
            self._move_to(value)
            view.saw(base)
        else:
            self._earlier.append(value)
        return value

    def _move_to(self, value: Value) -> None:
        self._earlier.append(self._value)
        self._value = value

    @property
    def type(self) -> TensorType:
        return self._value.type

    @property
    def shape(self) -> Shape:
        return self._value.type.shape

    @property
    def ndim(self) -> int:
        return len(self._value.type.shape)

    @property
    def size(self) -> Dim:
        return self._value.type.size

    @property
    def dtype(self) -> DType:
        return self._value.type.dtype

    @property
    def T(self) -> Tensor:
        return _call("transpose", self)

    @property
    def inplace_version(self) -> int:
        """How many writes this tensor, or the one that it views, has had."""
        return root_of(self)._version

    @property
    def _strides(self) -> Shape:
        return self._view.strides if self._view else dense_strides(self.shape)

    def _write(self, value: Value) -> None:
        if self._view is not None:
            return self._write_through(value)
        current = scope.current_scope()
        if self._serial < current.first_serial:
            current.outer_writes.setdefault(self, (self._value, self._version))
        elif self._on_write:
            self._on_write(value)
        self._move_to(value)
        self._version += 1
        if host := current_host.get():
            host.wrote(self)

    def _write_through(self, value: Value) -> None:
        written, handle = [], self
        while view := handle._view:
            if view.write is None:
                raise TraceError(
                    "this tensor is a view of another, and a write cannot be passed on through it; "
                    "write to the original, or to a .copy()"
                ).at(scope.current_location())
            written.append((handle, view, value))
            handle, value = view.base, view.write(Tensor(view.base.value), Tensor(value)).value
        handle._write(value)
        for handle, view, value in reversed(written):
            if handle._serial >= scope.current_scope().first_serial:
                handle._move_to(value)
                view.saw(view.base.value)
            handle._version += 1

    def copy(self) -> Tensor:
        """A handle on the same content that later writes do not share."""
        return Tensor(self.value)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return _call("cast", self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return _call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def ravel(self) -> Tensor:
        dense = is_dense(self.shape, self._strides)
        return (self if dense else self.copy()).reshape([self.size])

    def flatten(self) -> Tensor:
        return self.copy().reshape([self.size])

    swapaxes = _forwarded("swapaxes")
    squeeze = _forwarded("squeeze")
    clip = _forwarded("clip")
    cumsum = _forwarded("cumsum")
    sum = _reduction("sum")
    prod = _reduction("prod")
    mean = _reduction("mean")
    max = _reduction("max")
    min = _reduction("min")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")
    any = _reduction("any")
    all = _reduction("all")

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__ = _forwarded("negative")
    __abs__ = _forwarded("abs")
    __invert__ = _forwarded("bitwise_not")
    __pos__ = __copy__ = copy
    __getitem__ = _operator("get_item")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _call("equal", self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _call("not_equal", self, other)

    def __setitem__(self, index: Any, value: Any) -> None:
        # `x[i] += y` has written through the view x[i] by the time that Python stores the view back.
        view = value._view if isinstance(value, Tensor) else None
        wrote_through = view and view.base is self and value._version and view.seen is self.value
        if not (view and wrote_through and view.index == index_key(index)):
            self._write(_call("set_value", self, index, value).value)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a 0-d tensor has no length").at(scope.current_location())
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def _data(self, wanted_by: str) -> Array:
        if host := current_host.get():
            return host.data(self, wanted_by)
        raise TraceError(
            f"{wanted_by} needs the data of a {self.type} tensor, which exists only when the program runs; "
            "use pk.where, pk.cond or pk.while_loop to act on it"
        ).at(scope.current_location())

    def numpy(self) -> Array:
        """A copy of the data. Only a function under `to_static` has any, at the cost of a graph break."""
        return self._data("numpy()").copy()

    def item(self) -> Any:
        return self._data("item()").item()

    def tolist(self) -> Any:
        return self._data("tolist()").tolist()

    def __bool__(self) -> bool:
        return bool(self._data("a truth test"))

    def __int__(self) -> int:
        return int(self._data("int()").item())

    def __float__(self) -> float:
        return float(self._data("float()").item())

    def __index__(self) -> int:
        return self._data("an index").__index__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._data("NumPy"), dtype)

    def __str__(self) -> str:
        return str(self._data("str()")) if _has_data() else repr(self)

    def __format__(self, spec: str) -> str:
        return format(self._data("format()"), spec) if _has_data() else repr(self)

    def __repr__(self) -> str:
        return f"<Tensor {self.type}>"

    if not TYPE_CHECKING:  # a type checker would take every name for a member

        def __getattr__(self, name: str) -> Any:
            raise habits.missing_member(name)


def _has_data() -> bool:
    """A rule means the same under `to_static` as elsewhere, so there a Tensor shows only its type."""
    return current_host.get() is not None and not scope.rule_depth.get()


def emit(name: str, /, *operands: Tensor, **attributes: Any) -> Tensor:
    """Add one primitive op with one result. It neither broadcasts nor promotes."""
    return Tensor(scope.append_primitive(name, [operand.value for operand in operands], attributes).results[0])


def as_view(
    base: Tensor,
    read: Callable[[Tensor], Tensor],
    write: Callable[[Tensor, Tensor], Tensor] | None,
    strides: Shape,
    index: Hashable = None,
) -> Tensor:
    """`read(base)`, as a handle that follows writes to `base` and passes its own on."""
    seen = base.value
    result = Tensor(read(Tensor(seen)).value)
    result._view = View(base, seen, read, write, strides, index)
    return result


def index_key(index: Any) -> Hashable:
    """Equal only for indices that select the same, though a Tensor in one is written in between."""
    return attribute_key(map_nested(lambda item: item.value if isinstance(item, Tensor) else item, [index]))


def root_of(handle: Tensor) -> Tensor:
    """The Tensor that `handle` views, through any chain of views; itself if it is no view."""
    return handle._view.root if handle._view else handle


def history(handle: Tensor) -> list[Value]:
    """The Values that `handle` has stood for, the present one included."""
    present = handle.value
    return list(dict.fromkeys([*handle._earlier, handle._value, present]))


def is_state(handle: Tensor) -> bool:
    """Whether a write to `handle` is meant to reach a parameter or buffer."""
    return root_of(handle)._on_write is not None
