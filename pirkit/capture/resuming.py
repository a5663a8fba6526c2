"""What a captured function keeps from call to call: its optimisers' buffers and its random stream."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.errors import ArgumentError, ShapeError
from pir.feed import as_array
from pir.forks import ForkSafe
from pir.state import new_seed
from pirkit.capture.state import Binding, Parameter

_STREAM = "random_stream"


class RandomStream(ForkSafe):
    """One for all the graphs of a function, so that it does not matter which of them have been traced."""

    position: tuple[int, int] | None = None
    """The seed, and how many runs have drawn."""

    def advance(self) -> tuple[int, int]:
        with self.lock:
            seed, step = self.position or (new_seed(), 0)
            self.position = seed, step + 1
        return seed, step


class OwnState:
    """What the programs of one function declare for themselves. "w.momentum" goes with the parameter, not its name.

    In a `state_dict` an entry has the name that it had in the first program to declare it.
    """

    def __init__(self) -> None:
        self.random = RandomStream()
        self._tables: dict[int, tuple[object, dict[str, tuple[str, Parameter]]]] = {id(None): (None, {})}
        """For each parameter, the name and the data of each of its slots."""
        self._unclaimed: dict[str, Array] = {}
        """What was loaded before any program had declared it."""

    def tie(self, binding: Binding) -> None:
        """Make parameters that last of what the program declared for itself."""
        state, taken = binding.program.state, set(self._named())
        is_first = not taken
        new = []
        for name, owner, slot in binding.own_state():
            entry = self._table(owner).get(slot)
            if entry and entry[1].type == state.type_of(name):
                binding.parameters[name] = entry[1]
                continue
            label = entry[0] if entry else _free(name, taken)
            taken.add(label)
            buffer = Parameter(state[name], "buffer")
            if label in self._unclaimed:
                buffer.take_over(buffer.fitted(self._unclaimed[label], f"the loaded state {label!r}"))
            new.append((name, owner, slot, label, buffer))
        labels = [label for *_, label, _ in new]
        if is_first and labels and self._unclaimed and self._unclaimed.keys().isdisjoint(labels):
            raise ArgumentError(
                f"the state that set_state_dict loaded has names such as {next(iter(self._unclaimed))!r}, "
                f"but this function's are such as {labels[0]!r}"
            )
        for name, owner, slot, label, buffer in new:
            self._table(owner)[slot], binding.parameters[name] = (label, buffer), buffer
            self._unclaimed.pop(label, None)

    def lend(self, binding: Binding) -> None:
        """Give what the program declared for itself the present data, but leave the two apart."""
        state, taken = binding.program.state, set(self._named())
        for name, owner, slot in binding.own_state():
            entry = self._table(owner).get(slot)
            if entry and entry[1].type == state.type_of(name):
                state[name] = entry[1].array
            elif (label := _free(name, taken)) in self._unclaimed:
                state[name] = self._unclaimed[label]

    def state_dict(self) -> dict[str, Array]:
        arrays = {name: each.array for name, each in self._named().items()} | self._unclaimed
        if self.random.position:
            arrays[_STREAM] = np.array(self.random.position, np.int64)
        return {name: array.copy() for name, array in arrays.items()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise ArgumentError(f"set_state_dict takes a mapping from name to array, not a {type(state).__name__}")
        own = self._named()
        if missing := [repr(name) for name in own if name not in state]:
            raise ArgumentError(f"set_state_dict: {', '.join(missing)} must be given too")
        arrays = {name: each.fitted(state[name], f"state {name!r}") for name, each in own.items()}
        others = {name: as_array(state[name], None, f"state {name!r}").copy() for name in state if name not in own}
        stream = as_array(others.pop(_STREAM), dtypes.INT64, f"state {_STREAM!r}") if _STREAM in others else None
        if stream is not None and stream.shape != (2,):
            raise ShapeError(f"state {_STREAM!r} must be a seed and a count, but has shape {list(stream.shape)}")
        for name, array in arrays.items():
            own[name].take_over(array)
        self._unclaimed = others
        self.random.position = None if stream is None else (int(stream[0]), int(stream[1]))

    def _table(self, owner: Parameter | None) -> dict[str, tuple[str, Parameter]]:
        tables, key = self._tables, id(owner)
        if key not in tables:
            tables[key] = weakref.ref(owner, lambda _: tables.pop(key)), {}
        return tables[key][1]

    def _named(self) -> dict[str, Parameter]:
        return dict(entry for _, table in list(self._tables.values()) for entry in table.values())


def _free(name: str, taken: set[str]) -> str:
    """Layers that one function trains in turn have the same names in its programs."""
    names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken and each != _STREAM)
