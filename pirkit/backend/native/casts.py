"""Conversions between dtypes."""

from .cpu import host_cpu
from .vectors import (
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
_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's, in float32's exponent field


def cast(v: Vec, dtype: DType) -> Vec:
    if v.dtype == dtype:
        return v
    v = widen(v)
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


def _shift_to_nearest_even(bits: Vec, count: int) -> Vec:
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _round_to_odd(x: Vec) -> Vec:
    """float64 to float32, truncating and setting the last bit if inexact: rounding that again is rounding once."""
    nearest = cast(x, float32)
    back = cast(nearest, float64)
    truncated = nearest.view(uint32) - cast(abs(back) > abs(x), uint32)
    return (truncated | cast((back < x) | (back > x), uint32)).view(float32)
