"""A dialect of MLIR as a Target. Only its own ops are legal, and its converters make them of pirkit's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from passes.legalize.diagnostics import TargetError
from passes.legalize.legalization import Options
from passes.legalize.target import Refusal, Target
from passes.legalize.walk import Walk
from pir import Operation, Program, Tensor, Value
from pir.dtypes import NARROW, DType
from pir.rewrite import Rewrite
from pir.types import TensorType
from pirkit.formats.exporting import Converters, emitted, shape_flags, violation_of
from pirkit.formats.mlir.attributes import element_type, tensor_type
from prim_rules.rewrites.registry import result_type


class Dialect(Target):
    """An op of the dialect is an op of the IR with its name in MLIR, and the attributes of `attributes.py`.

    A dtype that the dialect lacks is converted after the search, so a converter gives `stored(dtype)` as an attribute.
    """

    keeps_requirements = False  # where one is broken, the source fails and the file's result is undefined
    folds_weights = True

    name: ClassVar[str]
    """That of `--target`, with which the names of its ops begin."""
    converters: ClassVar[Converters]
    constant: ClassVar[tuple[str, str]]
    """The op that holds a constant, and the attribute that it is in."""
    terminator: ClassVar[str]
    """The op that ends a region."""

    def __init__(self, **on_every_tensor: Any) -> None:
        super().__init__(None, **on_every_tensor)

    def own_options(self, options: Options) -> Options:
        return options

    def conversions_of(self, op: Operation) -> Sequence[Rewrite]:
        return self.converters.get(op.name, ())

    def is_final(self, op: Operation) -> bool:
        return op.body is None and op.name.startswith(f"{self.name}.")

    def refusal(self, op: Operation) -> Refusal | None:
        return super().refusal(op) if self.is_final(op) else Refusal("")

    def broken_limit(self, tensor: TensorType) -> str:
        return f"pirkit writes no {tensor.dtype} as MLIR" if tensor.dtype in NARROW else super().broken_limit(tensor)

    def prepare(self, walk: Walk, freeze: bool) -> None:
        """No dialect has an assertion that every compiler keeps, so a file cannot rest on an assumption."""
        for op in walk.progress.prog.walk():
            if (violation := violation_of(op)) != 0:
                flags = shape_flags(violation)
                raise TargetError(
                    f"a {self.name} file cannot fail where this does not hold: {op.attributes['message']}"
                    + (f"; decide it with shape= or --shape {flags}" if flags else "")
                ).at(op.location)

    def notes(self, prog: Program) -> list[str]:
        """What the user should know of the legal program."""
        return []

    def element_type(self, dtype: DType) -> str:
        return element_type(dtype)

    def type_text(self, value: Value) -> str:
        return tensor_type(value.shape, self.element_type(value.dtype))


def mlir_op(name: str, /, *operands: Tensor, gives: TensorType | None = None, **attributes: Any) -> Tensor:
    """An op with one result, by default of the type that the converter must give."""
    return emitted(name, operands, [gives or result_type()], **attributes)[0]
