"""Complex numbers as pairs of tensors, and their fast Fourier transform."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.ops import (
    abs,
    arange,
    arctan2,
    cast,
    concatenate,
    constant,
    cos,
    exp,
    gather_axes,
    log,
    minimum,
    ones_like,
    read_dim,
    scan,
    sin,
    stop_gradient,
    sum,
    swapaxes,
    take,
    where,
    zeros,
    zeros_like,
)
from prim_rules.elementwise import copysign, hypot
from prim_rules.shapes import narrow

_RADIX = 32
"""The longest transform that a step takes as a matrix product."""
_TWO_STEP_LENGTHS, _LONGEST_FACTOR = range(96, 4097), 64
_PANEL = 32  # a product takes about this many columns at once, used or not


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def polar(size: Tensor, angle: Tensor) -> Complex:
        return Complex(size * cos(angle), size * sin(angle))

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __abs__(self) -> Tensor:
        return hypot(self.real, self.imag)

    def angle(self) -> Tensor:
        """Its gradient at 0 is 0."""
        is_zero = (self.real == 0) & (self.imag == 0)
        return arctan2(
            where(is_zero, stop_gradient(self.imag), self.imag),
            where(is_zero, copysign(ones_like(self.real), self.real), self.real),
        )

    def exp(self) -> Complex:
        y = Complex.polar(exp(self.real), self.imag)
        return Complex(y.real, where((self.imag == 0) & (y.imag != 0), self.imag, y.imag))

    def log(self) -> Complex:
        return Complex(log(self.__abs__()), self.angle())

    def __pow__(self, exponent: int) -> Complex:
        """For an exponent from 0 up."""
        if exponent < 2:
            return self if exponent else Complex(ones_like(self.real), zeros_like(self.real))
        even = (self * self) ** (exponent // 2)
        return even * self if exponent % 2 else even

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return self.product(other, lambda x, y: x * y)

    def __matmul__(self, other: Complex) -> Complex:
        return self.product(other, lambda x, y: x @ y)

    def product(self, other: Complex, times: Callable[[Tensor, Tensor], Tensor]) -> Complex:
        """For any `times` that is linear in both operands."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's way, which squares nothing."""
        is_flat = abs(other.real) >= abs(other.imag)
        large, small = where(is_flat, other.real, other.imag), where(is_flat, other.imag, other.real)
        first, second = where(is_flat, self.real, self.imag), where(is_flat, self.imag, self.real)
        ratio = small / where(large == 0, 1, large)
        size = large + small * ratio
        imag = (second - first * ratio) / size
        return Complex((first + second * ratio) / size, where(is_flat, imag, -imag))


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


def two_factors(n: Dim) -> tuple[int, int] | None:
    """The rows and columns with which `in_two_products` is quickest, if it suits this length."""

    def cost(shape: tuple[int, int]) -> int:
        rows, columns = shape
        return rows * (rows * math.ceil(columns / _PANEL) + 2 * columns * math.ceil(2 * columns / _PANEL))

    if not isinstance(n, int) or n not in _TWO_STEP_LENGTHS:
        return None
    shapes = [(n // columns, columns) for columns in range(4, _LONGEST_FACTOR + 1) if n % columns == 0]
    return min((shape for shape in shapes if 4 <= shape[0] <= _LONGEST_FACTOR), key=cost, default=None)


def in_two_products(x: Tensor, rows: int, columns: int, count: int, inverse: bool) -> Tensor:
    """The first `count` frequencies of x[..., rows * columns, 1 or 2], as [..., count, 2].

    Seen as a matrix, the signal has its columns transformed. Each row of that then gives the frequencies with one
    remainder, by a matrix of its own. A real signal needs half the rows, since the others are their conjugates.
    """
    (*batch, n, parts), period = x.shape, rows * columns
    signals, kept = dims.product(batch), rows if parts == 2 else rows // 2 + 1

    def roots(turns: Any) -> Any:
        return np.exp((2j if inverse else -2j) * np.pi * (turns % period) / period)

    def table(array: Any, shape: list[int]) -> Tensor:
        return constant(array.reshape(shape).astype(x.dtype))

    down = roots(np.outer(np.arange(kept), np.arange(rows)) * columns)
    down = np.stack([down, 1j * down][: int(parts)], 1)
    frequencies = np.arange(count)
    is_conjugate = frequencies % rows >= kept
    owners = np.where(is_conjugate, -frequencies, frequencies) % rows
    slots = np.cumsum(owners[:, None] == np.arange(kept), 0)[frequencies, owners] - 1
    turned = roots(np.outer(frequencies, np.arange(columns))) / (period if inverse else 1)
    across = np.zeros((kept, 2, columns, slots.max() + 1), complex)
    across[owners, :, :, slots] = np.stack([turned, np.where(is_conjugate, -1j, 1j)[:, None] * turned], 1)

    matrices = swapaxes(x.reshape([signals, n, parts]), 1, 2).reshape([signals, parts * rows, columns])
    y = table(np.stack([down.real, down.imag], 1), [2 * kept, -1]) @ matrices
    y = swapaxes(y.reshape([signals, kept, 2 * columns]), 0, 1) @ table(across.view(float), [kept, 2 * columns, -1])
    places = [constant(np.repeat(owners, 2)), constant(np.add.outer(2 * slots, [0, 1]).reshape(-1))]
    return gather_axes(swapaxes(y, 0, 1), places, [1, 2], wrap=False).reshape([*batch, count, 2])


def fft(x: Complex) -> Complex:
    """Along the last axis, in n log n steps for any length n, even a symbolic one."""
    (*batch, n), dtype = x.real.shape, x.real.dtype
    if not isinstance(n, int):
        powers = constant([2**k for k in range(62)])
        stages = sum(powers < 2 * n - 1)
        return _bluestein(
            x, read_dim(take(powers, stages)), lambda y: _stockham(y, take(powers, arange(read_dim(stages))))
        )
    if n <= _RADIX:
        return x @ roots_of_unity(arange(n)[:, None] * arange(n), n, dtype)
    radix = max(factor for factor in range(1, _RADIX + 1) if n % factor == 0)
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
