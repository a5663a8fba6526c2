"""Shifts, masks, and the random generator, which is written out so that it draws the same numbers."""

from __future__ import annotations

import numpy as np

from pir import Tensor, dtypes
from pir.dtypes import INTEGERS, SIGNED, UINT64, DType
from pir.ops import constant, take, where, zeros_like
from prim_rules.rewrites.registry import (
    constant_last,
    rewrite,
    splat_value,
    stored,
)

_UINT32 = np.dtype("uint32")


def _width(x: Tensor) -> int:
    return 8 * stored(x.dtype).itemsize


def _power_of_two(x: Tensor, amount: Tensor, count: int) -> Tensor:
    """2 to the power of `amount`, wrapped; 0 unless `amount` is in range(count)."""
    held = stored(x.dtype)
    powers = np.append(np.ones((), held) << np.arange(count, dtype=held), np.zeros(1, held))
    in_range = (amount < count) & (amount >= 0)
    if splat_value(amount) is not None:
        return constant(powers[splat_value(amount) if 0 <= splat_value(amount) < count else count], x.dtype)
    return take(constant(powers, x.dtype), where(in_range, amount, count), 0)


@rewrite("shift_left", label="x * 2 ** y")
def _shift_by_product(x: Tensor, amount: Tensor) -> Tensor:
    return x * _power_of_two(x, amount, _width(x))


@rewrite("shift_right", label="x // 2 ** y")
def _shift_by_division(x: Tensor, amount: Tensor) -> Tensor:
    divisor = _power_of_two(x, amount, _width(x) - (x.dtype in SIGNED))
    return where((divisor == 0) & (x < 0), -1, x // divisor) if x.dtype in SIGNED else x // divisor


@rewrite("and", label="mod, for a mask of low bits")
def _low_bits(x: Tensor, y: Tensor) -> Tensor | None:
    x, y = constant_last(x, y)
    mask = splat_value(y)
    if x.dtype not in INTEGERS or mask is None or mask & (mask + 1) or not 0 <= mask < dtypes.highest(x.dtype):
        return None
    return x % (mask + 1) if mask else zeros_like(x)


@rewrite("bitcast", label="a cast between integers")
def _bitcast_by_cast(x: Tensor, *, dtype: DType) -> Tensor | None:
    is_converted = stored(dtype) != dtype or stored(x.dtype) != x.dtype
    return x.astype(dtype) if not is_converted and (x.dtype == dtype or {x.dtype, dtype} <= INTEGERS) else None


@rewrite("random_bits", label="Threefry in 32-bit integers")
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
