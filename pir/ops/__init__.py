"""The calling layer: NumPy's names, broadcasting and promotion over the strict primitives."""
# ruff: noqa: F401

from pir.ops.control import cond, scan, while_loop
from pir.ops.creation import arange, iota, ones, ones_like, zeros, zeros_like
from pir.ops.elementwise import *
from pir.ops.indexing import gather_axes, nonzero, read_dim, scatter_axes, slice_axes, take, take_along_axis
from pir.ops.linear import conv, matmul
from pir.ops.movement import *
from pir.ops.operands import as_tensor, broadcast_together, cast, constant, full, require, with_shape
from pir.ops.random import random_uniform
from pir.ops.reductions import argsort, cumsum, max, min, prod, sum
