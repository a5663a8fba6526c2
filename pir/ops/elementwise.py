"""Elementwise functions, with NumPy's names, broadcasting and promotion."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pir import dtypes
from pir.dims import SymDim
from pir.dtypes import DType, DTypeLike
from pir.errors import DTypeError
from pir.ir import Value
from pir.ops.operands import Operand, as_tensor, broadcast, broadcast_together, cast, located, promoted
from pir.tensor import Tensor, backs_method, emit

__all__ = [
    "negative", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "logistic", "erf", "sin", "cos",
    "floor", "round", "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "arctan2",
    "maximum", "minimum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_not",
    "logical_and", "logical_or", "logical_xor", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor",
    "left_shift", "right_shift", "where", "bitcast", "stop_gradient",
]  # fmt: skip


def _named(function: Callable[..., Tensor], name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    backs_method(function)


def _unary(name: str, doc: str, primitive: str | None = None, *, floating: bool = True) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return emit(primitive or name, *promoted(x, floating=floating))

    _named(function, name, doc)
    return function


def _binary(
    name: str, doc: str, primitive: str, *, floating: bool = False, swapped: bool = False, on_bool: str | None = None
) -> Callable[[Operand, Operand], Tensor]:
    def function(x: Operand, y: Operand) -> Tensor:
        x, y = broadcast_together(*promoted(x, y, floating=floating), name=name)
        chosen = on_bool if on_bool and x.dtype == dtypes.BOOL else primitive
        return emit(chosen, y, x) if swapped else emit(chosen, x, y)

    _named(function, name, doc)
    return function


def _comparison(name: str, doc: str, primitive: str, *, swapped: bool = False) -> Callable[[Operand, Operand], Tensor]:
    compare = _binary(name, doc, primitive, swapped=swapped)

    def function(x: Operand, y: Operand) -> Tensor:
        x, y = (as_tensor(each) if isinstance(each, Value | np.ndarray | np.integer) else each for each in (x, y))
        x, y = _comparable(x, y), _comparable(y, x)
        if isinstance(x, Tensor) and isinstance(y, Tensor) and _lack_a_common_integer(x.dtype, y.dtype):
            wide = [cast(each, dtypes.UINT64) for each in (x, y)]
            # Where the signed one is negative, comparing the signs gives the answer.
            signs = [-cast(less(each, 0), "int8") for each in (x, y)]
            return where(not_equal(*signs), compare(*signs), compare(*wide))
        return compare(x, y)

    _named(function, name, doc)
    return function


def _lack_a_common_integer(a: DType, b: DType) -> bool:
    return {a, b} <= dtypes.INTEGERS and dtypes.promote(a, b) in dtypes.FLOATS


def _comparable(x: Operand, other: Operand) -> Operand:
    """Stands in for an int or a size that the dtype of `other`, a tensor, might not hold."""
    if isinstance(other, Tensor) and other.dtype in dtypes.INTEGERS:
        if isinstance(x, int) and not dtypes.lowest(other.dtype) <= x <= dtypes.highest(other.dtype):
            return math.inf if x > 0 else -math.inf
        if isinstance(x, SymDim) and other.dtype != dtypes.INT64:
            return as_tensor(x)
    if isinstance(other, Tensor) and other.dtype == dtypes.FLOAT16 and isinstance(x, SymDim):
        return as_tensor(x, dtypes.FLOAT32)
    return x


def _logical(
    name: str, doc: str, bitwise: Callable[[Operand, Operand], Tensor]
) -> Callable[[Operand, Operand], Tensor]:
    def function(x: Operand, y: Operand) -> Tensor:
        return bitwise(cast(x, dtypes.BOOL), cast(y, dtypes.BOOL))

    _named(function, name, doc)
    return function


negative = _unary("negative", "-x.", "neg", floating=False)
abs = _unary("abs", "The absolute value.", floating=False)
bitwise_not = _unary("bitwise_not", "~x.", "not", floating=False)
stop_gradient = _unary("stop_gradient", "`x`, with no gradient flowing back through it.", floating=False)
exp = _unary("exp", "e to the power of x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
tanh = _unary("tanh", "The hyperbolic tangent.")
logistic = _unary("logistic", "1 / (1 + exp(-x)).")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")

add = _binary("add", "x + y.", "add", on_bool="or")
subtract = _binary("subtract", "x - y.", "sub")
multiply = _binary("multiply", "x * y.", "mul", on_bool="and")
divide = _binary("divide", "x / y, in floating point.", "div", floating=True)
floor_divide = _binary("floor_divide", "x // y. An integer divided by 0 gives 0.", "floordiv")
remainder = _binary("remainder", "x % y, with the sign of y.", "mod")
arctan2 = _binary(
    "arctan2", "The angle whose tangent is x / y, in the quadrant of the point (y, x).", "atan2", floating=True
)
maximum = _binary("maximum", "The larger of x and y; NaN if either is.", "maximum")
minimum = _binary("minimum", "The smaller of x and y; NaN if either is.", "minimum")
equal = _comparison("equal", "x == y.", "eq")
not_equal = _comparison("not_equal", "x != y.", "ne")
less = _comparison("less", "x < y.", "lt")
less_equal = _comparison("less_equal", "x <= y.", "le")
greater = _comparison("greater", "x > y.", "lt", swapped=True)
greater_equal = _comparison("greater_equal", "x >= y.", "le", swapped=True)
bitwise_and = _binary("bitwise_and", "x & y.", "and")
bitwise_or = _binary("bitwise_or", "x | y.", "or")
bitwise_xor = _binary("bitwise_xor", "x ^ y.", "xor")
left_shift = _binary("left_shift", "x << y.", "shift_left")
right_shift = _binary("right_shift", "x >> y.", "shift_right")
logical_and = _logical("logical_and", "Whether both are nonzero.", bitwise_and)
logical_or = _logical("logical_or", "Whether either is nonzero.", bitwise_or)
logical_xor = _logical("logical_xor", "Whether exactly one is nonzero.", bitwise_xor)


def logical_not(x: Operand) -> Tensor:
    """Whether x is zero."""
    return emit("not", cast(x, dtypes.BOOL))


def floor(x: Operand) -> Tensor:
    """Round down."""
    x = as_tensor(x)
    return x.copy() if x.dtype in dtypes.BITS else emit("floor", x)


def round(x: Operand) -> Tensor:
    """Round to the nearest whole number, and a half to the even one."""
    x = as_tensor(x)
    return x.copy() if x.dtype in dtypes.BITS else emit("round", x)


@backs_method
def power(x: Operand, y: Operand) -> Tensor:
    """x ** y."""
    if isinstance(y, int | float) and isinstance(x, Tensor) and x.dtype in dtypes.FLOATS - dtypes.HALVES:
        if y in (2, 3):
            return x * x if y == 2 else x * x * x
        if y in (-2, -3):  # x * x might overflow where the result is not yet 0
            return 1 / x / x if y == -2 else 1 / x / x / x
        if y in (0.5, -0.5):
            return sqrt(x) if y > 0 else rsqrt(x)
    return emit("pow", *broadcast_together(*promoted(x, y), name="power"))


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """x where `condition` is nonzero, else y. Nothing of the other one leaks, NaN included."""
    return emit("select", *broadcast_together(cast(condition, dtypes.BOOL), *promoted(x, y), name="where"))


def bitcast(x: Operand, dtype: DTypeLike) -> Tensor:
    """The same bits, read as another dtype of the same width."""
    return emit("bitcast", as_tensor(x), dtype=dtypes.as_dtype(dtype))


@backs_method
def assign(x: Tensor, result: Tensor) -> Tensor:
    """The end of `x += y`: `x` keeps its type and takes the result."""
    kinds = [dtypes.FLOATS, dtypes.NUMBERS]
    if any(result.dtype in kind and x.dtype not in kind for kind in kinds):
        raise located(DTypeError(f"an in-place operator cannot put {result.dtype} into {x.dtype}; write x = x + y"))
    x._write(broadcast(cast(result, x.dtype), x.shape, "an in-place operator").value)
    return x
