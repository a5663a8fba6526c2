"""Shifts, reinterpreted bits, and the random generator, which is written out so that it draws the same numbers."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dtypes
from pir.dtypes import INTEGERS, SIGNED, UINT64, DType
from pir.errors import UnsupportedError
from pir.ops import constant, take, where, zeros_like
from pirkit.formats.onnx_export.forms import constant_last, known, node, rewrite, row, target

_UINT32 = np.dtype("uint32")


def _width(x: Tensor) -> int:
    return 8 * target().stored(x.dtype).itemsize


def _shifted(x: Tensor, amount: Tensor, direction: str) -> Tensor:
    """BitShift takes only unsigned integers, and amounts below their width."""
    unsigned = np.dtype(f"uint{_width(x)}")
    in_range = (amount < _width(x)) & (amount >= 0) if x.dtype in SIGNED else amount < _width(x)
    bits, by = x.astype(unsigned), where(in_range, amount, 0).astype(unsigned)
    return where(in_range, node("BitShift", bits, by, direction=direction, gives=bits.type).astype(x.dtype), 0)


def _power_of_two(x: Tensor, amount: Tensor, count: int) -> Tensor:
    """2 to the power of `amount`, wrapped; 0 unless `amount` is in range(count)."""
    stored = target().stored(x.dtype)
    powers = np.append(np.ones((), stored) << np.arange(count, dtype=stored), np.zeros(1, stored))
    in_range = (amount < count) & (amount >= 0)
    if known(amount) is not None:
        return constant(powers[known(amount) if 0 <= known(amount) < count else count], x.dtype)
    return take(constant(powers, x.dtype), where(in_range, amount, count), 0)


row("shift_left")(lambda x, amount: _shifted(x, amount, "LEFT"))
rewrite("shift_left")(lambda x, amount: x * _power_of_two(x, amount, _width(x)))


@row("shift_right")
def _shift_right(x: Tensor, amount: Tensor) -> Tensor:
    if x.dtype not in SIGNED:
        return _shifted(x, amount, "RIGHT")
    moved = _shifted(where(x < 0, ~x, x), amount, "RIGHT")
    return where(x < 0, ~moved, moved)


@rewrite("shift_right")
def _shift_by_division(x: Tensor, amount: Tensor) -> Tensor:
    divisor = _power_of_two(x, amount, _width(x) - (x.dtype in SIGNED))
    return where((divisor == 0) & (x < 0), -1, x // divisor) if x.dtype in SIGNED else x // divisor


@rewrite("and")
def _low_bits(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    mask = known(y)
    if x.dtype not in INTEGERS or mask is None or mask & (mask + 1) or not 0 <= mask < dtypes.highest(x.dtype):
        return None
    return x % (mask + 1) if mask else zeros_like(x)


@row("bitcast")
def _bitcast(x: Tensor, *, dtype: DType) -> Tensor:
    if target().stored(dtype) != dtype or target().stored(x.dtype) != x.dtype:
        raise UnsupportedError(f"the model reads the bits of a {x.dtype} as {dtype}, so it cannot be narrowed")
    if x.dtype == dtype or (x.dtype in INTEGERS and dtype in INTEGERS):
        return x.astype(dtype)
    return node("BitCast", x, to=dtype)


@rewrite("random_bits")
def _threefry(key: Tensor, counter: Tensor) -> Tensor:
    k0, k1, x0, x1 = (half.astype(_UINT32) for word in (key, counter) for half in (word, word >> 32))
    keys = (k0, k1, k0 ^ k1 ^ 0x1BD11BDA)
    x0, x1 = x0 + k0, x1 + k1
    for block in range(5):
        for rotation in ((13, 15, 26, 6), (17, 29, 16, 24))[block % 2]:
            x0 = x0 + x1
            x1 = ((x1 << rotation) + (x1 >> (32 - rotation))) ^ x0
        x0, x1 = x0 + keys[(block + 1) % 3], x1 + (keys[(block + 2) % 3] + (block + 1))
    return x0.astype(UINT64) + (x1.astype(UINT64) << 32)
