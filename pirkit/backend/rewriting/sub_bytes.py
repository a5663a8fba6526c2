"""An array has a byte for each int4 or int2. In a panel they share bytes: each run of a row has its own bits."""

from __future__ import annotations

import numpy as np

from pir import Operation, Tensor, Value, dtypes
from pir.dtypes import Array
from pir.ops import bitcast
from pir.ops.movement import reshaped
from pir.ops.operands import cast, constant
from pir.rewrite.folding import constant_value
from pir.tensor import emit


def sharing_bytes(panels: Tensor) -> Tensor:
    bits = dtypes.bits(panels.dtype)
    codes = cast(bitcast(panels, f"uint{bits}"), "uint8")
    runs = reshaped(codes, [*codes.shape[:-1], 8 // bits, codes.shape[-1] * bits // 8])
    return emit("reduce_sum", runs << constant(_shifts(bits)), axes=(runs.ndim - 2,))


def shared_codes(op: Operation) -> Value | None:
    """If `sharing_bytes` ends in this op: the unsigned codes."""
    value, ops = op.result, []
    for name in ("reduce_sum", "shift_left", "reshape", "cast"):
        if value.op is None or value.op.name != name:
            return None
        ops.append(value.op)
        value = value.op.operands[0]
    if value.dtype.name not in ("uint2", "uint4") or op.result.dtype != np.uint8:
        return None
    shifts, runs = constant_value(ops[1].operands[1]), ops[1].result
    is_whole = shifts is not None and np.array_equal(shifts, _shifts(dtypes.bits(value.dtype)))
    return value if is_whole and op.attributes["axes"] == (runs.ndim - 2,) else None


def unshared(codes: Value, array: Array) -> Array:
    bits = dtypes.bits(codes.dtype)
    return (array[..., None, :] >> _shifts(bits) & 2**bits - 1).reshape(codes.shape).view(codes.dtype)


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=np.uint8)[:, None]
