"""A conv of each channel by itself is a sum of shifted copies of x: elementwise work that fuses with what follows."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import Dim, Shape
from pir.ops import where
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast, cast
from pir.tensor import emit

_MOST_UNROLLED_TAPS = 49


def with_a_channel_for_each_filter(x: Tensor, filters: Dim, group: Dim = 1) -> Tensor:
    """Repeats each `group` of channels, which are last."""
    *rest, channels = x.shape
    if channels == filters:
        return x
    shape = (*rest, channels // group, filters // channels, group)
    return reshaped(broadcast(reshaped(x, [*shape[:-2], 1, group]), shape, "conv"), [*rest, filters])


def depthwise(
    x: Tensor, w: Tensor, shape: Shape, strides: Sequence[int], dilations: Sequence[int], has_holes: bool
) -> Tensor:
    """x is [batch, *space, channels], and may be narrower than w[*window, 1, channels].

    A large window's first axes stay loops.
    """
    window: Any = w.shape[:-2]
    looped = next(count for count in range(len(window) + 1) if _unrolls(window[count:]))
    if looped:
        x = emit(
            "unfold",
            x,
            axes=tuple(range(1, looped + 1)),
            window=window[:looped],
            strides=tuple(strides[:looped]),
            dilations=tuple(dilations[:looped]),
        )
        x = emit("transpose", x, axes=(*range(len(shape), x.ndim), *range(len(shape))))
    whole, taps = (*window[:looped], *shape), dims.product(window[looped:])
    weights = reshaped(w, [*window[:looped], *[1] * (len(shape) - 2), taps, shape[-1]])
    untouched, terms = 2 * looped + 1, []
    for number, tap in enumerate(itertools.product(*map(range, window[looped:]))):
        starts = (*[0] * untouched, *map(operator.mul, tap, dilations[looped:]), 0)
        shifted = emit("slice", x, starts=starts, sizes=whole, steps=(*[1] * untouched, *strides[looped:], 1))
        term = emit("mul", cast(shifted, w.dtype), broadcast(_tap(weights, number), whole, "conv"))
        terms.append(where(_is_hole(shifted), 0, term) if has_holes else term)
    total = functools.reduce(functools.partial(emit, "add"), terms)
    return emit("reduce_sum", total, axes=tuple(range(looped))) if looped else total


def _is_hole(x: Tensor) -> Tensor:
    bits = dtypes.as_dtype(f"int{8 * x.dtype.itemsize}")
    return emit("bitcast", x, dtype=bits) == dtypes.lowest(bits)


def _unrolls(window: Shape) -> bool:
    return isinstance(taps := dims.product(window), int) and taps <= _MOST_UNROLLED_TAPS


def _tap(weights: Tensor, number: int) -> Tensor:
    *leading, _, channels = weights.shape
    starts = (*[0] * len(leading), number, 0)
    return emit("slice", weights, starts=starts, sizes=(*leading, 1, channels), steps=(1,) * weights.ndim)
