"""What eager PyTorch checks of an op's operands, and its decomposition of that op does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pirkit.formats.torch_import.table import aten_op


def _quantiles_in_range(x: Any, q: Any, *_: Any, **__: Any) -> None:
    torch._assert_async(((q >= 0) & (q <= 1)).all(), "quantile: q must lie between 0 and 1")


def _index_from_front(x: Any, axis: int, index: Any, *_: Any, **__: Any) -> None:
    torch._assert_async((index >= 0).all(), "an index must not be negative")


def _maxima_in_plane(x: Any, indices: Any, sizes: Any, *_: Any) -> None:
    within = (indices >= 0) & (indices < functools.reduce(lambda a, b: a * b, sizes))
    torch._assert_async(within.all(), "max_unpool: an index must lie within the result's plane")


VALUE_CHECKS: dict[Any, Callable[..., None]] = {
    **dict.fromkeys(map(aten_op, ("quantile", "nanquantile")), _quantiles_in_range),
    **dict.fromkeys(map(aten_op, ("index_add", "index_copy")), _index_from_front),
    **dict.fromkeys(map(aten_op, ("max_unpool2d", "max_unpool3d")), _maxima_in_plane),
}


def checking_first(op: Any, decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    VALUE_CHECKS[op](*args, **kwargs)
    return decomposition(*args, **kwargs)
