"""The mark that places a tensor on a mesh, and the collectives of one rank's program.

Their names are MPI's, after `mesh_`. A collective works within the group of ranks that differ along the mesh axes
`over`. `spans` has the start and the size of each member's part of an axis, and `position` is this rank's place among
them. The first operand and the first result are a token, true, that chains the collectives: no pass can then drop,
share or reorder one on some ranks only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from pir import dtypes
from pir.dims import Dim
from pir.dtypes import Array
from pir.errors import UnsupportedError
from pir.ir import Operation
from pir.primitive import define, same_axes
from pir.primitives.checks import expect
from pir.tensor import Tensor, emit
from pir.types import TensorType

REPLICATE, PARTIAL = "replicate", "partial"
"""A mark's placements are these, and the axes that are sharded."""

TOKEN = TensorType(dtypes.BOOL, ())

Spans = Sequence[tuple[Dim, Dim]]

current_groups: ContextVar[Callable[[tuple[int, ...]], Any] | None] = ContextVar("pir_groups", default=None)
"""Set by the runtime: maps `over` to this rank's group, which has a method for each collective."""


def is_home_mark(op: Operation) -> bool:
    """Whether `op` places an input, parameter or buffer for all its uses. It then matters even if it is unused."""
    if op.name != "shard" or op.attributes["moves"]:
        return False
    operand = op.operands[0]
    return operand.op is None and operand.block is not None and operand.block.parent is None


def _mark_type(x: TensorType, *, ranks: Any, grid: Any, names: Any, placements: Any, moves: bool) -> TensorType:
    is_counted = all(type(number) is int and number >= 0 for number in (*ranks, *grid))
    is_grid = is_counted and 0 < len(ranks) == len(set(ranks)) == math.prod(grid)
    is_named = all(isinstance(name, str) and name for name in names) and 0 < len(grid) == len(names) == len(set(names))
    expect(is_grid and is_named, "shard", "the mesh must be distinct ranks on a grid of named axes", ranks, grid, names)
    known = all(each in (REPLICATE, PARTIAL) or (type(each) is int and 0 <= each < x.ndim) for each in placements)
    expect(known and len(placements) == len(grid), "shard", f"each mesh axis needs a placement of {x}", placements)
    return x


def _mark_vjp(g: Tensor, y: Tensor, x: Tensor, *, placements: Any, moves: bool, **mesh: Any) -> Tensor:
    """That of a move is left free, so that the gradient of an all-gather can be a reduce-scatter."""
    if moves:
        return g
    summed = tuple(REPLICATE if placement == PARTIAL else placement for placement in placements)
    return emit("shard", g, **mesh, placements=summed, moves=True)


define("shard", _mark_type, lambda x, **_: x, vjp=_mark_vjp, axes=same_axes, structural=True)


def _resized(x: TensorType, axis: int, size: Dim) -> TensorType:
    return x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _all_reduce_types(*terms: TensorType, combine: str) -> list[TensorType]:
    return list(terms)


def _all_gather_types(x: TensorType, *, axis: int, spans: Spans, size: Dim) -> list[TensorType]:
    return [_resized(x, axis, size)]


def _reduce_scatter_types(x: TensorType, *, axis: int, spans: Spans, position: int) -> list[TensorType]:
    return [_resized(x, axis, spans[position][1])]


def _all_to_all_types(
    x: TensorType, *, axis: int, spans: Spans, size: Dim, new_axis: int, new_spans: Spans, position: int
) -> list[TensorType]:
    return [_resized(_resized(x, axis, size), new_axis, new_spans[position][1])]


def _collective(name: str, result_types: Callable[..., list[TensorType]]) -> None:
    def infer(token: TensorType, *operands: TensorType, over: tuple[int, ...], **attributes: Any) -> list[TensorType]:
        expect(token == TOKEN, name, f"the first operand must be a token, {TOKEN}", token)
        return [token, *result_types(*operands, **attributes)]

    def evaluate(token: Array, *arrays: Array, over: tuple[int, ...], **attributes: Any) -> list[Array]:
        if (groups := current_groups.get()) is None:
            raise UnsupportedError(f"{name} can only run in a program that pk.compile has sharded")
        attributes.pop("position", None)  # only the types need it
        results = getattr(groups(over), name)(*arrays, **attributes)
        return [token, *results] if isinstance(results, list) else [token, results]

    define(f"mesh_{name}", infer, evaluate, structural=True)


_collective("all_reduce", _all_reduce_types)
_collective("all_gather", _all_gather_types)
_collective("reduce_scatter", _reduce_scatter_types)
_collective("all_to_all", _all_to_all_types)
