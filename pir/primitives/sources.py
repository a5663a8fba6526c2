"""Primitives that have no operands."""

from __future__ import annotations

import numpy as np

from pir import dtypes
from pir.dims import Dim, SymDim
from pir.dtypes import Array
from pir.primitive import AxisMap, Sample, define, normal_samples
from pir.primitives.checks import expect, expect_dims
from pir.requirement import Requirement
from pir.types import TensorType


def _constant_type(*, value: Array) -> TensorType:
    expect(isinstance(value, np.ndarray), "constant", "the value must be an array", type(value))
    return TensorType(dtypes.as_dtype(value.dtype), value.shape)


def _iota_type(*, size: Dim) -> TensorType:
    expect_dims("iota", 1, size=(size,))
    return TensorType(dtypes.INT64, (size,))


def _dim_value_type(*, dim: Dim) -> TensorType:
    expect_dims("dim_value", 1, dim=(dim,))
    return TensorType(dtypes.INT64, ())


def _fits_int64(*, dim: Dim) -> list[Requirement]:
    """The size of an axis always fits, but a formula of such sizes need not."""
    if isinstance(dim, SymDim) and dim.name is not None:
        return []
    message = f"the size {dim} must fit in int64"
    return [Requirement(dim, ">=", -(2**63), message), Requirement(2**63 - 1, ">=", dim, message)]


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
    lambda *, size: np.arange(size, dtype=np.int64),
    axes=lambda *, size: AxisMap((), (None,)),
    samples=normal_samples(([], {"size": 19})),
)
define(
    "dim_value",
    _dim_value_type,
    lambda *, dim: np.array(dim, np.int64),
    axes=lambda *, dim: AxisMap((), ()),
    requires=_fits_int64,
    samples=normal_samples(([], {"dim": 7})),
)
