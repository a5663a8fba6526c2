"""Element types: NumPy's dtypes, with bfloat16 and the narrow types from ml_dtypes."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from pir.errors import DTypeError, did_you_mean

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = Any
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype("bool")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
SIGNED = frozenset(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UNSIGNED = frozenset(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INTEGERS = SIGNED | UNSIGNED
NUMBERS = INTEGERS | FLOATS
BITS = INTEGERS | {BOOL}
ALL = NUMBERS | {BOOL}
"""All that ops compute in."""

FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
NARROW_INTEGERS = frozenset(map(np.dtype, ("int2", "uint2", "int4", "uint4")))
NARROW_FLOATS = frozenset(
    np.dtype(f"float{name}") for name in ("4_e2m1fn", "8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu")
)
NARROW = NARROW_INTEGERS | NARROW_FLOATS
"""Storage, which is only moved and cast. In an array each element has a byte, with its code in the low bits."""
STORABLE = ALL | NARROW

NAMES: dict[DType, str] = {dtype: dtype.name for dtype in STORABLE}  # `dtype.name` is slow
BY_NAME: dict[str, DType] = {name: dtype for dtype, name in NAMES.items()}


def as_dtype(dtype: DTypeLike) -> DType:
    """The supported dtype that `dtype` names, in native byte order."""
    if isinstance(dtype, str) and dtype in BY_NAME:
        return BY_NAME[dtype]
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is not None and not found.isnative:
        found = found.newbyteorder("=")
    if found is None or found not in STORABLE:
        hint = did_you_mean(str(dtype), BY_NAME) or f"; use one of {', '.join(sorted(BY_NAME))}"
        raise DTypeError(f"unsupported dtype {dtype!r}{hint}")
    return BY_NAME[NAMES[found]]


def describe(dtypes: frozenset[DType]) -> str:
    """A set of dtypes in words, for messages."""
    families = {"bool": frozenset({BOOL}), "integer": INTEGERS, "floating-point": FLOATS}
    whole = [word for word, family in families.items() if family <= dtypes]
    return " or ".join(whole or sorted(NAMES[dtype] for dtype in dtypes))


def bits(dtype: DType) -> int:
    """The width of an element where it is packed."""
    if dtype not in NARROW:
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if dtype in NARROW_INTEGERS else ml_dtypes.finfo)(dtype).bits)


def widened(dtype: DType) -> DType:
    """For a narrow dtype, one that holds all its numbers and that ops compute in. Any other is itself."""
    if dtype in NARROW_INTEGERS:
        return BY_NAME["int8" if lowest(dtype) else "uint8"]
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def check_computable(*given: DType) -> None:
    for dtype in given:
        if dtype in NARROW:
            remedy = f"cast it with .astype({widened(dtype).name!r}), or dequantise it"
            raise DTypeError(f"{dtype} is only for storage, and has no arithmetic; {remedy}")


def promote(a: DType, b: DType) -> DType:
    """NumPy's common dtype. bfloat16 promotes as float16 does, and the two meet in float32."""
    if a == b:
        return a
    check_computable(a, b)
    if BFLOAT16 not in (a, b):
        return np.promote_types(a, b)
    other = b if a == BFLOAT16 else a
    if other == FLOAT16:
        return FLOAT32
    common = np.promote_types(other, FLOAT16)
    return BFLOAT16 if common == FLOAT16 else common


def to_float(dtype: DType) -> DType:
    """The dtype in which a function of real numbers is computed for operands of `dtype`."""
    return dtype if dtype in FLOATS else promote(dtype, FLOAT32)


def lowest(dtype: DType) -> Any:
    """The identity of `maximum`."""
    check_computable(*{dtype} & NARROW_FLOATS)
    return -np.inf if dtype in FLOATS else False if dtype == BOOL else int(ml_dtypes.iinfo(dtype).min)


def highest(dtype: DType) -> Any:
    """The identity of `minimum`."""
    check_computable(*{dtype} & NARROW_FLOATS)
    return np.inf if dtype in FLOATS else True if dtype == BOOL else int(ml_dtypes.iinfo(dtype).max)


def convert(array: Array, dtype: DType) -> Array:
    """The `cast` primitive. C leaves a float outside an integer's range undefined; here it saturates and NaN is 0."""
    with np.errstate(all="ignore"):
        if array.dtype in NARROW and array.dtype != dtype:
            array = array.astype(widened(array.dtype))
        if dtype in NARROW and array.dtype != dtype:
            saturates, array = array.dtype in FLOATS and dtype in NARROW_INTEGERS, convert(array, widened(dtype))
            return np.asarray(np.clip(array, lowest(dtype), highest(dtype)) if saturates else array).astype(dtype)
        if array.dtype in FLOATS and dtype in INTEGERS:
            wide = array.astype(FLOAT64)
            low, high = lowest(dtype), highest(dtype)
            inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
            return np.where(wide >= high, dtype.type(high), np.where(wide <= low, dtype.type(low), inside))
        if BFLOAT16 in (array.dtype, dtype) and array.dtype != dtype and dtype != BOOL:
            array = array.astype(FLOAT32)
        return array.astype(dtype)
