"""Meshes of ranks, and the ways that a tensor can be placed along a mesh axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir.errors import ArgumentError

Over = tuple[int, ...]
"""Rising mesh axes. The ranks that differ only along them form a group, in row-major order."""


class ProcessMesh:
    """Ranks laid out on a grid, with a name for each axis: `ProcessMesh([[0, 1], [2, 3]], ["data", "model"])`."""

    def __init__(self, ranks: Any, dim_names: Sequence[str] | None = None) -> None:
        try:
            grid = np.array(ranks)
        except ValueError:
            raise ArgumentError(f"the ranks of a mesh must form a rectangular grid, but are {ranks!r}") from None
        if grid.dtype.kind not in "iu" or not grid.ndim or not grid.size:
            raise ArgumentError(f"the ranks of a mesh must be a list of ints, or a list of such lists, not {ranks!r}")
        if grid.min() < 0 or len(np.unique(grid)) != grid.size:
            raise ArgumentError(f"the ranks of a mesh must be distinct and not negative, but are {grid.tolist()}")
        names = [f"d{axis}" for axis in range(grid.ndim)] if dim_names is None else dim_names
        is_text = isinstance(names, list | tuple) and all(isinstance(name, str) and name for name in names)
        if not is_text or not len(names) == len(set(names)) == grid.ndim:
            raise ArgumentError(
                f"dim_names must be a list of {grid.ndim} distinct names, one for each mesh axis, but is {dim_names!r}"
            )
        self._grid, self._names = grid, tuple(names)

    @property
    def shape(self) -> list[int]:
        return list(self._grid.shape)

    @property
    def ndim(self) -> int:
        return self._grid.ndim

    @property
    def dim_names(self) -> list[str]:
        return list(self._names)

    @property
    def process_ids(self) -> list[int]:
        """The ranks, in row-major order."""
        return [int(rank) for rank in self._grid.flat]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"ProcessMesh({self._grid.tolist()}, {self.dim_names})"


class Seat:
    """One rank's place in a mesh."""

    def __init__(self, mesh: ProcessMesh, rank: int) -> None:
        self.mesh, self.rank = mesh, rank
        self._coordinates = [int(index) for index in np.unravel_index(mesh.process_ids.index(rank), mesh.shape)]

    def position(self, over: Over) -> int:
        """Its place within its group."""
        position = 0
        for axis in over:
            position = position * self.mesh.shape[axis] + self._coordinates[axis]
        return position

    def group_number(self, over: Over) -> int:
        """Which of the groups it belongs to."""
        return self.position(tuple(axis for axis in range(self.mesh.ndim) if axis not in over))


@dataclass(frozen=True, repr=False)
class Shard:
    """The ranks along the mesh axis share out the tensor's axis `dim`, as `numpy.array_split` does."""

    dim: int

    def __post_init__(self) -> None:
        if isinstance(self.dim, bool) or not isinstance(self.dim, int | np.integer):
            raise ArgumentError(f"Shard takes an axis of the tensor, as an int, not {self.dim!r}")

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True)
class Replicate:
    """Each rank along the mesh axis holds the same data."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum of what the ranks along the mesh axis hold."""


Placement = Shard | Replicate | Partial
