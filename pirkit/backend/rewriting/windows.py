"""A reduction over small windows as shifted slices, an axis at a time: elementwise work, in whole vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from pir import Operation, Tensor, dims, dtypes
from pir.dims import Dim
from pir.ops.movement import reshaped
from pir.ops.operands import cast
from pir.primitives.reductions import REDUCTIONS
from pir.primitives.windows import window_count
from pir.rewrite import keep_requirements, peephole, uniform_value
from pir.tensor import emit
from prim_rules.rewrites.axes import padded, sliced

_LONGEST_WINDOW = 16  # along one axis
_MOST_TAPS_A_PASS = 9
_RAGGED_LINES = [length for length in range(2, 64) if length % 16]


@peephole("reduce_sum", "reduce_max", "reduce_min", keeps_requirements=True)
def by_shifted_slices(op: Operation, patches: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    unfold, combine = patches.value.op, REDUCTIONS[op.name]
    if unfold is None or unfold.name != "unfold" or axes != tuple(range(unfold.operands[0].ndim, patches.ndim)):
        return None
    slid, window, strides, dilations = (unfold.attributes[name] for name in ("axes", "window", "strides", "dilations"))
    if not all(isinstance(length, int) and 0 < length <= _LONGEST_WINDOW for length in window):
        return None
    keep_requirements([unfold])
    x, fill, padding = _before_padding(Tensor(unfold.operands[0]), slid, combine)
    x = cast(x, dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x
    for axis, length, stride, dilation in zip(slid, window, strides, dilations, strict=True):
        is_apart = math.prod(window) > _MOST_TAPS_A_PASS
        x = emit("barrier", x) if is_apart and axis != slid[0] else x
        before, after, (low, high) = x.shape[:axis], x.shape[axis + 1 :], padding.get(axis, (0, 0))
        count, line = window_count(low + x.shape[axis] + high, length, stride, dilation), 1
        if is_apart and stride == 1 and dims.product(after) in _RAGGED_LINES:  # end to end, they fill their vectors
            line = int(dims.product(after))
            x = reshaped(x, [*before, x.shape[axis] * line])
        x = padded(x, axis, low * line, high * line, fill) if (low, high) != (0, 0) else x
        taps = [sliced(x, axis, tap * dilation * line, count * line, stride) for tap in range(length)]
        x = reshaped(functools.reduce(functools.partial(emit, combine), taps), [*before, count, *after])
    return cast(x, patches.dtype)


def _before_padding(x: Tensor, axes: Sequence[int], combine: str) -> tuple[Tensor, Any, dict[int, tuple[Dim, Dim]]]:
    """Each pass can pad its own axis, if the padding combines to itself."""
    pad = x.value.op
    fill = uniform_value(pad.operands[1]) if pad and pad.name == "pad" else None
    if pad is None or fill is None or (combine == "add" and fill != 0):
        return x, 0, {}
    padding = dict(enumerate(zip(pad.attributes["low"], pad.attributes["high"], strict=True)))
    if any(pair != (0, 0) for axis, pair in padding.items() if axis not in axes):
        return x, 0, {}
    return Tensor(pad.operands[0]), Tensor(pad.operands[1]), padding
