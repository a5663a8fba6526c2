"""Marking tensors, and reading the marks back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from passes.sharding.mesh import Partial, Placement, ProcessMesh, Replicate, Shard
from pir import Operation, Program, Tensor, Value
from pir.errors import ArgumentError, OutOfRangeError, UnsupportedError
from pir.ops import as_tensor
from pir.ops.operands import located
from pir.primitives.collectives import PARTIAL, REPLICATE
from pir.tensor import View, emit


def shard_tensor(value: Tensor | Value, mesh: ProcessMesh, placements: Sequence[Placement]) -> Tensor:
    """`value`, marked to live on `mesh` with one placement for each mesh axis. Its gradient lives there too.

    Marking an input, parameter or buffer places it for all its uses, and the result can be updated or optimised
    in its stead. In one process a mark changes nothing.
    """
    marked = _marked("shard_tensor", value, mesh, placements, moves=False)
    if isinstance(value, Tensor) and value._on_write:
        # As a view it shares each write and each step of an optimiser. The mark on the state places those too.
        marked._view = View(value, value.value, Tensor.copy, lambda _, content: content, value._strides)
        marked._on_write = value._on_write
    return marked


def reshard(value: Tensor | Value, mesh: ProcessMesh, placements: Sequence[Placement]) -> Tensor:
    """A copy of `value` that has these placements. `value` itself stays where it is."""
    return _marked("reshard", value, mesh, placements, moves=True)


def _marked(function: str, value: Any, mesh: Any, placements: Any, moves: bool) -> Tensor:
    if not isinstance(mesh, ProcessMesh):
        raise located(ArgumentError(f"{function}: mesh must be a ProcessMesh, but is {mesh!r}"))
    if not isinstance(placements, list | tuple) or len(placements) != mesh.ndim:
        raise located(
            ArgumentError(
                f"{function}: placements must be a list with one entry for each of the mesh axes {mesh.dim_names}, "
                f"but is {placements!r}"
            )
        )
    x = as_tensor(value)
    encoded = tuple(_encoded(function, placement, x) for placement in placements)
    grid = {"ranks": tuple(mesh.process_ids), "grid": tuple(mesh.shape), "names": tuple(mesh.dim_names)}
    return emit("shard", x, **grid, placements=encoded, moves=moves)


def _encoded(function: str, placement: Any, x: Tensor) -> int | str:
    if isinstance(placement, Replicate | Partial):
        return PARTIAL if isinstance(placement, Partial) else REPLICATE
    if not isinstance(placement, Shard):
        raise located(
            ArgumentError(f"{function}: a placement is Shard(dim), Replicate() or Partial(), not {placement!r}")
        )
    if not -x.ndim <= placement.dim < x.ndim:
        raise located(OutOfRangeError(f"{function}: {placement} names no axis of {x.type}"))
    return int(placement.dim) % x.ndim


def marks_of(prog: Program) -> list[Operation]:
    """In order, then those in the bodies of its composites."""
    marks, blocks, seen = [], [prog.entry], set()
    for block in blocks:
        for op in block.walk():
            if op.name == "shard":
                marks.append(op)
            elif op.body and op.body not in seen:
                seen.add(op.body)
                blocks.append(op.body.block)
    return marks


def mesh_of(prog: Program, instead: ProcessMesh | None = None) -> ProcessMesh:
    """The one mesh that the marks share, or the mesh that takes its place."""
    if not (marks := marks_of(prog)):
        raise ArgumentError("the program has no marks, so nothing to put on a mesh; mark tensors with pk.shard_tensor")
    if instead is not None:
        if not isinstance(instead, ProcessMesh):
            raise ArgumentError(f"mesh must be a ProcessMesh, but is {instead!r}")
        for mark in marks:
            placements_on(instead, mark)
        return instead
    distinct = {tuple(op.attributes[name] for name in ("ranks", "grid", "names")): op for op in reversed(marks)}
    meshes = {ProcessMesh(np.reshape(ranks, grid), names): op for (ranks, grid, names), op in distinct.items()}
    if len(meshes) > 1:
        listed = "".join(f"\n  {mesh} {op.location}" for mesh, op in meshes.items())
        raise UnsupportedError(f"all the marks of a program must use one mesh, but they use{listed}")
    return next(iter(meshes))


def placements_on(mesh: ProcessMesh, mark: Operation) -> list[int | str]:
    """The mark's placements on its own mesh or another. Axes match by name, or by position if no name does."""
    named = dict(zip(mark.attributes["names"], mark.attributes["placements"], strict=True))
    if not named.keys().isdisjoint(mesh.dim_names):
        return [named.get(name, REPLICATE) for name in mesh.dim_names]
    if len(named) != mesh.ndim:
        raise ArgumentError(
            f"the marks are for the mesh axes {list(named)}, so the mesh must have one of those names, "
            f"or as many axes, but it has {mesh.dim_names}"
        )
    return list(named.values())
