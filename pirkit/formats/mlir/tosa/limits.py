"""What TOSA 1.0 takes: the dtypes of each op in the two profiles, and the limits of level 8K."""

from __future__ import annotations

from collections.abc import Callable

from pir import Operation, dtypes
from pir.dtypes import DType
from pir.rewrite import uniform_value
from pirkit.formats.mlir.tosa.ops import PREFIX

MAX_RANK = 6
MAX_BYTES = 2**31 - 1
MAX_KERNEL = 8192
"""Also the largest stride and padding."""
MAX_SCALE = 256
MAX_PARTS = 64

_FLOATS = "float16 float32"
# TOSA's integers have no sign. An unsigned one is held as its bits, and is taken by the ops that do not read the sign.
_SIGNED, _BITS = "int8 int16 int32", "int8 int16 int32 uint8 uint16"
_ALL = f"bool {_BITS} {_FLOATS}"

DTYPES = frozenset(map(dtypes.as_dtype, _ALL.split()))

_TAKES = {
    name: frozenset(map(dtypes.as_dtype, taken.split()))
    for names, taken in {
        "ceil cos erf exp floor log reciprocal rsqrt sigmoid sin tanh reduce_product": _FLOATS,
        "abs add sub mul negate maximum minimum equal greater greater_equal reduce_sum": f"int32 {_FLOATS}",
        "argmax avg_pool2d max_pool2d clamp resize matmul": f"int8 {_FLOATS}",
        "conv2d conv3d depthwise_conv2d transpose_conv2d": f"int8 {_FLOATS}",
        "reduce_max reduce_min": f"{_SIGNED} {_FLOATS}",
        "gather scatter": f"{_BITS} {_FLOATS}",
        "arithmetic_right_shift rescale": _SIGNED,
        "bitwise_and bitwise_or bitwise_xor bitwise_not logical_left_shift logical_right_shift": _BITS,
        "logical_and logical_or logical_xor logical_not reduce_all reduce_any": "bool",
        "intdiv": "int32",
        "table": "int8",
        "concat": f"bool int8 uint8 int32 {_FLOATS}",
        "cast identity select reverse reshape transpose slice pad broadcast": _ALL,
    }.items()
    for name in names.split()
}

MOVEMENTS: dict[str, Callable[[Operation], bool]] = {
    "reshape": lambda op: True,
    "transpose": lambda op: True,
    "broadcast": lambda op: True,
    "slice": lambda op: set(op.attributes["steps"]) <= {1},
    "pad": lambda op: (
        min((*op.attributes["low"], *op.attributes["high"]), default=0) >= 0
        and uniform_value(op.operands[1]) is not None
    ),
    "concat": lambda op: len(op.operands) <= MAX_PARTS,
}
"""The primitives that TOSA has as they are, and where. They keep their own form until the layouts are chosen."""


def dtype_limit(op: Operation, stored: Callable[[DType], DType]) -> str:
    name = op.name.removeprefix(PREFIX)
    dtype = stored(op.operands[name == "select"].dtype)
    return "" if dtype in _TAKES[name] else f"TOSA's {name} does not take {dtype}"


def level_limit(op: Operation) -> str:
    for name in ("kernel", "stride", "pad"):
        if name in op.attributes and max(op.attributes[name].values) > MAX_KERNEL:
            return f"at level 8K a {name} is at most {MAX_KERNEL}"
    if op.name == "tosa.matmul" and {x.ndim for x in op.operands[:2]} != {3}:
        return "TOSA's matmul takes rank 3"
    return ""
