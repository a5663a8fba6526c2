"""Fourier transforms and windows. A signal's last axis holds a real part, and maybe an imaginary one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pir import Tensor, dims, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DType, DTypeLike
from pir.errors import ArgumentError, ShapeError
from pir.ops import (
    arange,
    cast,
    cos,
    expm1,
    floor,
    full,
    log1p,
    moveaxis,
    pad_constant,
    require,
    stop_gradient,
    swapaxes,
    where,
    windows,
    with_shape,
    zeros_like,
)
from pir.ops.operands import promoted
from pir.types import as_axis
from prim_rules.arguments import has_dtype, has_rank, static_int, whole
from prim_rules.complex_numbers import Complex
from prim_rules.fourier import fft, in_steps, padded, radices_for, real_in_steps, roots_of_unity
from prim_rules.precision import rounded_once
from prim_rules.shapes import narrow, stack

__all__: list[str] = []

_LONGEST_PRODUCT = 512
"""Up to this length one matrix product is faster than `fft`."""
_SHORTEST_USUAL_FRAME = 96
_MEL_KNEE_HERTZ = 700


@register_composite("dft")
def dft(x: Tensor, length: Dim | None = None, axis: int = -2, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The discrete Fourier transform along `axis`, cut or padded to `length`, in float64 and n log n steps.

    With `onesided` the spectrum is the first half of a real signal's: the result, or with `inverse` the input.
    """
    return dft_in(dtypes.FLOAT64, x, length, axis, inverse, onesided)


def _check_signal(x: Tensor, axis: int, must_be_real: bool) -> None:
    has_dtype(x, dtypes.FLOATS, "dft: x")
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise ShapeError(f"dft: the last axis must have size 1 or 2 and not be the transform's, but x is {x.type}")
    if must_be_real and x.shape[-1] == 2:
        raise ArgumentError("dft: a one-sided transform needs a real signal")


def dft_in(dtype: DType, x: Tensor, length: Dim | None, axis: int, inverse: bool, onesided: bool) -> Tensor:
    """`dft`, computed in `dtype`."""
    axis = as_axis(axis, x.ndim)
    _check_signal(x, axis, onesided and not inverse)
    size, to_real = x.shape[axis], onesided and inverse
    period = whole((2 * (size - 1) if to_real else size) if length is None else length, "dft: length", at_least=1)
    half = period // 2 + 1
    used = dims.dim_min(size, half if to_real else period)
    signal = cast(moveaxis(narrow(x, axis, 0, used), axis, -2), dtype)
    count = half if onesided and not inverse else period
    if radices := radices_for(period, is_real=to_real or x.shape[-1] == 1):
        missing = [half - used, 2 - x.shape[-1]] if to_real else [period - used, 0]
        signal = pad_constant(signal, [0] * x.ndim, [*[0] * (x.ndim - 2), *missing])
        result = real_in_steps(signal, radices) if to_real else in_steps(signal, radices, int(count), inverse)
        return cast(moveaxis(result, -2, axis), x.dtype)
    if to_real:  # a frequency that has a mirror image counts for both
        signal = where(2 * arange(used)[:, None] % period == 0, signal, 2 * signal)
    real, imag = signal[..., 0], signal[..., 1] if x.shape[-1] == 2 else None
    if isinstance(period, int) and period <= _LONGEST_PRODUCT:
        roots = roots_of_unity(arange(used)[:, None] * arange(count), period, dtype)
        roots = roots.conj().map(lambda part: part / period) if inverse else roots
        y = roots.map(lambda part: real @ part) if imag is None else Complex(real, imag) @ roots
    else:
        y = Complex(real, zeros_like(real) if imag is None else imag).map(lambda part: padded(part, period))
        y = fft(y.conj()).conj().map(lambda part: part / period) if inverse else fft(y)
        y = y.map(lambda part: narrow(part, part.ndim - 1, 0, count))
    return cast(moveaxis(stack([y.real] if to_real else [y.real, y.imag], -1), -2, axis), x.dtype)


@register_composite("stft")
@rounded_once
def stft(x: Tensor, frame_step: int, frame_length: Dim, window: Tensor | None = None, onesided: bool = True) -> Tensor:
    """The `dft` of each frame of x[batch, time, 1 or 2], as [batch, frames, frequencies, 2].

    Frames of the usual lengths, which a few small products transform, are not widened to float64.
    """
    has_rank(x, [3], "stft: x")
    step, length = static_int(frame_step, "stft: frame_step", at_least=1), whole(frame_length, "stft: frame_length")
    require(x.shape[1], ">=", length, "stft: the signal must hold a whole frame")
    frames = swapaxes(windows(x, [1], [length], [step], [1]), -1, -2)
    if window is not None:
        frames, window = promoted(frames, with_shape(window, [length], "stft: window"))
    if (radices := radices_for(length, is_real=x.shape[-1] == 1)) and int(length) >= _SHORTEST_USUAL_FRAME:
        _check_signal(frames, 2, onesided)
        return in_steps(frames, radices, int(length // 2 + 1 if onesided else length), False, window)
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)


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


@register_composite("mel_filters")
def mel_filters(
    rate: Tensor, lowest: Tensor, highest: Tensor, bands: Dim, length: Dim, dtype: DTypeLike = "float32"
) -> Tensor:
    """[length // 2 + 1, bands]: for each band, a triangle over the bins of a `dft` of `length` samples.

    The corners are evenly spaced in mel, from `lowest` hertz to a step short of `highest`, and rounded down to bins.
    """
    bands, length = whole(bands, "mel_filters: bands", at_least=0), whole(length, "mel_filters: length", at_least=0)
    rate, lowest, highest = (cast(x, dtypes.FLOAT64).reshape(()) for x in (rate, lowest, highest))
    low, high = log1p(lowest / _MEL_KNEE_HERTZ), log1p(highest / _MEL_KNEE_HERTZ)
    hertz = _MEL_KNEE_HERTZ * expm1(low + arange(bands + 2, dtype=dtypes.FLOAT64) * (high - low) / (bands + 2))
    corners = stop_gradient(floor((length + 1) * hertz / rate))
    left, peak, right = (narrow(corners, 0, start, bands) for start in range(3))
    bins = arange(length // 2 + 1, dtype=dtypes.FLOAT64)[:, None]
    slopes = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(where((bins == peak) & (left <= peak), 1, where((left < bins) & (bins < right), slopes, 0)), dtype)
