"""Recurrent layers, which stay loops over time whatever the length."""

from __future__ import annotations

import functools
from typing import Any

import pirkit as pk
from pir import Tensor
from pir.errors import UnsupportedError
from pir.ops.movement import reshaped
from pirkit.formats.torch_import.table import Call, row


def _layers(call: Call, x: Tensor, states: Any, weights: list[Tensor], *settings: Any, mode: str) -> list[Tensor]:
    has_biases, depth, dropout_p, training, bidirectional, batch_first = settings
    directions = 2 if bidirectional else 1
    count = len(weights) // (depth * directions)
    groups = [weights[start : start + count] for start in range(0, len(weights), count)]
    if count == (4 if has_biases else 2):
        y, last = pk.rnn(x, states, groups, mode, bidirectional, None, not batch_first, dropout_p, training)
        return [y, *last] if mode == "LSTM" else [y, last]
    # An LSTM with projections, which the rule of a whole stack has no place for.
    finals = []
    for layer in range(depth):
        x = pk.dropout(x, dropout_p, training=training) if layer and dropout_p else x
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            own: Any = groups[place][:-1]
            projection = groups[place][-1]
            options: dict[str, Any] = {
                "time_major": not batch_first,
                "is_reverse": place % directions == 1,
                "weight_ho": projection.T,
            }
            y, last = pk.lstm(x, [state[place] for state in states], *own, **options)
            outputs.append(y)
            finals.append(last)
        x = pk.concat(outputs, -1)
    return [x, *(pk.stack(kind) for kind in zip(*finals, strict=True))]


@row("mkldnn_rnn_layer")
def lstm_layer(call: Call, x: Tensor, *rest: Any) -> list[Tensor]:
    """One direction of one layer, as torch.compile sees an LSTM in inference. The last result is oneDNN's scratch."""
    weight_ih, weight_hh, bias_ih, bias_hh, h, c, is_reverse, _, _, _, _, has_biases, _, _, training = rest
    if training:
        raise UnsupportedError("its backward op needs the scratch memory of PyTorch's own kernel")
    states = [reshaped(state, state.shape[-2:]) for state in (h, c)]
    bias_ih, bias_hh = (bias_ih, bias_hh) if has_biases else (None, None)
    y, last = pk.lstm(x, states, weight_ih, weight_hh, bias_ih, bias_hh, time_major=True, is_reverse=is_reverse)
    return [y, *(reshaped(state, h.shape) for state in last), pk.zeros([0], "uint8")]


for _mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU"):
    row(f"{_mode.lower()}.input")(functools.partial(_layers, mode=_mode))
