"""The dialect: what StableHLO takes."""

from __future__ import annotations

from pirkit.formats.mlir.dialect import Dialect
from pirkit.formats.mlir.stablehlo import elementwise  # noqa: F401  (fills the table)
from pirkit.formats.mlir.stablehlo.ops import CONVERTERS


class StableHlo(Dialect):
    name = "stablehlo"
    converters = CONVERTERS
    constant = "stablehlo.constant", "value"
    terminator = "stablehlo.return"
