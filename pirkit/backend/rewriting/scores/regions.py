"""Finding the scores in a block, and sorting what reads them into passes."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pir import Block, Operation, Value, dims, dtypes
from pir.dims import Dim, Shape
from pir.primitives.reductions import REDUCTIONS
from pirkit.backend.fusion.storage import is_elementwise

_DEEPEST = 256
_MOST_OPS = 128  # of a region, which each pass computes again
_LONG = 512  # shorter scores take less time to store than to compute again


class Exit(NamedTuple):
    """An op that makes something small of scores: it reduces an axis, or multiplies them by a narrow matrix."""

    op: Operation
    scores: Value
    is_turned: bool
    """Whether it sums over their rows, so that a pass must see them transposed."""


@dataclass(eq=False)
class Region:
    shape: Shape
    """That of the products. A reshape may give other scores the same rows in another order of axes."""
    scores: set[Value] = field(default_factory=set)
    exits: list[Exit] = field(default_factory=list)

    def passes(self, ops: list[Operation]) -> list[list[Exit]]:
        """An exit joins the last pass that runs its way, unless it needs what a product of that pass gives."""
        exits, passes = {each.op: each for each in self.exits}, []
        latest: dict[bool, tuple[list[Exit], set[Value]]] = {}
        for op in ops[ops.index(self.exits[0].op) :]:
            reads = (*op.operands, *op.captures())
            if each := exits.pop(op, None):
                if each.is_turned not in latest or not latest[each.is_turned][1].isdisjoint(reads):
                    latest[each.is_turned] = [], set()
                    passes.append(latest[each.is_turned][0])
                members, later = latest[each.is_turned]
                members.append(each)
                later.update(op.results if op.name == "matmul" else ())
            for _, later in latest.values():
                later.update(() if later.isdisjoint(reads) else op.results)
            if not exits:
                break
        return passes


def regions_in(block: Block, by_weights: Container[Operation]) -> Iterator[Region]:
    """Those whose scores nothing reads but exits."""
    found: dict[Value, Region] = {}
    for op in block.ops:
        met = list(dict.fromkeys(found[operand] for operand in op.operands if operand in found))
        if op.name == "matmul" and op not in by_weights and not met and _gives_scores(op):
            met = [Region(op.result.shape)]
        elif not met or not (is_elementwise(op) or _keeps_rows(op)):
            continue
        for other in met[1:]:
            met[0].scores |= other.scores
            found |= dict.fromkeys(other.scores, met[0])
        met[0].scores.add(op.result)
        found[op.result] = met[0]
    places = {op: place for place, op in enumerate(block.ops)} if found else {}
    for region in dict.fromkeys(found.values()):
        exits = [each for scores in region.scores for each in _exits(scores, scores, region)]
        is_uniform = all(x.shape == region.shape for x in region.scores if x.op and x.op.name == "matmul")
        if is_uniform and len(region.scores) <= _MOST_OPS and all(each and each.op in places for each in exits):
            region.exits = sorted(filter(None, exits), key=lambda each: places[each.op])
            if any(each.op.name == "matmul" for each in region.exits):
                yield region


def _gives_scores(op: Operation) -> bool:
    (*_, rows, columns), (left, right) = op.result.shape, op.operands
    is_square = left.ndim == right.ndim and (right.ndim > 2 or rows == columns)
    is_long = all(not isinstance(size, int) or size >= _LONG for size in (rows, columns))
    return is_square and is_long and op.result.dtype == dtypes.FLOAT32 and _is_narrow(left.shape[-1])


def _is_narrow(size: Dim) -> bool:
    return isinstance(size, int) and 1 < size <= _DEEPEST


def _keeps_rows(op: Operation) -> bool:
    if op.name != "reshape" or op.result.ndim < 2:
        return False
    old, new = op.operands[0].shape, op.result.shape
    return old[-1] == new[-1] and dims.product(old) == dims.product(new)


def _exits(value: Value, scores: Value, region: Region) -> Iterator[Exit | None]:
    """Of `value`, which is `scores` or their transpose. None stands for a user that needs them stored."""
    for op in dict.fromkeys(value.users):
        is_plain = value is scores
        if is_plain and op.results and op.results[0] in region.scores:
            continue
        if is_plain and op.name in REDUCTIONS and op.attributes["axes"] == (value.ndim - 1,):
            yield Exit(op, scores, False)
        elif is_plain and op.name in REDUCTIONS and op.attributes["axes"] == (value.ndim - 2,):
            yield Exit(op, scores, True) if scores.shape == region.shape else None
        elif is_plain and op.name == "transpose" and op.attributes["axes"] == _swapped(value.ndim):
            yield from _exits(op.result, scores, region)
        elif op.name == "matmul" and scores.shape == region.shape and scores.dtype == dtypes.FLOAT32:
            left, right = op.operands
            width = right.shape[-1] if value is left else left.shape[-2]
            yield (
                Exit(op, scores, is_plain != (value is left)) if _is_narrow(width) and left.ndim == right.ndim else None
            )
        else:
            yield None


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
