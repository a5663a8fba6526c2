"""The traces of a rule that PyTorch calls, and which of them serves a call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.overrides import TorchFunctionMode

from pir import Program, Tensor, dtypes, scope, trees
from pir.attributes import attribute_key, map_nested, nested_items
from pir.composite import COMPOSITE_TABLE, Composite
from pir.copying import inline
from pir.dims import Dim, SymDim
from pir.errors import ArgumentError, Location, PirError, UnsupportedError
from pir.forks import ForkSafe
from pir.ops import cast
from pirkit.capture.arguments import Input
from pirkit.capture.guards import Guards
from pirkit.capture.rule_traces import guarded_trace
from pirkit.capture.sizes import Shapes, Sizes
from pirkit.formats.torch_import.keys import KeyedRandom
from pirkit.formats.torch_import.rule_calls import TracedCall
from pirkit.formats.torch_import.tensors import DTYPES, dtype_of
from pirkit.torch_backend import ports
from pirkit.torch_backend.rule_kernels import CompiledCall, compiled_call

_MOST_KEYS, _MOST_VARIANTS = 128, 32
_OPERAND = object()
_ATOMS = frozenset({int, bool, str, type(None), torch.dtype})
_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Variant(NamedTuple):
    """A trace, and the calls that it serves."""

    sizes: Sizes
    guards: Guards
    compiled: CompiledCall
    draws: bool
    results: Any
    """Their structure; None for a lone tensor."""
    shapes: Shapes
    """Of the call that it was made for."""
    attributes: Any
    """Held, since the key knows some objects by their address."""


def _describe(value: Any, tensors: list[Any]) -> Any:
    """All that a trace relies on in an argument, but for sizes. Collects the tensors, in `map_nested`'s order."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.dtype, value.ndim
    if kind in _ATOMS or kind is _SizeOf:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *[_describe(item, tensors) for item in value]
    if isinstance(value, dict):
        return kind, *[(name, _describe(item, tensors)) for name, item in value.items()]
    if isinstance(value, Proxy):
        tensors.append(value)
    return attribute_key(value)


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> Any:
    return _describe((args, kwargs) if kwargs else args, tensors), not kwargs


@dataclass(frozen=True)
class _SizeOf:
    """An argument that is a symbolic size of one of the tensors."""

    place: int
    axis: int


def _concrete(value: Any, tensors: Sequence[Any]) -> Any:
    """Any other number that PyTorch's tracer keeps symbolic is fixed, since a rule's attributes are constants."""
    if isinstance(value, torch.SymInt) and isinstance(label := _size_label(value), str):
        axes = ((place, axis) for place, x in enumerate(tensors) for axis in range(x.ndim))
        if found := next((each for each in axes if _size_label(tensors[each[0]].shape[each[1]]) == label), None):
            return _SizeOf(*found)
    return _NUMBERS[type(value)](value) if type(value) in _NUMBERS else value


class _RefusingWeights(TorchFunctionMode):
    """A rule would take a PyTorch tensor that is no argument for a constant, and its gradient would be lost."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = getattr(function, "__name__", "") == "__get__"
        if not is_property and any(isinstance(x, torch.Tensor) and x.requires_grad for x in nested_items(args)):
            raise ArgumentError("a rule reads a PyTorch tensor that requires a gradient; pass it as an argument")
        return function(*args, **(kwargs or {}))


class Variants(ForkSafe):
    def __init__(self, name: str, rule: Callable[..., Any] | None) -> None:
        """`rule` is None for a registered one, which is looked up at each trace."""
        super().__init__()
        self.name, self._rule = name, rule
        self._variants: dict[Hashable, list[Variant]] = {}

    def known(self, key: Hashable, tensors: Sequence[Any]) -> Variant | None:
        """The quick way to what `find` has given before, for real tensors."""
        shapes = tuple([x.shape for x in tensors])
        for variant in self._variants.get(key, ()):
            if variant.sizes.accept(shapes) and variant.guards.hold():
                return variant
        return None

    def find(self, args: Any, kwargs: Any, tensors: Sequence[Any]) -> Variant:
        """A size is symbolic if it is so to PyTorch's tracer, or if it has changed between calls of real tensors."""
        if not tensors:
            raise ArgumentError(f"the PyTorch op of rule {self.name!r} needs a torch.Tensor among its arguments")
        args, kwargs = map_nested(lambda value: _concrete(value, tensors), (args, kwargs))
        key = key_of(args, kwargs, [])
        given = [[_size_label(size) for size in x.shape] for x in tensors]
        shapes = tuple(tuple(_hint(size) for size in x.shape) for x in tensors)
        is_symbolic = any(isinstance(label, str) for labels in given for label in labels)
        is_traced = is_symbolic or any(map(torch._subclasses.fake_tensor.is_fake, tensors))
        if is_traced:
            key = key, tuple(map(tuple, given))
        with self.lock:
            earlier = self._variants.pop(key, [])
            variant = next((each for each in earlier if each.sizes.accept(shapes) and each.guards.hold()), None)
            try:
                if variant is None:
                    labels = given if is_traced else _changed(shapes, [each.shapes for each in earlier])
                    variant = self._traced(args, kwargs, tensors, shapes, labels, is_symbolic)
                    earlier = [variant, *earlier][:_MOST_VARIANTS]
            finally:
                self._variants[key] = earlier
            for oldest in list(self._variants)[:-_MOST_KEYS]:
                del self._variants[oldest]
        return variant

    def _traced(
        self, args: Any, kwargs: Any, tensors: Sequence[Any], shapes: Shapes, labels: Any, is_symbolic: bool
    ) -> Variant:
        kinds = [_operand_dtype(x, self.name) for x in tensors]
        attributes = map_nested(lambda x: _OPERAND if isinstance(x, torch.Tensor) else x, (args, kwargs))
        sizes = _labelled_sizes(shapes, labels)

        def build(program: Program) -> Any:
            inputs = (program.input(f"x{n}", *each) for n, each in enumerate(zip(sizes.shapes, kinds, strict=True)))

            def argument(value: Any) -> Any:
                if isinstance(value, _SizeOf):
                    return sizes.shapes[value.place][value.axis]
                if isinstance(value, torch.dtype):
                    return DTYPES.get(value, value)
                return next(inputs) if value is _OPERAND else value

            positional, keywords = map_nested(argument, attributes)
            seed = functools.cache(lambda: cast(program.input(ports.KEY, [], dtypes.INT64), dtypes.UINT64).value)
            # With no line of the caller's in it, calls from many places share their kernels.
            with scope.entered(replace(scope.current_scope(), random=KeyedRandom(seed), location=Location())):
                returned = self._composite()(*positional, **keywords)
            for number, result in enumerate(trees.leaves(returned)):
                if result.dtype not in dtypes.ALL:
                    raise UnsupportedError(f"rule {self.name!r} gives {result.type}, which a PyTorch op cannot")
                program.output(f"y{number}", result)
            return None if isinstance(returned, Tensor) else trees.map_leaves(lambda _: 0, returned)

        try:
            with _RefusingWeights():
                program, results, _, guards = guarded_trace(build, sizes, is_symbolic)
        except PirError as error:
            error.location = error.location._replace(source=_callers_line())
            raise
        if self._rule is not None:  # its name means nothing to the rest of pirkit, or something else
            inline(program.entry.terminator.previous)
        compiled = compiled_call(TracedCall.of(self.name, program).text)
        return Variant(sizes, guards, compiled, ports.KEY in program.inputs, results, shapes, attributes)

    def _composite(self) -> Composite:
        return COMPOSITE_TABLE[self.name] if self._rule is None else Composite(self.name, self._rule)


def _callers_line() -> str:
    frames = (each for each in inspect.stack(0) if not _is_internal(each.frame.f_globals.get("__name__", "")))
    return next((f"{each.filename.rpartition('/')[2]}:{each.lineno}" for each in frames), "")


def _is_internal(module: str) -> bool:
    return module.partition(".")[0] in ("pirkit", "torch")


def _operand_dtype(tensor: Any, name: str) -> Any:
    try:
        return DTYPES[tensor.dtype] if tensor.is_meta and tensor.dtype in DTYPES else dtype_of(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"rule {name!r} cannot take its arguments: {error}") from None


def _size_label(size: Any) -> int | str:
    return str(size) if isinstance(size, torch.SymInt) and not size.node.expr.is_Integer else int(size)


def _hint(size: Any) -> int:
    return int(optimization_hint(size, fallback=64) if isinstance(size, torch.SymInt) else size)


def _changed(shapes: Shapes, earlier: Sequence[Shapes]) -> list[list[int | str]]:
    """Labels that are text for the sizes that have had other values."""
    return [
        [str(size) if any(each[place][axis] != size for each in earlier) else size for axis, size in enumerate(shape)]
        for place, shape in enumerate(shapes)
    ]


def _labelled_sizes(shapes: Shapes, labels: Sequence[Sequence[int | str]]) -> Sizes:
    """A size is fixed if its label is an int. Those whose labels are the same text share a symbol."""
    sizes = Sizes([Input(f"x{place}", SimpleNamespace(shape=shape), None) for place, shape in enumerate(shapes)])
    first: dict[int | str, SymDim] = {}
    replacements: dict[SymDim, Dim] = {}
    for shape, of_axes in zip(sizes.shapes, labels, strict=True):
        for size, label in zip(shape, of_axes, strict=True):
            if isinstance(size, SymDim) and (isinstance(label, int) or first.setdefault(label, size) is not size):
                replacements[size] = label if isinstance(label, int) else first[label]
    sizes.replace(replacements)
    return sizes
