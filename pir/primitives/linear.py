"""matmul and conv, which stay primitive because their structure is their speed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dtypes import Array
from pir.ops import fold_windows, pad_constant, swapaxes
from pir.ops.linear import conv_filters, conv_patches
from pir.ops.movement import reshaped, transposed
from pir.primitive import AxisMap, define, normal_samples
from pir.primitives.checks import expect, expect_dims, expect_dtype, expect_steps
from pir.primitives.windows import unfold, window_count, windows_fit
from pir.tensor import Tensor
from pir.types import TensorType


def _matmul_type(x: TensorType, y: TensorType) -> TensorType:
    """y has the batch axes of x, or is one matrix for the whole batch."""
    expect_dtype("matmul", dtypes.NUMBERS, x, y)
    fits = x.ndim >= 2 and y.shape[:-1] in (x.shape[-1:], x.shape[:-2] + x.shape[-1:])
    expect(fits, "matmul", "the operands must be [..., m, k] and [..., k, n] or [k, n]", x, y)
    return x.with_shape((*x.shape[:-1], y.shape[-1]))


def _matmul(x: Array, y: Array) -> Array:
    wide = np.float32 if x.dtype in dtypes.HALVES else x.dtype
    return np.asarray(np.matmul(x.astype(wide, copy=False), y.astype(wide, copy=False))).astype(x.dtype, copy=False)


def _matmul_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x_gradient = g @ swapaxes(y, -1, -2)
    if y.ndim < x.ndim:
        x, g = (reshaped(t, [dims.product(t.shape[:-1]), t.shape[-1]]) for t in (x, g))
    return x_gradient, swapaxes(x, -1, -2) @ g


def _matmul_axes(x: TensorType, y: TensorType) -> AxisMap:
    batch = tuple(range(x.ndim - 2))
    return AxisMap(((*batch, "m", "k"), (*batch[: y.ndim - 2], "k", "n")), (*batch, "m", "n"), "add")


define(
    "matmul",
    _matmul_type,
    _matmul,
    vjp=_matmul_vjp,
    axes=_matmul_axes,
    samples=normal_samples(
        ([(7, 3), (3, 5)], {}), ([(2, 3, 4), (2, 4, 2)], {}), ([(2, 3, 4), (4, 2)], {}), ([(2, 0), (0, 3)], {})
    ),
)


def _padded_sizes(x: Any, padding: Any) -> list[Any]:
    return [low + size + high for size, (low, high) in zip(x.shape[2:], padding, strict=True)]


def _conv_type(x: TensorType, w: TensorType, *, strides: Any, padding: Any, dilations: Any, groups: int) -> TensorType:
    expect_dtype("conv", dtypes.NUMBERS, x, w)
    expect(x.ndim == w.ndim > 2, "conv", "x and the weight must have one rank, of 3 or more", x, w)
    expect_steps("conv", x.ndim - 2, strides=strides, dilations=dilations)
    expect_steps("conv", 1, groups=(groups,))
    expect(len(padding) == x.ndim - 2, "conv", f"padding must have {x.ndim - 2} pairs", padding)
    for pair in padding:
        expect_dims("conv", 2, padding=pair)
    fits = x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0
    expect(fits, "conv", f"the channels of x and the filters must divide into {groups} groups", x, w)
    places = map(window_count, _padded_sizes(x, padding), w.shape[2:], strides, dilations)
    return x.with_shape((x.shape[0], w.shape[0], *places))


def _conv(x: Array, w: Array, *, strides: Any, padding: Any, dilations: Any, groups: int) -> Array:
    space = tuple(range(2, x.ndim))
    grown = np.pad(x, [(0, 0), (0, 0), *((max(low, 0), max(high, 0)) for low, high in padding)])
    crop: list[Any] = [
        slice(max(-low, 0), max(-low, 0) + size)
        for (low, _), size in zip(padding, _padded_sizes(x, padding), strict=True)
    ]
    patches = unfold(grown[:, :, *crop], axes=space, window=w.shape[2:], strides=strides, dilations=dilations)
    places, depth = patches.shape[2 : x.ndim], math.prod(w.shape[1:])
    patches = patches.transpose(0, 1, *range(x.ndim, patches.ndim), *space)
    products = _matmul(
        w.reshape(groups, len(w) // groups, depth), patches.reshape(len(x), groups, depth, math.prod(places))
    )
    return products.reshape(len(x), len(w), *places)


def _conv_vjp(g: Tensor, out: Tensor, x: Tensor, w: Tensor, **geometry: Any) -> tuple[Tensor, Tensor]:
    """conv is filters times patches, so both gradients are matrix products."""
    groups, padding, rank = geometry["groups"], geometry["padding"], x.ndim - 2
    patches, filters = conv_patches(x, w.shape[2:], **geometry), conv_filters(w, groups)
    g_matrix = reshaped(g, [x.shape[0], groups, filters.shape[1], patches.shape[3]])

    def batch_into_places(t: Tensor) -> Tensor:
        return reshaped(transposed(t, [1, 2, 0, 3]), [groups, t.shape[2], t.shape[0] * t.shape[3]])

    w_gradient = batch_into_places(g_matrix) @ swapaxes(batch_into_places(patches), -1, -2)
    spread = reshaped(swapaxes(filters, -1, -2) @ g_matrix, [*x.shape[:2], *w.shape[2:], *g.shape[2:]])
    spread = transposed(spread, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
    padded = fold_windows(
        spread, range(2, x.ndim), _padded_sizes(x, padding), geometry["strides"], geometry["dilations"]
    )
    x_gradient = pad_constant(padded, [0, 0, *(-low for low, _ in padding)], [0, 0, *(-high for _, high in padding)])
    return x_gradient, reshaped(w_gradient, w.shape)


def _conv_axes(x: TensorType, w: TensorType, *, groups: int, **_: Any) -> AxisMap:
    space = (None,) * (x.ndim - 2)
    channel, output = ("c", "o") if groups == 1 else (None, None)
    return AxisMap((("n", channel, *space), (output, channel, *space)), ("n", output, *space), "add")


define(
    "conv",
    _conv_type,
    _conv,
    vjp=_conv_vjp,
    axes=_conv_axes,
    requires=lambda x, w, *, padding, dilations, **_: windows_fit(
        "conv", _padded_sizes(x, padding), w.shape[2:], dilations
    ),
    samples=normal_samples(
        (
            [(2, 3, 5, 6), (4, 3, 3, 2)],
            {"strides": (2, 1), "padding": ((1, 1), (0, 2)), "dilations": (1, 2), "groups": 1},
        ),
        ([(2, 4, 7), (6, 2, 3)], {"strides": (1,), "padding": ((1, -1),), "dilations": (1,), "groups": 2}),
        (
            [(1, 3, 4, 4), (3, 1, 3, 3)],
            {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilations": (1, 1), "groups": 3},
        ),
    ),
)
