"""Losses."""

from __future__ import annotations

from typing import Any

from pir import Tensor, ops
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts, direct

direct("bce_loss", rules.bce_loss)
direct("huber_loss", rules.huber_loss, "delta")
direct("kldiv_loss", rules.kldiv_loss, "reduction", "log_target")
direct("label_smooth", rules.label_smooth, "epsilon")
direct("log_loss", rules.log_loss, "epsilon")


@converts("nll_loss")
def _nll_loss(node: Node) -> Tensor:
    x, label, weight = node.inputs
    return rules.nll_loss(x, label, weight, node["ignore_index"], node["reduction"], empty_is_zero=True)


@converts("sigmoid_cross_entropy_with_logits")
def _sigmoid_cross_entropy(node: Node) -> Tensor:
    """The operand called pos_weight is 1 + (pos_weight - 1) * label, the whole factor of -log(sigmoid(x))."""
    x, label, factor = node.inputs
    if factor is not None and node["normalize"]:
        raise node.unsupported("`pos_weight` with `normalize`")
    return rules.sigmoid_cross_entropy_with_logits(x, label, None, node["normalize"], node["ignore_index"], factor)


@converts("cross_entropy_with_softmax")
def _cross_entropy(node: Node) -> tuple[Any, Tensor]:
    """The probabilities, and the losses with an axis of size 1 for the classes."""
    x, label = node.inputs
    options = {name: node[name] for name in ("ignore_index", "soft_label", "axis", "use_softmax")}
    loss = rules.cross_entropy(x, label, reduction="none", **options)
    probabilities = rules.softmax(x, node["axis"]) if node["use_softmax"] and node.wants(0) else x
    return probabilities, loss if loss.ndim == x.ndim else ops.expand_dims(loss, node["axis"])
