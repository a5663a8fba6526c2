"""Loss functions."""

from __future__ import annotations

from pir import Tensor, dtypes
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.activations import log_softmax
from prim_rules.losses import nll_loss


def _of_labels(node: Node, log_probabilities: Tensor) -> Tensor:
    return nll_loss(log_probabilities, node.input(1), node.optional(2), node["ignore_index"], node["reduction"])


converts("NegativeLogLikelihoodLoss")(lambda node: _of_labels(node, node.input(0)))


@converts("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(node: Node) -> tuple[Tensor, Tensor]:
    scores = node.input(0)
    log_probabilities = log_softmax(scores, 1, dtypes.FLOAT32 if scores.dtype in dtypes.HALVES else None)
    return _of_labels(node, log_probabilities).astype(scores.dtype), log_probabilities.astype(scores.dtype)
