"""Calling a program with PyTorch's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from pir import Program
from pir.dtypes import Array
from pir.forks import ForkSafe
from pir.program import copy_program
from pirkit.backend.executable import Executable
from pirkit.backend.preparation import lowered_copy
from pirkit.formats.torch_import.tensors import borrowed
from pirkit.torch_backend import ports
from pirkit.torch_backend.weight_stamps import stamp


class ProgramRunner:
    """`run` takes a value for each reader, and gives one for each writer.

    The program's parameters are frozen weights, and have no data yet. `layouts` names, for each result that has gaps,
    the output that says where they are.
    """

    def __init__(
        self,
        program: Program,
        readers: Mapping[str, ports.Reader],
        writers: Mapping[str, ports.Writer],
        layouts: Mapping[str, str],
    ) -> None:
        self._writers, self._draws = writers, ports.KEY in program.inputs
        self._layouts = [(place, layouts[name]) for place, name in enumerate(writers) if name in layouts]
        self._lowered = lowered_copy(program)
        slots = [(place, name, read) for place, (name, read) in enumerate(readers.items())]
        self._inputs = [(*slot, program.inputs[slot[1]].dtype) for slot in slots if slot[1] in program.inputs]
        self._weights = [slot for slot in slots if slot[1] in program.parameters]
        self._shared = _Instance(self._lowered)
        # TorchDynamo calls one graph for all the modules of a class, each with its own weights.
        self._instances = WeakIdKeyDictionary()
        self._turns = ForkSafe()

    def run(self, *arguments: Any) -> list[Any]:
        instance = self._instance_for(arguments) if self._weights else self._shared
        feed, lent = {}, []
        for place, name, read, dtype in self._inputs:
            given = read(arguments[place])
            if type(given) is not np.ndarray:
                lent.append(given)  # it may be a copy, which has to outlive the run
                given = borrowed(given, dtype)
            feed[name] = given
        if self._draws:
            feed[ports.KEY] = ports.draw_key()
        outputs = instance.executable(torch.get_num_threads())(feed)
        results = [write(outputs[name]) for name, write in self._writers.items()]
        for place, name in self._layouts:
            results[place] = ports.spread(results[place], outputs[name])
        return results

    def _instance_for(self, arguments: Sequence[Any]) -> _Instance:
        """Weights are read again when PyTorch shows that they have been replaced or written to."""
        weights = [arguments[place] for place, _, _ in self._weights]
        with self._turns.lock:
            stamps = list(map(stamp, weights))
            instance: _Instance | None = self._instances.get(weights[0])
            if instance is None:
                instance = _Instance(copy_program(self._lowered, self._lowered.state.copy()))
                self._instances[weights[0]] = instance
            if instance.stamps != stamps:
                instance.freeze({name: read(arguments[place]) for place, name, read in self._weights})
                instance.stamps, instance.storages = stamps, [w.untyped_storage() for w in weights]
        return instance


class _Instance:
    """A lowered program with its own state, compiled for each number of threads that PyTorch is set to."""

    def __init__(self, lowered: Program) -> None:
        self._lowered = lowered
        self._executables: dict[int, Executable] = {}
        self.stamps: list[Hashable] = []
        self.storages: list[Any] = []
        """Held so that no new weight can get an address that is in the stamps."""

    def executable(self, threads: int) -> Executable:
        if threads not in self._executables:
            self._executables[threads] = Executable(self._lowered, threads)
        return self._executables[threads]

    def freeze(self, weights: Mapping[str, Any]) -> None:
        arrays = {name: _kept(weight, self._lowered.parameters[name].dtype) for name, weight in weights.items()}
        with self._lowered.state.lock:
            self._lowered.state.commit(arrays, advance_random=False)


def _kept(weight: Any, dtype: Any) -> Array:
    """The weight's own memory, which stays allocated for as long as the array lives."""
    array = borrowed(weight, dtype)
    weakref.finalize(array, lambda storage: None, weight.untyped_storage())
    return array
