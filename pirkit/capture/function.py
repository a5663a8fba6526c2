"""`to_static`: the function that traces when it must, and otherwise goes straight to its compiled graph."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, overload

from pir import Program
from pir.dtypes import Array
from pir.errors import ArgumentError, PirError
from pirkit.capture.arguments import (
    Arguments,
    GivenTensorError,
    InputSpec,
    aligned_specs,
    conformed,
    describe,
    is_array,
    placeholders,
)
from pirkit.capture.breaks import Explanation, GraphBreakError, here
from pirkit.capture.graph import Graph
from pirkit.capture.guards import Guards
from pirkit.capture.runtime import hooks
from pirkit.capture.runtime.session import Abandon, Capture, active
from pirkit.capture.runtime.values import Wrapper, holds, is_opaque
from pirkit.capture.sizes import Sizes
from pirkit.capture.state import Stateful, open_binding
from pirkit.capture.stepping import History, Stepper
from pirkit.capture.tracing import trace

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")

_MAX_KEYS = 128
_MAX_VARIANTS = 32
_SHAPE = operator.attrgetter("shape")


class _Variant(NamedTuple):
    guards: Guards
    sizes: Sizes
    graph: Graph | None
    """None if Python has to run at every call."""


class StaticFunction(Wrapper, Generic[_P]):
    """What `to_static` returns."""

    def __init__(self, function: Callable[..., Any], input_spec: Sequence[Any] | None, full_graph: bool) -> None:
        self.__wrapped__ = function
        self._spec = input_spec
        self._variants: dict[Hashable, list[_Variant]] = {}
        self._history = History(full_graph)
        try:
            self._signature: inspect.Signature | None = inspect.signature(getattr(function, "forward", function))
        except ValueError:
            self._signature = None
        parameters = enumerate(self._signature.parameters.values() if self._signature else ())
        self._keyword_at = {place: each.name for place, each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}

    def __call__(self, /, *positional: _P.args, **keywords: _P.kwargs) -> Any:
        args, kwargs = self._normalised(positional, keywords) if keywords or self._spec else (positional, keywords)
        arrays: list[Any] = []
        try:
            key = describe((args, kwargs) if kwargs else args, arrays), bool(kwargs)
        except GivenTensorError:
            return call_in_open_program(self.__wrapped__, *args, **kwargs)
        shapes = tuple(map(_SHAPE, arrays))
        for variant in self._variants.get(key, ()):
            if variant.sizes.accept(shapes) and variant.guards.hold():
                break
        else:
            variant = self._add_variant(key, self._arguments(args, kwargs))
        graph = variant.graph
        if graph is None or (graph.written and graph.writes_shared_memory(arrays)):
            return self._step(args, kwargs)
        try:
            outputs = graph.run(arrays)
        except PirError as error:
            if self._history.full_graph:
                raise
            cause = here(f"the graph raised {type(error).__name__}")
        else:
            return graph.result(outputs, arrays)
        # The run has changed nothing. Python may have a handler for the error, or writes that come before it.
        result = self._step(args, kwargs, exact=True)
        self._history.note(cause)
        return result

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The function as a new Program, for arguments like these; with no arguments, for its `input_spec`.

        The program starts with the present state of the layers and optimisers, and is independent afterwards.
        """
        if self._spec and not kwargs and all(is_opaque(each) and not isinstance(each, InputSpec) for each in args):
            args = (*args, *placeholders(list(self._spec)))
            arguments = Arguments(self._signature, args, {}, self._spec)
        elif holds(args, lambda leaf: isinstance(leaf, InputSpec)):
            arguments = Arguments(self._signature, placeholders(args), kwargs, args)
        else:
            arguments = self._arguments(*self._normalised(args, kwargs))
        traced = trace(self.__wrapped__, arguments, is_kept=False)
        if isinstance(traced.failure, Abandon):
            raise GraphBreakError("a Program is one graph, with no Python in it", traced.failure.cause)
        if traced.failure:
            raise traced.failure
        self._history.own_state.lend(traced.tracer.binding)
        return traced.tracer.program

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The graph breaks of the calls so far, each with its `line` and `reason`. Given arguments, it calls first."""
        if args or kwargs:
            self(*args, **kwargs)
        return Explanation(self._history.breaks, self._history.effects)

    def state_dict(self) -> dict[str, Array]:
        """A copy of its optimisers' state and of its place in its random stream. The layers have their own."""
        return self._history.own_state.state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, also before the first call. If an entry does not fit, nothing changes."""
        self._history.own_state.set_state_dict(state)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: StaticFunction[Concatenate[Any, _Q]], instance: object, owner: type | None = None
    ) -> StaticFunction[_Q]: ...

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return StaticMethod(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Copied and pickled as what it wraps is: a function by its name, and a layer by its content."""
        if inspect.isfunction(self.__wrapped__):
            return self.__wrapped__.__qualname__
        return type(self), (self.__wrapped__, self._spec, self._history.full_graph)

    def __repr__(self) -> str:
        return f"<to_static of {self.__wrapped__!r}>"

    def _normalised(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # Signature.bind would take longer than all the rest of a cached call.
        while (name := self._keyword_at.get(len(args), "")) in kwargs:
            args += (kwargs.pop(name),)
        if self._spec and not (len(args) >= len(self._spec) and all(map(is_array, args)) and not kwargs):
            args = tuple(map(conformed, args, aligned_specs(self._spec, args)))
        return args, kwargs

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        arguments = Arguments(self._signature, args, kwargs, self._spec)
        arguments.check()
        return arguments

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any], exact: bool = False) -> Any:
        return Stepper(self._history, exact).run(self.__wrapped__, self._arguments(args, kwargs))

    def _add_variant(self, key: Hashable, arguments: Arguments) -> _Variant:
        traced = trace(self.__wrapped__, arguments, is_kept=True)
        tracer, failure = traced.tracer, traced.failure
        if failure is None:
            self._history.own_state.tie(tracer.binding)
        elif isinstance(failure, Abandon) and not failure.is_break:
            self._history.effects[failure.cause] = None
        elif isinstance(failure, Abandon) and self._history.full_graph:
            self._history.note(failure.cause)
        variant = _Variant(
            tracer.guards, traced.sizes, None if failure else Graph(tracer, self._history.own_state.random)
        )
        self._variants[key] = [variant, *self._variants.pop(key, ())][:_MAX_VARIANTS]
        for oldest in list(self._variants)[:-_MAX_KEYS]:
            self._variants.pop(oldest, None)
        return variant


class StaticMethod(Wrapper):
    """A `to_static` function in a class, bound to an object of it."""

    def __init__(self, function: StaticFunction[...], instance: Any) -> None:
        self._function, self._instance = function, instance
        self.__wrapped__ = MethodType(function.__wrapped__, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        return self._function.program(self._instance, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        if args or kwargs:
            self(*args, **kwargs)
        return self._function.explain()

    def state_dict(self) -> dict[str, Array]:
        return self._function.state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._function.set_state_dict(state)


class StaticLayer(StaticFunction[...]):
    """`to_static` of a layer. The layer's attributes and methods can be reached through it."""

    def train(self) -> Self:
        self.__wrapped__.train()  # type: ignore[attr-defined]
        return self

    def eval(self) -> Self:
        self.__wrapped__.eval()  # type: ignore[attr-defined]
        return self

    def state_dict(self) -> dict[str, Array]:
        return self.__wrapped__.state_dict()  # type: ignore[attr-defined]

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.__wrapped__.set_state_dict(state)  # type: ignore[attr-defined]

    @property
    def __signature__(self) -> inspect.Signature | None:
        return self._signature

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)


def call_in_open_program(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Add the ops of a call, control flow included, to the program that is open."""
    if active():
        return hooks.call(function, *args, **kwargs)
    with Capture(open_binding().program, hooks).running():
        return hooks.call(function, *args, **kwargs)


@overload
def to_static(
    function: Callable[_P, Any], input_spec: Sequence[Any] | None = None, *, full_graph: bool = False
) -> StaticFunction[_P]: ...


@overload
def to_static(
    function: None = None, input_spec: Sequence[Any] | None = None, *, full_graph: bool = False
) -> Callable[[Callable[_P, Any]], StaticFunction[_P]]: ...


def to_static(function: Any = None, input_spec: Any = None, *, full_graph: bool = False) -> Any:
    """Compile a Python function or a `Layer`. The result takes and returns NumPy arrays, and means what Python means.

    Control flow on tensors becomes part of the graph. Where Python needs a tensor's value the graph breaks, and
    `explain()` says so; with `full_graph=True` that is an error. `input_spec` has an `InputSpec` for each array.
    """
    if function is None:
        return functools.partial(to_static, input_spec=input_spec, full_graph=full_graph)
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"to_static takes a function or a Layer object, but got {function!r}")
    if input_spec is not None and not isinstance(input_spec, list | tuple):
        raise ArgumentError(f"input_spec must be a list with an entry for each argument, but is {input_spec!r}")
    function = function.__wrapped__ if isinstance(function, Wrapper) else function
    lazy_kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_kind(function) for is_kind in lazy_kinds):
        raise ArgumentError(f"to_static cannot wrap {function.__name__}, whose body runs only after it has returned")
    if isinstance(function, Stateful) and callable(function):
        return StaticLayer(function, input_spec, full_graph)
    return functools.update_wrapper(StaticFunction(function, input_spec, full_graph), function, updated=())
