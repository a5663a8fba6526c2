"""Random numbers: a pure function of a key, the site that draws, and the element's index."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir import dims, dtypes, scope
from pir.dtypes import DTypeLike
from pir.errors import ArgumentError, DTypeError, TraceError
from pir.ir import Block, Value
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast, cast, constant, located
from pir.state import key_from_seed
from pir.tensor import Tensor, emit
from pir.types import TensorType, as_shape

KEY_TYPE = TensorType(dtypes.UINT64, ())

_MANTISSA_BITS = {dtypes.BFLOAT16: 8, dtypes.FLOAT16: 11, dtypes.FLOAT32: 24, dtypes.FLOAT64: 53}


class BlockRandom:
    """The key of a program or of a rule's body, an argument added on first use, and the count of its sites.

    Each call of a rule hands its body another key, so that two calls draw differently.
    """

    def __init__(self, block: Block) -> None:
        self._block = block
        self.argument: Value | None = None
        self.sites = 0

    def key(self) -> Value:
        self.argument = self.argument or self._block.add_argument(KEY_TYPE)
        return self.argument

    def next_site(self) -> int:
        self.sites += 1
        return self.sites - 1


def checked_source(source: scope.RandomSource | None) -> scope.RandomSource:
    if source is None:
        raise located(TraceError("random numbers cannot be drawn in a vjp, or in a loop that is already built"))
    return source


def next_key() -> Tensor:
    """A key that no other site has. It changes with each run, and with each iteration of a loop."""
    source = checked_source(scope.current_scope().random)
    return emit("random_bits", Tensor(source.key()), constant(source.next_site(), dtypes.UINT64))


def random_uniform(shape: Any, dtype: DTypeLike = "float32", seed: int | None = None) -> Tensor:
    """Uniform in [0, 1). With a `seed` the numbers are the same at every run."""
    shape, dtype = as_shape(shape), dtypes.as_dtype(dtype)
    if dtype not in dtypes.FLOATS:
        raise located(DTypeError(f"uniform random numbers must be floating-point, not {dtype}"))
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer)):
        raise located(ArgumentError(f"a seed must be an int or None, but is {seed!r}"))
    key = next_key() if seed is None else constant(key_from_seed(int(seed)), dtypes.UINT64)
    index = cast(reshaped(emit("iota", size=dims.product(shape)), shape), dtypes.UINT64)
    bits = emit("random_bits", broadcast(key, shape, "random"), index)
    precision = _MANTISSA_BITS[dtype]
    if dtype == dtypes.FLOAT64:
        return cast(bits >> (64 - precision), dtype) * 2.0**-precision  # not through int64, which a target may narrow
    whole = cast(cast(bits, "uint32") >> (32 - precision), "int32")
    return cast(cast(whole, dtypes.FLOAT32) * 2.0**-precision, dtype)
