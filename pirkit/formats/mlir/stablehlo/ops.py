"""How StableHLO's ops are made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pir import Block, Tensor, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.tensor import emit
from pir.types import TensorType
from pirkit.formats.exporting import Converters, region
from pirkit.formats.mlir.attributes import Verbatim
from pirkit.formats.mlir.dialect import mlir_op

CONVERTERS = Converters()
converts = CONVERTERS.register

FULL_PRECISION = (Verbatim("#stablehlo<precision HIGHEST>"),) * 2
"""By default, TPUs multiply float32 as bfloat16, and GPUs as TensorFloat-32."""


def hlo(name: str, /, *operands: Tensor, gives: TensorType | None = None, **attributes: Any) -> Tensor:
    return mlir_op(f"stablehlo.{name}", *operands, gives=gives, **attributes)


def fields(kind: str, **axes: int | Iterable[Dim]) -> Verbatim:
    """An attribute that numbers axes, such as `#stablehlo.dot<...>`."""
    listed = {name: each if isinstance(each, int) else list(each) for name, each in axes.items()}
    return Verbatim(f"#stablehlo.{kind}<{', '.join(f'{name} = {x}' for name, x in listed.items() if x != [])}>")


def combiner(combine: str, dtype: DType) -> Block:
    """The region of a reduction or a scatter: a binary primitive, or "set" for the second argument."""
    if dtype == dtypes.BOOL:
        combine = {"maximum": "or", "minimum": "and"}.get(combine, combine)
    return region([TensorType(dtype, ())] * 2, lambda a, b: [b if combine == "set" else emit(combine, a, b)])


def summed_in(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype
