"""Seeing that a product's operand is bytes, less a zero point and times a scale, and what follows from that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pir import Tensor, Value, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops import bitcast
from pir.ops.movement import reshaped, transposed
from pir.ops.operands import cast, constant
from pir.rewrite import uniform_value
from pir.tensor import emit
from prim_rules.rewrites.registry import before_broadcast

INT8, UINT8, INT32 = map(dtypes.as_dtype, ("int8", "uint8", "int32"))
_MOST_TERMS = 2**15  # products of bytes whose sum int32 surely holds
_EXACT = frozenset(map(dtypes.as_dtype, ("int16", "int32", "int64", "float32", "float64")))
"""They hold any difference of two bytes."""


class Quantized(NamedTuple):
    """(codes - zero) * scale. The last two have the rank of the codes, and a size of 1 where they do not vary."""

    codes: Tensor
    zero: Tensor | None = None
    """In int32, and within the range of the codes."""
    scale: Tensor | None = None

    def varies_along(self, *axes: int) -> bool:
        return any(x is not None and x.shape[axis] != 1 for x in self[1:] for axis in axes)

    def as_dtype(self, dtype: DType) -> Quantized:
        """The same numbers from signed bytes in place of unsigned ones, or the reverse."""
        if self.codes.dtype == dtype:
            return self
        flipped = bitcast(self.codes, dtype) ^ constant(np.uint8(128).view(dtype), dtype)
        shift = reshaped(constant(128 if dtype == UINT8 else -128, INT32), [1] * flipped.ndim)
        return Quantized(flipped, shift if self.zero is None else self.zero + shift, self.scale)


def quantized(value: Value, reach: int = 12) -> Quantized | None:
    """It looks `reach` ops back."""
    op = value.op
    if value.dtype in (INT8, UINT8):
        return Quantized(Tensor(value))
    if op is None or not reach or value.dtype not in _EXACT:
        return None
    if op.name in ("mul", "add", "sub"):
        for x, other in [op.operands, op.operands[::-1]][: 1 if op.name == "sub" else 2]:
            if (small := unbroadcast(other)) is not None and (found := quantized(x, reach - 1)) and found.scale is None:
                return _scaled(found, small) if op.name == "mul" else _shifted(found, small, op.name == "add")
        return None
    if op.name not in ("cast", "transpose", "reshape", "slice") or not (found := quantized(op.operands[0], reach - 1)):
        return None
    if op.name == "cast":
        return found if found.scale is None else None
    if op.name == "transpose":
        return Quantized(*(None if x is None else transposed(x, op.attributes["axes"]) for x in found))  # type: ignore[arg-type]
    if found.varies_along(*range(found.codes.ndim)):
        return None
    scalars = (None if x is None else reshaped(x, [1] * value.ndim) for x in found[1:])
    return Quantized(emit(op.name, found.codes, **op.attributes), *scalars)


def unbroadcast(value: Value) -> Tensor | None:
    """What `value` is a broadcast of, with its rank."""
    small = before_broadcast(Tensor(value))
    return None if small.value is value else reshaped(small, (1,) * (value.ndim - small.ndim) + small.shape)


def _scaled(found: Quantized, scale: Tensor) -> Quantized | None:
    return found._replace(scale=scale) if scale.dtype == dtypes.FLOAT32 else None


def _shifted(found: Quantized, shift: Tensor, is_added: bool) -> Quantized | None:
    dtype, number = found.codes.dtype, uniform_value(shift.value)
    if found.zero is not None:
        return None
    if number is not None:
        zero = -float(number) if is_added else float(number)
        if not zero.is_integer() or not dtypes.lowest(dtype) <= zero <= dtypes.highest(dtype):
            return None
        return found._replace(zero=reshaped(constant(int(zero), INT32), [1] * shift.ndim) if zero else None)
    return None if is_added or not _is_made_of(shift.value, dtype) else found._replace(zero=cast(shift, INT32))


def _is_made_of(value: Value, dtype: DType) -> bool:
    """Whether its elements are numbers of that dtype."""
    while value.op and value.op.name in ("cast", "reshape", "transpose") and value.dtype in _EXACT:
        value = value.op.operands[0]
    if value.op and value.op.name == "constant":
        array = value.op.attributes["value"]
        return bool(np.array_equal(dtypes.convert(array, dtype), array))
    return value.dtype == dtype


def sums_fit(dtype: DType, depth: Dim) -> bool:
    return dtype == INT32 or (dtype == dtypes.FLOAT32 and isinstance(depth, int) and depth <= _MOST_TERMS)


def centred_sums(y: Quantized, axes: Sequence[int], shape: Sequence[Dim]) -> Tensor:
    """Of codes - zero, along `axes`."""
    sums = reshaped(emit("reduce_sum", cast(y.codes, INT32), axes=tuple(axes)), shape)
    if y.zero is None:
        return sums
    count = cast(emit("dim_value", dim=dims.product(y.codes.shape[axis] for axis in axes)), INT32)
    return sums - (reshaped(y.zero, [y.zero.size]) if len(shape) == 1 else y.zero) * count


def epilogue(x: Quantized, column_sums: Tensor, scale: Tensor | None, dtype: DType) -> Callable[[Tensor], Tensor]:
    """What makes the product from that of x's codes. int32 wraps, so what is exact in the end is exact.

    Its vectors are computed before the product, so that the rest can share the product's kernel.
    """
    excess = None if x.zero is None else x.zero * column_sums
    factor = x.scale if scale is None else scale if x.scale is None else x.scale * scale

    def finish(sums: Tensor) -> Tensor:
        result = cast(sums if excess is None else sums - excess, dtype)
        return result if factor is None else result * factor

    return finish
