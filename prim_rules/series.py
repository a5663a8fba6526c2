"""Series and quadratures, from which the special functions are made. They compute in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar, cast

import numpy as np

from pir import Tensor, dtypes, trees
from pir.dtypes import Array
from pir.ops import constant, scan, sum, zeros_like
from pir.ops.operands import promoted

_Rule = TypeVar("_Rule", bound=Callable[..., Tensor])

EULER = float(np.euler_gamma)
_NODES = 32
LAST_NODE = 45
"""Beyond it, exp(-u) is too small to count."""


def in_float64(rule: _Rule) -> _Rule:
    """The tensors meet in a floating-point dtype, as in NumPy. The rule computes in float64, and rounds once."""

    @functools.wraps(rule)
    def widened(*args: Any, **kwargs: Any) -> Tensor:
        count = list(rule.__annotations__.values())[:-1].count("Tensor")
        operands = promoted(*args[:count], floating=True)
        wide = trees.map_leaves(lambda x: x.astype(dtypes.FLOAT64), list(operands))
        return rule(*wide, *args[count:], **kwargs).astype(operands[0].dtype)

    return cast(_Rule, widened)


def table(numbers: Any) -> Tensor:
    return constant(np.array(numbers, np.float64))


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Like `power_series`, but written out, so that a short one fuses with the ops around it."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def power_series(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """c0 + c1 x + c2 x**2 + ..., by Horner's rule."""
    total: Tensor = scan(lambda total, c: (total * x + c, None), zeros_like(x), table(coefficients), reverse=True)[0]
    return total


@functools.cache
def even_bernoulli_numbers() -> list[float]:
    """B2, B4, ... B18."""
    numbers = [Fraction(1)]
    for m in range(1, 19):
        numbers.append(-Fraction(np.sum([math.comb(m + 1, k) * b for k, b in enumerate(numbers)])) / (m + 1))
    return [float(b) for b in numbers[2::2]]


@functools.cache
def _laguerre_rule(power: float) -> tuple[Array, Array]:
    """Nodes and weights, from the eigenvectors of the Jacobi matrix."""
    k = np.arange(_NODES)
    nodes, vectors = np.linalg.eigh(np.diag(2.0 * k + power + 1) + np.diag(np.sqrt(k[1:] * (k[1:] + power)), -1))
    return nodes[nodes < LAST_NODE], vectors[0, nodes < LAST_NODE] ** 2


def gamma_quadrature(power: float) -> tuple[Tensor, Tensor]:
    """The nodes and weights of `gamma_mean`."""
    nodes, weights = _laguerre_rule(power)
    return table(nodes), table(weights)


def gamma_mean(function: Callable[[Tensor], Tensor], power: float) -> Tensor:
    """The mean of function(u) for a density in proportion to u**power exp(-u). The values of u are on the last axis."""
    nodes, weights = gamma_quadrature(power)
    return sum(function(nodes) * weights, -1)


def unit_integral(function: Callable[[Tensor], Tensor]) -> Tensor:
    """The integral of function(u) from 0 to 1, by Gauss and Legendre. The values of u are on the last axis."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return sum(function(table((nodes + 1) / 2)) * table(weights / 2), -1)
