"""Pooling: a reduction over each window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError
from pir.ops import (
    arange,
    gather_axes,
    iota,
    minimum,
    ones,
    pad_constant,
    require,
    scatter_axes,
    where,
    with_shape,
    zeros,
)
from pir.ops.movement import reshaped
from prim_rules import signatures
from prim_rules.arguments import number, per_axis
from prim_rules.elementwise import usable_scale
from prim_rules.layouts import CHANNELS_FIRST, channels_first, in_format
from prim_rules.precision import real_valued
from prim_rules.reductions import mean
from prim_rules.sliding import Rule, Window, named

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip


def _window(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, name: str, data_format: str) -> Window:
    window = Window.over(x.shape[2:], size, size if stride is None else stride, padding, dilation, name, data_format)
    for span, pair in zip(window.spans, window.padding, strict=True):
        if any(isinstance(span - amount, int) and amount >= span for amount in pair):
            raise ArgumentError(f"{name}: the padding must be smaller than the window ({span}), but is {padding!r}")
    return window


def _places(x: Tensor) -> tuple[int, ...]:
    """The axes that `Window.slide` adds to `x`."""
    return tuple(range(x.ndim, 2 * x.ndim - 2))


def _flat(x: Tensor) -> Tensor:
    return reshaped(x, [*x.shape[:2], dims.product(x.shape[2:])])


def _numbered(x: Tensor) -> Tensor:
    """The position of each element within its channel."""
    return reshaped(arange(dims.product(x.shape[2:])), [1, 1, *x.shape[2:]])


def _first_maximum(patches: Tensor, positions: Tensor, axes: Sequence[int], nowhere: Dim) -> Tensor:
    found = (patches == patches.max(axes, keepdim=True)) | (patches != patches)
    return where(found, positions, nowhere).min(axes)


def _to_first_maximum(pool: Rule, cotangent: Any, x: Tensor, data_format: str, **arguments: Any) -> Tensor:
    """The gradient of max pooling. Unlike that of `max`, it is not shared among elements that tie."""
    cotangent = cotangent[0] if arguments["return_mask"] else cotangent
    _, chosen = pool(x, data_format=data_format, **arguments | {"return_mask": True})
    x, chosen, cotangent = (channels_first(each, data_format, "max_pool") for each in (x, chosen, cotangent))
    slots = zeros([*x.shape[:2], dims.product(x.shape[2:]) + 1], x.dtype)  # the last is for windows of padding alone
    slots = scatter_axes(slots, _flat(cotangent), [_flat(chosen)], [2], batch=2, combine="add")
    return in_format(reshaped(pad_constant(slots, [0, 0, 0], [0, 0, -1]), x.shape), data_format)


def _max_pool_rule(rank: int) -> signatures.MaxPool:
    name = f"max_pool{rank}d"

    @named(name)
    def rule(
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = CHANNELS_FIRST[rank],
        *,
        dilation: Any = 1,
    ) -> Any:
        """The largest element of each window. `stride` is the kernel's size by default.

        With `return_mask`, the result is (y, the int64 position of each first maximum in its flattened channel).
        """
        x = channels_first(x, data_format, name, rank)
        window = _window(x, kernel_size, stride, padding, dilation, name, data_format)
        window = (window.rounded_up(x.shape[2:]) if ceil_mode else window).trimmed(x.shape[2:])
        patches = window.slide(x, dtypes.lowest(x.dtype))
        y = in_format(patches.max(_places(x)), data_format)
        if not return_mask:
            return y
        nowhere = dims.product(x.shape[2:])
        chosen = _first_maximum(patches, window.slide(_numbered(x), nowhere), _places(x), nowhere)
        return y, in_format(chosen, data_format)

    return register_composite(name, vjp=lambda g, y, x, **arguments: _to_first_maximum(rule, g, x, **arguments))(rule)


def _average(x: Tensor, given: Window, ceil_mode: bool, exclusive: bool, divisor: float | None = None) -> Tensor:
    space = x.shape[2:]
    window = given.rounded_up(space) if ceil_mode else given
    total = window.trimmed(space).slide(x).sum(_places(x))
    if divisor is not None:
        return total / divisor
    # Padding counts as data unless `exclusive`, but what ceil_mode adds to it never does.
    counted = window if exclusive else window.beyond(given)
    if not counted.is_padded:
        return total / dims.product(window.sizes)
    extent = space if exclusive else given.padded_sizes(space)
    return total / counted.trimmed(extent).slide(ones([1, 1, *extent], x.dtype)).sum(_places(x))


# For one axis Paddle has `exclusive` before `ceil_mode`, and no divisor, so this one is written out.
@register_composite("avg_pool1d")
@real_valued
def avg_pool1d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    exclusive: bool = True,
    ceil_mode: bool = False,
    data_format: str = "NCL",
    *,
    dilation: Any = 1,
) -> Tensor:
    """The mean of each window. With `exclusive`, the padding is not counted."""
    x = channels_first(x, data_format, "avg_pool1d", 1)
    window = _window(x, kernel_size, stride, padding, dilation, "avg_pool1d", data_format)
    return in_format(_average(x, window, ceil_mode, exclusive), data_format)


def _avg_pool_rule(rank: int) -> signatures.AvgPool:
    name = f"avg_pool{rank}d"

    @register_composite(name)
    @real_valued
    @named(name)
    def rule(
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
        divisor_override: float | None = None,
        data_format: str = CHANNELS_FIRST[rank],
        *,
        dilation: Any = 1,
    ) -> Tensor:
        """The mean of each window, or its sum over `divisor_override`. With `exclusive`, the padding is not counted."""
        if divisor_override is not None:
            divisor_override = number(divisor_override, f"{name}: divisor_override", above=0)
        x = channels_first(x, data_format, name, rank)
        window = _window(x, kernel_size, stride, padding, dilation, name, data_format)
        return in_format(_average(x, window, ceil_mode, exclusive, divisor_override), data_format)

    return rule


def _power_sum_root(x: Tensor, p: float, axes: Sequence[int]) -> Tensor:
    if p == 1:
        return x.sum(axes)
    scale = usable_scale(abs(x).max(axes, keepdim=True))
    total = ((x / scale) ** p).sum(axes)
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / p)) * reshaped(scale, total.shape)


def _lp_pool_rule(rank: int) -> signatures.LpPool:
    name = f"lp_pool{rank}d"

    @register_composite(name)
    @real_valued
    @named(name)
    def rule(
        x: Tensor,
        norm_type: float,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        data_format: str = CHANNELS_FIRST[rank],
        *,
        dilation: Any = 1,
    ) -> Tensor:
        """sum(x ** p) ** (1 / p) over each window, with p = `norm_type`. An infinite p gives the maximum."""
        norm_type = number(norm_type, f"{name}: norm_type", above=0)
        if norm_type == math.inf:  # so that a tie has max pooling's gradient too
            pool = (max_pool1d, max_pool2d, max_pool3d)[rank - 1]
            largest: Tensor = pool(x, kernel_size, stride, padding, False, ceil_mode, data_format, dilation=dilation)
            return largest
        x = channels_first(x, data_format, name, rank)
        window = _window(x, kernel_size, stride, padding, dilation, name, data_format)
        window = (window.rounded_up(x.shape[2:]) if ceil_mode else window).trimmed(x.shape[2:])
        return in_format(_power_sum_root(window.slide(x), norm_type, _places(x)), data_format)

    return rule


def _adaptive_sizes(x: Tensor, output_size: Any, name: str) -> tuple[Dim, ...]:
    space = x.shape[2:]
    for size in space:
        require(size, ">=", 1, f"{name}: a pooled axis must not be empty")
    if isinstance(output_size, tuple | list) and len(output_size) == len(space):
        output_size = [size if wanted is None else wanted for wanted, size in zip(output_size, space, strict=True)]
    return per_axis(output_size, len(space), f"{name}: output_size", least=0, symbolic=True)


def _bins(x: Tensor, counts: Sequence[Dim], fill: Any) -> tuple[Tensor, Any]:
    """Each spatial axis as two, (bin, place in it), with `fill` past the end of a bin; and the sizes of the bins."""
    held: Any = 1
    for axis, count in reversed(list(enumerate(counts, 2))):
        size, later = x.shape[axis], len(counts) + 1 - axis
        if count != 0 and size % count == 0:
            x, held = reshaped(x, [*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]]), held * (size // count)
            continue
        grid = [count, dims.ceil_divide(size, dims.dim_max(count, 1)) + 1]
        start, end = iota(grid, 0) * size // count, ((iota(grid, 0) + 1) * size + (count - 1)) // count
        place = start + iota(grid, 1)
        inside = reshaped(place < end, [*grid, *[1] * (2 * later)])
        x = where(inside, gather_axes(x, [minimum(place, size - 1)], [axis]), fill)
        held = held * reshaped(end - start, [count, *[1] * later]).astype(x.dtype)
    return x, held


def _adaptive_avg_pool_rule(rank: int) -> signatures.AdaptiveAvgPool:
    name = f"adaptive_avg_pool{rank}d"

    @register_composite(name)
    @real_valued
    @named(name)
    def rule(x: Tensor, output_size: Any, data_format: str = CHANNELS_FIRST[rank]) -> Tensor:
        """The means of `output_size` bins that cover each axis and may overlap. A size of None keeps its axis."""
        x = channels_first(x, data_format, name, rank)
        if set(counts := _adaptive_sizes(x, output_size, name)) == {1}:
            return in_format(mean(x, tuple(range(2, x.ndim)), keepdim=True), data_format)
        bins, held = _bins(x, counts, 0)
        return in_format(bins.sum(range(3, bins.ndim, 2)) / held, data_format)

    return rule


def _adaptive_max_pool_rule(rank: int) -> signatures.AdaptiveMaxPool:
    name = f"adaptive_max_pool{rank}d"

    @named(name)
    def rule(x: Tensor, output_size: Any, return_mask: bool = False, data_format: str = CHANNELS_FIRST[rank]) -> Any:
        """The maxima of `output_size` bins that cover each axis; with `return_mask`, their positions too."""
        x = channels_first(x, data_format, name, rank)
        counts = _adaptive_sizes(x, output_size, name)
        bins, _ = _bins(x, counts, dtypes.lowest(x.dtype))
        places, nowhere = range(3, bins.ndim, 2), dims.product(x.shape[2:])
        y = in_format(bins.max(places), data_format)
        if not return_mask:
            return y
        return y, in_format(_first_maximum(bins, _bins(_numbered(x), counts, nowhere)[0], places, nowhere), data_format)

    return register_composite(name, vjp=lambda g, y, x, **arguments: _to_first_maximum(rule, g, x, **arguments))(rule)


def _max_unpool_rule(rank: int) -> signatures.MaxUnpool:
    name = f"max_unpool{rank}d"

    @register_composite(name)
    @named(name)
    def rule(
        x: Tensor,
        indices: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        data_format: str = CHANNELS_FIRST[rank],
        output_size: Any = None,
    ) -> Tensor:
        """Zeros, with the elements of `x` put back at the positions that max pooling's mask gave."""
        indices = with_shape(indices, x.shape, f"{name}: indices")
        x, indices = (channels_first(each, data_format, name, rank) for each in (x, indices))
        space = _window(x, kernel_size, stride, padding, 1, name, data_format).covered(x.shape[2:])
        if output_size is not None:
            if isinstance(output_size, tuple | list) and len(output_size) == x.ndim:
                output_size = output_size[2:] if data_format[1] == "C" else output_size[1:-1]
            space = list(per_axis(output_size, rank, f"{name}: output_size", symbolic=True))
        blank = zeros([*x.shape[:2], dims.product(space)], x.dtype)
        y = scatter_axes(blank, _flat(x), [_flat(indices)], [2], batch=2, wrap=False)
        return in_format(reshaped(y, [*x.shape[:2], *space]), data_format)

    return rule


max_pool1d, max_pool2d, max_pool3d = map(_max_pool_rule, (1, 2, 3))
avg_pool2d, avg_pool3d = map(_avg_pool_rule, (2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool_rule, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool_rule, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool_rule, (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool_rule, (1, 2, 3))
