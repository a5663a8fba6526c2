"""The fast Fourier transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops import (
    arange,
    broadcast_to,
    cast,
    concatenate,
    constant,
    cos,
    gather_axes,
    minimum,
    moveaxis,
    read_dim,
    scan,
    sin,
    sum,
    swapaxes,
    take,
    where,
    zeros,
)
from prim_rules.complex_numbers import Complex
from prim_rules.shapes import narrow, stack

_STEPPED_LENGTHS, _LONGEST_RADIX = range(33, 4097), 64
_WIDEST_SPLIT = 256  # of a longer transform
_STEP_COST = 6  # of reading and writing a number, in multiplications


def roots_of_unity(turns: Tensor, period: Dim, dtype: DType) -> Complex:
    """exp(-2 pi i turns / period). Whole turns are removed first, exactly."""
    angles = cast(turns % period, dtype if turns.type.symbols else dtypes.FLOAT64) * (-2 * math.pi) / period
    return Complex(cast(cos(angles), dtype), cast(sin(angles), dtype))


def padded(x: Tensor, length: Dim) -> Tensor:
    """With zeros at the end of the last axis."""
    missing = length - x.shape[-1]
    return (
        x
        if missing == 0
        else concatenate([x, zeros([*x.shape[:-1], missing], x.dtype)], -1).reshape([*x.shape[:-1], length])
    )


def radices_for(n: Dim, is_real: bool) -> tuple[int, ...]:
    """The factors with which `in_steps` is quickest. There are none if it does not suit this length."""

    def cost(radices: tuple[int, ...]) -> float:
        first, *others = radices
        share = 2 * (first // 2 + 1) / first if is_real else 2
        return share * (first * (2 - is_real) + math.fsum(2 * radix + _STEP_COST for radix in others))

    if not isinstance(n, int) or n not in _STEPPED_LENGTHS:
        return ()
    ways = [(first, *rest) for first in _divisors(n) for rest in _factorisations(n // first, _LONGEST_RADIX)]
    return min(ways, key=cost, default=())


def _divisors(n: int) -> list[int]:
    return [factor for factor in range(2, _LONGEST_RADIX + 1) if n % factor == 0]


def _factorisations(n: int, most: int) -> list[tuple[int, ...]]:
    """Each once, in falling order."""
    ways = [(first, *rest) for first in _divisors(n) if first <= most for rest in _factorisations(n // first, first)]
    return [()] if n == 1 else ways


def _steps(radices: Sequence[int], parts: int, sign: int) -> tuple[list[Any], Any]:
    """Each step's matrices[frequencies so far, radix * parts, 2 * new ones], and the frequencies that they end in.

    The signal is dealt out to short ones, and a step joins the spectra of each `radix` of those. Of a real signal the
    first step keeps half the frequencies: what the others would give are conjugates.
    """
    steps, frequencies, period = [], np.zeros(1, int), 1
    for radix in radices:
        new = frequencies[:, None] + period * np.arange(radix if parts == 2 else radix // 2 + 1)
        period *= radix
        turns = np.arange(radix)[:, None, None] * new[:, None, None, :] % period
        roots = np.exp(sign * 2j * np.pi * turns / period) * np.array([[1], [1j]])[:parts]
        steps.append(roots.view(float).reshape(len(frequencies), radix * parts, -1))
        frequencies, parts = new.ravel(), 2
    return steps, frequencies


def in_steps(x: Tensor, radices: Sequence[int], count: int, inverse: bool, window: Tensor | None = None) -> Tensor:
    """The first `count` frequencies of x[..., n, 1 or 2] times `window`, as [..., count, 2]."""
    (*batch, _, parts), (first, *others), n = x.shape, radices, math.prod(radices)
    steps, frequencies = _steps(radices, int(parts), 1 if inverse else -1)
    signals, rest = dims.product(batch), n // first
    matrix = constant((steps[0][0] / (n if inverse else 1)).astype(x.dtype))
    if window is not None:
        weights = broadcast_to(window.reshape([first, rest, 1]), [first, rest, parts])
        matrix = swapaxes(weights, 0, 1).reshape([rest, first * parts, 1]) * matrix
    y = moveaxis(x.reshape([signals, first, rest, parts]), 2, 0).reshape([rest, signals, first * parts]) @ matrix
    y = swapaxes(y.reshape([rest, signals, matrix.shape[-1] // 2, 2]), 0, 2)
    for radix, matrices in zip(others, steps[1:], strict=True):
        held, rest = len(matrices), rest // radix
        y = swapaxes(y.reshape([held, signals, radix, rest, 2]), 2, 3).reshape([held, signals * rest, 2 * radix])
        y = moveaxis((y @ constant(matrices.astype(x.dtype))).reshape([held, signals, rest, radix, 2]), 3, 1)
    places, wanted = np.full(n, -1), np.arange(count)
    places[frequencies] = np.arange(len(frequencies))
    is_conjugate = places[wanted] < 0
    y = swapaxes(y.reshape([len(frequencies), signals, 2]), 0, 1)
    y = gather_axes(y, [constant(places[np.where(is_conjugate, -wanted, wanted)])], [1], wrap=False)
    if parts == 1:
        y = y * constant(np.where(is_conjugate[:, None], [1, -1], 1).astype(x.dtype))
    return y.reshape([*batch, count, 2])


def real_in_steps(x: Tensor, radices: Sequence[int]) -> Tensor:
    """The signal[..., n, 1] whose spectrum starts with x[..., n // 2 + 1, 2]: a real one's steps, transposed."""
    (*batch, half, _), n, (steps, frequencies) = x.shape, math.prod(radices), _steps(radices, 1, -1)
    signals, rest, mirrored = dims.product(batch), 1, -frequencies % n
    # A frequency counts for its mirror image too, unless that is there itself.
    weights = np.where(np.isin(mirrored, frequencies), 1, 2)[:, None] / n
    weights = weights * np.where((mirrored < frequencies)[:, None], [1, -1], 1)
    steps[-1] = steps[-1] * weights.reshape(len(steps[-1]), 1, -1)
    y = gather_axes(x.reshape([signals, half, 2]), [constant(np.minimum(frequencies, mirrored))], [1], wrap=False)
    y = swapaxes(y, 0, 1)
    for radix, matrices in zip(radices[::-1], steps[::-1], strict=True):
        held, depth, columns = matrices.shape
        y = moveaxis(y.reshape([held, columns // 2, signals, rest, 2]), 1, 3).reshape([held, signals * rest, columns])
        y = y @ constant(matrices.swapaxes(1, 2).astype(x.dtype))
        y, rest = swapaxes(y.reshape([held, signals, rest, radix, depth // radix]), 2, 3), rest * radix
    return y.reshape([*batch, n, 1])


def fft(x: Complex) -> Complex:
    """Along the last axis, in n log n steps for any length n, even a symbolic one."""
    (*batch, n), dtype = x.real.shape, x.real.dtype
    if not isinstance(n, int):
        powers = constant([2**k for k in range(62)])
        stages = sum(powers < 2 * n - 1)
        return _bluestein(
            x, read_dim(take(powers, stages)), lambda y: _stockham(y, take(powers, arange(read_dim(stages))))
        )
    if n < _STEPPED_LENGTHS.start:
        return x @ roots_of_unity(arange(n)[:, None] * arange(n), n, dtype)
    if radices := radices_for(n, is_real=False):
        y = in_steps(stack([x.real, x.imag], -1), radices, n, inverse=False)
        return Complex(y[..., 0], y[..., 1])
    radix = max(factor for factor in range(1, _WIDEST_SPLIT + 1) if n % factor == 0 and _factorisations(factor, factor))
    if radix == 1:
        return _bluestein(x, 1 << (2 * n - 2).bit_length(), fft)
    # Cooley and Tukey: transform the columns of a matrix, turn each element, and transform the rows.
    rest = n // radix
    columns = fft(x.map(lambda part: swapaxes(part.reshape([*batch, radix, rest]), -1, -2)))
    turned = columns * roots_of_unity(arange(rest)[:, None] * arange(radix), n, dtype)
    rows = fft(turned.map(lambda part: swapaxes(part, -1, -2)))
    return rows.map(lambda part: swapaxes(part, -1, -2).reshape([*batch, n]))


def _bluestein(x: Complex, size: Dim, transform: Callable[[Complex], Complex]) -> Complex:
    """The transform as a convolution with a chirp. `transform` takes the length `size`, which is 2 n - 1 or more."""
    n, dtype = x.real.shape[-1], x.real.dtype
    chirp = roots_of_unity(arange(n) * arange(n), 2 * n, dtype)
    distance = minimum(arange(size), size - arange(size))
    kernel = transform(
        roots_of_unity(distance * distance, 2 * n, dtype).conj().map(lambda part: where(distance < n, part, 0))
    )
    spectrum = transform((x * chirp).map(lambda part: padded(part, size))) * kernel
    return transform(spectrum.conj()).conj().map(lambda part: narrow(part, part.ndim - 1, 0, n) / size) * chirp


def _stockham(x: Complex, strides: Tensor) -> Complex:
    """For a length that is a power of 2, known only in the run. `strides` are the powers below it."""
    size = x.real.shape[-1]
    place = arange(size)
    roots = roots_of_unity(place, size, x.real.dtype)

    def stage(parts: tuple[Tensor, Tensor], stride: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        is_odd, start = place // stride % 2 == 1, place // (2 * stride) * stride
        source = start + place % stride

        def butterfly(part: Tensor) -> Tensor:
            first, second = take(part, source, -1), take(part, source + size // 2, -1)
            return where(is_odd, first - second, first + second)

        y = Complex(*parts).map(butterfly) * roots.map(lambda part: take(part, where(is_odd, start, 0)))
        return (y.real, y.imag), None

    return Complex(*scan(stage, (x.real, x.imag), strides)[0])
