"""Conversions between dtypes."""

import ml_dtypes
import numpy as np

from pir import dtypes

from .cpu import host_cpu
from .vectors import (
    SIGNED,
    DType,
    Vec,
    bfloat16,
    bool_,
    constant,
    float16,
    float32,
    float64,
    select,
    uint8,
    uint16,
    uint32,
)

_HARDWARE_HALF = DType("half", "float", 16, "half")
_FLOAT32_INFINITY = 0x7F800000
_FLOAT32_NAN = 0x7FC00000
_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's, in float32's exponent field


def cast(v: Vec, dtype: DType) -> Vec:
    if v.dtype == dtype:
        return v
    v = _from_narrow(v) if v.dtype.kind == "narrow" else widen(v)
    if v.dtype == dtype:
        return v
    if dtype.kind == "narrow":
        return _to_narrow(v, dtype)
    if dtype == bool_:
        return v != 0
    if dtype == float16:
        return _to_float16(_round_to_odd(v) if v.dtype == float64 else cast(v, float32))
    if dtype == bfloat16:
        return _to_bfloat16(cast(v, float32))
    if v.dtype.kind == "float":
        if dtype.is_integer:
            return _saturate(v, dtype)
        return v.convert("fpext" if dtype.bits > v.dtype.bits else "fptrunc", dtype)
    signed = v.dtype.kind == "signed"
    if dtype.kind == "float":
        return v.convert("sitofp" if signed else "uitofp", dtype)
    return v.convert("trunc" if dtype.bits < v.dtype.bits else "sext" if signed else "zext", dtype)


def bitcast(v: Vec, dtype: DType) -> Vec:
    if v.dtype.bits != dtype.bits:
        raise TypeError(f"the widths must be equal, but {v.dtype} has {v.dtype.bits} bits and {dtype} {dtype.bits}")
    return cast(v, dtype) if bool_ in (v.dtype, dtype) else v.view(dtype)


def to_stored(v: Vec) -> Vec:
    """`v` as it lies in memory, where a bool is a byte."""
    return cast(v, stored_dtype(v.dtype))


def stored_dtype(dtype: DType) -> DType:
    return uint8 if dtype == bool_ else dtype


def widen(v: Vec) -> Vec:
    """A 16-bit float as float32; anything else as it is."""
    if v.dtype == bfloat16:
        return (v.convert("zext", uint32) << 16).view(float32)
    return _from_float16(v) if v.dtype == float16 else v


def _saturate(x: Vec, dtype: DType) -> Vec:
    signed = dtype.kind == "signed"
    low, beyond = (-(1 << dtype.bits - 1), 1 << dtype.bits - 1) if signed else (0, 1 << dtype.bits)
    if dtype.bits < 32:  # both ends are floats, and knowing that nothing wraps lets LLVM drop a later widening
        inside = select(x > low, x, low)
        whole = select(inside < beyond - 1, inside, beyond - 1).convert("fptosi", SIGNED[32])
        return select(x != x, 0, whole).convert("trunc nsw", dtype) if signed else whole.convert("trunc nuw", dtype)
    # Out of range the conversion is poison, which no select below picks.
    truncated = x.convert("fptosi" if signed else "fptoui", dtype)
    return select(x != x, 0, select(x >= beyond, beyond - 1, select(x <= low, low, truncated)))


def _from_float16(v: Vec) -> Vec:
    if host_cpu().converts_float16:
        return v.view(_HARDWARE_HALF).convert("fpext", float32)
    bits = v.convert("zext", uint32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.convert("sitofp", float32) * 2.0**-24).view(uint32)
    widened = select(magnitude < 0x400, subnormal, select(magnitude >= 0x7C00, normal | _FLOAT32_INFINITY, normal))
    return (widened | ((bits & 0x8000) << 16)).view(float32)


def _to_float16(x: Vec) -> Vec:
    if host_cpu().converts_float16:
        return x.convert("fptrunc", _HARDWARE_HALF).view(float16)
    magnitude = abs(x)
    normal = _shift_to_nearest_even(magnitude.view(uint32) - _REBIAS, 13)
    # The last place of 0.5 is float16's smallest subnormal, so the addition does the rounding.
    subnormal = (magnitude + 0.5).view(uint32) - constant(float32, x.lanes, 0.5).view(uint32)
    finite = select(magnitude < 2.0**-14, subnormal, normal)
    bits = select(x != x, 0x7E00, select(magnitude >= 65520.0, 0x7C00, finite))
    return cast(bits | ((x.view(uint32) >> 16) & 0x8000), uint16).view(float16)


def _to_bfloat16(x: Vec) -> Vec:
    bits = x.view(uint32)
    quiet_nan = (bits >> 16) | 0x40
    return cast(select(x != x, quiet_nan, _shift_to_nearest_even(bits, 16)), uint16).view(bfloat16)


def _from_narrow(v: Vec) -> Vec:
    """As int8, uint8 or float32."""
    own = dtypes.BY_NAME[v.dtype.name]
    width = dtypes.bits(own)
    if own in dtypes.NARROW_INTEGERS:
        return (v.view(SIGNED[8] if dtypes.lowest(own) else uint8) << 8 - width) >> 8 - width
    code, info = v.convert("zext", uint32), ml_dtypes.finfo(own)
    if own == dtypes.FLOAT8_E8M0:
        return select(code == 0, 1 << 22, select(code == 255, _FLOAT32_NAN, code << 23)).view(float32)
    sign_bit, largest, overflow = 1 << width - 1, _code_of(float(info.max), own), _code_of(np.inf, own)
    magnitude = code & sign_bit - 1
    normal = (magnitude << 23 - info.nmant) + (126 + info.minexp << 23)
    subnormal = (magnitude.convert("sitofp", float32) * float(info.smallest_subnormal)).view(uint32)
    bits = select(magnitude < 1 << info.nmant, subnormal, select(magnitude > largest, _FLOAT32_NAN, normal))
    if np.isinf(own.type(np.inf)):
        bits = select(magnitude == overflow, _FLOAT32_INFINITY, bits)
    bits = bits | (code & sign_bit) << 32 - width
    return (select(code == sign_bit, _FLOAT32_NAN, bits) if overflow == sign_bit else bits).view(float32)


def _to_narrow(v: Vec, dtype: DType) -> Vec:
    own = dtypes.BY_NAME[dtype.name]
    if own in dtypes.NARROW_FLOATS:
        x = cast(v, float32)
        return cast(_exponent_code(x) if own == dtypes.FLOAT8_E8M0 else _float_code(x, own), uint8).view(dtype)
    if v.dtype.kind == "float":
        low, high = dtypes.lowest(own), dtypes.highest(own)
        v = select(v < low, low, select(v > high, high, v))
    return (cast(v, SIGNED[8]) & (1 << dtypes.bits(own)) - 1).view(dtype)


def _float_code(x: Vec, own: dtypes.DType) -> Vec:
    info, width, magnitude = ml_dtypes.finfo(own), dtypes.bits(own), abs(x)
    normal = _shift_to_nearest_even(magnitude.view(uint32) - (126 + info.minexp << 23), 23 - info.nmant)
    carrier = constant(float32, x.lanes, float(info.smallest_subnormal) * 2**23)  # whose last place is that number
    code = select(magnitude < 2.0**info.minexp, (magnitude + carrier).view(uint32) - carrier.view(uint32), normal)
    code = select(code > _code_of(float(info.max), own), _code_of(np.inf, own), code)
    signed = code | (x.view(uint32) >> 31) << width - 1
    has_negative_zero = _code_of(-0.0, own) != 0
    nan = select(signed == code, code.like(_code_of(np.nan, own)), _code_of(-np.nan, own))
    return select(x != x, nan, signed if has_negative_zero else select(code == 0, 0, signed))


def _exponent_code(x: Vec) -> Vec:
    """The nearest power of two, as ml_dtypes finds it: a tie goes up, as does all between 2**-127 and 2**-126."""
    bits = x.view(uint32)
    nearest = select(bits <= 1 << 22, 0, (bits + (1 << 22)) >> 23)
    return select((bits == 0) | (bits >= _FLOAT32_INFINITY), 255, nearest)


def _code_of(number: float, own: dtypes.DType) -> int:
    return int(dtypes.convert(np.array(number, np.float32), own).view(np.uint8))


def _shift_to_nearest_even(bits: Vec, count: int) -> Vec:
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _round_to_odd(x: Vec) -> Vec:
    """float64 to float32, truncating and setting the last bit if inexact: rounding that again is rounding once."""
    nearest = cast(x, float32)
    back = cast(nearest, float64)
    truncated = nearest.view(uint32) - cast(abs(back) > abs(x), uint32)
    return (truncated | cast((back < x) | (back > x), uint32)).view(float32)
