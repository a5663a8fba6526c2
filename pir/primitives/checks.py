"""The checks that type rules are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import SymDim
from pir.dtypes import DType
from pir.errors import DTypeError, ShapeError
from pir.types import TensorType

POSITIONS = frozenset({dtypes.INT64, np.dtype("int32")})
"""Of indices and sizes. They are int64, but for what `legalize` makes for a target without it."""


def expect(condition: object, name: str, requirement: str, *actual: Any) -> None:
    if not condition:
        raise ShapeError(f"{name}: {requirement}, but got {', '.join(map(str, actual))}")


def expect_dtype(name: str, allowed: frozenset[DType], *operands: TensorType) -> None:
    """The operands have one dtype, which is among `allowed`."""
    dtype = operands[0].dtype
    if dtype not in allowed:
        dtypes.check_computable(dtype)
    if dtype not in allowed or any(operand.dtype != dtype for operand in operands):
        given = " and ".join(map(str, operands))
        raise DTypeError(f"{name}: operands must have one {dtypes.describe(allowed)} dtype, but got {given}")


def expect_dims(name: str, count: int | None, **attributes: Any) -> None:
    """Each attribute is a tuple of dims, `count` of them if that is given."""
    for label, sizes in attributes.items():
        fits = isinstance(sizes, tuple) and all(type(size) in (int, SymDim) for size in sizes)
        expect(fits and count in (None, len(sizes)), name, f"{label} must be {count or 'a tuple of'} sizes", sizes)


def expect_steps(name: str, count: int, *, signed: bool = False, **attributes: Any) -> None:
    """Each attribute is a tuple of `count` ints, positive ones unless `signed`, and none of them 0."""
    for label, steps in attributes.items():
        fits = isinstance(steps, tuple) and len(steps) == count
        fits = fits and all(type(step) is int and (step > 0 or (signed and step < 0)) for step in steps)
        expect(fits, name, f"{label} must be {count} {'nonzero' if signed else 'positive'} ints", steps)


def expect_flags(name: str, **attributes: Any) -> None:
    for label, flag in attributes.items():
        expect(isinstance(flag, bool | np.bool_), name, f"{label} must be True or False", repr(flag))


def expect_axes(name: str, axes: Sequence[int], ndim: int) -> None:
    """`axes` are one or more rising axes of a tensor of rank `ndim`."""
    fits = isinstance(axes, tuple) and all(type(axis) is int and 0 <= axis < ndim for axis in axes)
    expect(fits and axes and list(axes) == sorted(set(axes)), name, f"axes must be rising and below {ndim}", axes)


def expect_fresh(name: str, defines: tuple[SymDim, ...]) -> None:
    expect(all(map(dims.is_fresh, defines)), name, "it can define only new symbols", defines)


def position_dtype(name: str, dtype: DType) -> DType:
    expect(isinstance(dtype, np.dtype) and dtype in POSITIONS, name, "dtype must be int64 or int32", dtype)
    return dtype
