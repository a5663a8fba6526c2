"""Convolutions, their transposes, and images as columns of patches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pir import Tensor, dims, register_composite
from pir.errors import ArgumentError, ShapeError
from pir.ops import concatenate, conv, pad_constant, require, slice_axes, swapaxes, with_shape, zeros
from pir.ops.linear import conv_filters
from pir.ops.movement import reshaped, transposed
from prim_rules import signatures
from prim_rules.arguments import divided, per_axis, static_int
from prim_rules.layouts import CHANNELS_FIRST, channels_first, in_format, with_bias
from prim_rules.precision import real_or_whole, real_valued, rounded_once
from prim_rules.sliding import Window, halves, named

__all__ = ["conv1d", "conv1d_transpose", "conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose", "fold", "unfold"]


def checked_filters(weight: Tensor, x: Tensor, groups: int, name: str) -> tuple[Tensor, int]:
    """`weight`, typed so that its first size is known to divide into the groups, and their number."""
    if weight.ndim != x.ndim:
        raise ShapeError(f"{name}: weight must have the rank of x, which is {x.type}, but is {weight.type}")
    groups = static_int(groups, f"{name}: groups", at_least=1)
    members = divided(weight.shape[0], groups, f"{name}: for these groups, the first size of weight")
    return with_shape(weight, [groups * members, *weight.shape[1:]], f"{name}: weight"), groups


def _conv(
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    data_format: str,
) -> Tensor:
    """`x` has its channels first. `data_format` says only how to read `padding`."""
    weight, groups = checked_filters(weight, x, groups, name)
    window = Window.over(x.shape[2:], weight.shape[2:], stride, padding, dilation, name, data_format)
    return with_bias(conv(x, weight, window.strides, window.padding, window.dilations, groups), bias, name)


@rounded_once
def conv_nd(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """For more spatial axes than any target has an op for, so it is no composite."""
    return _conv("conv", x, weight, bias, stride, padding, dilation, groups, "NCHW")


def _conv_rule(rank: int) -> signatures.Conv:
    name = f"conv{rank}d"

    @register_composite(name)
    @rounded_once
    @named(name)
    def rule(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        data_format: str = CHANNELS_FIRST[rank],
    ) -> Tensor:
        """Cross-correlate `x` with weight[out, in / groups, *kernel], and add bias[out].

        `padding` is "SAME", "VALID", an int, or for each spatial axis an int, two ints or a pair.
        """
        x = channels_first(x, data_format, name, rank)
        return in_format(_conv(name, x, weight, bias, stride, padding, dilation, groups, data_format), data_format)

    return rule


conv1d, conv2d, conv3d = map(_conv_rule, (1, 2, 3))


def _transposed_sizes(window: Window, x: Tensor, output_padding: Any, output_size: Any, name: str) -> list[Any]:
    least, rank = window.covered(x.shape[2:]), x.ndim - 2
    extra = per_axis(output_padding, rank, f"{name}: output_padding", least=0, symbolic=True)
    if output_size is not None:
        if any(amount != 0 for amount in extra):
            raise ArgumentError(f"{name}: give output_padding or output_size, not both")
        wanted = per_axis(output_size, rank, f"{name}: output_size", symbolic=True)
        extra = tuple(size - base for size, base in zip(wanted, least, strict=True))
    for base, amount, stride, dilation in zip(least, extra, window.strides, window.dilations, strict=True):
        require(amount, ">=", 0, f"{name}: output_size must be at least {base}")
        require(max(stride, dilation) - 1, ">=", amount, f"{name}: the output may grow by less than a stride only")
        require(base + amount, ">=", 1, f"{name}: the padding must leave some output")
    return [base + amount for base, amount in zip(least, extra, strict=True)]


def _conv_transpose(
    rank: int | None,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
    output_size: Any,
    data_format: str,
) -> Tensor:
    name = f"conv{rank}d_transpose" if rank else "conv_transpose"
    x = channels_first(x, data_format, name, rank)
    weight, groups = checked_filters(weight, x, groups, name)
    (batch, _, *places), (channels, outputs, *kernel) = x.shape, weight.shape
    x = with_shape(x, [batch, channels, *places], f"{name}: for weight {weight.type}, x")
    window = Window.over(places, kernel, stride, padding, dilation, name, data_format)
    if isinstance(padding, str) and padding.upper() == "SAME":  # the output is `stride` times as large
        surplus = (span - step for span, step in zip(window.spans, window.strides, strict=True))
        window = replace(window, padding=tuple(map(halves, surplus)))
    sizes = _transposed_sizes(window, x, output_padding, output_size, name)
    columns = reshaped(x, [batch, groups, channels // groups, dims.product(places)])
    patches = swapaxes(conv_filters(weight, groups), -1, -2) @ columns
    y = window.overlap_add(reshaped(patches, [batch, groups * outputs, *kernel, *places]), sizes)
    return in_format(with_bias(y, bias, name), data_format)


@real_or_whole
def conv_nd_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    """The adjoint of conv_nd."""
    return _conv_transpose(None, **locals(), output_size=None, data_format="NCHW")


# Paddle puts `groups` and `dilation` in another order for two axes, so these three are written out.
@register_composite("conv1d_transpose")
@real_or_whole
def conv1d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    output_size: Any = None,
    data_format: str = "NCL",
) -> Tensor:
    """The adjoint of conv1d, with weight[in, out / groups, kernel], plus bias[out]."""
    return _conv_transpose(1, **locals())


@register_composite("conv2d_transpose")
@real_or_whole
def conv2d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
) -> Tensor:
    """The adjoint of conv2d, with weight[in, out / groups, *kernel], plus bias[out]."""
    return _conv_transpose(2, **locals())


@register_composite("conv3d_transpose")
@real_or_whole
def conv3d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    output_size: Any = None,
    data_format: str = "NCDHW",
) -> Tensor:
    """The adjoint of conv3d, with weight[in, out / groups, *kernel], plus bias[out]."""
    return _conv_transpose(3, **locals())


@register_composite("causal_conv1d")
@real_valued
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, state: Tensor | None = None, dilation: int = 1
) -> tuple[Tensor, Tensor]:
    """Convolve each channel of x[batch, channels, length] with its own weight[channels, 1, kernel], looking back only.

    `state` holds the (kernel - 1) * dilation samples before `x`, zeros by default. Returns (y, the next state).
    """
    name = "causal_conv1d"
    batch, channels, length = channels_first(x, "NCL", name, 1).shape
    weight, _ = checked_filters(weight, x, 1, name)
    weight = with_shape(weight, [channels, 1, weight.shape[2]], f"{name}: weight")
    memory = (weight.shape[2] - 1) * per_axis(dilation, 1, f"{name}: dilation")[0]
    held = [batch, channels, memory]
    history = concatenate([zeros(held, x.dtype) if state is None else with_shape(state, held, f"{name}: state"), x], 2)
    # One more place lets a window fit when `x` is empty.
    window = Window.over([memory + length], weight.shape[2], 1, (0, 1), dilation, name, "NCL")
    y = pad_constant((window.slide(history) * weight).sum(-1), [0, 0, 0], [0, 0, -1])
    return with_bias(y, bias, name), slice_axes(history, [0, 0, length], held)


def _patch_window(space: Any, sizes: Any, strides: Any, paddings: Any, dilations: Any, name: str) -> Window:
    rank = len(space)
    if isinstance(paddings, tuple | list) and len(paddings) == 2 * rank:
        paddings = list(zip(paddings[:rank], paddings[rank:], strict=True))
    return Window.over(space, sizes, strides, paddings, dilations, name, "NCHW")


@register_composite("im2col")  # "unfold" and "fold" name primitives
def unfold(x: Tensor, kernel_sizes: Any, strides: Any = 1, paddings: Any = 0, dilations: Any = 1) -> Tensor:
    """The patches of x[batch, channels, *space] as columns: [batch, channels * kernel, patches].

    Two `paddings` for each axis are in the order [top, left, bottom, right].
    """
    if x.ndim < 3:
        raise ShapeError(f"unfold: x must be [batch, channels, *space], but is {x.type}")
    window = _patch_window(x.shape[2:], kernel_sizes, strides, paddings, dilations, "unfold")
    patches = window.slide(x)
    patches = transposed(patches, [0, 1, *range(x.ndim, patches.ndim), *range(2, x.ndim)])
    return reshaped(
        patches, [x.shape[0], dims.product(patches.shape[1 : x.ndim]), dims.product(patches.shape[x.ndim :])]
    )


@register_composite("col2im")
@rounded_once
def fold(
    x: Tensor, output_sizes: Any, kernel_sizes: Any, strides: Any = 1, paddings: Any = 0, dilations: Any = 1
) -> Tensor:
    """The adjoint of unfold: add the columns of x[batch, channels * kernel, patches] up into an image."""
    if x.ndim != 3:
        raise ShapeError(f"fold: x must be [batch, channels * kernel, patches], but is {x.type}")
    rank = len(output_sizes) if isinstance(output_sizes, tuple | list) else 2
    space = per_axis(output_sizes, rank, "fold: output_sizes", symbolic=True)
    window = _patch_window(space, kernel_sizes, strides, paddings, dilations, "fold")
    counts, kernel = window.counts(space), dims.product(window.sizes)
    channels = divided(x.shape[1], kernel, "fold: for this kernel, the second size of x")
    x = with_shape(x, [x.shape[0], channels * kernel, dims.product(counts)], "fold: x, with a column for each patch,")
    return window.overlap_add(reshaped(x, [x.shape[0], channels, *window.sizes, *counts]), space)
