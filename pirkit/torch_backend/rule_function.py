"""What `pk.torch_op` returns: the way from a rule's arguments to a traced call, and back from its results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch._library.custom_ops import CustomOpDef
from torch.fx.experimental.symbolic_shapes import optimization_hint

from pir import Program, Tensor, dtypes, scope, trees
from pir.attributes import attribute_key, map_nested, nested_items
from pir.composite import COMPOSITE_TABLE, Composite, op_name_of
from pir.copying import inline
from pir.dims import Dim, SymDim
from pir.errors import ArgumentError, Location, PirError, UnsupportedError, did_you_mean
from pir.forks import ForkSafe
from pir.ops import cast
from pirkit.capture.arguments import Input
from pirkit.capture.guards import Guards
from pirkit.capture.rule_traces import guarded_trace
from pirkit.capture.sizes import Shapes, Sizes
from pirkit.formats.torch_import.keys import KeyedRandom
from pirkit.formats.torch_import.rule_calls import TracedCall, op_identifier
from pirkit.formats.torch_import.tensors import DTYPES, dtype_of
from pirkit.torch_backend import ports
from pirkit.torch_backend.rule_dispatch import dispatch, is_unwatched, register_kernels, run_directly
from pirkit.torch_backend.rule_kernels import CompiledCall, compiled_call

_MOST_KEYS, _MOST_VARIANTS = 128, 32
_ATOMS = frozenset({int, bool, str, type(None), torch.dtype})
_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _Variant(NamedTuple):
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
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *[_describe(item, tensors) for item in value]
    if isinstance(value, dict):
        return kind, *[(name, _describe(item, tensors)) for name, item in value.items()]
    return _describe(_NUMBERS[kind](value), tensors) if kind in _NUMBERS else attribute_key(value)


def _attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return DTYPES.get(value, value)
    return _NUMBERS[type(value)](value) if type(value) in _NUMBERS else value


def _promoted(arguments: Any) -> Any:
    """Autocast leaves some tensors in half precision and others not. They meet in the widest of their dtypes."""
    kinds = {x.dtype for x in nested_items(arguments) if isinstance(x, torch.Tensor)}
    if len(kinds & {torch.float16, torch.bfloat16, torch.float32}) < 2:
        return arguments
    halves = torch.float16, torch.bfloat16
    return map_nested(lambda x: x.float() if isinstance(x, torch.Tensor) and x.dtype in halves else x, arguments)


class _Traces(ForkSafe):
    """The traces of one rule."""

    def __init__(self, name: str, rule: Callable[..., Any] | None) -> None:
        """`rule` is None for a registered one, which is looked up at each trace."""
        super().__init__()
        self.name, self._rule = name, rule
        self.op = register_kernels(op_identifier(name))
        self._variants: dict[Hashable, list[_Variant]] = {}

    @torch.compiler.disable
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_go_directly: bool = True) -> Any:
        if torch.is_autocast_enabled("cpu"):
            args, kwargs = _promoted((args, kwargs))
        tensors: list[Any] = []
        key = _describe((args, kwargs) if kwargs else args, tensors), not kwargs
        is_direct = may_go_directly and is_unwatched(tensors)
        if is_direct:
            shapes = tuple([x.shape for x in tensors])
            for variant in self._variants.get(key, ()):
                if variant.sizes.accept(shapes) and variant.guards.hold():
                    break
            else:
                variant = self._variant_for(key, args, kwargs, tensors)
        else:
            variant = self._variant_for(key, args, kwargs, tensors)
            _guard_compiled_code(self.name, variant.guards)
        if variant.draws:
            tensors.append(torch.randint(2**53, (), device="cpu"))
        results = run_directly(variant.compiled, tensors) if is_direct else dispatch(variant.compiled.call, tensors)
        return results[0] if variant.results is None else trees.rebuild(variant.results, results)

    def _variant_for(self, key: Hashable, args: Any, kwargs: Any, tensors: Sequence[Any]) -> _Variant:
        """A size is symbolic if it is so to PyTorch's tracer, or if it has changed between calls of real tensors."""
        if not tensors:
            raise ArgumentError(f"the PyTorch op of rule {self.name!r} needs a torch.Tensor among its arguments")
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
    ) -> _Variant:
        kinds = [_operand_dtype(x, self.name) for x in tensors]
        attributes = map_nested(lambda x: _OPERAND if isinstance(x, torch.Tensor) else _attribute(x), (args, kwargs))
        sizes = _labelled_sizes(shapes, labels)

        def build(program: Program) -> Any:
            inputs = (program.input(f"x{n}", *each) for n, each in enumerate(zip(sizes.shapes, kinds, strict=True)))
            positional, keywords = map_nested(lambda x: next(inputs) if x is _OPERAND else x, attributes)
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
            program, results, _, guards = guarded_trace(build, sizes, is_symbolic)
        except PirError as error:
            error.location = error.location._replace(source=_callers_line())
            raise
        if self._rule is not None:  # its name means nothing to the rest of pirkit, or something else
            inline(program.entry.terminator.previous)
        compiled = compiled_call(TracedCall.of(self.name, program).text)
        return _Variant(sizes, guards, compiled, ports.KEY in program.inputs, results, shapes, attributes)

    def _composite(self) -> Composite:
        return COMPOSITE_TABLE[self.name] if self._rule is None else Composite(self.name, self._rule)


_OPERAND = object()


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


def _guard_compiled_code(name: str, guards: Guards) -> None:
    """TorchDynamo does not look into the rule, so it is told when to compile again."""

    def add(builder: Any, guard: Any) -> None:
        text = f"what the rule {name!r} reads is unchanged"
        builder.guard_manager.root.add_lambda_guard(lambda _: guards.hold(), [text], None)

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(add))


_TRACES: list[_Traces] = []


@torch._dynamo.nonstrict_trace
def _call_in_graph(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _TRACES[number].call(args, kwargs)


class _CheckedOverload(torch._ops.OpOverload):
    """The registered op, but called with the rule's arguments."""

    def __init__(self, traces: _Traces) -> None:
        self.__dict__.update(vars(traces.op), _traces=traces)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._traces.call(args, kwargs, may_go_directly=False)


class RuleFunction(CustomOpDef):
    """Its base class is what lets `torch.library.opcheck` take it."""

    def __init__(self, rule: Callable[..., Any], name: str, is_registered: bool) -> None:
        self.__name__, self.__doc__, self.__signature__ = name, rule.__doc__, inspect.signature(rule)
        self._given = name if is_registered else rule
        self._traces, self._number = _Traces(name, None if is_registered else rule), len(_TRACES)
        self._opoverload = _CheckedOverload(self._traces)
        _TRACES.append(self._traces)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _call_in_graph(self._number, args, kwargs)
        return self._traces.call(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return rule_function, (self._given,)

    def __repr__(self) -> str:
        return f"<PyTorch op of rule {self.__name__!r}>"


@torch.compiler.disable
def rule_function(rule: Any) -> RuleFunction:
    if isinstance(rule, RuleFunction):
        return rule
    name = found if isinstance(found := op_name_of(rule), str) and found in COMPOSITE_TABLE else None
    if name is None and isinstance(rule, str):
        raise ArgumentError(f"torch_op: no rule is named {rule!r}{did_you_mean(rule, COMPOSITE_TABLE)}")
    if name is None and (not callable(rule) or isinstance(rule, type | torch.nn.Module)):
        raise ArgumentError(f"torch_op takes a rule, its name, or a function of pirkit's ops, but got {rule!r}")
    if name is None:
        return _rule_function(rule, getattr(rule, "__name__", type(rule).__name__), False)
    return _rule_function(COMPOSITE_TABLE[name].rule, name, True)


_rule_function = functools.cache(RuleFunction)
