"""The arguments of a call: the arrays among them, their names and specs, and the key under which traces are kept."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pir import Tensor, dims, dtypes
from pir.attributes import nested_items
from pir.dims import Dim
from pir.dtypes import DType, DTypeLike
from pir.errors import ArgumentError, ShapeError
from pir.feed import as_array, bind_sizes
from pir.types import TensorType
from pirkit.capture.runtime.values import ATOMS, assembled, holds, is_opaque, parts, replace_leaves
from pirkit.capture.state import Parameter

_ARRAY_TYPES = frozenset({np.ndarray, np.memmap})


class InputSpec:
    """The shape and dtype of an argument of a `to_static` function.

    A size is an int, the name of a symbol, or None or -1 for a symbol of its own. `name` names the program's input.
    """

    def __init__(
        self, shape: Iterable[Dim | str | None], dtype: DTypeLike = "float32", name: str | None = None
    ) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise ArgumentError(f"InputSpec: the shape must be a list of sizes, but is {shape!r}")
        self.shape = tuple(None if size is None or size == -1 else dims.as_dim(size) for size in shape)
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            raise ShapeError(f"InputSpec: a size must be -1 or more, but the shape is {list(self.shape)}")
        self.dtype, self.name = dtypes.as_dtype(dtype), name

    def __repr__(self) -> str:
        return f"InputSpec({list(self.shape)}, {self.dtype.name!r})"


class GivenTensorError(Exception):
    """The call is made from inside an open program."""


def is_array(value: Any) -> bool:
    return (type(value) in _ARRAY_TYPES or isinstance(value, np.generic)) and value.dtype in dtypes.STORABLE


def refuse_gradient(value: Any) -> None:
    """Raise for a PyTorch tensor whose gradient would be lost on its way to an array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "a to_static function was given a PyTorch tensor that requires a gradient, which its NumPy results cannot "
            "carry. Pass tensor.detach() if no gradient is wanted. For one, use pk.grad inside the function, or write "
            'it in PyTorch under torch.compile(backend="pirkit"), or make a differentiable PyTorch op of it with '
            "pk.torch_op"
        )


def describe(value: Any, arrays: list[Any]) -> Any:
    """All that a trace may rely on in an argument, but for sizes and the insides of objects. Collects the arrays."""
    kind = type(value)
    if kind in _ARRAY_TYPES and value.dtype in dtypes.STORABLE:
        arrays.append(value)
        return value.dtype, value.ndim
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_fields")):
        key = [kind]
        for item in value:  # on the path of every call, where a comprehension's frame would show
            key.append(describe(item, arrays))
        return tuple(key)
    if kind in ATOMS:
        return kind, repr(value) if kind in (float, complex, range) else value
    if kind is dict or kind is OrderedDict:
        # The text tells equal keys apart, such as 1 and 1.0.
        return kind, *[(key, type(key) is str or repr(key), describe(item, arrays)) for key, item in value.items()]
    if kind is slice:
        return kind, describe((value.start, value.stop, value.step), arrays)
    if is_array(value):
        arrays.append(value)
        return kind
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        raise GivenTensorError
    refuse_gradient(value)
    return id(value)  # the guards keep it alive


class Input(NamedTuple):
    name: str
    array: Any
    spec: InputSpec | None

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype((self.spec or self.array).dtype)

    @property
    def declared_shape(self) -> tuple[Dim, ...]:
        assert self.spec is not None
        return tuple(dims.symbol(f"{self.name}_{i}") if n is None else n for i, n in enumerate(self.spec.shape))


class Arguments:
    """One call's arguments, looked at closely. It is made only when no compiled graph takes the call."""

    def __init__(
        self, signature: inspect.Signature | None, args: Sequence[Any], kwargs: dict[str, Any], spec: Any
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self.inputs: list[Input] = []
        self.others: list[tuple[str, Any]] = []
        """The leaves that are no arrays, with their names."""
        specs = aligned_specs(spec, args)
        for name, value, wanted in zip(_positional_names(signature), args, specs, strict=False):
            self._collect(name, value, wanted)
        for name, value in kwargs.items():
            self._collect(name, value, None)

    def _collect(self, name: str, value: Any, spec: Any) -> None:
        items = parts(value)
        if items is not None:
            specs = parts(spec) or {}
            for key, item in items.items():
                self._collect(f"{name}_{key}", item, specs.get(key))
        elif is_array(value):
            spec = spec if isinstance(spec, InputSpec) else None
            name = (spec and spec.name) or name
            while any(name == other.name for other in self.inputs):
                name += "_"
            self.inputs.append(Input(name, value, spec))
        else:
            self.others.append((name, value))

    def check(self) -> None:
        """Raise unless each array fits its spec."""
        specified = [each for each in self.inputs if each.spec]
        for each in specified:
            as_array(each.array, each.dtype, f"input {each.name!r}")
        types = {each.name: TensorType(each.array.dtype, each.declared_shape) for each in specified}
        bind_sizes(types, [each.array.shape for each in specified])

    def with_arrays(self, replacements: Iterable[Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with something else for each array in turn."""
        args, kwargs = _substituted((tuple(self.args), self.kwargs), iter(replacements))
        return args, kwargs


def _substituted(value: Any, replacements: Iterator[Any]) -> Any:
    items = parts(value)
    if items is None:
        return next(replacements) if is_array(value) else value
    return assembled(type(value), {key: _substituted(item, replacements) for key, item in items.items()})


def _positional_names(signature: inspect.Signature | None) -> Iterator[str]:
    rest = "args"
    for parameter in signature.parameters.values() if signature else ():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield parameter.name
        elif parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
    yield from (f"{rest}_{position}" for position in range(1 << 30))


def _is_spec(value: Any) -> bool:
    return isinstance(value, InputSpec)


def aligned_specs(spec: Sequence[Any] | None, args: Sequence[Any]) -> list[Any]:
    """The entry of `input_spec` for each argument. If it is shorter than they are, it skips those without arrays."""
    if spec is None:
        return [None] * len(args)
    if len(spec) == len(args):
        return list(spec)
    places = [position for position, value in enumerate(args) if holds(value, is_array)]
    if len(places) < len(spec) or not all(holds(entry, _is_spec) for entry in spec):
        places = list(range(int(bool(args) and is_opaque(args[0])), len(args)))  # a method's own object has none
    if any(holds(entry, _is_spec) for entry in spec[len(places) :]):
        raise ArgumentError(f"input_spec has {len(spec)} entries, but the call has {len(places)} arguments for them")
    by_place = dict(zip(places, spec, strict=False))
    return [by_place.get(position) for position in range(len(args))]


def conformed(value: Any, spec: Any) -> Any:
    """An argument in which what a spec describes is an array, though a list or a number was passed."""
    if isinstance(spec, InputSpec):
        for leaf in nested_items(value) if isinstance(value, list | tuple) else [value]:
            refuse_gradient(leaf)
        return value if is_array(value) or isinstance(value, Tensor) else as_array(value, spec.dtype, "an argument")
    specs, items = parts(spec), parts(value)
    if specs is None:
        return value
    if items is None or not specs.keys() <= items.keys():
        raise ArgumentError(f"an argument must have the structure of its spec {spec}, but is a {type(value).__name__}")
    new = {key: conformed(item, specs.get(key)) for key, item in items.items()}
    return value if all(new[key] is items[key] for key in items) else assembled(type(value), new)


def placeholders(spec: Any) -> Any:
    """Arguments that fit `spec`, for a trace that looks at no data and at no symbolic size."""

    def stand_in(leaf: Any) -> Any:
        if not _is_spec(leaf):
            return leaf
        return np.broadcast_to(np.zeros((), leaf.dtype), [size if isinstance(size, int) else 2 for size in leaf.shape])

    return replace_leaves(spec, stand_in)
