"""A composite rule, and the tracing that gives its op its types and its body."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pir import dtypes, habits, scope, trees
from pir.attributes import Slot, attribute_key, frozen, is_plain, map_nested, nested_items
from pir.custom_vjp import backward_region, vjps_being_traced
from pir.dims import Shape
from pir.eager import emit_or_run
from pir.errors import Location, PirError, RuleError
from pir.ir import Block, Operation, RuleBody, Value
from pir.ops.operands import as_tensor, constant, holds_tensors
from pir.ops.random import BlockRandom, next_key
from pir.reserved import composite_name
from pir.rule_arguments import fill_slots, has_slot, rebound, refuse_writes, tensor_parameters
from pir.sameness import same_body
from pir.strides import is_dense
from pir.tensor import Tensor, View, as_view, current_host, emit, is_state, root_of
from pir.types import TensorType

if TYPE_CHECKING:
    from pir.registration import Origin

MAX_NESTING = 128
_MAX_TRACES = 4096

DISPLACED = "pirkit."
"""The prefix of a built-in rule whose name a user's rule has taken."""

_user_calls: ContextVar[int] = ContextVar("pir_calls_of_user_rules", default=0)


Views = tuple[tuple[int, Shape] | None, ...]
"""For each result that is a view, the operand that it views and its strides."""


class Trace(NamedTuple):
    body: RuleBody
    attributes: Mapping[str, Any]
    result_tree: Any
    views: Views

    def is_like(self, other: Trace) -> bool:
        same_results = (repr(self.result_tree), self.views) == (repr(other.result_tree), other.views)
        return same_results and same_body(self.body, other.body)


class RuleCall(NamedTuple):
    """A rule and its arguments, in which a `Slot` stands for each operand."""

    composite: Composite
    arguments: Mapping[str, Any]
    types: Sequence[TensorType]
    strides: tuple[Shape, ...]
    state: Collection[int]
    """The operands that are parameters or buffers, or views of them."""

    def trace(self) -> Trace:
        """Run the rule now."""
        composite, arguments, types, strides, state = self
        name = composite.name
        block = Block(types)
        random = BlockRandom(block)
        handles = [Tensor(argument) for argument in block.arguments]
        refuse_writes(f"rule {name!r}", arguments, handles, state)
        with _nested(name), scope.entered(scope.Scope(block, frozenset({block}), random, location=Location())):
            given = list(map(_strided, handles, strides)) or handles
            returned = composite.apply(composite.rule, fill_slots(arguments, given))
            results = trees.leaves(returned)
            if not results or not all(isinstance(result, Tensor) for result in results):
                raise RuleError(f"rule {name!r} must return a Tensor or a tuple of them, but gave {returned!r}")
            values = [result.value for result in results]
            for value in values:
                scope.check_visible(value, f"rule {name!r}")
            # A VJP that calls its own op gets the rule's gradient there, or it would be traced forever.
            if composite.vjp and name not in vjps_being_traced.get():
                inputs = block.arguments[: len(types)]
                backward = backward_region(name, composite.vjp, composite.signature, arguments, returned, types, state)
                values = list(scope.append_primitive("custom_vjp", values + inputs, {}, [backward]).results)
            block.results = _separate_results(values)
        stored = {name: frozen(value) for name, value in arguments.items()}
        tensor_arguments = {name: value for name, value in stored.items() if has_slot(value)}
        attributes = {name: value for name, value in stored.items() if name not in tensor_arguments}
        body = RuleBody(block, tensor_arguments, random.argument is not None)
        views = tuple(_viewed_operand(result, handles) for result in results)
        return Trace(body, MappingProxyType(attributes), trees.map_leaves(lambda _: 0, returned), views)


@contextmanager
def _nested(name: str) -> Iterator[None]:
    """Inside the rule `name`. Whatever it raises becomes a PirError."""
    if scope.rule_depth.get() >= MAX_NESTING:
        raise RuleError(f"rule {name!r} recurses forever: rules are nested more than {MAX_NESTING} deep")
    token = scope.rule_depth.set(scope.rule_depth.get() + 1)
    try:
        yield
    except PirError:
        raise
    except RecursionError:
        raise RuleError(f"rule {name!r} recurses forever, or deeper than Python allows") from None
    except Exception as error:
        raise RuleError(f"rule {name!r} raised {type(error).__name__}: {error}{habits.error_hint(error)}") from error
    finally:
        scope.rule_depth.reset(token)


@dataclass
class Composite:
    name: str
    rule: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    traces: dict[Hashable, tuple[Trace, bool]] = field(default_factory=dict)
    """The last trace for each set of types and attributes, and whether no code of the user's had a part in it."""
    displaced: Composite | None = None
    """The built-in rule that had this name, under another. What called that one goes on calling it."""
    origin: Origin | None = None

    @functools.cached_property
    def is_built_in(self) -> bool:
        """Whether the rule and the vjp are those that pirkit itself gave this name."""
        own = BUILT_IN.get(self.name.removeprefix(DISPLACED))
        return own is not None and self.rule is own.rule and self.vjp is own.vjp

    @property
    def overrides_built_in(self) -> bool:
        return self.name in BUILT_IN and not self.is_built_in and not self.displaced

    def current(self) -> Composite:
        """What this one's emitter emits by now."""
        now = COMPOSITE_TABLE.get(self.name, self)
        return now.displaced if now.displaced and self.is_built_in else now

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
            return emit_or_run(self.current(), args, kwargs)

        emit_op.composite = self  # type: ignore[attr-defined]
        emit_op.op_name = self.name  # type: ignore[attr-defined]
        return emit_op

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Emit one op."""
        bound = habits.bound_call(self.name, self.signature, args, kwargs)
        bound.apply_defaults()
        with scope.all_or_nothing():
            self._convert_lists(bound.arguments)
            handles: list[Tensor] = []
            arguments = map_nested(lambda item: _slot_for_tensor(item, handles), bound.arguments)
            operands = [handle.value for handle in handles]
            state = () if self.is_built_in else _state_operands(bound.arguments)
            try:
                trace = self.trace(arguments, [operand.type for operand in operands], state=state)
            except PirError as error:
                if scope.current_scope().is_sketch and operands and self._may_give_one_tensor():
                    return _without_body(self.name, operands)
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
        for position, viewed in enumerate(self._views(trace, arguments, handles)):
            if viewed is not None:
                results[position]._view = self._view(arguments, handles, position, *viewed)
        return trees.rebuild(trace.result_tree, results)

    def _may_give_one_tensor(self) -> bool:
        return not str(self.signature.return_annotation).startswith(("tuple", "list"))

    def _convert_lists(self, arguments: dict[str, Any]) -> None:
        """Make tensors of the lists of numbers that are given for parameters annotated as Tensor."""
        for name in self._tensor_parameters:
            if isinstance(arguments[name], list) and not holds_tensors(arguments[name]):
                # Real numbers take the precision of the tensors beside them, as Python's scalars do.
                beside = (item.dtype for item in nested_items(arguments) if isinstance(item, Tensor | Value))
                is_real = any(isinstance(item, float) for item in nested_items(arguments[name]))
                like = next((dtype for dtype in beside if is_real and dtype in dtypes.FLOATS), None)
                arguments[name] = constant(arguments[name], like)

    def _views(self, trace: Trace, arguments: Mapping[str, Any], handles: list[Tensor]) -> Views:
        """`trace` saw dense operands. Of a strided one, NumPy may copy what it would otherwise view."""
        if not any(trace.views) or all(is_dense(handle.shape, handle._strides) for handle in handles):
            return trace.views
        strides = tuple(handle._strides for handle in handles)
        return self.trace(arguments, [handle.type for handle in handles], strides).views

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
        return View(base, base.value, functools.partial(result_of, self), write, strides)

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call `function`, which takes what the rule takes, with arguments given by name."""
        bound = inspect.BoundArguments(self.signature, dict(arguments))
        return function(*bound.args, **bound.kwargs)

    def trace(
        self,
        arguments: Mapping[str, Any],
        types: Sequence[TensorType],
        strides: tuple[Shape, ...] = (),
        state: Collection[int] = (),
    ) -> Trace:
        """The rule's body for these arguments, in which a `Slot` stands for each operand.

        The operands are dense unless their `strides` are given, which decide only what is a view. A user's rule may
        read anything, so it runs at every call, and so does a built-in one that calls it.
        """
        key = attribute_key(arguments), tuple(types), strides, vjps_being_traced.get()
        last, is_lasting = self.traces.get(key, (None, False))
        if last and is_lasting:
            return last
        calls_before, call = _user_calls.get(), RuleCall(self, arguments, types, strides, state)
        if not self.is_built_in:
            _user_calls.set(calls_before + 1)
        host = None if self.is_built_in else current_host.get()
        trace: Trace = host.run_rule(call) if host else call.trace()
        if last and last.is_like(trace):
            return last  # equal calls share one body
        # A size that depends on data needs a new symbol at each call; an arbitrary object may have changed.
        if all(map(is_plain, nested_items(arguments))) and not any(op.defines for op in trace.body.block.walk()):
            if len(self.traces) >= _MAX_TRACES:
                self.traces.clear()
            self.traces[key] = trace, _user_calls.get() == calls_before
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


def _state_operands(arguments: Mapping[str, Any]) -> list[int]:
    def holds_state(item: Any) -> bool:
        if isinstance(item, Value) and item.op is None and (program := item.block and item.block.program):
            return item in program.parameters.values() or item in program.buffers.values()
        return isinstance(item, Tensor) and is_state(item)

    operands = [item for item in nested_items(arguments) if isinstance(item, Tensor | Value | np.ndarray)]
    return [position for position, item in enumerate(operands) if holds_state(item)]


def _without_body(name: str, operands: Sequence[Value]) -> Tensor:
    return Tensor(scope.append(name, operands, lambda _: Operation(name, operands, [operands[0].type])).result)


def _strided(handle: Tensor, strides: Shape) -> Tensor:
    return as_view(handle, Tensor.copy, lambda _, content: content, strides)


def _separate_results(values: Sequence[Value]) -> list[Value]:
    """Lowering moves each result of the op to an op of the body, so no two may be one, and none an argument."""
    results: dict[Value, None] = {}
    for value in values:
        results[emit("identity", Tensor(value)).value if value.op is None or value in results else value] = None
    return list(results)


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
BUILT_IN: dict[str, Composite] = {}


def op_name_of(op: Any) -> Any:
    """Where users name an op, its function serves too, and so does the name under which they registered it."""
    if isinstance(op, str) and composite_name(op) in COMPOSITE_TABLE:
        return composite_name(op)
    return composite.name if (composite := composite_of(op)) else getattr(op, "op_name", op)


def composite_of(op: Any) -> Composite | None:
    """The rule that a function from `register_composite` emits."""
    first = getattr(op, "composite", None)
    return first.current() if isinstance(first, Composite) else None
