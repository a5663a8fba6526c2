"""Losses."""

from __future__ import annotations

from typing import Any

from pir import Tensor, ops
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, direct, row

direct("bce_loss", rules.bce_loss)
direct("huber_loss", rules.huber_loss, "delta")
direct("kldiv_loss", rules.kldiv_loss, "reduction", "log_target")
direct("label_smooth", rules.label_smooth, "epsilon")
direct("log_loss", rules.log_loss, "epsilon")
direct("nll_loss", rules.nll_loss, "ignore_index", "reduction")
direct("sigmoid_cross_entropy_with_logits", rules.sigmoid_cross_entropy_with_logits, "normalize", "ignore_index")


@row("cross_entropy_with_softmax")
def _cross_entropy(node: Node) -> tuple[Any, Tensor]:
    """The probabilities, and the losses with an axis of size 1 for the classes."""
    x, label = node.inputs
    options = {name: node[name] for name in ("ignore_index", "soft_label", "axis", "use_softmax")}
    loss = rules.cross_entropy(x, label, reduction="none", **options)
    probabilities = rules.softmax(x, node["axis"]) if node["use_softmax"] and node.wants(0) else x
    return probabilities, loss if loss.ndim == x.ndim else ops.expand_dims(loss, node["axis"])
