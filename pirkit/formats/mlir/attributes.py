"""MLIR's attributes, and their text.

An attribute of an op is one of these classes or a Python value: a bool, an int (i64), a str, a dtype (an element
type), an array (dense elements), or a tuple or dict of attributes. None leaves it out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pir import dtypes
from pir.attributes import parts_of
from pir.dtypes import Array, DType
from pir.errors import UnsupportedError

_MOST_SPELT_OUT = 8

ElementType = Callable[[DType], str]


class Verbatim(NamedTuple):
    """A dialect's own attribute, such as `#stablehlo<precision HIGHEST>`. It never holds a name from a model."""

    text: str


class Scalar(NamedTuple):
    """`1 : i32`, `0.5 : f32`."""

    value: int | float
    dtype: DType


class DenseArray(NamedTuple):
    """`array<i64: 1, 2>`."""

    values: tuple[int, ...]
    dtype: DType = dtypes.INT64


def i64s(values: Iterable[Any]) -> DenseArray:
    return DenseArray(tuple(map(int, values)))


def element_type(dtype: DType) -> str:
    if dtype in dtypes.NARROW:
        raise UnsupportedError(f"{dtype} cannot be written as MLIR; store it as {dtypes.widened(dtype)}")
    if dtype in (dtypes.BOOL, dtypes.BFLOAT16):
        return "i1" if dtype == dtypes.BOOL else "bf16"
    return f"{'ui' if dtype.kind == 'u' else dtype.kind}{8 * dtype.itemsize}"


def tensor_type(shape: Iterable[object], element: str) -> str:
    return f"tensor<{''.join(f'{size}x' if isinstance(size, int) else '?x' for size in shape)}{element}>"


def quoted(text: str) -> str:
    """A string literal. All but plain ASCII is escaped, byte by byte, so no name can end it or start a line."""
    data = text.encode("utf-8", "surrogatepass")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


def attribute_text(value: Any, element: ElementType) -> Iterator[str]:
    """In pieces, since a weight's text is larger than the weight."""
    match value:
        case Verbatim(text):
            yield text
        case Scalar(number, dtype):
            yield f"{_literal(np.array(number).astype(dtype))} : {element(dtype)}"
        case DenseArray(values, dtype):
            items = ", ".join(_literal(np.array(each, dtype)) for each in values)
            yield f"array<{element(dtype)}{': ' if items else ''}{items}>"
        case bool() | np.bool_():
            yield "true" if value else "false"
        case int() | np.integer():
            yield f"{value} : i64"
        case str():
            yield quoted(value)
        case np.dtype():
            yield element(value)
        case np.ndarray():
            yield "dense<"
            yield from _elements(value)
            yield f"> : {tensor_type(value.shape, element(value.dtype))}"
        case Mapping():
            yield "{"
            for position, name in enumerate(name for name in value if value[name] is not None):
                yield f"{', ' if position else ''}{name} = "
                yield from attribute_text(value[name], element)
            yield "}"
        case tuple() | list():
            yield "["
            for position, item in enumerate(value):
                yield ", " if position else ""
                yield from attribute_text(item, element)
            yield "]"
        case _:
            raise TypeError(f"{value!r} is no MLIR attribute")


def _elements(array: Array) -> Iterator[str]:
    if array.size == 0:
        return
    bits = array.view(f"u{array.dtype.itemsize}")
    if all((chunk == bits.flat[0]).all() for chunk in parts_of(bits)):
        yield _literal(array[(0,) * array.ndim + (...,)])
    elif array.size <= _MOST_SPELT_OUT or array.dtype == dtypes.BOOL:  # versions of MLIR differ on bools in hex
        yield from _nested(array)
    else:
        yield '"0x'
        little_endian = bits.dtype.newbyteorder("<")
        yield from (chunk.astype(little_endian, copy=False).tobytes().hex() for chunk in parts_of(bits))
        yield '"'


def _nested(array: Array) -> Iterator[str]:
    yield "["
    if array.ndim == 1 and array.dtype == dtypes.BOOL:
        yield ",".join("true" if each else "false" for each in array.tolist())
    else:
        for position in range(len(array)):
            yield ", " if position else ""
            yield from _nested(array[position]) if array.ndim > 1 else [_literal(array[position, ...])]
    yield "]"


def _literal(scalar: Array) -> str:
    """It reads back bit for bit: MLIR parses a float as a double, which holds every narrower float."""
    if scalar.dtype == dtypes.BOOL:
        return "true" if scalar else "false"
    if scalar.dtype not in dtypes.FLOATS:
        return str(int(scalar))
    if not math.isfinite(number := float(scalar)):
        return f"0x{int(scalar.view(f'u{scalar.dtype.itemsize}')):0{2 * scalar.dtype.itemsize}X}"
    return f"{number:.{16 if scalar.dtype == dtypes.FLOAT64 else 8}e}"
