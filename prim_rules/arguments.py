"""Checks of the arguments that many rules share."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from pir import Tensor, dims, dtypes
from pir.dims import Dim, SymDim
from pir.errors import ArgumentError, DTypeError, ShapeError
from pir.ops import require
from pir.tensor import emit


class ChoiceError(ArgumentError):
    """It carries the values that would have done, from which raising learns them."""

    choices: Collection[Any] = ()


def one_of(value: Any, choices: Collection[Any], what: str) -> None:
    if isinstance(value, Tensor | list) or value not in choices:
        error = ChoiceError(f"{what} must be one of {', '.join(map(repr, choices))}, but is {value!r}")
        error.choices = choices
        raise error


def number(value: Any, what: str, *, at_least: float | None = None, above: float | None = None) -> float:
    """`value` as a Python float, which never widens a dtype."""
    if not isinstance(value, Real):
        raise ArgumentError(f"{what} must be a number, but is {value!r}")
    result = float(value)
    if at_least is not None and not result >= at_least:
        raise ArgumentError(f"{what} must be at least {at_least}, but is {value!r}")
    if above is not None and not result > above:
        raise ArgumentError(f"{what} must be more than {above}, but is {value!r}")
    return result


def share(value: Any, what: str) -> float:
    """`value` as a Python float from 0 to 1."""
    if not 0 <= number(value, what) <= 1:
        raise ArgumentError(f"{what} must be a number from 0 to 1, but is {value!r}")
    return float(value)


def in_range(x: Tensor, low: Dim, high: Dim | None, what: str, *, allows_nan: bool = False) -> Tensor:
    """`x`, whose elements must be from `low` to `high` in every run that uses the result."""
    return emit("assert_range", x, low=low, high=high, allows_nan=allows_nan, what=what)


def whole(value: Any, what: str, *, at_least: int | None = None) -> Dim:
    """`value` as an int or a symbolic size."""
    if isinstance(value, bool) or not isinstance(value, Integral | SymDim):
        raise ArgumentError(f"{what} must be an int, but is {value!r}")
    result = dims.as_dim(value)
    if at_least is not None:
        require(result, ">=", at_least, f"{what} must be at least {at_least}")
    return result


def static_int(value: Any, what: str, *, at_least: int | None = None) -> int:
    """Like `whole`, for an argument that cannot be symbolic."""
    if isinstance(value, SymDim):
        raise ArgumentError(f"{what} must be a fixed int, but is the symbolic size {value}")
    return int(whole(value, what, at_least=at_least))


def whole_or_tensor(value: Any, what: str) -> Dim | Tensor:
    """Like `whole`, for an argument that may also come from data."""
    if not isinstance(value, Tensor):
        return whole(value, what)
    has_dtype(value, dtypes.INTEGERS, what)
    return value


def index_dtype(dtype: dtypes.DTypeLike, what: str) -> dtypes.DType:
    """The dtype for a result that holds positions or counts, which a narrow one would wrap."""
    found = dtypes.as_dtype(dtype)
    if found not in dtypes.INTEGERS or found.itemsize < 4:
        raise DTypeError(f"{what} must be an integer of 32 or 64 bits, but is {found}")
    return found


def tensor_list(tensors: Any, what: str) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ArgumentError(f"{what} must be a list of one or more tensors, but is {tensors!r}")
    return list(tensors)


def has_rank(x: Tensor, ranks: Collection[int], what: str) -> None:
    if x.ndim not in ranks:
        raise ShapeError(f"{what} must have rank {' or '.join(map(str, ranks))}, but is {x.type}")


def has_matrices(x: Tensor, what: str) -> None:
    if x.ndim < 2:
        raise ShapeError(f"{what} must have at least two axes, but is {x.type}")


def has_dtype(x: Tensor, allowed: frozenset[dtypes.DType], what: str) -> None:
    if x.dtype not in allowed:
        raise DTypeError(f"{what} must be {dtypes.describe(allowed)}, but is {x.type}")


def _is_size(value: Any, least: int, symbolic: bool) -> bool:
    if isinstance(value, SymDim):
        return symbolic
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


def per_axis(value: Any, rank: int, what: str, least: int = 1, symbolic: bool = False) -> tuple[Any, ...]:
    """`rank` ints from `least` up, given as one for all axes or one for each."""
    items = list(value) if isinstance(value, tuple | list) else [value]
    if len(items) not in (1, rank) or not all(_is_size(item, least, symbolic) for item in items):
        several = f", or {rank} of them" if rank > 1 else ""
        raise ArgumentError(f"{what} must be an int from {least} up{several}, but is {value!r}")
    return tuple(map(dims.as_dim, items * (rank // len(items))))


def divided(size: Dim, parts: Dim, what: str) -> Dim:
    """size / parts, which must be whole."""
    require(size % parts, "==", 0, f"{what} ({size}) must be a multiple of {parts}, so the remainder must be 0")
    return size // parts
