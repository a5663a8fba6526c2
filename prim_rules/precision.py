"""The precision in which rules compute."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pir import Tensor, dtypes, trees
from pir.dtypes import DType, DTypeLike
from pir.errors import DTypeError
from pir.ops.operands import promoted

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def or_float32(dtype: DTypeLike | None) -> DType:
    return dtypes.FLOAT32 if dtype is None else dtypes.as_dtype(dtype)


def computed_in(dtype: DType) -> DType:
    """Half precision is computed in float32, and any other dtype in itself."""
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype


def summed_in(dtype: DType) -> DType:
    """Integers and bools add up and multiply in 64 bits, as in `sum`."""
    if dtype in dtypes.FLOATS:
        return dtype
    return dtypes.UINT64 if dtype in dtypes.UNSIGNED else dtypes.INT64


def rounded_once(rule: _Rule) -> _Rule:
    """For a rule that also takes integers: compute half precision in float32, and round once."""

    @functools.wraps(rule)
    def widened(*args: Any, **kwargs: Any) -> Any:
        given = [x.dtype for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor)]
        common = functools.reduce(dtypes.promote, given, dtypes.BOOL)
        results = _call_widened(rule, args, kwargs)
        return _converted(results, dtypes.FLOATS, common) if common in dtypes.HALVES else results

    return cast(_Rule, widened)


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
        return _converted(_call_widened(rule, args, kwargs), dtypes.FLOATS, first.dtype)

    return cast(_Rule, widened)


def real_or_whole(rule: _Rule) -> _Rule:
    """`real_valued`, for a rule that is also exact on integers."""
    real = real_valued(rule)

    @functools.wraps(rule)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_whole = isinstance(args[0], Tensor) and args[0].dtype in dtypes.INTEGERS
        return (rule if is_whole else real)(*args, **kwargs)

    return cast(_Rule, either)


def real_function(rule: _Rule) -> _Rule:
    """Like `real_valued`, for a rule of operands alone: as in NumPy, they first meet in a floating-point dtype."""
    widened = real_valued(rule)
    return cast(_Rule, functools.wraps(rule)(lambda *operands: widened(*promoted(*operands, floating=True))))


def _call_widened(rule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = _converted((args, kwargs), dtypes.HALVES, dtypes.FLOAT32)
    return rule(*args, **kwargs)


def _converted(tree: Any, among: frozenset[DType], dtype: DType) -> Any:
    """`tree`, with its tensors of those dtypes cast to `dtype`."""
    return trees.map_leaves(lambda x: x.astype(dtype) if isinstance(x, Tensor) and x.dtype in among else x, tree)
