"""The dialect: what StableHLO takes."""

from __future__ import annotations

from passes.legalize.walk import Walk
from pir import Operation, Tensor, dtypes
from pir.ops.movement import reshaped
from pir.types import TensorType
from pirkit.formats.exporting.sizes import SIZE_TYPE, Prelude
from pirkit.formats.mlir.dialect import Dialect
from pirkit.formats.mlir.stablehlo import control, elementwise, indexing, movement, reductions  # noqa: F401
from pirkit.formats.mlir.stablehlo.ops import CONVERTERS, hlo

_EXTENT = TensorType(dtypes.as_dtype("int32"), ())


class StableHlo(Dialect):
    name = "stablehlo"
    converters = CONVERTERS
    constant = "stablehlo.constant", "value"
    terminator = "stablehlo.return"

    prelude: Prelude

    def prepare(self, walk: Walk, freeze: bool) -> None:
        super().prepare(walk, freeze)
        self.prelude = Prelude(walk.progress)

    def is_final(self, op: Operation) -> bool:
        return super().is_final(op) or (op.name == "chlo.erf" and op.body is None)

    def is_lazy(self, op: Operation) -> bool:
        """A reduction may absorb an `unfold`."""
        return op.name in ("read_dim", "unfold")

    def axis_size(self, x: Tensor, axis: int) -> Tensor:
        return reshaped(hlo("get_dimension_size", x, gives=_EXTENT, dimension=axis).astype(dtypes.INT64), [1])

    def size_quotient(self, top: Tensor, bottom: Tensor) -> Tensor:
        return hlo("divide", top, bottom, gives=SIZE_TYPE)
