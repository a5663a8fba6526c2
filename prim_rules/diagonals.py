"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, register_composite
from pir.dims import Dim, Shape
from pir.ops import arange, cast, expand_dims, gather_axes, iota, moveaxis, pad_constant, sum, where
from pir.types import as_axes
from prim_rules.arguments import has_matrices, has_rank, static_int, whole, whole_or_tensor

__all__ = ["diag", "diag_embed", "diagonal", "trace", "tril", "triu"]


def _diagonal_numbers(shape: Shape) -> Tensor:
    """For each place of the last two axes, which diagonal it lies on: 0 is the main one, 1 the one above."""
    return iota(shape[-2:], 1) - iota(shape[-2:], 0)


@register_composite("tril")
def tril(x: Tensor, diagonal: Any = 0) -> Tensor:
    """Zero what lies above a diagonal of the last two axes."""
    has_matrices(x, "tril: x")
    return where(_diagonal_numbers(x.shape) <= _offset(diagonal, "tril: diagonal"), x, cast(0, x.dtype))


@register_composite("triu")
def triu(x: Tensor, diagonal: Any = 0) -> Tensor:
    """Zero what lies below a diagonal of the last two axes."""
    has_matrices(x, "triu: x")
    return where(_diagonal_numbers(x.shape) >= _offset(diagonal, "triu: diagonal"), x, cast(0, x.dtype))


def _offset(diagonal: Any, what: str) -> Tensor | Dim:
    offset = whole_or_tensor(diagonal, what)
    return offset.reshape(()) if isinstance(offset, Tensor) else offset


@register_composite("diagonal")
def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of the planes of two axes, as a last axis in their stead."""
    has_matrices(x, "diagonal: x")
    x = moveaxis(x, as_axes([axis1, axis2], x.ndim), [-2, -1])
    shift = whole(offset, "diagonal: offset")
    row, column = dims.dim_max(-shift, 0), dims.dim_max(shift, 0)
    along = arange(dims.dim_max(dims.dim_min(x.shape[-2] - row, x.shape[-1] - column), 0))
    return gather_axes(x, [along + row, along + column], [x.ndim - 2, x.ndim - 1], wrap=False)


@register_composite("trace")
def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a diagonal."""
    return sum(diagonal(x, offset, axis1, axis2), -1)


def _on_diagonal(x: Tensor, offset: int, elsewhere: Any) -> Tensor:
    padded = pad_constant(x, [0] * x.ndim, [0] * (x.ndim - 1) + [abs(offset)])
    side = padded.shape[-1]
    spread = expand_dims(padded, -1 if offset >= 0 else -2)
    return where(_diagonal_numbers((side, side)) == offset, spread, cast(elsewhere, x.dtype))


@register_composite("diag")
def diag(x: Tensor, offset: int = 0, padding_value: float = 0) -> Tensor:
    """Of a matrix, a diagonal. Of a vector, the matrix that has it on a diagonal and `padding_value` elsewhere."""
    has_rank(x, (1, 2), "diag: x")
    return diagonal(x, offset) if x.ndim == 2 else _on_diagonal(x, static_int(offset, "diag: offset"), padding_value)


@register_composite("diag_embed")
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Put the last axis on a diagonal of the planes of `dim1` and `dim2`, with zeros elsewhere."""
    vectors = input.reshape(input.shape or (1,))
    return moveaxis(_on_diagonal(vectors, static_int(offset, "diag_embed: offset"), 0), [-2, -1], [dim1, dim2]).copy()
