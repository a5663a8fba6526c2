"""The calling layer: NumPy's names, broadcasting and promotion over the strict primitives."""
# ruff: noqa: F401

from pir.ops.control import cond, scan, while_loop
from pir.ops.creation import arange, iota, ones, ones_like, zeros, zeros_like
from pir.ops.elementwise import *
from pir.ops.indexing import gather_axes, nonzero, read_dim, scatter_axes, slice_axes, take, take_along_axis
from pir.ops.linear import conv, matmul
from pir.ops.movement import *
from pir.ops.operands import as_tensor, assume, broadcast_together, cast, constant, full, require, with_shape
from pir.ops.printing import debug_print
from pir.ops.random import random_uniform
from pir.ops.reductions import argsort, cumsum, max, min, prod, sum

# The part that `pirkit` offers to users.
__all__ = [
    "abs", "add", "arange", "arctan2", "argsort", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor",
    "broadcast_to", "cast", "concatenate", "cond", "constant", "cos", "cumsum", "divide", "equal", "erf", "exp",
    "expand_dims", "expm1", "floor", "floor_divide", "full", "greater", "greater_equal", "left_shift", "less",
    "less_equal", "log", "log1p", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "max", "maximum",
    "min", "minimum", "moveaxis", "multiply", "negative", "nonzero", "not_equal", "ones", "ones_like", "power", "prod",
    "remainder", "require", "reshape", "right_shift", "round", "rsqrt", "scan", "sin", "sqrt", "stop_gradient",
    "subtract", "sum", "swapaxes", "take", "take_along_axis", "tanh", "transpose", "where", "while_loop", "zeros",
    "zeros_like", "debug_print",
]  # fmt: skip
