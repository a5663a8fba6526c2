"""How TOSA's ops are made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from pir import Operation, Tensor, dtypes
from pir.dtypes import Array, DType
from pir.ops import broadcast_to, constant
from pir.rewrite import uniform_value
from pir.rule_arguments import call_arguments
from pir.types import TensorType
from pirkit.formats.exporting import Converters
from pirkit.formats.mlir.attributes import Scalar, Verbatim
from pirkit.formats.mlir.dialect import mlir_op
from prim_rules.rewrites.axes import with_rank
from prim_rules.rewrites.registry import before_broadcast, contents, replaced_op, stored

PREFIX = "tosa."
CONST_SHAPE = "tosa.const_shape"
UNFIT = "unfit"
"""The attribute that says why TOSA's op cannot do what is asked of it. The search then looks for another way."""

INT8, INT32, UINT8 = map(np.dtype, ("int8", "int32", "uint8"))
KEEPS_NAN = Verbatim("#tosa.nan_mode<PROPAGATE>")

CONVERTERS = Converters()
converts = CONVERTERS.register


def tosa(name: str, /, *operands: Tensor, gives: TensorType | None = None, **attributes: Any) -> Tensor:
    return mlir_op(PREFIX + name, *operands, gives=gives, **attributes)


def unfit(name: str, reason: str, gives: TensorType | None = None) -> Tensor:
    return tosa(name, gives=gives, **{UNFIT: f"TOSA's {name} {reason}"})


def elementwise(name: str, /, *operands: Tensor, dtype: DType | None = None, **attributes: Any) -> Tensor:
    """An op that broadcasts its operands itself, at one rank. Its dtype is by default that of the last."""
    ndim, dtype = max(x.ndim for x in operands), operands[-1].dtype if dtype is None else dtype
    sources = [_unbroadcast(x, ndim) for x in operands]
    gives = TensorType(dtype, _joint_shape(sources))
    constants = {"mul": [INT8], "negate": [dtype, dtype]}.get(name, ())  # a shift; two zero points
    extra = [number(0, each) for each in constants]
    return broadcast_to(tosa(name, *sources, *extra, gives=gives, **attributes), _joint_shape(operands))


def _unbroadcast(x: Tensor, ndim: int) -> Tensor:
    splat = uniform_value(x.value)
    return with_rank(before_broadcast(x), ndim) if splat is None else constant(splat.reshape([1] * ndim))


def _joint_shape(operands: Iterable[Tensor]) -> tuple[int, ...]:
    return np.broadcast_shapes(*map(sizes, operands))


def sizes(x: Tensor | TensorType) -> list[int]:
    return [int(size) for size in x.shape]


def number(value: Any, dtype: DType) -> Tensor:
    """A zero point, a shift or a padding value, which TOSA takes as a tensor of one element."""
    return constant(np.array([value], dtype))


def const_shape(items: Iterable[Any]) -> Tensor:
    """An operand of the type `!tosa.shape`."""
    values = [int(item) for item in items]
    text = f"dense<{values or ''}> : tensor<{len(values)}xindex>"
    return mlir_op(CONST_SHAPE, gives=TensorType(INT32, (len(values),)), values=Verbatim(text))


def i32(value: int) -> Scalar:
    return Scalar(value, INT32)


def accumulator(dtype: DType) -> DType:
    return dtypes.FLOAT32 if stored(dtype) in dtypes.FLOATS else INT32


def constant_value(x: Any) -> Array | None:
    """The content of a number, or of a tensor that depends on no input. It broadcasts to the shape of x."""
    return contents.get()(x.value) if isinstance(x, Tensor) else np.asarray(x)


def arguments(op: Operation | None = None) -> dict[str, Any]:
    """Those of a composite, by name; by default of the one that is converted."""
    op = op or replaced_op()
    return call_arguments(op, [Tensor(x) for x in op.operands])
