"""RNN, GRU and LSTM: one layer for each direction, with the gates put in the order of the rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir import Tensor
from pir.ops import concatenate, swapaxes, with_shape
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.arguments import divided, in_range
from prim_rules.recurrent import gru, lstm, simple_rnn
from prim_rules.shapes import narrow, stack

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": ("relu",),
    "tanh": ("tanh",),
    "sigmoid": ("sigmoid",),
    "softsign": ("softsign",),
    "softplus": ("softplus",),
    "leakyrelu": ("leaky_relu", 0.01),
    "thresholdedrelu": ("thresholded_relu", 1.0),
    "elu": ("elu", 1.0),
    "affine": ("affine", 1.0, 0.0),
    "scaledtanh": ("scaled_tanh", 1.0, 1.0),
    "hardsigmoid": ("hardsigmoid", 0.2, 0.5),
}
"""The rule's name for each, and the defaults of the alpha and beta that it takes."""


def _activations(node: Node, names: Sequence[str]) -> list[Any]:
    """Each activation uses up as many of the alphas and betas as it takes."""
    supplies = iter(node["activation_alpha"] or []), iter(node["activation_beta"] or [])
    chosen = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise node.unsupported(f"the activation {name!r}")
        kind, *defaults = _ACTIVATIONS[name.lower()]
        chosen.append((kind, *map(next, supplies, defaults)) if defaults else kind)
    return chosen


def _reordered(gates: Tensor, order: Sequence[int]) -> Tensor:
    size = divided(gates.shape[0], len(order), "the number of rows for the gates")
    return concatenate([narrow(gates, 0, gate * size, size) for gate in order])


def _weights(node: Node, directions: int, gates: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """W, R and B, held to their shapes."""
    weight, recurrence, bias = node.input(1), node.input(2), node.optional(3)
    if weight.ndim != 3 or recurrence.ndim != 3:
        raise node.invalid(f"W and R must have rank 3, but are {weight.type} and {recurrence.type}")
    hidden = node["hidden_size"] or recurrence.shape[2]
    rows = gates * hidden
    weight = with_shape(weight, [directions, rows, weight.shape[2]], f"{node.op_type}: W")
    recurrence = with_shape(recurrence, [directions, rows, hidden], f"{node.op_type}: R")
    bias = None if bias is None else with_shape(bias, [directions, 2 * rows], f"{node.op_type}: B")
    return weight, recurrence, bias


def _layers(
    node: Node, order: Sequence[int], default: list[str], layer: Callable[..., tuple[Tensor, Sequence[Tensor]]]
) -> list[Tensor]:
    """`layer(direction, activations, *arguments)` gives the outputs and the last states."""
    directions, batch_first = node.choice("direction", _REVERSED), bool(node["layout"])
    activations = _activations(node, node["activations"] or default * len(directions))
    if len(activations) < len(default) * len(directions):
        raise node.invalid(f"there must be {len(default)} activations for each direction")
    weight, recurrence, bias = _weights(node, len(directions), len(order))
    rows = weight.shape[1]
    initial = [node.optional(position) for position in ((5, 6) if node.op_type == "LSTM" else (5,))]
    initial = [swapaxes(state, 0, 1) if state is not None and batch_first else state for state in initial]
    lengths = node.optional(4)
    if lengths is not None:
        lengths = in_range(lengths, 0, node.input(0).shape[batch_first], f"{node.op_type}: each of sequence_lens")
    results = []
    for direction, reverse in enumerate(directions):
        states = [None if state is None else state[direction] for state in initial]
        weights = [_reordered(each[direction], order) for each in (weight, recurrence)]
        biases = [None if bias is None else _reordered(bias[direction, at : at + rows], order) for at in (0, rows)]
        initial_states = states if node.op_type == "LSTM" else states[0]
        arguments = node.input(0), initial_states, *weights, *biases, lengths, not batch_first, reverse
        own = activations[direction * len(default) : (direction + 1) * len(default)]
        y, last = layer(direction, own, *arguments)
        results.append([y, *(last if isinstance(last, tuple | list) else [last])])
    outputs, *finals = (list(kind) for kind in zip(*results, strict=True))
    return [stack(outputs, 2 if batch_first else 1), *(stack(kind, 1 if batch_first else 0) for kind in finals)]


@converts("RNN")
def _rnn(node: Node) -> list[Tensor]:
    def layer(direction: int, activations: Any, *arguments: Any) -> Any:
        return simple_rnn(*arguments, activation=activations[0], clip=node["clip"])

    return _layers(node, [0], ["Tanh"], layer)


@converts("GRU")
def _gru(node: Node) -> list[Tensor]:
    def layer(direction: int, activations: Any, *arguments: Any) -> Any:
        return gru(
            *arguments, activations=activations, clip=node["clip"], reset_after=bool(node["linear_before_reset"])
        )

    return _layers(node, [1, 0, 2], ["Sigmoid", "Tanh"], layer)  # from update, reset, new


@converts("LSTM")
def lstm_layers(node: Node, rule: Callable[..., Any] = lstm) -> list[Tensor]:
    def layer(direction: int, activations: Any, *arguments: Any) -> Any:
        peepholes = None if node.optional(7) is None else _reordered(node.input(7)[direction], [0, 2, 1])
        options = {"activations": activations, "clip": node["clip"], "input_forget": bool(node["input_forget"])}
        return rule(*arguments, peepholes=peepholes, **options)

    return _layers(node, [0, 2, 3, 1], ["Sigmoid", "Tanh", "Tanh"], layer)  # from input, output, forget, cell
