"""The data that outlives a run: parameters, buffers and the random stream's position."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from pir.dtypes import Array
from pir.errors import ArgumentError, PirError, ShapeError, UnsupportedError, did_you_mean
from pir.feed import as_array
from pir.forks import ForkSafe
from pir.types import TensorType, shape_text


class MissingStateError(PirError, KeyError):
    """A program has no parameter or buffer of that name, or no data for it."""


class Remainder(Protocol):
    """Where an entry is, so far as this process does not hold it: on other ranks, in a file, or in packed form."""

    @property
    def needs_other_ranks(self) -> bool: ...

    def whole(self, name: str, held: Array | None) -> Array: ...


Held = tuple[Array | None, Remainder | None]
"""What a process holds of an entry, and where the rest is."""


class State(ForkSafe, Mapping[str, Array]):
    """Name to array for a program's parameters and buffers, shared by everything that runs the program.

    An array that has been read is never written again: a run that wants to write in place copies it first.
    The `lock` is held for the whole of a run that updates state or draws random numbers.
    """

    def __init__(self, seed: int = 0) -> None:
        self.version = 0
        """Rises whenever an entry changes."""
        self.undo: list[Callable[[], None]] = []
        """Before the run in progress writes in place, it adds a function that restores what is there."""
        self._types: dict[str, TensorType] = {}
        self._arrays: dict[str, Array] = {}
        self._changed_at: dict[str, int] = {}
        self._unread: set[str] = set()
        self._remainders: dict[str, Remainder] = {}
        self._shows_parts = False
        super().__init__()  # from here on a fork may call `after_fork`
        self.restart_random(seed)

    def restart_random(self, seed: int, step: int = 0) -> None:
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
            raise ArgumentError(f"a seed must be an int, but is {seed!r}")
        with self.lock:
            self.seed, self.step = int(seed), step

    def random_key(self) -> Array:
        """The key of the next run."""
        return np.array(key_from_seed(self.seed, self.step), np.uint64)

    def declare(self, name: str, entry_type: TensorType, array: Array | None) -> None:
        """Add an entry, taking over `array` without a copy. None leaves it without data."""
        with self.lock:
            self._types[name] = entry_type
            if array is not None:
                self._arrays[name] = array
            self._note_change([name])

    def remove(self, name: str) -> None:
        with self.lock:
            del self._types[name]
            self._arrays.pop(name, None)
            self._remainders.pop(name, None)
            self._note_change([name])

    def writable(self, name: str) -> Array:
        """The entry itself, for a run that holds the lock, writes in place and fills `undo`."""
        if name not in self._unread or self._is_elsewhere(name):
            self._replace(name, self.peek(name).copy())
            self._unread.add(name)
        return self._arrays[name]

    def peek(self, name: str) -> Array:
        """The entry itself, valid while the lock is held."""
        if self._is_elsewhere(name):
            whole = self._remainders[name].whole(name, self._arrays.get(name))
            if name not in self._arrays:
                self._replace(name, whole)  # it is read or unpacked once, but what other ranks hold is not kept
            return whole
        if name not in self._arrays:
            self._check_known(name)
            raise MissingStateError(
                f"{name!r} has no data, since a program's text holds none; assign prog.state[{name!r}]"
            )
        return self._arrays[name]

    def commit(self, updates: Mapping[str, Array], advance_random: bool) -> None:
        """End a run, taking over the new arrays. Ctrl-C or a fork finds all of them changed, or none."""
        self._unread.difference_update(name for name, array in updates.items() if array is not self._arrays.get(name))
        if updates:
            self._note_change(updates)
        arrays = {**self._arrays, **updates} if updates else self._arrays
        rests = self._remainders
        if rests and not self._shows_parts:
            rests = {name: rest for name, rest in rests.items() if name not in updates}
        # No call in this line, so Python neither handles a signal nor switches threads within it.
        self._arrays, self._remainders, self.step, self.undo = arrays, rests, self.step + advance_random, []

    def roll_back(self) -> None:
        """End a run that failed, taking back what it wrote in place."""
        while self.undo:
            self.undo[-1]()
            self.undo.pop()

    def after_fork(self) -> None:
        """Abandon a run that another thread was in the middle of."""
        super().after_fork()
        self.roll_back()

    def copy(self) -> State:
        """A snapshot. It shares the arrays, which neither writes to any more."""
        with self.lock:
            twin = State(self.seed)
            twin.step, twin._types, twin._arrays = self.step, dict(self._types), dict(self._arrays)
            twin._remainders = dict(self._remainders)
            self._unread.clear()
            return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        whole = self.copy()
        if any(rest.needs_other_ranks for rest in whole._remainders.values()):
            raise UnsupportedError("sharded state cannot be pickled; let every rank call pk.save")
        arrays = {name: whole[name] for name in whole if name in whole._arrays or name in whole._remainders}
        return restored_state, (whole.seed, whole.step, whole._types, arrays)

    def type_of(self, name: str) -> TensorType:
        return self._types[name]

    def update(self, arrays: Mapping[str, Any]) -> None:
        """Assign several entries: all of them, or none if one does not fit."""
        taken: dict[str, Held] = {}
        if isinstance(arrays, State):  # what it does not hold whole need not be fetched
            arrays = arrays.copy()
            types = arrays._types
            taken = {name: arrays.held(name) for name in arrays._remainders if self._types.get(name) == types[name]}
        self.hold({name: taken.get(name) or (self._fitted(name, arrays[name]), None) for name in arrays})

    def __setitem__(self, name: str, array: Any) -> None:
        self.update({name: array})

    def __getitem__(self, name: str) -> Array:
        return self.share(name).view()

    def share(self, name: str) -> Array:
        """The entry itself, which from now on never changes."""
        with self.lock:
            array = self.peek(name)
            self._unread.discard(name)
            array.flags.writeable = False
            return array

    def local(self, name: str) -> Array:
        """This rank's shard of an entry that `compile` has sharded, else the whole. It involves no other rank."""
        with self.lock:
            if name not in self._arrays:
                return self[name]
            with self.showing_parts():
                return self[name]

    def held(self, name: str) -> Held:
        return self._arrays.get(name), self._remainders.get(name)

    def hold(self, entries: Mapping[str, Held]) -> None:
        """From now on hold only this of the entries. Ctrl-C or a fork finds all of them changed, or none."""
        with self.lock:
            arrays, rests = dict(self._arrays), dict(self._remainders)
            for name, (array, remainder) in entries.items():
                arrays.pop(name, None)
                rests.pop(name, None)
                arrays |= {} if array is None else {name: array}
                rests |= {} if remainder is None else {name: remainder}
            self._unread.difference_update(entries)
            self._note_change(entries)
            self._arrays, self._remainders = arrays, rests

    def let_go(self, name: str, remainder: Remainder) -> None:
        """Stop holding an entry that `remainder` can give back. That is no change to it. A shard stays."""
        with self.lock:
            if name not in self._remainders:
                self._remainders[name] = remainder
                del self._arrays[name]

    def has_changed(self, name: str, since: int) -> bool:
        """Whether an entry was given other data after the version `since`."""
        return self._changed_at.get(name, 0) > since

    @contextmanager
    def showing_parts(self) -> Iterator[None]:
        """Inside this context, which holds the lock, each entry is read and written as the part that is held."""
        with self.lock:
            before, self._shows_parts = self._shows_parts, True
            try:
                yield
            finally:
                self._shows_parts = before

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._types))

    def __len__(self) -> int:
        return len(self._types)

    def __repr__(self) -> str:
        return f"<State {self._types}>"

    def _note_change(self, names: Iterable[str]) -> None:
        self._changed_at.update(dict.fromkeys(names, self.version + 1))
        self.version += 1

    def _is_elsewhere(self, name: str) -> bool:
        return name in self._remainders and not self._shows_parts

    def _replace(self, name: str, array: Array) -> None:
        if array is not self._arrays.get(name):
            self._arrays[name] = array
            self._unread.discard(name)
        if self._is_elsewhere(name):
            del self._remainders[name]

    def _check_known(self, name: str) -> None:
        if name not in self._types:
            raise MissingStateError(f"the program has no parameter or buffer {name!r}{did_you_mean(name, self._types)}")

    def _fitted(self, name: str, data: Any) -> Array:
        self._check_known(name)
        wanted = self._types[name]
        array = as_array(data, wanted.dtype, f"state {name!r}")
        if array.shape != wanted.shape:
            raise ShapeError(f"state {name!r} must have shape {shape_text(wanted.shape)}, but has {list(array.shape)}")
        return array.copy()


def restored_state(seed: int, step: int, types: Mapping[str, TensorType], arrays: Mapping[str, Array]) -> State:
    state = State()
    state.restart_random(seed, step)
    for name, entry_type in types.items():
        state.declare(name, entry_type, as_array(arrays[name], None, name) if name in arrays else None)
    return state


def key_from_seed(seed: int, step: int = 0) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed},{step}".encode(), digest_size=8).digest(), "little")


def new_seed() -> int:
    """From NumPy's global generator, so that no two streams are alike and np.random.seed repeats them all."""
    return int(np.random.randint(2**62, dtype=np.int64))
