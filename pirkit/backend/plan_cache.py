"""The plans of large programs, kept on disk beside the kernels and trusted as they are.

A plan is pickled whole, but for the program's own constants, so one that is read back cannot differ from a new one.
"""

from __future__ import annotations

import copyreg
import hashlib
import io
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

import passes
import pir
from pir import Block, Operation, Program, Value, dtypes
from pir.attributes import attribute_key
from pir.dtypes import Array, DType
from pirkit.backend.native import Cpu
from pirkit.backend.native import cache as disk
from pirkit.backend.planning import Planned, planned
from pirkit.backend.verifier import is_verifying

_FEWEST_OPS = 200  # fewer are planned in a few hundredths of a second
_MOST_ARRAY_BYTES = disk.SIZE_LIMIT // 32


def cached_plan(lowered: Program, cpu: Cpu) -> Planned:
    ops = list(lowered.walk())
    if len(ops) < _FEWEST_OPS or is_verifying() or not _sources_digest():
        return planned(lowered, cpu)
    key = disk.PLAN_PREFIX + _fingerprint(lowered, cpu)
    constants = [op.attributes["value"] for op in ops if op.name == "constant"]
    if stored := disk.read(key):
        return _Reader(stored, constants).plan()
    plan = planned(lowered, cpu)
    with suppress(pickle.PicklingError, AttributeError, TypeError, RecursionError):  # the ways in which pickle refuses
        if len(stored := _pickled(plan, constants)) < disk.SIZE_LIMIT // 8:
            disk.write(key, stored)
    return plan


def _fingerprint(prog: Program, cpu: Cpu) -> str:
    """A hash of all that decides the plan. Values, types and locations are numbered as they first occur."""
    numbers: defaultdict[Any, int] = defaultdict(lambda: len(numbers))

    def described(block: Block) -> list[Any]:
        entries: list[Any] = [[(numbers[value], numbers[value.type]) for value in block.arguments]]
        for op in (*block, block.terminator):
            things = (op.location, *op.operands, None, *op.results, *(result.type for result in op.results))
            attributes = attribute_key(op.attributes) if op.attributes else None
            entries.append(
                (op.name, [numbers[thing] for thing in things], attributes, list(map(described, op.regions)))
            )
        return entries

    description = described(prog.entry)
    for role in (prog.inputs, prog.parameters, prog.buffers, prog.outputs, prog.updates, {"": prog.random.argument}):
        description.append([(name, numbers[value]) for name, value in role.items()])
    pickler = pickle.Pickler(text := io.BytesIO())
    pickler.fast = True  # without a memo, equal things give equal bytes
    pickler.dump((description, [thing for thing in numbers if not isinstance(thing, Value)]))
    return hashlib.sha256(_sources_digest() + repr(cpu).encode() + text.getvalue()).hexdigest()[:40]


@cache
def _sources_digest() -> bytes:
    """Of the code that plans; empty if that cannot be read."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    for package in (pir.__file__, passes.__file__, __file__):
        if not (paths := sorted(Path(package).parent.rglob("*.py"))):
            return b""
        for path in paths:
            digest.update(path.read_bytes())
    return digest.digest()


def _pickled(plan: Planned, constants: Sequence[Array]) -> bytes:
    """The IR is one long linked list, so its objects go first as empty shells, and their fields follow in batches."""
    places, shells, array_bytes = {id(array): place for place, array in enumerate(constants)}, list[Any](), 0

    def shell(thing: Any) -> Any:
        shells.append(thing)
        return object.__new__, (type(thing),)

    def array(thing: Array) -> Any:
        nonlocal array_bytes
        if id(thing) in places:
            return _constant, (places[id(thing)],)
        if (array_bytes := array_bytes + thing.nbytes) > _MOST_ARRAY_BYTES:
            raise pickle.PicklingError
        return _array, (thing.tobytes(), thing.dtype, thing.shape)

    pickler = pickle.Pickler(stored := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    reducers: dict[Any, Callable[[Any], Any]] = {
        **copyreg.dispatch_table,
        **dict.fromkeys((Block, Operation, Value), shell),
        **{type(dtype): lambda dtype: (_dtype, (dtype.name,)) for dtype in dtypes.STORABLE},
        np.ndarray: array,
        MappingProxyType: lambda mapping: (_read_only, (dict(mapping),)),
        Program: lambda _: (_constant, (-1,)),
    }
    pickler.dispatch_table = reducers
    pickler.dump(plan)
    while shells:
        batch = [(thing, [getattr(thing, slot, None) for slot in thing.__slots__]) for thing in shells]
        shells.clear()
        pickler.dump(batch)
    pickler.dump([])
    return stored.getvalue()


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes, constants: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(stored))
        self._constants = [*constants, None]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._constants.__getitem__ if found is _constant else found

    def plan(self) -> Planned:
        plan: Planned = self.load()
        while batch := self.load():
            for thing, fields in batch:
                for slot, field in zip(thing.__slots__, fields, strict=True):
                    setattr(thing, slot, field)
        return plan


def _constant(place: int) -> Array | None:
    """Stands for the program's constant at this place, which only a `_Reader` knows; -1 gives None."""
    raise NotImplementedError


def _array(data: bytes, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _dtype(name: str) -> DType:
    """The very object that arrays have, for a call tests its inputs by identity."""
    return np.dtype(name)


def _read_only(mapping: dict[str, Any]) -> MappingProxyType[str, Any]:
    return MappingProxyType(mapping)
