"""Fourier transforms and windows. A signal's last axis holds a real part, and maybe an imaginary one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DType, DTypeLike
from pir.errors import ArgumentError, ShapeError
from pir.ops import arange, cast, cos, full, moveaxis, require, sin, swapaxes, where, windows, with_shape
from pir.types import as_axis
from prim_rules.arguments import has_dtype, has_rank, static_int, whole
from prim_rules.precision import rounded_once
from prim_rules.shapes import narrow, stack

__all__: list[str] = []


def _waves(rows: Dim, columns: Dim, period: Dim, dtype: DType) -> tuple[Tensor, Tensor]:
    """The cosines and sines of 2 pi row * column / period. Whole turns are removed first, exactly."""
    turns = arange(rows)[:, None] * arange(columns) % period
    angles = cast(turns, dtype if turns.type.symbols else dtypes.FLOAT64) * (2 * math.pi) / period
    return cast(cos(angles), dtype), cast(sin(angles), dtype)


@register_composite("dft")
def dft(x: Tensor, length: Dim | None = None, axis: int = -2, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The discrete Fourier transform along `axis`, cut or padded to `length`, as a matrix product in float64.

    With `onesided` the spectrum is the first half of a real signal's: the result, or with `inverse` the input.
    """
    return dft_in(dtypes.FLOAT64, x, length, axis, inverse, onesided)


def dft_in(dtype: DType, x: Tensor, length: Dim | None, axis: int, inverse: bool, onesided: bool) -> Tensor:
    """`dft`, with the product in `dtype`."""
    has_dtype(x, dtypes.FLOATS, "dft: x")
    axis = as_axis(axis, x.ndim)
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise ShapeError(f"dft: the last axis must have size 1 or 2 and not be the transform's, but x is {x.type}")
    if onesided and not inverse and x.shape[-1] == 2:
        raise ArgumentError("dft: a one-sided transform needs a real signal")
    size, to_real = x.shape[axis], onesided and inverse
    period = whole((2 * (size - 1) if to_real else size) if length is None else length, "dft: length", at_least=1)
    half = period // 2 + 1
    used = dims.dim_min(size, half if to_real else period)
    signal = cast(moveaxis(narrow(x, axis, 0, used), axis, -2), dtype)
    cosines, sines = _waves(used, half if onesided and not inverse else period, period, dtype)
    cosines, sines = (cosines / period, sines / period) if inverse else (cosines, -sines)
    if to_real:  # a frequency that has a mirror image counts for both
        signal = where(2 * arange(used)[:, None] % period == 0, signal, 2 * signal)
    real, imaginary = signal[..., 0] @ cosines, signal[..., 0] @ sines
    if x.shape[-1] == 2:
        real, imaginary = real - signal[..., 1] @ sines, imaginary + signal[..., 1] @ cosines
    return cast(moveaxis(stack([real] if to_real else [real, imaginary], -1), -2, axis), x.dtype)


@register_composite("stft")
@rounded_once
def stft(x: Tensor, frame_step: int, frame_length: Dim, window: Tensor | None = None, onesided: bool = True) -> Tensor:
    """The `dft` of each frame of x[batch, time, 1 or 2], as [batch, frames, frequencies, 2]."""
    has_rank(x, [3], "stft: x")
    step, length = static_int(frame_step, "stft: frame_step", at_least=1), whole(frame_length, "stft: frame_length")
    require(x.shape[1], ">=", length, "stft: the signal must hold a whole frame")
    frames = swapaxes(windows(x, [1], [length], [step], [1]), -1, -2)
    if window is not None:
        frames = frames * with_shape(window, [length], "stft: window")[:, None]
    return dft(frames, onesided=onesided)


@register_composite("cosine_window")
def cosine_window(
    size: Dim, coefficients: Sequence[float], periodic: bool = True, dtype: DTypeLike = "float32"
) -> Tensor:
    """a0 - a1 cos(t) + a2 cos(2t) - ..., for t from 0 to 2 pi; a `periodic` window leaves the end out."""
    size = whole(size, "cosine_window: size", at_least=0)
    angles = cast(arange(size), dtypes.FLOAT64) * (2 * math.pi) / (size if periodic else size - 1)
    window = full([size], coefficients[0], dtypes.FLOAT64)
    for order, coefficient in enumerate(coefficients[1:], 1):
        window = window + (-1) ** order * coefficient * cos(order * angles)
    return cast(window, dtype)
