"""PyTorch's symbolic sizes, which are SymPy expressions, as dims."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.ops import read_dim
from pirkit import ops as pk

_INTEGER_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": dims.dim_max,
    "Min": dims.dim_min,
}
_REAL_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": pk.add,
    "Mul": pk.multiply,
    "FloatTrueDiv": pk.divide,
    "IntTrueDiv": pk.divide,
    "FloorDiv": pk.floor_divide,
    "FloatPow": pk.power,
    "OpaqueUnaryFn_sqrt": pk.sqrt,
    "Max": pk.maximum,
    "Min": pk.minimum,
    "ToFloat": operator.pos,
    "TruncToInt": pk.trunc,
    "FloorToInt": pk.floor,
    "CeilToInt": pk.ceil,
    "RoundToInt": pk.round,
}
_LARGEST_EXACT_TERM = 1 << 16


class _NoDimError(Exception):
    """An expression has a symbol or a function that no dim stands for."""


class SizeTable:
    """The dims that stand for symbols, and for the expressions that cannot be taken apart."""

    def __init__(self, known: dict[Any, Dim] | None = None) -> None:
        self.known = dict(known or {})

    def find(self, size: Any) -> Dim | None:
        """The dim for an int or a SymInt, if it follows from what is known."""
        return self.of_expression(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def of_expression(self, expression: Any) -> Dim | None:
        try:
            return self._dim(expression)
        except _NoDimError:
            return None

    def bind(self, size: Any, dim: Dim) -> Dim:
        """The dim for `size`, which is `dim` from now on if it had none."""
        found = self.find(size)
        return self.known.setdefault(size.node.expr, dim) if found is None else found

    def measure(self, size: Any) -> Dim | None:
        """`find`; or for a size that is rounded from floats, a new symbol that the open program computes."""
        if (found := self.find(size)) is not None:
            return found
        try:
            real = self._real(size.node.expr)
        except _NoDimError:
            return None
        return self.bind(size, read_dim(pk.cast(real, dtypes.INT64)))

    def _real(self, expression: Any) -> Tensor:
        if expression.is_Number:
            return pk.constant(float(expression), dtypes.FLOAT64)
        if (dim := self.of_expression(expression)) is not None:
            return pk.constant(dim, dtypes.FLOAT64)
        if (kind := type(expression).__name__) not in _REAL_FUNCTIONS:
            raise _NoDimError
        function, operands = _REAL_FUNCTIONS[kind], [self._real(each) for each in expression.args]
        return function(*operands) if len(operands) == 1 else functools.reduce(function, operands)

    def _dim(self, expression: Any) -> Dim:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression in self.known:
            return self.known[expression]
        if kind in _INTEGER_FUNCTIONS:
            return functools.reduce(_INTEGER_FUNCTIONS[kind], map(self._dim, expression.args))
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] >= 0:
            return dims.product([self._dim(expression.args[0])] * int(expression.args[1]))
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt"):
            top, bottom = self._fraction(expression.args[0])
            if kind == "CeilToInt":
                return -(-top // bottom)
            if kind == "FloorToInt" or (dims.is_nonnegative(top) and dims.is_nonnegative(bottom)):
                return top // bottom
        raise _NoDimError

    def _fraction(self, expression: Any) -> tuple[Dim, Dim]:
        """A float as a quotient of dims, where floating point would round to the same whole number."""
        kind = type(expression).__name__
        if kind == "IntTrueDiv":
            return self._dim(expression.args[0]), self._dim(expression.args[1])
        factor, rest = expression.as_coeff_Mul()
        top, bottom = float(factor).as_integer_ratio()
        if max(abs(top), bottom) > _LARGEST_EXACT_TERM:
            raise _NoDimError
        return top * self._dim(rest.args[0] if type(rest).__name__ == "ToFloat" else rest), bottom
