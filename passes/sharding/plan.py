"""What sharding will do to a program, for people to read. It is computed in one process, for a mesh of any size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from passes.sharding.cuts import Anchor, cut_from
from passes.sharding.layout import Layout, Split, as_placements, local_type, splits
from passes.sharding.mesh import Over, Placement, ProcessMesh
from passes.sharding.moves import Move, bytes_sent, group_size, moves_to_whole
from passes.sharding.partition import RankProgram
from passes.sharding.propagation import Propagation
from pir import Operation, Program, Value, dims
from pir.dims import Dim, Sizes, SymDim
from pir.errors import ArgumentError, did_you_mean
from pir.program import check_program

_MOST_LISTED_TYPES = 3


class Collective(NamedTuple):
    kind: str
    """all_reduce, all_gather, reduce_scatter or all_to_all."""
    dim_names: tuple[str, ...]
    """The mesh axes along which the ranks take part."""
    nbytes: Dim
    """The size of what one group of ranks works on."""
    sent: Dim
    """The bytes that each rank sends, if the algorithm is a ring."""
    description: str


class ShardingPlan:
    """Print it. Sizes are symbolic where the program's are."""

    def __init__(self, rank: RankProgram, sizes: Sizes, local: bool) -> None:
        self._seat, self._sizes, self._layouts = rank.seat, sizes, rank.propagation.layouts
        self.mesh = rank.seat.mesh
        prog = rank.propagation.program
        state = {**prog.parameters, **prog.buffers}
        self._names = {value: name for name, value in {**prog.inputs, **state}.items()}
        self._rows = [
            (role, name, value, self._layouts[value])
            for role, values in (("input", prog.inputs), ("parameter", prog.parameters), ("buffer", prog.buffers))
            for name, value in values.items()
        ]
        outputs = [("output", name, prog.outputs[name], layout) for name, layout in rank.propagation.outputs.items()]
        self.placements: dict[str, list[Placement]] = {
            name: as_placements(self.mesh, layout) for _, name, _, layout in (*outputs, *self._rows)
        }
        """Of each input, parameter, buffer and output."""
        self._rows += outputs
        self.state_bytes = sum(self._bytes(value, self._layouts[value]) for value in state.values())
        """What the first rank, which has the most, holds of the parameters and buffers."""
        self.collectives = [
            self._collective(each.values, each.moves, self._purpose(each.user, each.in_region))
            for each in rank.transfers
        ]
        """Those of one run, in order. One in a branch or loop is listed once."""
        self._deliveries = [
            self._collective([value], [move], f"the output {name!r}")
            for _, name, value, layout in ([] if local else outputs)
            for move in moves_to_whole(layout, value.type)
        ]
        gathers = [(t.values[0], t.moves[0], t.user) for t in rank.transfers if t.moves[0].collective == "all_gather"]
        self.replications = [self._replication(*each) for each in (*gathers, *rank.summed_windows)]
        """Each place where a sharded value becomes whole, and why."""

    def __str__(self) -> str:
        placed = [
            (role, name, self._type(value), str(as_placements(self.mesh, layout)), self._held(value, layout))
            for role, name, value, layout in self._rows
        ]
        counts = ", ".join(f"{n} {kind}" for kind, n in Counter(each.kind for each in self.collectives).items())
        sent = _number(sum(each.sent for each in self.collectives))
        lines = [f"sharding plan for {self.mesh}"]
        lines += [f"placements (rank {self._seat.rank} holds {_number(self.state_bytes)} bytes of state)"]
        lines += _table(placed)
        lines += [f"collectives: {counts}; each rank sends {sent} bytes" if counts else "collectives: none"]
        lines += _collective_table(self.collectives)
        lines += ["replicated:" if self.replications else "replicated: nothing"]
        lines += [f"  {reason}" for reason in self.replications]
        if self._deliveries:
            lines += ["after the run, to return whole outputs:", *_collective_table(self._deliveries)]
        return "\n".join(lines)

    __repr__ = __str__

    def _bytes(self, value: Value, layout: Layout) -> Dim:
        return dims.substitute(local_type(self._seat, layout, value.type).size, self._sizes) * value.dtype.itemsize

    def _type(self, value: Value) -> str:
        return str(value.type.with_shape(dims.substitute(dim, self._sizes) for dim in value.shape))

    def _held(self, value: Value, layout: Layout) -> str:
        return f"{_number(self._bytes(value, layout))} bytes"

    def _dim_names(self, over: Over) -> tuple[str, ...]:
        return tuple(self.mesh.dim_names[axis] for axis in over)

    def _collective(self, values: Sequence[Value], steps: Sequence[Move], purpose: str) -> Collective:
        kind, over = steps[0].collective, steps[0].over
        assert kind is not None
        nbytes = sum(
            self._bytes(value, tuple(entry for entry in splits(step.after) if entry[0] != over))
            for value, step in zip(values, steps, strict=True)
        )
        listed = ", ".join(map(self._type, values)) if len(values) <= _MOST_LISTED_TYPES else f"{len(values)} tensors"
        sent = bytes_sent(kind, nbytes, group_size(self.mesh, over))
        return Collective(kind, self._dim_names(over), nbytes, sent, f"{listed} for {purpose}")

    def _purpose(self, user: Operation, in_region: bool = False) -> str:
        if user.name == "yield":
            parent = user.block and user.block.parent
            return f"a result of {self._purpose(parent)}" if parent else "an output or an update"
        name = "the mark" if user.name == "shard" else user.name
        return f"{name} {user.location}".strip() + (" (inside a branch or loop)" if in_region else "")

    def _replication(self, value: Value, move: Move, user: Operation) -> str:
        split = move.old
        assert isinstance(split, Split)
        if user.name == "shard":
            reason = "its placements ask for that"
        elif user.name == "yield" or user.regions:
            reason = "its destination is not sharded on that axis"
        elif cut_from(user, Anchor(self.mesh, move.over, user.operands.index(value), split)) is None:
            reason = "the op needs that axis whole"
        else:
            reason = "its operands are sharded in ways that conflict, and this costs least"
        what = f"{self._names[value]!r}" if value in self._names else self._type(value)
        along = ", ".join(self._dim_names(move.over))
        return f"axis {split.axis} of {what} along {along}, for {self._purpose(user)}: {reason}"


def sharding_plan(
    prog: Program, *, mesh: ProcessMesh | None = None, local: bool = False, sizes: Mapping[str, int] | None = None
) -> ShardingPlan:
    """What `compile` would do with a marked program under MPI, given the same `mesh` and `local`. It needs no MPI.

    `sizes` gives numbers to symbolic sizes, so that the bytes are numbers too.
    """
    check_program(prog, "sharding_plan")
    bound = dict(_bound_sizes(prog, sizes or {}))
    propagation = Propagation(prog, mesh, even_outputs=local)
    return ShardingPlan(RankProgram(propagation, propagation.mesh.process_ids[0]), bound, local)


def _bound_sizes(prog: Program, sizes: Mapping[str, int]) -> Iterator[tuple[SymDim, int]]:
    symbols = {str(symbol.name): symbol for value in prog.inputs.values() for symbol in value.type.symbols}
    if not isinstance(sizes, Mapping):
        raise ArgumentError(f"sharding_plan: sizes must map names to numbers, but is {sizes!r}")
    for name, size in sizes.items():
        if name not in symbols:
            raise ArgumentError(f"sharding_plan: no input has the size {name!r}{did_you_mean(name, symbols)}")
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
            raise ArgumentError(f"sharding_plan: the size {name!r} must be a whole number, but is {size!r}")
        yield symbols[name], int(size)


def _number(size: Dim) -> str:
    return f"{size:,}" if isinstance(size, int) else str(size)


def _collective_table(collectives: Sequence[Collective]) -> list[str]:
    return _table([(c.kind, ", ".join(c.dim_names), f"{_number(c.nbytes)} bytes", c.description) for c in collectives])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
