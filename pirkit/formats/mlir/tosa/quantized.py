"""8-bit operands with zero points, `rescale`, and the way from floats to integers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from passes.legalize.built_in import has_built_in_meaning
from pir import Operation, Tensor, Value, dtypes
from pir.dtypes import Array, DType
from pir.ops import constant, moveaxis, where
from pir.tensor import emit
from pir.types import TensorType, as_axis
from pirkit.formats.mlir.attributes import Verbatim
from pirkit.formats.mlir.tosa.elementwise import clamp, plain_cast
from pirkit.formats.mlir.tosa.integers import magnitude
from pirkit.formats.mlir.tosa.ops import (
    INT8,
    INT32,
    UINT8,
    arguments,
    constant_value,
    converts,
    elementwise,
    number,
    tosa,
)
from prim_rules.quantization import spread
from prim_rules.rewrites.reciprocals import is_moderate, refined_quotient
from prim_rules.rewrites.registry import before_broadcast, result_type

_BYTES = frozenset({INT8, UINT8})
_VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice"})
_LONGEST_SHIFT = 62


class Centred(NamedTuple):
    """int8 `numbers`, less `zero_point`, are the operand."""

    numbers: Tensor
    zero_point: int


def is_centring(op: Operation | None) -> bool:
    """Whether the op gives, in int32, bytes less some zero point. A conv or a product may take them as they are."""
    while op and (op.name in _VIEWS or op.name == "sub"):
        op = op.operands[0].op
    return op is not None and op.name == "cast" and op.operands[0].dtype in _BYTES and op.result.dtype == INT32


def _single(x: Any) -> int | None:
    """The one number that a constant holds; 0 if there is no constant."""
    array = constant_value(0 if x is None else x)
    return None if array is None or (array != array.flat[0]).any() else int(array.flat[0])


def _signed(x: Tensor, zero_point: int) -> Centred:
    return Centred((x ^ 128).astype(INT8), zero_point - 128) if x.dtype == UINT8 else Centred(x, zero_point)


def centred(x: Tensor) -> Centred | None:
    """An operand of a conv or a product in the form that TOSA's op takes. Floats have that as they are."""
    if x.dtype in dtypes.FLOATS:
        return Centred(x, 0)
    found = _centred(x.value) if is_centring(x.value.op) else None
    return found if found and -128 <= found.zero_point <= 127 else None


def _centred(value: Value) -> Centred | None:
    op = value.op
    assert op is not None
    if op.name == "cast":
        return _signed(Tensor(op.operands[0]), 0)
    if (inner := _centred(op.operands[0])) is None:
        return None
    if op.name != "sub":
        return Centred(emit(op.name, inner.numbers, **op.attributes), inner.zero_point)
    shift = _single(before_broadcast(Tensor(op.operands[1])))
    return None if shift is None else Centred(inner.numbers, inner.zero_point + shift)


@converts("gather")
def _table(x: Tensor, *indices: Tensor, **_: Any) -> Tensor | None:
    """A byte for each byte."""
    index, entries = centred(indices[0]), constant_value(x) if x.shape == (256,) and x.dtype in _BYTES else None
    if index is None or entries is None or index.zero_point != -128:
        return None
    return tosa("table", index.numbers, constant(np.broadcast_to(entries, 256)))


def _fixed_point(scales: Array) -> tuple[Array, Array]:
    """Multipliers and shifts: scale = multiplier / 2 ** shift."""
    shifts = np.minimum(31 - np.frexp(scales)[1], _LONGEST_SHIFT)
    return np.minimum(np.rint(np.ldexp(scales, shifts)), 2**31 - 1).astype(INT32), shifts


def _without_ties(x: Tensor, shifts: Array) -> Tensor:
    """`rescale` rounds a half up, not to even. Where the scale is 2 ** -shift, one less makes an even result of it."""
    return x - (~(x >> constant(shifts, INT32)) & constant(shifts > 0, INT32))


def _rescaled(x: Tensor, scales: Array, zero_in: int, zero_out: int, dtype: DType) -> Tensor | None:
    """round((x - zero_in) * scales) + zero_out, saturated. The scales run along the last axis."""
    multipliers, shifts = _fixed_point(scales)
    reach = magnitude(x.value) + abs(zero_in)
    if (zero_in and x.dtype != INT8) or (zero_out and dtype != INT8) or reach > 2 ** (int(shifts.min()) - 1):
        return None
    if (multipliers == 2**30).all() and 30 < shifts.max() < _LONGEST_SHIFT:
        x, zero_in = _without_ties(x.astype(INT32) - zero_in, np.maximum(shifts - 30, 0)), 0
    return tosa(
        "rescale",
        *(x, constant(multipliers), constant(shifts, INT8), number(zero_in, x.dtype), number(zero_out, dtype)),
        gives=TensorType(dtype, x.shape),
        scale32=True,
        rounding_mode=Verbatim("#tosa.rounding_mode<SINGLE_ROUND>"),
        per_channel=scales.size > 1,
        input_unsigned=False,
        output_unsigned=False,
    )


@converts("quantize_linear")
def _requantize(real: Tensor, scale: Tensor, zero_point: Any, _: int, block_size: int, __: Any) -> Tensor | None:
    """Of what is dequantised just before."""
    source, dtype = real.value.op, result_type().dtype
    if source is None or source.name != "dequantize_linear" or not has_built_in_meaning(source):
        return None
    given = arguments(source)
    steps, new_step = constant_value(given["scale"]), constant_value(scale)
    zero_in, zero_out = _single(given["zero_point"]), _single(zero_point)
    if steps is None or new_step is None or zero_in is None or zero_out is None or new_step.size != 1:
        return None
    if block_size or given["block_size"] or real.dtype != dtypes.FLOAT32 or dtype not in (*_BYTES, INT32):
        return None
    with np.errstate(all="ignore"):
        scales = steps.astype(np.float64).ravel() / new_step.item()
    if not ((scales > 0) & (scales < 2**28)).all():
        return None
    x, zero_in = _signed(given["x"], zero_in)
    axis = as_axis(given["axis"], x.ndim) if scales.size > 1 else None
    x = x if axis is None else moveaxis(x, axis, -1)
    y = _rescaled(x, scales, zero_in, *((zero_out - 128, INT8) if dtype == UINT8 else (zero_out, dtype)))
    if y is None:
        return None
    y = y if axis is None else moveaxis(y, -1, axis)
    return y.astype(UINT8) ^ 128 if dtype == UINT8 else y


@converts("quantize_linear")
def _quantize(x: Tensor, scale: Tensor, zero_point: Any, axis: int, block_size: int, _: Any) -> Tensor | None:
    """TOSA's cast rounds to even, as this does. Values out of range are clamped first, so no step can overflow."""
    dtype, steps, zero = result_type().dtype, constant_value(scale), _single(zero_point)
    is_plain = dtype.itemsize < 4 and x.dtype == scale.dtype == dtypes.FLOAT32 and not block_size
    if not is_plain or steps is None or zero is None or not is_moderate(scale):
        return None
    low, high = dtypes.lowest(dtype) - zero, dtypes.highest(dtype) - zero
    step, far = spread(scale, x, axis, 0, "quantize_linear: scale"), 2.0**17 * float(np.abs(steps).max())
    if (np.abs(np.frexp(steps)[0]) == 0.5).all():
        quotient = x * (1 / step)
    else:
        quotient = refined_quotient(clamp(x, -far, far), step, 1 / step)
    levels = clamp(where(x == x, quotient, -zero), low, high)
    if zero == 0 and dtype in dtypes.SIGNED:
        return plain_cast(levels, dtype)
    return elementwise("add", plain_cast(levels, INT32), constant(zero, INT32)).astype(dtype)
