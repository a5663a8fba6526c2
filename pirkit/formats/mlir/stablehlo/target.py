"""The dialect: what StableHLO takes."""

from __future__ import annotations

from passes.legalize.constants import Constants
from passes.legalize.target import Refusal
from passes.legalize.walk import Walk
from pir import Operation, Program, Tensor, dims, dtypes
from pir.ops.movement import reshaped
from pir.types import TensorType
from pirkit.formats.exporting import shape_flags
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
    constants: Constants

    def prepare(self, walk: Walk, freeze: bool) -> None:
        super().prepare(walk, freeze)
        self.prelude, self.constants = Prelude(walk.progress), walk.progress.constants

    def is_final(self, op: Operation) -> bool:
        return super().is_final(op) or (op.name == "chlo.erf" and op.body is None)

    def refusal(self, op: Operation) -> Refusal | None:
        if op.name.startswith("stablehlo.reduce") and self.constants.is_fixed(op.operands[0]):
            # So it is folded. IREE sums a function of a splat wrongly.
            return Refusal(op.name, "a reduction of weights alone must be computed beforehand")
        return super().refusal(op)

    def is_lazy(self, op: Operation) -> bool:
        """A reduction may absorb an `unfold`."""
        return op.name in ("read_dim", "unfold")

    def notes(self, prog: Program) -> list[str]:
        if flags := shape_flags(dims.total(symbol for x in prog.inputs.values() for symbol in x.type.symbols)):
            return [f"XLA needs static sizes, and IREE is faster with them: pass shape= or --shape {flags}"]
        is_dynamic = any(x.type.symbols for op in prog.walk() for x in op.results)
        return ["a size depends on data, which IREE allows and XLA does not"] if is_dynamic else []

    def axis_size(self, x: Tensor, axis: int) -> Tensor:
        return reshaped(hlo("get_dimension_size", x, gives=_EXTENT, dimension=axis).astype(dtypes.INT64), [1])

    def size_quotient(self, top: Tensor, bottom: Tensor) -> Tensor:
        return hlo("divide", top, bottom, gives=SIZE_TYPE)
