"""From a lowered program to the steps that run it. Nothing here depends on the values of the weights."""

from __future__ import annotations

from typing import NamedTuple

from pir import Program, Value
from pir.dims import SymDim
from pir.program import copy_program
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.faster import rewrite_for_speed
from pirkit.backend.rewriting.fixed import Prelude, hoist_fixed
from pirkit.backend.rewriting.rearranged import with_rearrangements_apart
from pirkit.backend.rewriting.results import separate_results
from pirkit.backend.runtime.memory import RECYCLED_BYTES
from pirkit.backend.runtime.runner import Runner, runner_of


class Planned(NamedTuple):
    inputs: dict[str, Value]
    state: dict[str, Value]
    key: Value | None
    preludes: dict[Prelude, Runner]
    runner: Runner
    """Its results are the outputs, then the updates."""
    unknown_sizes: list[SymDim]
    """Those that a run finds in its data."""


def planned(lowered: Program, cpu: Cpu) -> Planned:
    lowered = copy_program(lowered, lowered.state)
    entry, updates, output_count = lowered.entry, dict(lowered.updates), len(lowered.outputs)
    inputs, state = dict(lowered.inputs), {**lowered.parameters, **lowered.buffers}
    entry.results = [*lowered.outputs.values(), *updates.values()]
    fixed = [value for name, value in state.items() if name not in updates]
    rewrite_for_speed(entry, fixed, cpu)
    prelude = hoist_fixed(entry, fixed)
    separate_results(entry, output_count)
    # Below some size a copy costs less than what it takes to undo a write.
    writable = {
        state[name]: place
        for place, name in enumerate(updates, output_count)
        if state[name].type.size * state[name].dtype.itemsize >= RECYCLED_BYTES
    }
    runner = runner_of(entry, writable, unshared=range(len(entry.results)))
    preludes = {each: runner_of(each.block) for each in with_rearrangements_apart(prelude)}
    unknown_sizes = [symbol for op in entry.walk() for symbol in op.defines]
    return Planned(inputs, state, lowered.random.argument, preludes, runner, unknown_sizes)
