"""The dialect: what TOSA takes, and what is done to a program before and after the search."""

from __future__ import annotations

from collections.abc import Sequence

from passes.legalize.diagnostics import TargetError
from passes.legalize.legalization import Options
from passes.legalize.quantized import in_integers
from passes.legalize.search import Approximated
from passes.legalize.target import Refusal, Target
from passes.legalize.walk import Walk
from pir import Operation, Value, dtypes
from pir.dtypes import DType
from pir.ops.operands import cast
from pir.rewrite import Driver, Rewrite
from pir.types import TensorType
from pirkit.formats.mlir.attributes import element_type
from pirkit.formats.mlir.dialect import Dialect
from pirkit.formats.mlir.tosa import elementwise, integers, layers, resizing, tensors  # noqa: F401  (fills the table)
from pirkit.formats.mlir.tosa.finishing import finish
from pirkit.formats.mlir.tosa.limits import DTYPES, MAX_BYTES, MAX_RANK, MOVEMENTS, dtype_limit, level_limit
from pirkit.formats.mlir.tosa.ops import CONST_SHAPE, CONVERTERS, PREFIX, UNFIT
from pirkit.formats.mlir.tosa.quantized import is_centring
from prim_rules.rewrites.arithmetic import is_rounded
from prim_rules.rewrites.registry import Lowering

_IN_FLOAT32 = Lowering("cast", cast, label="float32", bound="24 bits of precision, and nothing beyond 3.4e38")

_LACKS = {
    "while": "TOSA's profiles have no loops, and this one's length depends on its data",
    "scan": "TOSA's profiles have no loops, and one is unrolled only up to 1,024 steps",
    "cond": "TOSA's profiles have no branches, and both can be run only if they give one shape and cannot fail",
    "random_bits": "TOSA cannot draw random numbers; export the model in evaluation mode",
    "bitcast": "TOSA cannot read the bits of a float",
}


class Tosa(Dialect):
    name = "tosa"
    converters = CONVERTERS
    constant = "tosa.const", "values"
    terminator = "tosa.yield"
    takes_strided_constants = True

    def __init__(self) -> None:
        super().__init__(dtypes=DTYPES, max_rank=MAX_RANK, static_shapes=True)

    def own_options(self, options: Options) -> Options:
        """An NPU's compiler packs the weights itself, so it needs each as a constant in the form that is used."""
        return options._replace(freeze=True)

    def broken_limit(self, tensor: TensorType) -> str:
        if tensor.symbols:
            return f"TOSA's sizes are static, but those of {tensor} are not"
        if tensor.size == 0:
            return f"TOSA has no empty tensors, such as {tensor}"
        if tensor.ndim > MAX_RANK:
            return f"TOSA's ranks end at {MAX_RANK}, but {tensor} has rank {tensor.ndim}"
        if self.stored(tensor.dtype) not in DTYPES:
            return f"TOSA has no {tensor.dtype}"
        if int(tensor.size) * self.stored(tensor.dtype).itemsize > MAX_BYTES:
            return f"at level 8K a tensor is below 2 GiB, but {tensor} is not"
        return ""

    def conversions_of(self, op: Operation) -> Sequence[Rewrite]:
        is_static = not any(x.type.symbols for x in (*op.operands, *op.results))
        return super().conversions_of(op) if is_static else ()

    def refusal(self, op: Operation) -> Refusal | None:
        if op.name == CONST_SHAPE:
            return None
        if UNFIT in op.attributes:
            return Refusal(op.name, op.attributes[UNFIT])
        is_own = self.is_final(op) or (op.name in MOVEMENTS and not op.mentioned_symbols() and MOVEMENTS[op.name](op))
        if not is_own:
            beyond = (x.type for x in (*op.operands, *op.results) if x.type.symbols or x.ndim > MAX_RANK)
            return next((Refusal(op.name, self.broken_limit(each)) for each in beyond), Refusal(""))
        if refusal := Target.refusal(self, op):
            return refusal
        if limit := dtype_limit(op, self.stored):
            return Refusal(op.name, limit, is_about_dtype=True)
        return Refusal(op.name, limit) if (limit := level_limit(op)) else None

    def is_lazy(self, op: Operation) -> bool:
        """What a user may absorb: a rescale its dequantisation, a product its zero points, a quotient its root."""
        return op.name == "dequantize_linear" or is_centring(op) or (op.name == "sqrt" and not is_rounded(op.result))

    def hint(self, op: Operation, lacking: Sequence[str]) -> str:
        return _LACKS.get(op.name, "")

    def prepare(self, walk: Walk, freeze: bool) -> None:
        super().prepare(walk, freeze)
        prog, edits, constants = walk.progress.prog, walk.progress.edits, walk.progress.constants
        for name, value in prog.outputs.items():
            if not value.type.symbols and (limit := self.broken_limit(value.type)):
                raise TargetError(f"the target cannot take the output {name!r}: {limit}")
        for weight, name in constants.weights.items():  # so that rewrites see an exponent or a padding value
            if weight.users and weight.type.size == 1:
                op = Operation("constant", (), [weight.type], {"value": prog.state[name]})
                edits.replace_uses(
                    weight, walk.progress.insert(op, next(iter(prog.entry), prog.entry.terminator)).result
                )
        Driver(in_integers(constants), edits, erase_dead=True).run(prog.entry.ops)

    def finish(self, walk: Walk) -> None:
        _admit_float32(walk)
        finish(walk)

    def element_type(self, dtype: DType) -> str:
        return f"i{8 * dtype.itemsize}" if dtype in dtypes.UNSIGNED else element_type(dtype)

    def type_text(self, value: Value) -> str:
        is_shape = value.op is not None and value.op.name == CONST_SHAPE
        return f"!tosa.shape<{value.shape[0]}>" if is_shape else super().type_text(value)


def _admit_float32(walk: Walk) -> None:
    """What is still computed in float64, now that constants are folded, is computed in float32."""
    progress = walk.progress
    entry = progress.prog.entry
    ops = (*(op for op in entry if op.name.startswith(PREFIX)), *(x.op for x in entry.results if x.op))
    places = {op.location.source: op.location for op in ops if op.result.dtype == dtypes.FLOAT64}
    if places and not walk.legalizer.ways.allow_approximate:
        raise TargetError(
            f"TOSA has no float64, and float32 in its place is an approximation: {_IN_FLOAT32.bound}; "
            "pass allow_approximate=True or --allow-approximate"
        ).at(next(iter(places.values())))
    for location in places.values():
        progress.note(progress.approximated, Approximated("float64", _IN_FLOAT32, location))
