"""Losses."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes
from pir.ops.operands import broadcast_together
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, backward_of, converts

_REDUCTIONS = ("none", "mean", "sum")


@converts("mse_loss")
def mse_loss(call: Call, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    x, target = broadcast_together(*call.operands(x, target))
    return pk.mse_loss(x, target, _REDUCTIONS[reduction])


@converts("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    return pk.binary_cross_entropy(x, target, weight, _REDUCTIONS[reduction])


@converts("binary_cross_entropy_with_logits")
def logistic_loss(call: Call, x: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int) -> Tensor:
    return pk.binary_cross_entropy_with_logits(x, target, weight, _REDUCTIONS[reduction], pos_weight)


def _nll_loss(
    call: Call, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, _: Any = None
) -> Tensor:
    target = target.reshape([]) if x.ndim == 1 else target
    return pk.nll_loss(x, target, weight, ignored, _REDUCTIONS[reduction])


@converts("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(call: Call, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> list[Tensor]:
    """The second result is the total weight of the samples, which PyTorch leaves at 0 unless it reduces."""
    counts = (pk.cast(target, dtypes.INT64) != ignored) & (_REDUCTIONS[reduction] != "none" or x.ndim == 1)
    shares = counts if weight is None else pk.where(counts, pk.take(weight, pk.where(counts, target, 0)), 0)
    return [_nll_loss(call, x, target, weight, reduction, ignored), pk.sum(shares)]


converts("nll_loss_backward", "nll_loss2d_backward")(backward_of(_nll_loss))
