"""The rewrites of `simplify`, which change no bit of any result, and no gradient.

Each takes the op, its operands and its attributes, and gives a replacement or None. So x * 0, x + 0.0 (for
x = -0.0), x - x and sqrt(x * x) are left alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pir import Operation, Tensor, dims, dtypes
from pir.dims import Dim, Shape
from pir.dtypes import DType
from pir.ops import constant, full
from pir.ops.movement import reshaped, transposed
from pir.ops.operands import broadcast
from pir.rewrite import Rewrite, peephole, uniform_value
from pir.tensor import emit

REWRITES: dict[str, Rewrite] = {}


def _rewrites(*names: str) -> Callable[[Callable[..., Tensor | None]], None]:
    return lambda function: REWRITES.update({name: peephole(name, bitwise=True)(function) for name in names})


def _is(x: Tensor, number: float) -> bool:
    scalar = uniform_value(x.value)
    if scalar is None or scalar != number:
        return False
    return x.dtype not in dtypes.FLOATS or bool(np.signbit(float(scalar)) == np.signbit(number))


def _made_by(x: Tensor, name: str) -> Operation | None:
    op = x.value.op
    return op if op and op.name == name else None


def _uniform(op: Operation, x: Tensor) -> Tensor | None:
    scalar = uniform_value(x.value)
    return None if scalar is None else full(op.result.shape, scalar)


@_rewrites("identity")
def _identity(op: Operation, x: Tensor) -> Tensor | None:
    return x


@_rewrites("dim_value")
def _dim_value(op: Operation, *, dim: Dim, **_: DType) -> Tensor | None:
    return constant(dim, op.result.dtype) if isinstance(dim, int) else None


@_rewrites("add")
def _add(op: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is(y, -0.0) else y if _is(x, -0.0) else None


@_rewrites("sub")
def _subtract(op: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is(y, 0.0) else None


@_rewrites("mul")
def _multiply(op: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is(y, 1) else y if _is(x, 1) else None


@_rewrites("div")
def _divide(op: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is(y, 1) else None


@_rewrites("pow")
def _power(op: Operation, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is(y, 1) else x * x if _is(y, 2) else None


@_rewrites("neg", "not")
def _twice(op: Operation, x: Tensor) -> Tensor | None:
    inner = _made_by(x, op.name)
    return Tensor(inner.operands[0]) if inner else None


@_rewrites("select")
def _select(op: Operation, condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is(condition, True) or x.value is y.value else y if _is(condition, False) else None


@_rewrites("cast")
def _cast(op: Operation, x: Tensor, *, dtype: DType) -> Tensor | None:
    inner = _made_by(x, "cast")
    if inner and inner.operands[0].dtype == dtype and {dtype, x.dtype} <= dtypes.ALL:
        widened_exactly = dtypes.promote(dtype, x.dtype) == x.dtype and dtype.itemsize < x.dtype.itemsize
        return Tensor(inner.operands[0]) if widened_exactly else None
    return x if x.dtype == dtype else None


@_rewrites("reshape")
def _reshape(op: Operation, x: Tensor, *, shape: Shape) -> Tensor | None:
    if x.size != dims.product(shape):
        return None  # it checks the sizes at run time
    inner = _made_by(x, "reshape")
    if inner and inner.operands[0].type.size == x.size:
        return reshaped(Tensor(inner.operands[0]), shape)
    return x if x.shape == shape else _uniform(op, x)


@_rewrites("transpose")
def _transpose(op: Operation, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    if inner := _made_by(x, "transpose"):
        return transposed(Tensor(inner.operands[0]), [inner.attributes["axes"][axis] for axis in axes])
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return reshaped(x, op.result.shape) if moved == sorted(moved) else _uniform(op, x)


@_rewrites("broadcast")
def _broadcast(op: Operation, x: Tensor, *, shape: Shape) -> Tensor | None:
    if inner := _made_by(x, "broadcast"):
        return broadcast(Tensor(inner.operands[0]), shape, "broadcast")
    return x if x.shape == shape else None


@_rewrites("slice")
def _slice(op: Operation, x: Tensor, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Tensor | None:
    whole = sizes == x.shape and all(start == 0 for start in starts) and all(step == 1 for step in steps)
    return x if whole else None


@_rewrites("pad")
def _pad(op: Operation, x: Tensor, value: Tensor, *, low: Shape, high: Shape) -> Tensor | None:
    return x if all(amount == 0 for amount in low + high) else None


@_rewrites("concat")
def _concat(op: Operation, *parts: Tensor, axis: int) -> Tensor | None:
    kept = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return kept[0] if len(kept) == 1 else emit("concat", *kept, axis=axis) if len(kept) < len(parts) else None


def _widen_positions(op: Operation, *operands: Tensor, **attributes: Any) -> Tensor | None:
    """An op on 32-bit positions, as `legalize` makes for a target without int64, as the usual one between casts."""
    first = {"gather": 1, "scatter": 2, "read_dim": 0}.get(op.name, len(operands))
    if attributes.pop("dtype", None) is None and all(x.dtype == dtypes.INT64 for x in operands[first:]):
        return None
    wide = emit(op.name, *operands[:first], *(x.astype(dtypes.INT64) for x in operands[first:]), **attributes)
    return wide.astype(op.result.dtype)


WIDEN_POSITIONS = peephole("iota", "dim_value", "argsort", "nonzero", "gather", "scatter", "read_dim")(_widen_positions)
