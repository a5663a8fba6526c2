"""The ops that users see, flat in `pirkit`: part of the calling layer, and what each family of rules offers."""
# ruff: noqa: F401, I001

from pir.dims import dim_max, dim_min
from pir.ops import (
    abs, add, arange, arctan2, argsort, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, broadcast_to, cast,
    concatenate, cond, constant, cos, cumsum, divide, equal, erf, exp, expand_dims, expm1, floor, floor_divide, full,
    greater, greater_equal, left_shift, less, less_equal, log, log1p, logical_and, logical_not, logical_or,
    logical_xor, matmul, max, maximum, min, minimum, moveaxis, multiply, negative, nonzero, not_equal, ones,
    ones_like, power, prod, remainder, require, reshape, right_shift, round, rsqrt, scan, sin, sqrt, stop_gradient,
    subtract, sum, swapaxes, take, take_along_axis, tanh, transpose, where, while_loop, zeros, zeros_like,
)  # fmt: skip

import importlib
import pkgutil

import prim_rules

for _family in pkgutil.iter_modules(prim_rules.__path__):
    _module = importlib.import_module(f"prim_rules.{_family.name}")
    globals().update({name: getattr(_module, name) for name in getattr(_module, "__all__", ())})

__all__ = [name for name, item in list(globals().items()) if callable(item)]
