"""The precision to which a model is held if it is meant to have narrower floats than its source."""

from __future__ import annotations

from enum import IntFlag

from pir import dtypes
from pir.dtypes import DType


class Narrowing(IntFlag):
    """The floats in which the other model is meant to compute what the source computes in wider ones."""

    NONE = 0
    FLOAT32 = 1
    FLOAT16 = 2

    @classmethod
    def between(cls, wide: DType, narrow: DType) -> Narrowing:
        if wide not in dtypes.FLOATS or wide.itemsize <= narrow.itemsize:
            return cls.NONE
        return cls.FLOAT16 if narrow == dtypes.FLOAT16 else cls.FLOAT32

    def precision(self, dtype: DType) -> DType:
        if self & Narrowing.FLOAT16 and dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            return dtypes.FLOAT16
        return dtypes.FLOAT32 if self and dtype == dtypes.FLOAT64 else dtype
