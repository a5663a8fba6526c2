"""The registry of composite rules, and the tracing that gives a composite op its types and its body."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from pir import dtypes, scope, trees
from pir.attributes import Slot, attribute_key, frozen, is_plain, map_nested, nested_items
from pir.dims import Shape
from pir.errors import CallError, Location, PirError, RuleError
from pir.ir import Block, Operation, RuleBody, Value
from pir.ops.operands import as_tensor, constant, full, holds_tensors, with_shape
from pir.ops.random import KEY_TYPE, next_key
from pir.primitive import PRIMITIVE_TABLE
from pir.rule_arguments import fill_slots, has_slot, rebound, tensor_parameters, without_annotations
from pir.strides import is_dense
from pir.tensor import FUNCTIONS, Tensor, View, emit, root_of
from pir.types import TensorType

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

MAX_NESTING = 128
_MAX_TRACES = 4096

_tracing: ContextVar[tuple[str, ...]] = ContextVar("pir_rules_being_traced", default=())
_tracing_vjps: ContextVar[frozenset[str]] = ContextVar("pir_vjps_being_traced", default=frozenset())


class Trace(NamedTuple):
    body: RuleBody
    attributes: Mapping[str, Any]
    result_tree: Any
    views: tuple[tuple[int, Shape] | None, ...]
    """For each result that is a view, the operand that it views and its strides."""


class _BodyRandom:
    """Draws inside a rule derive from a key that the op is handed, so that two calls draw differently."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.argument: Value | None = None
        self._sites = 0

    def key(self) -> Value:
        self.argument = self.argument or self._block.add_argument(KEY_TYPE)
        return self.argument

    def next_site(self) -> int:
        self._sites += 1
        return self._sites - 1


@dataclass
class Composite:
    name: str
    rule: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    traces: dict[Hashable, Trace] = field(default_factory=dict)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.rule)

    @functools.cached_property
    def _tensor_parameters(self) -> list[str]:
        return tensor_parameters(self.signature)

    def emitter(self) -> Callable[..., Any]:
        """The function that users call: it looks like the rule, and emits whichever rule has its name by then."""

        @functools.wraps(self.rule)
        def emit_op(*args: Any, **kwargs: Any) -> Any:
            return COMPOSITE_TABLE[self.name](*args, **kwargs)

        emit_op.op_name = self.name  # type: ignore[attr-defined]
        return emit_op

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Emit one op."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CallError(f"{self.name}{without_annotations(self.signature)}: {error}") from None
        bound.apply_defaults()
        with scope.all_or_nothing():
            self._convert_lists(bound.arguments)
            handles: list[Tensor] = []
            arguments = map_nested(lambda item: _slot_for_tensor(item, handles), bound.arguments)
            operands = [handle.value for handle in handles]
            try:
                trace = self.trace(arguments, [operand.type for operand in operands])
            except PirError as error:
                error.location = error.location.within(scope.current_location(), self.name)
                error.operands = error.operands or _described(arguments, operands)
                raise
            if trace.body.takes_key:
                operands.append(next_key().value)
            types = [result.type for result in trace.body.block.results]
            op = scope.append(
                self.name,
                operands,
                lambda at: Operation(self.name, operands, types, trace.attributes, (), at, trace.body),
            )
        results = [Tensor(result) for result in op.results]
        for position, viewed in enumerate(trace.views):
            if viewed is not None:
                results[position]._view = self._view(arguments, handles, position, *viewed)
        return trees.rebuild(trace.result_tree, results)

    def _convert_lists(self, arguments: dict[str, Any]) -> None:
        """Make tensors of the lists of numbers that are given for parameters annotated as Tensor."""
        for name in self._tensor_parameters:
            if isinstance(arguments[name], list) and not holds_tensors(arguments[name]):
                # Real numbers take the precision of the tensors beside them, as Python's scalars do.
                beside = (item.dtype for item in nested_items(arguments) if isinstance(item, Tensor | Value))
                is_real = any(isinstance(item, float) for item in nested_items(arguments[name]))
                like = next((dtype for dtype in beside if is_real and dtype in dtypes.FLOATS), None)
                arguments[name] = constant(arguments[name], like)

    def _view(self, arguments: Any, handles: list[Tensor], position: int, viewed: int, strides: Shape) -> View:
        """Ties result `position` to the operand that the rule made it a view of."""
        pinned = [handle.copy() for handle in handles]

        def result_of(function: Callable[..., Any], base: Tensor) -> Tensor:
            tensors = [base if i == viewed else handle.copy() for i, handle in enumerate(pinned)]
            result: Tensor = trees.leaves(self.apply(function, fill_slots(arguments, tensors)))[position]
            return result

        def write(base: Tensor, content: Tensor) -> Tensor:
            result_of(self.rule, base)._write(content.value)
            return base

        base = handles[viewed]
        # The rule saw a dense operand. Of another, NumPy might have made a copy, so a write's meaning is unclear.
        passes_on = is_dense(base.shape, base._strides)
        return View(base, base.value, functools.partial(result_of, self), write if passes_on else None, strides)

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call `function`, which takes what the rule takes, with arguments given by name."""
        bound = inspect.BoundArguments(self.signature, dict(arguments))
        return function(*bound.args, **bound.kwargs)

    def trace(self, arguments: Mapping[str, Any], types: Sequence[TensorType]) -> Trace:
        """The rule's body for these arguments, in which a `Slot` stands for each operand."""
        key = attribute_key(arguments), tuple(types), _tracing_vjps.get()
        if (trace := self.traces.get(key)) is not None:
            return trace
        if len(_tracing.get()) >= MAX_NESTING:
            raise RuleError(f"rule {self.name!r} recurses forever: rules are nested more than {MAX_NESTING} deep")
        token = _tracing.set((*_tracing.get(), self.name))
        try:
            trace = self._trace(arguments, types)
        except PirError:
            raise
        except RecursionError:
            raise RuleError(f"rule {self.name!r} recurses forever, or deeper than Python allows") from None
        except Exception as error:
            raise RuleError(f"rule {self.name!r} raised {type(error).__name__}: {error}") from error
        finally:
            _tracing.reset(token)
        # A size that depends on data needs a new symbol at each call; an arbitrary object may have changed.
        if all(map(is_plain, nested_items(arguments))) and not any(op.defines for op in trace.body.block.walk()):
            if len(self.traces) >= _MAX_TRACES:
                self.traces.clear()
            self.traces[key] = trace
        return trace

    def retrace(self, arguments: Mapping[str, Any], types: Sequence[TensorType]) -> RuleBody:
        """This rule's body for a call that was made of another rule of its name."""
        original = COMPOSITE_TABLE.get(self.name)
        try:
            bound = rebound(arguments, original.signature if original else None, self.signature)
        except TypeError as error:
            raise RuleError(f"rule {self.name!r} must take the op's arguments {list(arguments)}: {error}") from None
        bound.apply_defaults()
        return self.trace(bound.arguments, types).body

    def _trace(self, arguments: Mapping[str, Any], types: Sequence[TensorType]) -> Trace:
        block = Block(types)
        random = _BodyRandom(block)
        handles = [Tensor(argument) for argument in block.arguments]
        with scope.entered(scope.Scope(block, frozenset({block}), random, location=Location())):
            returned = self.apply(self.rule, fill_slots(arguments, handles))
            results = trees.leaves(returned)
            if not results or not all(isinstance(result, Tensor) for result in results):
                raise RuleError(f"rule {self.name!r} must return a Tensor or a tuple of them, but gave {returned!r}")
            values = [result.value for result in results]
            for value in values:
                scope.check_visible(value, f"rule {self.name!r}")
            # A VJP that calls its own op gets the rule's gradient there, or it would be traced forever.
            if self.vjp and self.name not in _tracing_vjps.get():
                inputs = block.arguments[: len(types)]
                backward = self._trace_vjp(arguments, returned, [value.type for value in values], types)
                values = list(scope.append_primitive("custom_vjp", values + inputs, {}, [backward]).results)
            for position, value in enumerate(values):
                if value.op is None or value in values[:position]:
                    values[position] = emit("identity", Tensor(value)).value
        block.results = values
        holds_tensors = {name for name, value in arguments.items() if has_slot(value)}
        tensor_arguments = {name: frozen(value) for name, value in arguments.items() if name in holds_tensors}
        attributes = {name: frozen(value) for name, value in arguments.items() if name not in holds_tensors}
        defines = tuple({symbol: None for op in block for symbol in op.defines})
        body = RuleBody(block, tensor_arguments, random.argument is not None, defines)
        views = tuple(_viewed_operand(result, handles) for result in results)
        return Trace(body, MappingProxyType(attributes), trees.map_leaves(lambda _: 0, returned), views)

    def _trace_vjp(
        self, arguments: Mapping[str, Any], returned: Any, results: list[TensorType], operands: Sequence[TensorType]
    ) -> Block:
        """The backward region: (cotangents, results, operands) to a gradient for each operand."""
        assert self.vjp is not None
        block = Block([*results, *results, *operands])
        handles = [Tensor(argument) for argument in block.arguments]
        count = len(results)
        cotangent, output = trees.rebuild(returned, handles), trees.rebuild(returned, handles[count:])
        inputs = handles[2 * count :]
        try:
            call = rebound(arguments, self.signature, inspect.signature(self.vjp), cotangent, output)
        except TypeError as error:
            wanted = ", ".join(["cotangent", "output", *arguments])
            raise RuleError(f"the vjp of {self.name!r} must take ({wanted}): {error}") from None
        token = _tracing_vjps.set(_tracing_vjps.get() | {self.name})
        try:
            with scope.entered(scope.Scope(block, frozenset({block}), location=Location())):
                given = self.vjp(*fill_slots(call.args, inputs), **fill_slots(call.kwargs, inputs))
                gradients = self._gradient_for_each_operand(given, arguments, len(inputs))
                block.results = [self._checked_gradient(g, x) for g, x in zip(gradients, operands, strict=True)]
        finally:
            _tracing_vjps.reset(token)
        return block

    def _gradient_for_each_operand(self, given: Any, arguments: Mapping[str, Any], count: int) -> list[Any]:
        gradients = nested_items(given)
        if len(gradients) > count:  # entries for optional tensors that this call leaves out
            places = [item for item in nested_items(arguments) if item is None or isinstance(item, Slot)]
            if len(gradients) <= len(places):
                gradients = [g for g, place in zip(gradients, places, strict=False) if place or g is not None]
        if len(gradients) > count and all(gradient is None for gradient in gradients[count:]):
            del gradients[count:]  # entries for attributes
        if len(gradients) != count:
            raise RuleError(f"the vjp of {self.name!r} must give {count} gradients or Nones, but gave {len(gradients)}")
        return gradients

    def _checked_gradient(self, gradient: Any, operand: TensorType) -> Value:
        if gradient is None or operand.dtype not in dtypes.FLOATS:
            return full(operand.shape, 0, operand.dtype).value
        gradient = with_shape(as_tensor(gradient), operand.shape, f"a gradient from the vjp of {self.name!r}")
        scope.check_visible(gradient.value, f"the vjp of {self.name!r}")
        value: Value = gradient.astype(operand.dtype).value
        return value


def _described(arguments: Mapping[str, Any], operands: Sequence[Value]) -> str:
    types = [operand.type for operand in operands]
    return ", ".join(f"{name}: {fill_slots(value, types)}" for name, value in arguments.items() if has_slot(value))


def _slot_for_tensor(item: Any, handles: list[Tensor]) -> Any:
    if not isinstance(item, Tensor | Value | np.ndarray):
        return item
    handles.append(as_tensor(item))
    return Slot(len(handles) - 1)


def _viewed_operand(result: Tensor, handles: list[Tensor]) -> tuple[int, Shape] | None:
    base = root_of(result)
    unwritten = (i for i, handle in enumerate(handles) if handle is base and not handle._version)
    viewed = next(unwritten, None) if result._view else None
    return None if viewed is None else (viewed, result._strides)


COMPOSITE_TABLE: dict[str, Composite] = {}


def composites() -> frozenset[str]:
    """The names of the registered composites."""
    return frozenset(COMPOSITE_TABLE)


@overload
def register_composite(name: _Rule) -> _Rule: ...


@overload
def register_composite(
    name: str | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    override: bool = False,
) -> Callable[[_Rule], _Rule]: ...


def register_composite(name: Any = None, *, reference: Any = None, vjp: Any = None, override: bool = False) -> Any:
    """Register a rule, and return the function that emits it as one op.

    A rule must be a pure function of its arguments: it is traced once for each set of types and attributes.
    `reference` computes the op from arrays, for `op_check`. `vjp(cotangent, output, *args, **attributes)`
    replaces the gradient that would follow from the rule. `override` replaces a rule, for ops built from now on.
    """

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        op_name = getattr(rule, "__name__", None) if name is None or callable(name) else name
        if not isinstance(op_name, str) or not op_name or op_name == "<lambda>" or not callable(rule):
            raise RuleError(f"register_composite needs a function and a name, but got {rule!r} and {op_name!r}")
        if not all(function is None or callable(function) for function in (reference, vjp)):
            raise RuleError(f"the reference and the vjp of rule {op_name!r} must be functions")
        if op_name in PRIMITIVE_TABLE or op_name == "yield":
            raise RuleError(f"rule {op_name!r} cannot be registered: that is the name of a primitive")
        if op_name in COMPOSITE_TABLE:
            if not override:
                raise RuleError(f"rule {op_name!r} is already registered; pass override=True to replace it")
            for other in COMPOSITE_TABLE.values():
                other.traces.clear()  # they may hold the old rule's body
        COMPOSITE_TABLE[op_name] = Composite(op_name, rule, reference, vjp)
        emit_op = COMPOSITE_TABLE[op_name].emitter()
        FUNCTIONS.setdefault(op_name, emit_op)
        return emit_op

    return register(name) if callable(name) else register
