"""A compiled whole call: arrays in, the function's result out, with its writes and its updates of state."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.forks import ForkSafe
from pirkit.capture.resuming import RandomStream
from pirkit.capture.runtime.faults import raise_fault
from pirkit.capture.runtime.values import assembled, parts
from pirkit.capture.state import DATA_CLOCK
from pirkit.capture.tracing import Made, Output, Tracer
from pirkit.compile import compile

_Builder = Callable[[dict[str, Array], Sequence[Any]], Any]


class Graph:
    def __init__(self, tracer: Tracer, random: RandomStream) -> None:
        program = tracer.program
        self._random = random if program.random.argument else None
        self.executable = compile(program)
        self.written = tracer.written
        self._outer_arrays = tracer.guards.arrays
        self._fault_output = tracer.fault_output
        self._names = list(program.inputs)
        self._build = _builder(tracer.result)
        self._state, self._parameters = program.state, dict(tracer.binding.parameters)
        self._updated = list(program.updates)
        self._loaded_at = -1
        self._turns = ForkSafe()  # not the state's own lock, which other graphs take to read a parameter

    def writes_shared_memory(self, arrays: Sequence[Any]) -> bool:
        """Whether an array that is written may be seen through another, which the graph takes to be separate."""
        return any(
            np.may_share_memory(arrays[position], other)
            for position in self.written
            for other in (*arrays[:position], *arrays[position + 1 :], *self._outer_arrays)
        )

    def run(self, arrays: Sequence[Any]) -> dict[str, Array]:
        feed = dict(zip(self._names, arrays))  # noqa: B905  (the keyword would double its cost)
        if not self._updated and not self._random:
            if self._loaded_at != DATA_CLOCK.now:
                self._load_state()
            return self._execute(feed)
        with self._turns.lock:
            if self._updated or self._loaded_at != DATA_CLOCK.now:
                self._load_state()
            if self._random:
                self._state.restart_random(*self._random.advance())
            outputs = self._execute(feed)
            for name in self._updated:
                if self._fault_output:  # a later run may have to be taken back after it has ended
                    self._parameters[name].take_over(self._state.share(name))
                else:
                    self._parameters[name].follow(self._state, name)
        return outputs

    def result(self, outputs: dict[str, Array], arrays: Sequence[Any]) -> Any:
        for position, name in self.written.items():
            write_back(arrays[position], outputs[name], self._names[position])
        return self._build(outputs, arrays)

    def _execute(self, feed: dict[str, Any]) -> dict[str, Array]:
        outputs = self.executable(feed)
        if self._fault_output:
            raise_fault(int(outputs[self._fault_output]))
        return outputs

    def _load_state(self) -> None:
        now, state = DATA_CLOCK.now, self._state
        arrays = {name: p.array for name, p in self._parameters.items() if not p.follows(state)}
        with state.lock:
            changed = {name: array for name, array in arrays.items() if array is not state.peek(name)}
            state.commit(changed, advance_random=False)
        self._loaded_at = now


def write_back(target: Array, content: Array, name: str) -> None:
    if target.flags.writeable:
        target[...] = content
    elif target.tobytes() != content.astype(target.dtype).tobytes():  # the write may be on a path not taken
        raise ArgumentError(f"the function writes to its argument {name!r}, which is a read-only array")


def _builder(template: Any) -> _Builder:
    """A function from the outputs and the input arrays to a result of this template."""
    if isinstance(template, Output):
        name, is_number, position = template
        if position is not None:
            return lambda outputs, arrays: arrays[position]
        read = operator.itemgetter(name)
        return lambda outputs, arrays: read(outputs).item() if is_number else read(outputs)
    if isinstance(template, Made):
        return lambda outputs, arrays: template.array.copy()
    items = parts(template)
    if items is None:
        return lambda outputs, arrays: template
    kind, builders = type(template), {key: _builder(item) for key, item in items.items()}
    return lambda outputs, arrays: assembled(kind, {key: build(outputs, arrays) for key, build in builders.items()})
