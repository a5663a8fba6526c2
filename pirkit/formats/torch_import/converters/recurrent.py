"""Recurrent layers, which stay loops over time whatever the length."""

from __future__ import annotations

import functools
from typing import Any

from passes import grad
from pir import Tensor
from pir.ops.movement import reshaped
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converts


def _layers(call: Call, x: Tensor, states: Any, weights: list[Tensor], *settings: Any, mode: str) -> list[Tensor]:
    has_biases, depth, dropout_p, training, bidirectional, batch_first = settings
    directions = 2 if bidirectional else 1
    count = len(weights) // (depth * directions)
    groups = [weights[start : start + count] for start in range(0, len(weights), count)]
    if count != (4 if has_biases else 2):  # an LSTM with projections
        groups = [[*group[:-1], group[-1].T] for group in groups]
    y, last = pk.rnn(x, states, groups, mode, bidirectional, None, not batch_first, dropout_p, training)
    return [y, *last] if mode == "LSTM" else [y, last]


def _one_layer(x: Tensor, *operands: Tensor, is_reverse: bool, has_biases: bool) -> list[Tensor]:
    weight_ih, weight_hh, bias_ih, bias_hh, h, c = operands
    states = [reshaped(state, state.shape[-2:]) for state in (h, c)]
    first, second = (bias_ih, bias_hh) if has_biases else (None, None)
    y, last = pk.lstm(x, states, weight_ih, weight_hh, first, second, time_major=True, is_reverse=is_reverse)
    return [y, *(reshaped(state, h.shape) for state in last)]


@converts("mkldnn_rnn_layer")
def lstm_layer(call: Call, *arguments: Any) -> list[Tensor]:
    """One direction of one layer, as torch.compile may see an LSTM. The last result stands for oneDNN's workspace."""
    is_reverse, _, _, _, _, has_biases, *_ = arguments[7:]
    return [*_one_layer(*arguments[:7], is_reverse=is_reverse, has_biases=has_biases), pk.zeros([0], "uint8")]


@converts("mkldnn_rnn_layer_backward")
def lstm_layer_backward(call: Call, *arguments: Any) -> list[Tensor]:
    """It computes the layer again, and so needs no workspace."""
    is_reverse, _, _, _, has_biases, *_ = arguments[13:]
    primals = [pk.stop_gradient(primal) for primal in arguments[:7]]
    results = _one_layer(*primals, is_reverse=is_reverse, has_biases=has_biases)
    pairs = [(y, reshaped(g, y.shape)) for y, g in zip(results, arguments[10:13], strict=True) if g is not None]
    found = grad([y for y, _ in pairs], primals, [cotangent for _, cotangent in pairs])
    # Without biases, PyTorch passes tensors of other shapes in their places.
    shapes = map(call.shape_of, call.example)
    return [g if g.shape == shape else pk.zeros(shape, g.dtype) for g, shape in zip(found, shapes, strict=True)]


for _mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU"):
    converts(f"{_mode.lower()}.input")(functools.partial(_layers, mode=_mode))
