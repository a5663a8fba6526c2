"""Stacks of recurrent layers."""

from __future__ import annotations

from typing import Any

from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts


@converts("rnn")
def _rnn(node: Node) -> tuple[Any, ...]:
    """The weights come as the two matrices of every layer and direction, then the two biases of each."""
    states, flat, is_lstm = node.sequence(1), node.sequence(2), node["mode"] == "LSTM"
    count = 2 * node["num_layers"] * (2 if node["is_bidirec"] else 1)
    if len(flat) not in (count, 2 * count):
        raise node.invalid(f"{node['num_layers']} layers need {2 * count} weights, but there are {len(flat)}")
    weights = [flat[start : start + 2] + flat[count + start : count + start + 2] for start in range(0, count, 2)]
    y, last = rules.rnn(
        node.input(0),
        states if is_lstm else states[0],
        weights,
        node["mode"],
        node["is_bidirec"],
        node.optional(3),
        time_major=True,
        dropout_p=node["dropout_prob"],
        training=not node["is_test"],
    )
    return y, None, list(last) if is_lstm else [last]
