"""Tracing a whole call into one program, with no side effect, so that the trace can be repeated or given up."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from passes.pruning import remove_dead_ops
from pir import Program, Tensor, composite
from pir.dims import Dim, SizeFormula, SymDim
from pir.ir import RuleBody
from pirkit.capture.arguments import Arguments
from pirkit.capture.breaks import UnsetVariableError
from pirkit.capture.guards import Guards
from pirkit.capture.rules import rule_guards
from pirkit.capture.runtime import faults, hooks, numbers
from pirkit.capture.runtime.session import Abandon, Capture, Signal, symbols_of
from pirkit.capture.runtime.values import TRACED, assembled, is_container, is_data, parts
from pirkit.capture.sizes import Sizes


class Output(NamedTuple):
    """In the template of a result: an output of the program."""

    name: str
    is_number: bool
    argument: int | None
    """The position of the input array that it is, if it is one."""


class Made(NamedTuple):
    """In the template of a result: a NumPy array that the function made, of which each call gets a copy."""

    array: Any


@dataclass
class Trace:
    """A call as one program; or the reason why it is none. Either holds while the guards and sizes do."""

    tracer: Tracer
    sizes: Sizes
    failure: BaseException | None = None


class Fix(Signal):
    """Python has looked at these sizes."""

    def __init__(self, symbols: frozenset[SymDim]) -> None:
        self.symbols = symbols


class Tracer(Capture):
    speculative = True

    def __init__(self, sizes: Sizes, is_kept: bool) -> None:
        super().__init__(Program(), hooks)
        self.guards = Guards(self.binding)
        self.result: Any = None
        self.written: dict[int, str] = {}
        """For each input array that the function writes, the output with its new content."""
        self.fault_output: str | None = None
        self._sizes, self._is_kept = sizes, is_kept
        self._inputs: list[Tensor] = []
        self._in_rule = False
        self._guarded_bodies: set[RuleBody] = set()

    def trace(self, function: Callable[..., Any], arguments: Arguments) -> None:
        for name, value in [("self", function), *arguments.others]:
            self.guards.watch(value, name)
        with self.program as program, self.running():
            for each, shape in zip(arguments.inputs, self._sizes.shapes, strict=True):
                self._inputs.append(program.input(self.binding.unused_name(each.name), shape, each.dtype))
                if isinstance(each.array, np.ndarray):
                    self.aliases.add(self._inputs[-1])
            self.fault = faults.no_fault() if self._is_kept else None
            args, kwargs = arguments.with_arrays(self._inputs)
            self.result = self._template(hooks.call(function, *args, **kwargs), "output")
            for position, (name, handle) in enumerate(zip(program.inputs, self._inputs, strict=True)):
                if handle._version:
                    self.written[position] = self._output(f"{name}_updated", handle)
            if self.fault is not None and self.fault._version:
                self.fault_output = self._output("fault", self.fault)
        self.guards.watch_program()

    def _template(self, value: Any, name: str) -> Any:
        items = parts(value)
        if items is not None:
            is_top_dict = name == "output" and isinstance(value, dict)
            names = {key: str(key) if is_top_dict and str(key) else f"{name}_{key}" for key in items}
            return assembled(type(value), {key: self._template(item, names[key]) for key, item in items.items()})
        if isinstance(value, TRACED):
            is_number = numbers.is_number(value)
            output = self._output(name, numbers.as_number(value) if is_number else value)
            return Output(output, is_number, self._position(value))
        if id(value) in self.guards.watched:
            return value
        if not is_data(value):
            self.effect(f"returning a new {type(value).__name__}")
        return Made(value) if isinstance(value, np.ndarray) else value

    def _output(self, name: str, value: Any) -> str:
        while name in self.program.outputs:
            name += "_"
        self.program.output(name, value)
        return name

    def _position(self, value: Any) -> int | None:
        return next((position for position, handle in enumerate(self._inputs) if handle is value), None)

    def relies_on(self, key: Any, read: Callable[[], Any], owner: Any = None, name: str = "") -> None:
        self.guards.add(key, read, owner, name)

    def relies_on_entry(self, table: dict[str, Any], name: str) -> None:
        self.guards.add_entry(table, name)

    def run_rule(self, call: composite.RuleCall) -> composite.Trace:
        if self._in_rule:  # the guards of the outermost rule cover those that it calls
            return call.trace()
        self._in_rule = True
        try:
            trace = call.trace()
        finally:
            self._in_rule = False
        if trace.body not in self._guarded_bodies:
            self._guarded_bodies.add(trace.body)
            self._guard_rule(call, trace)
        return trace

    def _guard_rule(self, call: composite.RuleCall, trace: composite.Trace) -> None:
        found = rule_guards(self, self.guards, call, trace)
        for add_guard in found if self._is_kept else ():
            add_guard()

    def is_same_argument(self, left: Any, right: Any) -> bool:
        pair = left, right
        if is_container(left):  # an argument's containers are copies, and are neither made nor watched
            may_be_one = not any(map(self.is_made, pair)) and not all(id(x) in self.guards.watched for x in pair)
        else:
            may_be_one = all(isinstance(x, np.ndarray) or self._position(x) is not None for x in pair)
        if may_be_one:
            self.effect("comparing the identity of arguments")
        return False

    def without_source(self, name: str, reachable: list[Any]) -> None:
        if self._is_kept:  # nothing says what it reads or does, so no guard can stand for it
            raise Abandon(f"{name} has no source")
        self._fix_all_sizes()  # it may compare one unnoticed

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._fix_all_sizes()  # sizes that do not fit must raise now, for the handler's sake
        yield

    def _fix_all_sizes(self) -> None:
        if self._sizes.inferred:
            raise Fix(frozenset(self._sizes.inferred))

    def can_fix(self, size: Dim | SizeFormula) -> bool:
        return symbols_of(size) <= self._sizes.inferred.keys()

    def size(self, size: SymDim, wanted_by: str) -> int:
        if self.can_fix(size):
            raise Fix(size.symbols)
        return super().size(size, wanted_by)


def trace(function: Callable[..., Any], arguments: Arguments, is_kept: bool) -> Trace:
    """Trace with as many symbolic sizes as can be. A trace that `is_kept` will serve later calls."""
    sizes = Sizes(arguments.inputs)
    while True:
        tracer = Tracer(sizes, is_kept)
        try:
            tracer.trace(function, arguments)
        except Fix as looked_at:
            sizes.fix(looked_at.symbols)
            continue
        except UnsetVariableError:
            raise
        except (Abandon, Exception) as failure:
            is_effect = isinstance(failure, Abandon) and not failure.is_break
            if is_effect or not sizes.fix_more(keep_specs=not is_kept):
                return Trace(tracer, sizes, failure)
            continue
        if not sizes.learn_from(tracer.program):
            remove_dead_ops(tracer.program.entry)
            return Trace(tracer, sizes)
