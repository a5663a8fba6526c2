"""Python numbers that depend on data, such as a counter that a branch on a tensor raises."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir import Tensor, dtypes, ops
from pir.dims import SizeFormula, SymDim
from pir.dtypes import DType
from prim_rules.arguments import in_range

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_BITWISE = frozenset({"and", "or", "xor"})
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")
KINDS = (dtypes.BOOL, dtypes.INT64, dtypes.FLOAT64)
"""The dtypes of Python's numbers, narrowest first."""


class Number(Tensor):
    """Stands for a Python bool, int or float: it never widens a tensor's dtype, and `+=` makes a new one."""

    __slots__ = ()
    __hash__ = Tensor.__hash__


def is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or isinstance(value, Number | SymDim | SizeFormula)


def number_dtype(value: Any) -> DType:
    if isinstance(value, Tensor):
        return value.dtype
    return KINDS[0 if isinstance(value, bool) else 1 if isinstance(value, int | SymDim) else 2]


def kind_of(dtype: DType) -> int:
    """The place in `KINDS` of the Python number that an element of this dtype is."""
    return 2 if dtype in dtypes.FLOATS else int(dtype != dtypes.BOOL)


def as_number(value: Any) -> Number:
    return Number(ops.constant(value, number_dtype(value)).value)


def beside(number: Number, dtype: DType) -> Tensor:
    """The number in the dtype that a Python scalar takes next to a tensor of `dtype`."""
    if number.dtype == dtypes.INT64 and dtype in dtypes.INTEGERS - {dtypes.INT64}:
        highest = min(dtypes.highest(dtype), dtypes.highest(dtypes.INT64))
        return in_range(number, dtypes.lowest(dtype), highest, f"a Python int beside {dtype}").astype(dtype)
    if kind_of(number.dtype) <= kind_of(dtype):
        return number.astype(dtype)
    return number.astype(dtypes.to_float(dtype) if number.dtype in dtypes.FLOATS else number.dtype)


def operate(name: str, operands: Sequence[Any]) -> Any:
    """Apply the operator `__name__`, with Python's rules for the operands that are Numbers."""
    function = getattr(operator, f"__{name}__")
    if all(map(is_number, operands)):
        kind = max(kind_of(number_dtype(operand)) for operand in operands)
        kind = 2 if name == "truediv" else kind if name in COMPARISONS | _BITWISE else max(kind, 1)
        if name == "pow" and kind == 1 and not (type(operands[1]) is int and operands[1] >= 0):
            return function(*(x.item() if isinstance(x, Tensor) else x for x in operands))  # may be an int or a float
        return Number(function(*(ops.constant(operand, KINDS[kind]) for operand in operands)).value)
    dtype = next(np.asarray(x).dtype if not hasattr(x, "dtype") else x.dtype for x in operands if not is_number(x))
    if name in COMPARISONS and dtype not in dtypes.FLOATS:
        return function(*(x.copy() if isinstance(x, Number) else x for x in operands))  # 300 is no uint8
    return function(*(beside(x, dtype) if isinstance(x, Number) else x for x in operands))


def weakened(arguments: Sequence[Any], elementwise: bool) -> list[Any]:
    """An op's arguments, with each Number as a tensor that will not widen the others. An int may be an index."""
    like = max(_dtypes(arguments), key=kind_of, default=dtypes.FLOAT64 if _names_dtype(arguments) else dtypes.BOOL)
    return [
        beside(x, like) if isinstance(x, Number) and (elementwise or x.dtype in dtypes.FLOATS) else x for x in arguments
    ]


def narrowed(result: Any, arguments: Sequence[Any]) -> Any:
    """An op's result, in the dtype of its tensors again if an int Number that was no index has widened it."""
    floats = [dtype for dtype in _dtypes(arguments) if dtype in dtypes.FLOATS]
    has_number = any(isinstance(x, Number) for x in arguments)
    if has_number and floats and isinstance(result, Tensor) and not _names_dtype(arguments):
        common = functools.reduce(dtypes.promote, _dtypes(arguments))
        return result.astype(common) if result.dtype == dtypes.FLOAT64 != common else result
    return result


def _dtypes(arguments: Sequence[Any]) -> list[DType]:
    return [x.dtype for x in arguments if isinstance(x, Tensor | np.ndarray) and not isinstance(x, Number)]


def _names_dtype(arguments: Sequence[Any]) -> bool:
    return any(isinstance(x, type | np.dtype) or (isinstance(x, str) and x in dtypes.BY_NAME) for x in arguments)


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if name in ("eq", "ne") and (operands[1] is None or isinstance(operands[1], str)):
            return NotImplemented
        return operate(name, operands[::-1] if reflected else operands)

    return method


for _name in (*_ARITHMETIC, *_BITWISE, *COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _method(_name))
for _name in (*_ARITHMETIC, *_BITWISE):
    setattr(Number, f"__r{_name}__", _method(_name, reflected=True))
    setattr(Number, f"__i{_name}__", _method(_name))
