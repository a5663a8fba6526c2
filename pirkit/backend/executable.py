"""A compiled program: checking a call's arrays, reading and updating the state, and running the plan."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from pir import Program, Value
from pir.collector import collector_paused
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import ArgumentError, ShapeError
from pir.feed import bind_sizes, input_arrays
from pir.program import copy_program
from pirkit.backend import progress
from pirkit.backend.loops.printer import kernel_text
from pirkit.backend.native import default_threads, host_cpu, load_kernels
from pirkit.backend.preparation import rewrite_for_speed, separate_results
from pirkit.backend.rewriting.fixed import hoist_fixed
from pirkit.backend.runtime.memory import RECYCLED_BYTES, Slab, Workspace
from pirkit.backend.runtime.peak import LargestSizes, planned_peak
from pirkit.backend.runtime.runner import Runner, Values
from pirkit.distributed.launch import share_of_cores

_MOST_SIGNATURES = 1024
_MOST_THREADS = 1024


@cache
def _default_threads() -> int:
    return share_of_cores(default_threads())


class Executable:
    """Call it with a mapping of input arrays; it returns a dict of output arrays. Threads may call it at once.

    `lowered` is a result of `lowered_copy`. Kernels are compiled at the first call.
    """

    def __init__(self, lowered: Program, threads: int | None = None) -> None:
        self.threads = _checked_threads(threads)
        lowered = copy_program(lowered, lowered.state)
        self._state, self._key = lowered.state, lowered.random.argument
        self._input_types = {name: value.type for name, value in lowered.inputs.items()}
        self._inputs = [(name, value, value.dtype) for name, value in lowered.inputs.items()]
        outputs, updates = list(lowered.outputs), list(lowered.updates)
        lowered.entry.results = [*lowered.outputs.values(), *lowered.updates.values()]
        self._outputs, self._updates = outputs, updates
        state = {**lowered.parameters, **lowered.buffers}
        fixed = {value: name for name, value in state.items() if name not in updates}
        # Below some size a copy costs less than what it takes to undo a write.
        writable = {
            state[name]: place
            for place, name in enumerate(updates, len(outputs))
            if state[name].type.size * state[name].dtype.itemsize >= RECYCLED_BYTES
        }
        with collector_paused():
            rewrite_for_speed(lowered.entry, fixed, host_cpu())
            self._prelude = hoist_fixed(lowered.entry, fixed)
            separate_results(lowered.entry, len(outputs))
            self._prelude_runner = Runner(self._prelude.block)
            self._runner = Runner(lowered.entry, writable, backs_up=True, unshared=range(len(outputs) + len(updates)))
        self._fixed = {value: name for value, name in fixed.items() if value.users or value in self._prelude.sources}
        self._used_state = {name: value for name, value in state.items() if value.users or value in self._fixed}
        self._changing = [(state[name], name, state[name] in self._runner.overwritten) for name in updates]
        self._defined_symbols = [symbol for op in lowered.walk() for symbol in op.defines]
        self._takes_turns = bool(updates or self._key)
        self._signatures: dict[tuple[tuple[int, ...], ...], Sizes] = {}
        self._idle: list[Workspace] = []
        self._fixed_arrays: tuple[int, Values] = (-1, {})
        self._is_linked = False

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        values, sizes = self._bind_inputs(feed)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.threads)
        try:
            if self._takes_turns:
                results = self._run_and_update(values, sizes, workspace)
            else:
                results = self._run(values, sizes, workspace)
        finally:
            self._idle.append(workspace)
        return dict(zip(self._outputs, results, strict=False))

    def source(self) -> str:
        """The generated kernels of a run, each after its loop IR. Their text may change between releases."""
        listed: dict[str, str] = {}
        for segment in self._runner.segments():
            for kernel, generated in zip(segment.kernels, segment.generated, strict=True):
                if generated.text not in listed:
                    listed[generated.text] = "".join(f"# {line}\n" for line in kernel_text(kernel).splitlines())
        return "\n\n".join(comment + text for text, comment in listed.items())

    def peak_bytes(self, feed: Mapping[str, Any]) -> int:
        """The most memory that a run on `feed` plans to hold, besides its inputs, the state and packed weights.

        If some sizes depend on data, it finds them by a run that leaves the state as it is.
        """
        values, sizes = self._bind_inputs(feed)
        if self._defined_symbols:
            largest = LargestSizes(sizes)
            with self._state.lock:
                values |= {value: self._state.peek(name).copy() for value, name, _ in self._changing if value.users}
                values |= {self._key: self._state.random_key()} if self._key else {}
            self._run(values, largest, Workspace(self.threads))
            sizes = dict.fromkeys(self._defined_symbols, 0) | largest.seen
        return planned_peak(self._runner, sizes, self.threads)

    def _bind_inputs(self, feed: Mapping[str, Any]) -> tuple[Values, Sizes]:
        values, shapes = {}, []
        if type(feed) is dict and len(feed) == len(self._inputs):
            for name, value, dtype in self._inputs:
                array = feed.get(name)
                if type(array) is not np.ndarray or array.dtype is not dtype or not array.flags.c_contiguous:
                    break
                values[value] = array
                shapes.append(array.shape)
        if len(shapes) != len(self._inputs) or not shapes:
            arrays = input_arrays(self._input_types, feed)
            values = {value: array for (_, value, _), array in zip(self._inputs, arrays, strict=True)}
            shapes = [array.shape for array in arrays]
        sizes = self._signatures.get(signature := tuple(shapes))
        if sizes is None:
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            sizes = self._signatures[signature] = bind_sizes(self._input_types, shapes)
        return values, sizes.copy()

    def _run(self, values: Values, sizes: Sizes, workspace: Workspace) -> list[Array]:
        version, fixed = self._fixed_arrays
        values.update(fixed if version == self._state.version else self._refresh_fixed())
        return self._runner.run(values, sizes, workspace)

    def _run_and_update(self, values: Values, sizes: Sizes, workspace: Workspace) -> list[Array]:
        state = self._state
        with state.lock:
            for value, name, is_overwritten in self._changing:
                if is_overwritten or value.users:
                    values[value] = state.writable(name) if is_overwritten else state.peek(name)
            if self._key:
                values[self._key] = state.random_key()
            try:
                workspace.undo = state.undo
                results = self._run(values, sizes, workspace)
                updates = dict(zip(self._updates, results[len(self._outputs) :], strict=True))
                state.commit(updates, advance_random=self._key is not None)
            except BaseException:
                state.roll_back()
                raise
            finally:
                workspace.undo = []
            self._fixed_arrays = state.version, self._fixed_arrays[1]
        return results

    def _refresh_fixed(self) -> Values:
        """The state that runs only read, and what is computed from it, anew if one of its sources has changed."""
        if not self._is_linked:
            self._link()
        state, prelude, before = self._state, self._prelude, self._fixed_arrays[1]
        with state.lock:
            for name, value in self._used_state.items():
                if (array := state.peek(name)).shape != value.shape or array.dtype != value.dtype:
                    raise ShapeError(f"{name!r} was {value.type} when the program was compiled; compile it again")
            arrays = {value: state.share(name) for value, name in self._fixed.items()}
            version = state.version
        sources = [arrays[source] for source in prelude.sources]
        if before and all(map(operator.is_, sources, map(before.get, prelude.sources))):
            products = [before[product] for product in prelude.products]
        else:
            given: dict[Value, Array] = dict(zip(prelude.block.arguments, sources, strict=True))
            products = self._prelude_runner.run(given, {}, Slab(self.threads, prelude.product_bytes))
        arrays.update(zip(prelude.products, products, strict=True))
        self._fixed_arrays = version, arrays
        return arrays

    def _link(self) -> None:
        segments = [*self._prelude_runner.segments(), *self._runner.segments()]
        sources = list(dict.fromkeys(source for segment in segments for source in segment.sources))
        addresses = dict(zip(sources, load_kernels(sources, progress.listener.get()), strict=True))
        for segment in segments:
            segment.link(addresses)
        self._is_linked = True


def _checked_threads(threads: Any) -> int:
    if threads is None:
        return _default_threads()
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= _MOST_THREADS:
        raise ArgumentError(f"threads must be None or a whole number from 1 to {_MOST_THREADS}, but is {threads!r}")
    return int(threads)
