"""How StableHLO's ops are made."""

from __future__ import annotations

from typing import Any

from pir import Tensor
from pir.types import TensorType
from pirkit.formats.exporting import Converters
from pirkit.formats.mlir.dialect import mlir_op

CONVERTERS = Converters()
converts = CONVERTERS.register


def hlo(name: str, /, *operands: Tensor, gives: TensorType | None = None, **attributes: Any) -> Tensor:
    return mlir_op(f"stablehlo.{name}", *operands, gives=gives, **attributes)
