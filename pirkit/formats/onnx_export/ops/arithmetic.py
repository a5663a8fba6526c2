"""Elementwise primitives, reductions and random draws."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pir import Tensor, dtypes
from pir.dims import Shape
from pir.dtypes import BOOL, FLOATS, INTEGERS, SIGNED, UNSIGNED, DType
from pir.errors import UnsupportedError
from pir.ops import broadcast_together, constant, full, where, zeros
from pir.ops.movement import reshaped
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.rewrite.folding import constant_value
from pir.tensor import emit
from pirkit.formats.exporting.guards import integer_quotient, saturated
from pirkit.formats.exporting.sizes import size
from pirkit.formats.onnx_export.nodes import Node, converts, node, node_of, nodes, target
from prim_rules.rewrites.arithmetic import safe_divisor
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.reductions import count_along, filled_rows, may_be_empty
from prim_rules.rewrites.registry import replaced_op, result_type, splat_value, stored

_SAME = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "abs": "Abs", "maximum": "Max",
    "minimum": "Min", "floor": "Floor", "round": "Round", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh",
    "logistic": "Sigmoid", "expm1": "Expm1", "log1p": "Log1p", "sin": "Sin", "cos": "Cos", "erf": "Erf", "eq": "Equal",
    "lt": "Less", "le": "LessOrEqual", "select": "Where", "atan": "Atan",
}  # fmt: skip
_REDUCE = {name: name.title().replace("_", "") for name in REDUCTIONS}

for _name, _op_type in _SAME.items():
    converts(_name)(functools.partial(node, _op_type))
converts("lt")(lambda x, y: node("Greater", y, x))
converts("le")(lambda x, y: node("GreaterOrEqual", y, x))
converts("not", "and", "or", "xor")(
    lambda *xs: node(("" if xs[0].dtype == BOOL else "Bitwise") + replaced_op().name.title(), *xs)
)


def _like_the_result(*operands: Any) -> bool:
    return all(isinstance(x, Tensor) and x.dtype == result_type().dtype for x in operands)


def _integer_division(x: Any, y: Any, is_guarded: bool) -> Tensor | None:
    if not _like_the_result(x, y) or x.dtype not in INTEGERS:
        return None
    x, y = broadcast_together(x, y)
    return integer_quotient(x, y, functools.partial(node, "Div")) if is_guarded else node("Div", x, y)


converts("trunc_divide")(lambda x, y: _integer_division(x, y, target().has("Where")))
converts("trunc_divide")(lambda x, y: _integer_division(x, y, False))


@converts("fmod")
def _fmod(x: Any, y: Any) -> Tensor | None:
    return node("Mod", *broadcast_together(x, y), fmod=1) if _like_the_result(x, y) and x.dtype in FLOATS else None


@converts("mod")
def _remainder(x: Tensor, y: Tensor) -> Tensor | None:
    return None if x.dtype in FLOATS else node("Mod", x, safe_divisor(y))


def _power(x: Tensor, y: Tensor, is_guarded: bool) -> Tensor | None:
    """Runtimes compute an integer Pow in floating point, so it is used only where the target names it."""
    if x.dtype not in FLOATS and not (target().names("Pow") and splat_value(y) is None):
        return None
    # 0 to a negative power is an integer division by 0.
    return node("Pow", x, where((x == 0) & (y < 0), 1, y) if is_guarded and x.dtype in SIGNED else y)


converts("pow")(lambda x, y: _power(x, y, True))
converts("pow")(lambda x, y: _power(x, y, False) if x.dtype in SIGNED else None)


@converts("cast")
def _saturating_cast(x: Tensor, *, dtype: DType) -> Tensor | None:
    """ONNX leaves a float outside the integer's range to the runtime."""
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return None
    return saturated(x, dtype, lambda inside: node("Cast", inside, to=dtype))


@converts("cast")
def _cast(x: Tensor, *, dtype: DType) -> Tensor | None:
    is_other = dtype == dtypes.FLOAT8_E8M0 or (dtype in dtypes.NARROW_INTEGERS and x.dtype not in dtypes.BITS)
    return None if is_other else node("Cast", x, to=dtype, saturate=0 if dtype in dtypes.NARROW_FLOATS else None)


@converts("bitcast")
def _bitcast(x: Tensor, *, dtype: DType) -> Tensor | None:
    if stored(dtype) != dtype or stored(x.dtype) != x.dtype:
        raise UnsupportedError(f"the model reads the bits of a {x.dtype} as {dtype}, so it cannot be narrowed")
    return None if x.dtype == dtype or {x.dtype, dtype} <= INTEGERS else node("BitCast", x, to=dtype)


def _shifted(x: Tensor, amount: Tensor, direction: str) -> Tensor:
    """BitShift takes only unsigned integers, and amounts below their width."""
    width = 8 * stored(x.dtype).itemsize
    if (
        x.dtype in UNSIGNED
        and x.dtype == stored(x.dtype)
        and (count := splat_value(amount)) is not None
        and count < width
    ):
        return node("BitShift", x, amount, direction=direction)
    in_range = (amount < width) if x.dtype in UNSIGNED else (amount < width) & (amount >= 0)
    bits, by = (each.astype(np.dtype(f"uint{width}")) for each in (x, where(in_range, amount, 0)))
    return where(in_range, node("BitShift", bits, by, direction=direction, gives=bits.type).astype(x.dtype), 0)


converts("shift_left")(lambda x, amount: _shifted(x, amount, "LEFT"))


@converts("shift_right")
def _shift_right(x: Tensor, amount: Tensor) -> Tensor:
    if x.dtype not in SIGNED:
        return _shifted(x, amount, "RIGHT")
    moved = _shifted(where(x < 0, ~x, x), amount, "RIGHT")
    return where(x < 0, ~moved, moved)


@converts(*REDUCTIONS)
def _reduction(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    primitive, count, shape = replaced_op().name, count_along(x, axes), result_type().shape
    combine, op_type = REDUCTIONS[primitive], _REDUCE[primitive]
    if count in (0, 1):
        return reshaped(x, shape) if count else full(shape, identity_of(combine, stored(x.dtype)), x.dtype)
    # Narrow integers and bools are reduced in a wider dtype, whose extreme is not theirs.
    if combine not in ("add", "mul") and x.dtype not in FLOATS and x.dtype.itemsize < 4 and may_be_empty(x, axes):
        return emit(primitive, filled_rows(x, axes, combine), axes=(len(shape),))
    has_exact_form = combine == "add" or (combine == "mul" and is_static([count]))
    if has_exact_form and x.dtype not in FLOATS and not target().names(op_type):
        return None  # onnxruntime accumulates integers in floating point, which neither wraps nor is exact
    return node(op_type, x, axes=axes, keepdims=0)


@converts(*REDUCTIONS)
def _reduction_with_its_axes(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    """For a target that limits keepdims."""
    op_type, kept = _REDUCE[replaced_op().name], [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    if op_type not in target().limits or count_along(x, axes) == 0 or (x.dtype not in FLOATS and may_be_empty(x, axes)):
        return None
    return reshaped(node(op_type, x, axes=axes, keepdims=1, gives=x.type.with_shape(kept)), result_type().shape)


@converts("reshape")
def _kept_axes(x: Tensor, *, shape: Shape) -> Tensor | None:
    """A reduction's node can itself keep the axes that it reduces."""
    op = x.value.op
    if not (op and (made := node_of(op)) and made.op_type in _REDUCE.values() and not made.is_source):
        return None
    (data, *given), kept = map(Tensor, op.operands), op.attributes["keepdims"]
    axes = op.attributes.get("axes") or np.asarray(constant_value(given[0].value)).ravel().tolist()
    fits = shape == tuple(1 if axis in axes else size for axis, size in enumerate(data.shape))
    return node(made.op_type, data, axes=axes, keepdims=1) if fits and not kept and x.value.user_count == 1 else None


converts("cumsum")(lambda x, *, axis, reverse: node("CumSum", x, constant(axis), reverse=1 if reverse else None))


@converts("argsort")
def _top_all(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    largest = None if descending else 0
    return nodes("TopK", x, size(x.shape[axis]), axis=axis, largest=largest, gives=[x.type, result_type()])[1]


def _drawn(suffix: str) -> Tensor | None:
    """As the runtime's own numbers, for a target that names the op."""
    op, gives = replaced_op(), result_type()
    if not (op.body and op.body.takes_key) or gives.dtype not in FLOATS - {dtypes.BFLOAT16}:
        return None
    op_type = ("RandomNormal" if op.name == "randn" else "RandomUniform") + suffix
    given: dict[str, Any] = {"like": Node(op_type, (), (0,), id(op), only_if_named=True)}
    given |= {"low": op.attributes["min"], "high": op.attributes["max"]} if op.name == "uniform" else {}
    if suffix:
        return node(op_type, zeros(gives.shape, gives.dtype), **given)
    return None if gives.symbols else node(op_type, shape=gives.shape, dtype=gives.dtype, **given)


converts("rand", "uniform", "randn")(lambda *_, **__: _drawn(""))
converts("rand", "uniform", "randn")(lambda *_, **__: _drawn("Like"))
