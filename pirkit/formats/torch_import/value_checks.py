"""What eager PyTorch checks of an op's operands, and its decomposition of that op does not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._higher_order_ops.effects import _get_effect, _register_effectful_op

from pirkit.formats.torch_import.table import aten_op

LINALG_CHECK = aten_op("_linalg_check_errors")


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


def no_step_failed(info: Any, name: str, is_matrix: bool) -> None:
    """The decomposition of `LINALG_CHECK`."""
    demanded = "be positive definite" if "cholesky" in name else "not be singular"
    torch._assert_async((info == 0).all(), f"{name}: the matrix must {demanded}")


@contextmanager
def decomposing_linalg_checks() -> Iterator[None]:
    """PyTorch would order `LINALG_CHECK` as a side effect, before any decomposition sees it."""
    effect = _get_effect(LINALG_CHECK)
    _register_effectful_op(LINALG_CHECK, None)
    try:
        yield
    finally:
        _register_effectful_op(LINALG_CHECK, effect)
