"""The ops that users see, flat in `pirkit`: part of the calling layer, and what each family of rules offers."""
# ruff: noqa: F401, F403, I001

import typing

from pir.dims import dim_max, dim_min
from pir.ops import (
    abs, add, arange, arctan2, argsort, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, broadcast_to, cast,
    concatenate, cond, constant, cos, cumsum, divide, equal, erf, exp, expand_dims, expm1, floor, floor_divide, full,
    greater, greater_equal, left_shift, less, less_equal, log, log1p, logical_and, logical_not, logical_or,
    logical_xor, matmul, max, maximum, min, minimum, moveaxis, multiply, negative, nonzero, not_equal, ones,
    ones_like, power, prod, remainder, require, reshape, right_shift, round, rsqrt, scan, sin, sqrt, stop_gradient,
    subtract, sum, swapaxes, take, take_along_axis, tanh, transpose, where, while_loop, zeros, zeros_like,
)  # fmt: skip
from prim_rules.activations import *
from prim_rules.attention import *
from prim_rules.bags import *
from prim_rules.batch_norm import *
from prim_rules.convolution import *
from prim_rules.creation import *
from prim_rules.cross_entropy import *
from prim_rules.cumulative import *
from prim_rules.dense import *
from prim_rules.diagonals import *
from prim_rules.distances import *
from prim_rules.einsum import *
from prim_rules.elementwise import *
from prim_rules.gathering import *
from prim_rules.indexing import *
from prim_rules.linear_algebra import *
from prim_rules.losses import *
from prim_rules.normalizations import *
from prim_rules.norms import *
from prim_rules.padding import *
from prim_rules.pooling import *
from prim_rules.quantization import *
from prim_rules.random import *
from prim_rules.recurrent import *
from prim_rules.reductions import *
from prim_rules.resampling import *
from prim_rules.sampling import *
from prim_rules.selection import *
from prim_rules.shapes import *
from prim_rules.sorting import *
from prim_rules.statistics import *
from prim_rules.trigonometry import *

if not typing.TYPE_CHECKING:  # a type checker would take a computed __all__ for an empty one
    __all__ = [name for name, item in list(globals().items()) if callable(item)]
