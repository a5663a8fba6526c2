"""The two adjoints of conv, made of convs: in its input, which is transposed conv, and in its weight."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from passes.layout import Layouts, Permuted
from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.ops import concatenate, conv, expand_dims, moveaxis, pad_constant, slice_axes, windows, zeros
from pir.ops.movement import reshaped, transposed
from pir.ops.operands import cast
from pir.tensor import emit
from prim_rules.rewrites.axes import is_static, padded, sliced

_MOST_PHASES = 16  # that each have a conv of their own
_MOST_GROUPS = 64  # likewise
_FEW_TAPS = 9
_SMALL_IMAGE = 256


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class _Phase(NamedTuple):
    """Along one axis, the outputs that are a stride apart. They are a conv of x with some of the taps, last first."""

    taps: range
    dilation: int
    offset: int
    """Where in x the first output's window starts."""

    @staticmethod
    def starting_at(place: int, length: int, stride: int, dilation: int) -> _Phase:
        taps = [tap for tap in range(length) if (place - tap * dilation) % stride == 0]
        if not taps:
            return _Phase(range(0), 1, 0)
        common = math.gcd(stride, dilation)
        last_first = range(taps[-1], taps[0] - 1, -stride // common)
        return _Phase(last_first, dilation // common, (place - taps[-1] * dilation) // stride)


def transposed_conv(
    x: Tensor,
    weight: Tensor,
    starts: Sequence[int],
    sizes: Sequence[Dim],
    strides: Any,
    dilations: Any,
    layouts: Layouts,
) -> Tensor | None:
    """The part from `starts` on. `weight` is [groups, inputs, outputs, *window].

    No zero stands in for a tap that a phase lacks, since an infinite input would turn it into NaN.
    """
    if not is_static(weight.shape[3:]) or 0 in (*x.shape, *weight.shape, *sizes):
        return None
    groups, outputs, window = weight.shape[0], weight.shape[2], list(map(int, weight.shape[3:]))
    are_alike = all(k % s == 0 and (d == 1 or s == 1) for k, s, d in zip(window, strides, dilations, strict=True))
    is_one_conv = are_alike and groups == 1
    if not is_one_conv and math.prod(strides) > _MOST_PHASES:
        return None
    # The phases of one conv must read the same windows, so they start at a multiple of the stride.
    skipped = [start % stride if is_one_conv else 0 for start, stride in zip(starts, strides, strict=True)]
    counts = [dims.ceil_divide(size + skip, stride) for size, skip, stride in zip(sizes, skipped, strides, strict=True)]
    phases = [
        [_Phase.starting_at(start - skip + place, length, stride, dilation) for place in range(stride)]
        for start, skip, length, stride, dilation in zip(starts, skipped, window, strides, dilations, strict=True)
    ]
    if is_one_conv:
        parts = [_conv_of_phase(x, _stacked_phases(weight, strides), [each[0] for each in phases], counts, 1)]
    else:
        parts = [_one_phase(x, weight, phase, counts) for phase in itertools.product(*phases)]
    if math.prod(strides) == 1:
        return parts[0]
    batch, rank, channels, order = x.shape[0], len(window), groups * outputs, _channels_last(x.ndim)
    y = concatenate([transposed(part, order) for part in parts], -1)
    woven = [axis for place in range(1, rank + 1) for axis in (place, place + rank)]
    y = transposed(reshaped(y, [batch, *counts, *strides, channels]), [0, *woven, 2 * rank + 1])
    y = reshaped(y, [batch, *(count * stride for count, stride in zip(counts, strides, strict=True)), channels])
    # In memory, or the phases would cut the loops of its users into runs as short as the stride.
    y = emit("barrier", slice_axes(y, [0, *skipped, 0], [batch, *sizes, channels]))
    return layouts.restored(Permuted(y, order))


def _stacked_phases(weight: Tensor, strides: Sequence[int]) -> Tensor:
    """[phases and outputs, inputs, *taps], with the taps last first."""
    _, inputs, outputs, *window = weight.shape
    lengths = [length // stride for length, stride in zip(window, strides, strict=True)]
    split = reshaped(weight, [inputs, outputs, *itertools.chain(*zip(lengths, strides, strict=True))])
    stacked = transposed(split, [*range(3, split.ndim, 2), 1, 0, *range(2, split.ndim, 2)])
    filters = reshaped(stacked, [math.prod(strides) * outputs, inputs, *lengths])
    return _with_taps(filters, [range(length - 1, -1, -1) for length in lengths])


def _one_phase(x: Tensor, weight: Tensor, phase: Sequence[_Phase], counts: Sequence[Dim]) -> Tensor:
    groups, inputs, outputs, *window = weight.shape
    if not all(axis.taps for axis in phase):
        return zeros([x.shape[0], groups * outputs, *counts], x.dtype)
    filters = reshaped(moveaxis(weight, 2, 1), [groups * outputs, inputs, *window])
    return _conv_of_phase(x, _with_taps(filters, [axis.taps for axis in phase]), phase, counts, groups)


def _with_taps(filters: Tensor, taps: Sequence[range]) -> Tensor:
    for axis, chosen in enumerate(taps, 2):
        if filters.shape[axis] > 1:
            filters = sliced(filters, axis, chosen.start, len(chosen), chosen.step)
    return filters


def _conv_of_phase(x: Tensor, filters: Tensor, phase: Sequence[_Phase], counts: Sequence[Dim], groups: Dim) -> Tensor:
    padding = [
        (-axis.offset, count + (len(axis.taps) - 1) * axis.dilation + axis.offset - size)
        for axis, count, size in zip(phase, counts, x.shape[2:], strict=True)
    ]
    return conv(x, filters, [1] * len(phase), padding, [axis.dilation for axis in phase], int(groups))


def weight_gradient(
    x: Tensor, cotangent: Tensor, window: Sequence[Dim], groups: int, *, strides: Any, dilations: Any
) -> Tensor | None:
    """[filters, channels of a group, *window], for an `x` that is padded already. None where a matmul is as good."""
    if not is_static(window) or 0 in (*x.shape, *cotangent.shape) or math.prod(window) == 1:
        return None
    if groups > 1 and groups == x.shape[1] == cotangent.shape[1]:
        return _depthwise_gradient(x, cotangent, window, strides, dilations)
    if groups > _MOST_GROUPS:
        return None
    # The cotangent is the filter, and slides over each channel of x as over an image whose first axis is the batch.
    (batch, channels, *_), (_, filters, *places) = x.shape, cotangent.shape
    steps, spacing = list(dilations), list(strides)
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(places, strides, window, dilations, strict=True)]
    surplus = [size - n for n, size in zip(reach, x.shape[2:], strict=True)]
    images = pad_constant(_in_memory(x, (1, 0, *range(2, x.ndim))), [0] * x.ndim, [0, 0, *(-n for n in surplus)])
    if is_spread := strides[-1] > 1:  # a product needs runs of memory, so each tap of the last axis gets a copy
        images = moveaxis(windows(images, [-1], window[-1:], strides[-1:], dilations[-1:]), -1, 1)
        steps[-1] = spacing[-1] = 1
    images = reshaped(images, [dims.product(images.shape[: 1 + is_spread]), 1, *images.shape[1 + is_spread :]])
    weight = expand_dims(moveaxis(cotangent, 0, 1), 1)
    if (missing := dims.dim_max(1 - batch, 0)) != 0:  # a window must not be empty
        images, weight = (padded(each, 2, 0, missing) for each in (images, weight))
    pairs = zip(_in_groups(images, groups), _in_groups(weight, groups), strict=True)
    y = concatenate([conv(*pair, [1, *steps], [(0, 0)] * (1 + len(steps)), [1, *spacing]) for pair in pairs], 1)
    channels //= groups
    if is_spread:
        y = moveaxis(reshaped(y, [channels, window[-1], filters, *window[:-1]]), 1, -1)
    return moveaxis(reshaped(y, [channels, filters, *window]), 1, 0)


def _in_groups(x: Tensor, groups: int) -> list[Tensor]:
    size = x.shape[0] // groups
    return [sliced(x, 0, group * size, size, 1) for group in range(groups)]


def _depthwise_gradient(x: Tensor, cotangent: Tensor, window: Sequence[Dim], strides: Any, dilations: Any) -> Tensor:
    """A sum for each tap and channel. It takes two steps, so that threads share the first, and its rows stay cached."""
    rank, dtype, wide = len(window), x.dtype, dtypes.FLOAT32 if x.dtype in dtypes.HALVES else x.dtype
    x = _in_memory(x, _channels_last(x.ndim))
    factors, places = cast(_in_memory(cotangent, _channels_last(x.ndim)), wide), cotangent.shape[2:]
    kept = 1 if is_static(places) and math.prod(places) <= _SMALL_IMAGE else rank

    def summed(terms: Tensor) -> Tensor:
        sums = emit("reduce_sum", terms, axes=tuple(range(terms.ndim - 2 - rank + kept, terms.ndim - 1)))
        return emit("reduce_sum", sums, axes=tuple(range(kept)))

    if math.prod(window) <= _FEW_TAPS:  # their sums share one pass
        taps = [map(operator.mul, tap, dilations) for tap in itertools.product(*map(range, window))]
        shifted = [slice_axes(x, [0, *starts, 0], factors.shape, [1, *strides, 1]) for starts in taps]
        total = concatenate([expand_dims(summed(cast(each, wide) * factors), 1) for each in shifted], 1)
    else:
        patches = cast(windows(x, range(1, rank + 1), window, strides, dilations), wide)
        patches = moveaxis(patches, range(-rank, 0), range(kept, kept + rank))
        total = moveaxis(summed(patches * expand_dims(factors, tuple(range(kept, kept + rank)))), -1, 0)
    return cast(reshaped(total, [x.shape[-1], 1, *window]), dtype)


def _in_memory(x: Tensor, order: Sequence[int]) -> Tensor:
    """Beneath any pad, which is left for the users to fuse."""
    pad = x.value.op
    if pad is None or pad.name != "pad":
        return emit("barrier", transposed(x, order))
    amounts = {side: tuple(pad.attributes[side][axis] for axis in order) for side in ("low", "high")}
    return emit("pad", _in_memory(Tensor(pad.operands[0]), order), Tensor(pad.operands[1]), **amounts)
