"""Complex numbers as pairs of tensors, and their arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pir import Tensor
from pir.ops import abs, arctan2, cos, ones_like, sin, stop_gradient, where, zeros_like
from prim_rules.elementwise import copysign, hypot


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

    def turned(self, quarters: int) -> Complex:
        """Times i for 1, and times -i for -1."""
        return Complex(-self.imag, self.real) if quarters > 0 else Complex(self.imag, -self.real)

    def plus(self, number: float) -> Complex:
        """Unlike a complex sum, it keeps an imaginary part of -0.0, which names a side of a branch cut."""
        return Complex(self.real + number, self.imag)

    def reciprocal(self) -> Complex:
        return self**0 / self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __pow__(self, exponent: int) -> Complex:
        if exponent < 0:
            return self.reciprocal() ** -exponent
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


def chosen(condition: Tensor, z: Complex, other: Complex) -> Complex:
    return Complex(where(condition, z.real, other.real), where(condition, z.imag, other.imag))
