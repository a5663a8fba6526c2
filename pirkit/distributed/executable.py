"""A marked program, compiled for one rank of a job."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from passes.sharding.layout import as_placements
from passes.sharding.mesh import ProcessMesh
from passes.sharding.partition import RankProgram
from passes.sharding.propagation import Propagation
from pir import Operation, Program, Value
from pir.dims import Sizes, SymDim, is_fresh
from pir.dtypes import Array
from pir.primitives.collectives import current_groups
from pir.program import copy_program
from pirkit.backend.executable import Executable
from pirkit.backend.pickling import Recompilable
from pirkit.backend.preparation import lowered_copy
from pirkit.distributed.inputs import Inputs, Summary
from pirkit.distributed.job import RankError, this_job
from pirkit.distributed.shards import OnRanks, assembled, misplaced, put_in_place
from pirkit.formats.pir_file import block_checksums

_COMPILING, _PLACING = "compiling a sharded program", "sharding the state"


class ShardedExecutable(Recompilable):
    """Every rank must create it, and call it, in the same order."""

    def __init__(self, prog: Program, threads: int | None, mesh: ProcessMesh | None, local: bool) -> None:
        self._job, self._state, self._is_local = this_job(), prog.state, local
        with self._state.lock, self._job.lock:
            with self._job.sharing_errors(_COMPILING):
                propagation = Propagation(prog, mesh, even_outputs=local)
                self._build(propagation, threads)
                strays = misplaced(self._state, self._places)
                note = (self._fingerprint, _checksum_of_constants(propagation.program), strays)
            fingerprints, constants, all_strays = zip(*self._job.meet(_COMPILING, note), strict=True)
            if other := _first_to_differ(fingerprints):
                raise RankError(f"ranks 0 and {other} compile different programs; every rank must build the same one")
            if other := _first_to_differ(constants):
                raise RankError(
                    f"the constants of the program differ between ranks 0 and {other}; every rank must build it "
                    "from the same numbers and arrays, so seed what draws them"
                )
            self._place_state(all_strays)
        self._placed_version = -1

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        with self._state.lock, self._job.lock:
            parts, sizes = self._begin("running", feed)
            with self._job.aborting_on_error():
                outputs = self._on_parts(self._executable, parts)
                del outputs[self._spare_name]
                for name, (layout, whole_type) in self._assembled.items():
                    outputs[name] = assembled(outputs[name], self._seat, layout, whole_type, sizes)
            self._placed_version = self._state.version
        return outputs

    def source(self) -> str:
        """This rank's kernels."""
        return self._executable.source()

    def peak_bytes(self, feed: Mapping[str, Any]) -> int:
        """This rank's planned peak. Every rank must ask."""
        with self._state.lock, self._job.lock:
            parts, _ = self._begin("measuring", feed)
            with self._job.aborting_on_error():
                return int(self._on_parts(self._executable.peak_bytes, parts))

    def _build(self, propagation: Propagation, threads: int | None) -> None:
        whole, seat = propagation.program, self._job.seat(propagation.mesh)
        rank = RankProgram(propagation, seat.rank)
        self._executable = Executable(lowered_copy(copy_program(rank.program, self._state)), threads)
        self.threads = self._executable.threads
        self._seat, self._spare_name, self._symbols = seat, rank.spare_name, rank.symbols
        self._groups = functools.cache(functools.partial(self._job.group, seat))
        self._inputs = Inputs(propagation, seat, self._is_local)
        self._draws = whole.random.argument is not None
        self._assembled = {
            name: (layout, whole.outputs[name].type)
            for name, layout in propagation.outputs.items()
            if layout and not self._is_local
        }
        self._places = {
            name: OnRanks(seat.mesh, propagation.layouts[value], value.type, seat)
            for name, value in {**whole.parameters, **whole.buffers}.items()
            if value.users or value in propagation.marked or name in whole.updates
        }
        self._fingerprint = _fingerprint(rank, self._is_local)

    def _begin(self, verb: str, feed: Mapping[str, Any]) -> tuple[dict[str, Array], Sizes]:
        """What can be checked before the run is, so that its errors are ordinary ones, raised on every rank."""
        state, activity = self._state, f"{verb} the sharded program {self._fingerprint:08x}"
        with self._job.sharing_errors(activity):
            arrays, summary = self._inputs.read(feed)
            strays = {}
            if state.version != self._placed_version:
                strays = misplaced(state, self._places)
                for name in self._places:
                    if state.held(name)[0] is None and name not in strays:
                        state.peek(name)  # says that it has no data
        stream = (state.seed, state.step) if self._draws else None
        summaries, streams, all_strays = zip(*self._job.meet(activity, (tuple(summary), stream, strays)), strict=True)
        if other := _first_to_differ(streams):
            raise RankError(
                f"every rank must have one seed and have run as often, but (seed, runs) is {streams[0]} on rank 0 "
                f"and {streams[other]} on rank {other}"
            )
        parts, sizes = self._inputs.own_parts(arrays, [Summary(*each) for each in summaries])
        self._place_state(all_strays)
        return parts | {self._spare_name: np.empty((0, *map(sizes.__getitem__, self._symbols)), bool)}, sizes

    def _place_state(self, strays: Sequence[Mapping[str, int | None]]) -> None:
        if other := _first_to_differ(strays):
            name = min(name for name, _ in strays[0].items() ^ strays[other].items())
            raise RankError(
                f"the state {name!r} differs between ranks 0 and {other}; every rank must start from the same whole "
                "array, and assign the same one, so seed what draws it"
            )
        if strays[0]:
            # Taking over only at the end keeps the ranks alike if one of them cannot read its part.
            draft = self._state.copy()
            with self._job.sharing_errors(_PLACING):
                for name in strays[0]:
                    put_in_place(draft, name, self._places[name])
            self._job.meet(_PLACING)
            self._state.hold({name: draft.held(name) for name in strays[0]})

    def _on_parts(self, function: Any, parts: dict[str, Array]) -> Any:
        token = current_groups.set(self._groups)
        try:
            with self._state.showing_parts():
                return function(parts)
        finally:
            current_groups.reset(token)


def _first_to_differ(of_ranks: Sequence[Any]) -> int:
    """The first rank that differs from rank 0; 0 if none does."""
    return next((rank for rank, each in enumerate(of_ranks) if each != of_ranks[0]), 0)


def _fingerprint(rank: RankProgram, local: bool) -> int:
    """Covers the ops, their operands, sizes and placements, but not the numbers in constants."""
    whole, mesh, layouts = rank.propagation.program, rank.seat.mesh, rank.propagation.layouts
    placed = {layout: str(as_placements(mesh, layout)) for layout in set(layouts.values())}
    numbers: dict[Value, int] = {}

    def facts(x: Value) -> tuple[Any, ...]:
        return numbers.setdefault(x, len(numbers)), x.dtype.char, _sizes(x.shape), placed[layouts[x]]

    blocks = [
        (
            [*map(facts, block.arguments)],
            [(op.name, _settings(op), *map(facts, (*op.operands, *op.results))) for op in block],
            [*map(facts, block.results)],
        )
        for block in whole.entry.nested_blocks()
    ]
    return zlib.crc32(repr((mesh, local, list(whole.inputs), list(whole.outputs), blocks)).encode())


def _settings(op: Operation) -> list[Any]:
    return [op.attributes.get("combine"), *_sizes(op.attributes.values())]


def _sizes(items: Iterable[Any]) -> list[Any]:
    """Not a symbol that comes from data, since its number depends on what else a rank has built."""
    return [
        _sizes(item) if type(item) is tuple else item
        for item in items
        if type(item) in (int, bool, tuple) or (isinstance(item, SymDim) and not any(map(is_fresh, item.symbols)))
    ]


def _checksum_of_constants(lowered: Program) -> int:
    return hash(tuple(tuple(block_checksums(op.attributes["value"])) for op in lowered.walk() if op.name == "constant"))
