"""Primitives that have no operands."""

from __future__ import annotations

import numpy as np

from pir import dtypes
from pir.dims import Dim, SymDim
from pir.dtypes import Array, DType
from pir.primitive import AxisMap, Sample, define, normal_samples
from pir.primitives.checks import expect, expect_dims, position_dtype
from pir.requirement import Requirement
from pir.types import TensorType


def _constant_type(*, value: Array) -> TensorType:
    expect(isinstance(value, np.ndarray), "constant", "the value must be an array", type(value))
    return TensorType(dtypes.as_dtype(value.dtype), value.shape)


def _iota_type(*, size: Dim, dtype: DType = dtypes.INT64) -> TensorType:
    expect_dims("iota", 1, size=(size,))
    return TensorType(position_dtype("iota", dtype), (size,))


def _dim_value_type(*, dim: Dim, dtype: DType = dtypes.INT64) -> TensorType:
    expect_dims("dim_value", 1, dim=(dim,))
    return TensorType(position_dtype("dim_value", dtype), ())


def _fits(*, dim: Dim, dtype: DType = dtypes.INT64) -> list[Requirement]:
    """The size of an axis always fits, but a formula of such sizes need not."""
    if isinstance(dim, SymDim) and dim.name is not None:
        return []
    message = f"the size {dim} must fit in {dtype}"
    return [
        Requirement(dim, ">=", dtypes.lowest(dtype), message),
        Requirement(dtypes.highest(dtype), ">=", dim, message),
    ]


define(
    "constant",
    _constant_type,
    lambda *, value: value,
    axes=lambda *, value: AxisMap((), (None,) * value.ndim),
    samples=lambda rng: [Sample([], {"value": rng.standard_normal(shape)}) for shape in [(), (2, 3)]],
)
define(
    "iota",
    _iota_type,
    lambda *, size, dtype=dtypes.INT64: np.arange(size, dtype=dtype),
    axes=lambda **_: AxisMap((), (None,)),
    samples=normal_samples(([], {"size": 19})),
)
define(
    "dim_value",
    _dim_value_type,
    lambda *, dim, dtype=dtypes.INT64: np.array(dim, dtype),
    axes=lambda **_: AxisMap((), ()),
    requires=_fits,
    samples=normal_samples(([], {"dim": 7})),
)
