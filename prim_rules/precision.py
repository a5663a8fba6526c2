"""The precision in which rules compute."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pir import Tensor, dtypes, trees
from pir.dtypes import DType, DTypeLike
from pir.errors import DTypeError

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def or_float32(dtype: DTypeLike | None) -> DType:
    return dtypes.FLOAT32 if dtype is None else dtypes.as_dtype(dtype)


def computed_in(dtype: DType) -> DType:
    """Half precision is computed in float32, and any other dtype in itself."""
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype


def real_valued(rule: _Rule) -> _Rule:
    """For a rule whose first argument is floating-point: compute half precision in float32, and round once.

    Floating-point results take the dtype of that argument.
    """

    @functools.wraps(rule)
    def widened(*args: Any, **kwargs: Any) -> Any:
        first = args[0]
        if not isinstance(first, Tensor) or first.dtype not in dtypes.FLOATS:
            raise DTypeError(
                f"{rule.__name__.lstrip('_')}: the input must be a floating-point tensor, but is {first!r}"
            )
        args, kwargs = trees.map_leaves(lambda x: _converted(x, dtypes.HALVES, dtypes.FLOAT32), (args, kwargs))
        return trees.map_leaves(lambda y: _converted(y, dtypes.FLOATS, first.dtype), rule(*args, **kwargs))

    return cast(_Rule, widened)


def _converted(item: Any, among: frozenset[DType], dtype: DType) -> Any:
    return item.astype(dtype) if isinstance(item, Tensor) and item.dtype in among else item
