"""Making operands fit a primitive: constants, promotion, broadcasting and requirements on sizes."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from pir import dims, dtypes, scope
from pir.attributes import nested_items
from pir.dims import Dim, Shape, SizeFormula, SymDim
from pir.dtypes import Array, DType, DTypeLike
from pir.errors import ArgumentError, DTypeError, PirError, ShapeError
from pir.feed import as_array
from pir.ir import Value
from pir.requirement import Requirement
from pir.tensor import Tensor, backs_method, emit
from pir.types import as_shape, shape_text

Operand: TypeAlias = Any
"""A Tensor, a Value, an array, a nested list of numbers, a Python scalar or a dim."""

_WEAK = (bool, int, float, SymDim, SizeFormula)
_LARGEST_FLOAT16 = 65504


def located(error: PirError) -> PirError:
    return error.at(scope.current_location())


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor that holds a copy of `value`. Python's floats are float32 unless `dtype` is given."""
    if isinstance(value, Tensor | Value | SymDim | SizeFormula):
        return as_tensor(value).copy() if dtype is None else cast(as_tensor(value, like=dtypes.as_dtype(dtype)), dtype)
    if isinstance(value, list | tuple) and holds_tensors(value):
        return _stacked(value if dtype is None else [constant(item, dtype) for item in value])
    array = as_array(value, None, "a constant").copy() if dtype is None else _converted(value, dtypes.as_dtype(dtype))
    array.flags.writeable = False
    return emit("constant", value=array)


def _converted(value: Any, dtype: DType) -> Array:
    """Arrays and real numbers are cast. Python's ints are exact, and so have to fit."""
    if not hasattr(value, "dtype"):
        if dtype in dtypes.NARROW_INTEGERS and all(type(item) is int for item in nested_items(value)):
            return as_array(value, dtype, "a constant")
        exact = dtype if dtype in dtypes.INTEGERS else dtypes.FLOAT64
        try:
            value = np.asarray(value, exact if all(type(item) is int for item in nested_items(value)) else None)
        except OverflowError:
            given = f"{type(value).__name__} {reprlib.repr(value)}"
            raise located(DTypeError(f"the Python {given} does not fit in {dtype}")) from None
        except ValueError as error:
            raise located(DTypeError(f"a constant must be an array of numbers: {error}")) from None
    return np.asarray(dtypes.convert(as_array(value, None, "a constant"), dtype), order="C")


def holds_tensors(items: Any) -> bool:
    return any(isinstance(item, Tensor | Value | SymDim) for item in nested_items(items))


def _is_data_list(x: Any) -> bool:
    return isinstance(x, list | tuple) and not holds_tensors(x)


def _stacked(items: Sequence[Operand]) -> Tensor:
    parts = promoted(*items)
    shape = parts[0].shape
    rows = [emit("reshape", with_shape(part, shape, "each item of a list"), shape=(1, *shape)) for part in parts]
    return rows[0] if len(rows) == 1 else emit("concat", *rows, axis=0)


def _weak_dtype(scalar: Any, like: DType | None) -> DType:
    """The dtype that a Python scalar or a dim takes beside a tensor of dtype `like`."""
    if isinstance(scalar, bool):
        return dtypes.BOOL if like is None else like
    if isinstance(scalar, int | SymDim):
        return dtypes.INT64 if like is None or like == dtypes.BOOL else like
    return dtypes.FLOAT32 if like is None else like if like in dtypes.NARROW_FLOATS else dtypes.to_float(like)


def as_tensor(x: Operand, like: DType | None = None) -> Tensor:
    """`x` as a Tensor. A Python scalar or a dim takes the dtype `like`, if that is of its kind or a wider one."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Value):
        return Tensor(x)
    if not isinstance(x, _WEAK):
        # Python's floats must not be rounded to float32 on their way to float64.
        return constant(x, like if like is not None and like == dtypes.FLOAT64 and _is_data_list(x) else None)
    dtype = _weak_dtype(x, like)
    if isinstance(x, SymDim):
        require_fit(x, dtype)
        return cast(emit("dim_value", dim=x), dtype)
    if isinstance(x, SizeFormula):
        wide = dtypes.promote(dtype, dtypes.FLOAT32)
        return cast(x.function(as_tensor(x.left, wide), as_tensor(x.right, wide)), dtype)
    return constant(x, dtype)


def require_fit(size: SymDim, dtype: DType) -> None:
    """Demand that `dtype` can hold `size`. For int64, in which sizes are computed, `dim_value` does."""
    if dtype == dtypes.FLOAT16:
        lowest, highest = -_LARGEST_FLOAT16, _LARGEST_FLOAT16
    elif dtype in dtypes.INTEGERS and dtype != dtypes.INT64:
        lowest, highest = dtypes.lowest(dtype), dtypes.highest(dtype)
    else:
        return
    message = f"the size {size} must fit in {dtype}"
    require(size, ">=", lowest, message)
    if dtype != dtypes.UINT64:
        require(highest, ">=", size, message)


@backs_method
def cast(x: Operand, dtype: DTypeLike) -> Tensor:
    """Convert to `dtype`. A float becomes an integer by truncation; it saturates, and NaN gives 0."""
    dtype = dtypes.as_dtype(dtype)
    x = as_tensor(x, like=dtypes.widened(dtype) if isinstance(x, float | SymDim | SizeFormula) else dtype)
    return x.copy() if x.dtype == dtype else emit("cast", x, dtype=dtype)


def promoted(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands in their common dtype, a floating-point one if `floating`."""
    given = [x if isinstance(x, _WEAK) or _is_data_list(x) else as_tensor(x) for x in operands]
    dtype: DType | None = None
    for x in given:
        if not isinstance(x, _WEAK):
            own = x.dtype if isinstance(x, Tensor) else as_array(x, None, "a constant").dtype
            dtype = own if dtype is None else dtypes.promote(dtype, own)
    if dtype is None and (floating or any(isinstance(x, float | SizeFormula) for x in given)):
        dtype = dtypes.FLOAT32
    for x in given:
        if isinstance(x, _WEAK):
            dtype = _weak_dtype(x, dtype)
    assert dtype is not None
    dtype = dtypes.to_float(dtype) if floating else dtype
    return [x if isinstance(x, Tensor) and x.dtype == dtype else cast(x, dtype) for x in given]


def require(left: Dim, relation: Literal["==", ">="], right: Dim, message: str) -> None:
    """Demand `left == right` or `left >= right` of two sizes: now if that can be decided, else at each run."""
    if relation not in ("==", ">="):
        raise located(ArgumentError(f"require: the relation must be '==' or '>=', but is {relation!r}"))
    _demand(Requirement(dims.as_dim(left), relation, dims.as_dim(right), message))


def assume(left: Dim, relation: Literal["==", ">="], right: Dim, message: str) -> None:
    """`require`, for a front end whose translation holds only at some sizes. An exported file fails at the others."""
    _demand(Requirement(dims.as_dim(left), relation, dims.as_dim(right), message, assumed=True))


def require_position(position: Dim, size: Dim, what: str) -> None:
    """Demand that `position`, which may count from the end, lies in an axis of `size`."""
    _demand(Requirement(dims.as_dim(position), "indexes", size, what))


def require_broadcast(size: Dim, to: Dim, message: str) -> None:
    """Demand that `size` is 1 or `to`."""
    _demand(Requirement(size, "broadcasts", to, message))


def _demand(requirement: Requirement) -> None:
    try:
        if requirement.is_open():
            scope.append_primitive("require", [], requirement.attributes)
    except PirError as error:
        raise located(error) from None


def as_flag(flag: Any, what: str) -> bool:
    """Arguments that NumPy orders differently end up here, and must not pass for True."""
    if flag is not None and not isinstance(flag, int | np.bool_ | np.integer):
        raise located(ArgumentError(f"{what} must be True or False, but is {flag!r}"))
    return bool(flag)


def may_equal(a: Dim, b: Dim) -> bool:
    return a == b or not (dims.is_nonnegative(a - b - 1) or dims.is_nonnegative(b - a - 1))


def with_shape(x: Tensor, shape: Sequence[Dim], what: str) -> Tensor:
    """`x`, typed as having `shape`, which it must have. `what` names it in the error."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    message = f"{what} must have shape {shape_text(shape)}, but has {shape_text(x.shape)}"
    if x.ndim != len(shape) or not all(map(may_equal, x.shape, shape)):
        raise located(ShapeError(message))
    for have, want in zip(x.shape, shape, strict=True):
        require(have, "==", want, message)
    return emit("reshape", x, shape=shape)


def simplest(candidates: Sequence[Dim]) -> Dim:
    """Of sizes that must be equal, the one to go on with."""
    return min(candidates, key=lambda dim: (isinstance(dim, SymDim), "$" in str(dim), len(str(dim))))


def broadcast_shapes(shapes: Sequence[Shape], name: str) -> Shape:
    """NumPy's broadcasting. A symbolic size is not taken to be 1: it must equal its partner."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1] or [1]
        result.append(simplest(sizes))
        if not all(may_equal(size, result[-1]) for size in sizes):
            raise located(ShapeError(f"{name}: the shapes {' and '.join(map(shape_text, shapes))} do not broadcast"))
    return tuple(result)


def broadcast(x: Tensor, shape: Shape, name: str) -> Tensor:
    if x.shape == shape:
        return x
    aligned = shape[len(shape) - x.ndim :]
    if x.ndim > len(shape) or not all(a == 1 or may_equal(a, b) for a, b in zip(x.shape, aligned, strict=True)):
        raise located(ShapeError(f"{name}: the shape {shape_text(x.shape)} does not broadcast to {shape_text(shape)}"))
    x = with_shape(x, [1 if a == 1 else b for a, b in zip(x.shape, aligned, strict=True)], f"{name}: an operand")
    return x if x.shape == shape else emit("broadcast", x, shape=shape)


def broadcast_together(*tensors: Tensor, name: str = "broadcast") -> list[Tensor]:
    shape = broadcast_shapes([x.shape for x in tensors], name)
    return [broadcast(x, shape, name) for x in tensors]


def full(shape: Any, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` filled with `fill_value`."""
    return broadcast(constant(fill_value, dtype), as_shape(shape), "full").copy()
