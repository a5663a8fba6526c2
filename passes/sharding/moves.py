"""The steps that take a value from one layout to another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from passes.sharding.layout import (
    SUM,
    WHOLE,
    Layout,
    Part,
    Split,
    Terms,
    additive,
    as_layout,
    has_room,
    mesh_axes,
    splits,
)
from passes.sharding.mesh import Over, ProcessMesh
from pir import dims
from pir.dims import Dim
from pir.types import TensorType

# Symbolic sizes are mostly batches and lengths, whose splits should outweigh those of the weights.
_ASSUMED_SIZE = 1024


class Move(NamedTuple):
    """Within each group along `over`, `old` becomes `new`, which leaves the value in the layout `after`."""

    over: Over
    old: Part | None
    new: Part | None
    after: Layout

    @property
    def collective(self) -> str | None:
        """None if each rank can do it alone."""
        if isinstance(self.old, Terms):
            return "reduce_scatter" if self.new else "all_reduce"
        if self.old is None or isinstance(self.new, Terms):
            return None
        return "all_to_all" if self.new else "all_gather"


def moves(have: Layout, want: Layout, value_type: TensorType) -> Iterator[Move]:
    """Sums come first and gathers late, while the data is small; what a rank does alone comes last."""
    while have != want:
        over, old, new = _next_change(have, want, value_type)
        have = as_layout([*_without(have, over), (over, new)])
        yield Move(over, old, new, have)


def moves_to_whole(layout: Layout, value_type: TensorType) -> Iterator[Move]:
    """For an output or a state entry: only all-reduces and all-gathers."""
    plain = tuple((over, Split(part.axis, part.spans) if isinstance(part, Split) else part) for over, part in layout)
    return moves(plain, WHOLE, value_type)


def _without(layout: Layout, over: Over) -> Layout:
    return tuple(entry for entry in layout if set(entry[0]).isdisjoint(over))


def _next_change(have: Layout, want: Layout, value_type: TensorType) -> tuple[Over, Part | None, Part | None]:
    stale = tuple(entry for entry in have if entry not in want)
    missing = tuple(entry for entry in want if entry not in have)
    for over, new in splits(missing):
        if all(((axis,), SUM) in stale for axis in over) and has_room(_without(have, over), over, new):
            return over, SUM, new
    if terms := tuple(entry for entry in stale if isinstance(entry[1], Terms)):
        return tuple(sorted(mesh_axes(terms))), terms[0][1], None
    wanted = dict(splits(missing))
    for over, old in splits(stale):
        if over in wanted and has_room(_without(have, over), over, wanted[over]):
            return over, old, wanted[over]
    if stale:
        over, old = min(splits(stale), key=lambda entry: entry[0] in wanted)  # which may make room for the other
        # Summing a window keeps the all-gather out of reads and writes on a sharded tensor, and of their gradients.
        return over, old, additive(value_type.dtype) if old.is_window else None
    over, part = missing[0]
    return over, None, part


def group_size(mesh: ProcessMesh, over: Over) -> int:
    return math.prod(mesh.shape[axis] for axis in over)


def bytes_sent(collective: str, size: Dim, members: int) -> Dim:
    """What one member sends of a tensor of `size` bytes, if the spans are even and the algorithm is a ring."""
    shares = (members - 1) * (2 if collective == "all_reduce" else 1)
    return size * shares // (members * members if collective == "all_to_all" else members)


def estimated_cost(mesh: ProcessMesh, move: Move, value_type: TensorType) -> int:
    if move.collective is None:
        return 0
    size = dims.evaluate(value_type.size, dict.fromkeys(value_type.symbols, _ASSUMED_SIZE)) * value_type.dtype.itemsize
    others = [over for over, part in move.after if isinstance(part, Split) and over != move.over]
    size //= math.prod(group_size(mesh, over) for over in others)
    return 1 + int(bytes_sent(move.collective, max(size, 0), group_size(mesh, move.over)))
