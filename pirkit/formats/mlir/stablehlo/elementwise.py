"""Ops that work element by element."""

from __future__ import annotations

import functools
import math
from typing import Any

from pir import Tensor
from pir.dtypes import BOOL, FLOATS, INTEGERS, SIGNED, DType
from pir.ops import broadcast_together, full, ones_like, where
from pirkit.formats.exporting.guards import integer_quotient, saturated
from pirkit.formats.mlir.attributes import Verbatim
from pirkit.formats.mlir.dialect import mlir_op
from pirkit.formats.mlir.stablehlo.ops import converts, hlo
from prim_rules.rewrites.activations import gelu_by_logistic
from prim_rules.rewrites.arithmetic import signed_power
from prim_rules.rewrites.registry import replaced_op, result_type, splat_value

_SAME = {
    "add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negate",
    "floor": "floor", "round": "round_nearest_even", "sqrt": "sqrt", "rsqrt": "rsqrt",
    "exp": "exponential", "expm1": "exponential_minus_one", "log": "log", "log1p": "log_plus_one", "tanh": "tanh",
    "logistic": "logistic", "sin": "sine", "cos": "cosine", "not": "not", "and": "and", "or": "or", "xor": "xor",
    "shift_left": "shift_left", "select": "select",
}  # fmt: skip

for _name, _own in _SAME.items():
    converts(_name)(functools.partial(hlo, _own))

converts("abs")(lambda x: hlo("abs", x) if x.dtype in FLOATS | SIGNED else x)
converts("maximum")(lambda x, y: hlo("or" if x.dtype == BOOL else "maximum", x, y))
converts("minimum")(lambda x, y: hlo("and" if x.dtype == BOOL else "minimum", x, y))
converts("shift_right")(lambda x, y: hlo(f"shift_right_{'arithmetic' if x.dtype in SIGNED else 'logical'}", x, y))
converts("bitcast")(lambda x, *, dtype: hlo("bitcast_convert", x))
converts("ceil")(lambda x: hlo("ceil", x) if _like_the_result(x) and x.dtype in FLOATS else None)
# IREE's atan2 is NaN at 0 and at infinities, so the quadrant is left to a rewrite.
converts("atan")(lambda x: hlo("atan2", x, ones_like(x)) if _like_the_result(x) else None)
converts("gelu")(gelu_by_logistic)
# StableHLO leaves erf to CHLO, its companion for front ends, which XLA and IREE both take.
converts("erf")(lambda x: mlir_op("chlo.erf", x))


def _like_the_result(*operands: Any) -> bool:
    return all(isinstance(x, Tensor) and x.dtype == result_type().dtype for x in operands)


@converts("eq", "ne", "lt", "le")
def _compare(x: Tensor, y: Tensor) -> Tensor:
    if x.value is y.value and x.dtype not in FLOATS:  # IREE would find this out itself, and then sum it wrongly
        return full(x.shape, replaced_op().name in ("eq", "le"))
    direction = Verbatim(f"#stablehlo<comparison_direction {replaced_op().name.upper()}>")
    return hlo("compare", x, y, comparison_direction=direction)


@converts("cast")
def _convert(x: Tensor, *, dtype: DType) -> Tensor:
    if x.dtype in FLOATS and dtype in INTEGERS:
        return saturated(x, dtype, lambda inside: hlo("convert", inside))
    return hlo("convert", x)


@converts("pow")
def _power(x: Tensor, y: Tensor) -> Tensor | None:
    """IREE makes NaN of a negative base, and every compiler reads only six bits of an integer exponent."""
    base, exponent = splat_value(x), splat_value(y)
    if x.dtype not in FLOATS or exponent in range(5):  # products are better
        return None
    is_plain = (base is not None and 0 < base < math.inf and base != 1) or (exponent is not None and exponent % 1 > 0)
    return hlo("power", x, y) if is_plain else signed_power(x, y, where(abs(x) == 1, 1, hlo("power", abs(x), y)))


@converts("trunc_divide")
def _integer_division(x: Any, y: Any) -> Tensor | None:
    if not _like_the_result(x, y) or x.dtype not in INTEGERS:
        return None
    x, y = broadcast_together(x, y)
    return integer_quotient(x, y, functools.partial(hlo, "divide"))


@converts("fmod")
def _remainder(x: Any, y: Any) -> Tensor | None:
    return hlo("remainder", *broadcast_together(x, y)) if _like_the_result(x, y) and x.dtype in FLOATS else None
