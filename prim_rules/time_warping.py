"""Dynamic time warping."""

from __future__ import annotations

import math

from pir import Tensor, dtypes, register_composite
from pir.ops import arange, as_tensor, gather_axes, iota, maximum, minimum, pad_constant, scan, where
from prim_rules.arguments import has_dtype, has_rank
from prim_rules.shapes import flip, stack

_BOTH, _DOWN, _RIGHT = range(3)


@register_composite("warping_path")
def warping_path(costs: Tensor) -> Tensor:
    """The cheap way through costs[rows, columns] from corner to corner, as int32[2, rows + columns - 1].

    A step goes down, right or both, and at any tie right, as in Whisper. A shorter path is preceded by -1.
    """
    has_rank(costs, (2,), "warping_path: costs")
    has_dtype(costs, dtypes.FLOATS, "warping_path: costs")
    rows, columns = costs.shape
    # The cells of an antidiagonal depend only on the two before it.
    count = rows + columns - 1
    row = iota([count, rows], 1)
    column = iota([count, rows], 0) - row
    inside = minimum(maximum(column, 0), columns - 1)
    diagonals = where(column == inside, gather_axes(costs, [row, inside], [0, 1]), math.inf)

    def advance(totals: tuple[Tensor, Tensor], cells: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        both, right = totals
        down = pad_constant(right, [1], [-1], math.inf)
        move = where((both < down) & (both < right), _BOTH, where((down < both) & (down < right), _DOWN, _RIGHT))
        return (down, cells + where(move == _BOTH, both, where(move == _DOWN, down, right))), move

    def retreat(cell: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], Tensor]:
        i, j = (where(minimum(*cell) < 0, -1, each) for each in cell)
        move = gather_axes(moves, [maximum(i + j, 0), maximum(i, 0)], [0, 1])
        return (where(move == _RIGHT, i, i - 1), where(move == _DOWN, j, j - 1)), stack([i, j])

    first = tuple(where(arange(rows) == start, 0, math.inf).astype(costs.dtype) for start in (0, -1))
    _, moves = scan(advance, first, diagonals)
    _, backwards = scan(retreat, (as_tensor(rows - 1), as_tensor(columns - 1)), None, count)
    return flip(backwards, 0).T.astype("int32")
