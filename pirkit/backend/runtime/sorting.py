"""argsort in NumPy, a block of rows at a time: its temporaries stay small, and Ctrl-C is handled in between."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from pir.dtypes import Array
from pir.primitive import PRIMITIVE_TABLE
from pirkit.interrupts import in_background

_BLOCK_ELEMENTS = 1 << 15
_LONG_ROW = 1 << 20  # may take a tenth of a second
_TEMPORARY_BYTES = 40  # for each element of a block


def argsort_into(order: Array, x: Array, *, axis: int, descending: bool) -> None:
    """`order` is contiguous."""
    evaluate = PRIMITIVE_TABLE["argsort"].evaluate
    assert evaluate
    if x.size <= _BLOCK_ELEMENTS:
        order[...] = evaluate(x, axis=axis, descending=descending)
        return
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    x, order = x.reshape(shape), order.reshape(shape)
    for block in _blocks(*shape):
        if shape[1] < _LONG_ROW:
            order[block] = evaluate(x[block], axis=1, descending=descending)
        else:  # nothing can end NumPy's sort, so after Ctrl-C it is left to itself, with a copy
            sort = functools.partial(evaluate, np.array(x[block]), axis=1, descending=descending)
            order[block] = in_background(sort, daemon=True)


def temporary_bytes(elements: int, length: int) -> int:
    """The most that a sort of rows of this length holds, besides its operand and its result."""
    return _TEMPORARY_BYTES * min(elements, max(length, _BLOCK_ELEMENTS))


def _blocks(outer: int, length: int, inner: int) -> Iterator[tuple[slice, ...]]:
    rows = max(1, _BLOCK_ELEMENTS // length)
    height, width = max(1, rows // inner), min(rows, inner)
    for top in range(0, outer, height):
        for left in range(0, inner, width):
            yield np.s_[top : top + height, :, left : left + width]
