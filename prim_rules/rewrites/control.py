"""Branches and loops without control flow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pir import Block, Tensor, dims, scope
from pir.copying import Copier
from pir.dims import Dim, SymDim
from pir.ops import concatenate, expand_dims, where, zeros
from pir.ops.movement import reshaped
from prim_rules.rewrites.axes import sliced
from prim_rules.rewrites.registry import replaced_op, rewrite

_LONGEST_UNROLLED = 1024
_MAY_FAIL = frozenset({"gather", "scatter", "while", "require", "read_dim", "foreign"})


def called(block: Block, arguments: Sequence[Tensor] = (), sizes: Mapping[SymDim, Dim] | None = None) -> list[Tensor]:
    """The results of a copy of the block's ops, made where new ops go."""
    here = scope.current_scope()
    renamed = {symbol: dims.fresh_symbol() for op in block.walk() for symbol in op.defines}  # each copy finds its own
    copier = Copier(
        {own: x.value for own, x in zip(block.arguments, arguments, strict=True)}, {**renamed, **(sizes or {})}
    )
    for op in block.ops:
        copier.op(op, here.block, here.before)
    return [Tensor(copier.values.get(result, result)) for result in block.results]


def _is_harmless(block: Block) -> bool:
    """Whether the block may run though it is not taken: it ends, and cannot fail."""
    return all(_is_harmless(op.body.block) if op.body else op.name not in _MAY_FAIL for op in block.walk())


@rewrite("cond", label="select, if neither branch can fail")
def _select_between_branches(predicate: Tensor, *, defines: tuple[SymDim, ...]) -> list[Tensor] | None:
    branches = replaced_op().regions
    if defines or not all(map(_is_harmless, branches)):
        return None
    return [where(predicate, x, y) for x, y in zip(*map(called, branches), strict=True)]


@rewrite("scan", label="unrolling, up to 1,024 steps")
def _unrolled(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Any] | None:
    op = replaced_op()
    if not isinstance(length, int) or length > _LONGEST_UNROLLED:
        return None
    carry, rows = list(operands[:carried]), {}
    for step in reversed(range(length)) if reverse else range(length):
        items = [reshaped(sliced(x, 0, step, 1), x.shape[1:]) for x in operands[carried:]]
        results = called(op.regions[0], [*carry, *items])
        carry, rows[step] = results[:carried], [expand_dims(y, 0) for y in results[carried:]]
    return carry + [
        concatenate([rows[step][place] for step in range(length)]) if length else zeros(y.shape, y.dtype)
        for place, y in enumerate(op.results[carried:])
    ]
