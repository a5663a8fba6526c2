"""Recurrent cells, and whole layers as a `scan` of them.

Weights are [gates * hidden, inputs] and [gates * hidden, hidden], with the gates in the order of Paddle and PyTorch.
An activation is a name, or (name, alpha, beta) for one that has parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pir import Tensor, dtypes, register_composite
from pir.dims import Dim
from pir.errors import ArgumentError, ShapeError
from pir.ops import concatenate, expand_dims, iota, logistic, scan, swapaxes, tanh, where, with_shape, zeros
from prim_rules import elementwise
from prim_rules.activations import elu, hardsigmoid, leaky_relu, log1p_exp, relu, softsign, stanh, thresholded_relu
from prim_rules.arguments import divided, has_dtype, in_range, number, one_of, share
from prim_rules.gathering import reverse_sequences
from prim_rules.precision import real_valued
from prim_rules.quantization import dequantize_linear, dynamic_quantize_linear
from prim_rules.random import dropout
from prim_rules.shapes import narrow, stack

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn", "simple_rnn", "simple_rnn_cell"]

_States: TypeAlias = "tuple[Tensor, ...]"
_Weights: TypeAlias = "tuple[Tensor, Tensor, Tensor | None, Tensor | None]"
"""weight_ih, weight_hh, bias_ih and bias_hh."""

_ACTIVATIONS: dict[str, Any] = {
    "tanh": tanh,
    "sigmoid": logistic,
    "relu": relu,
    "softsign": softsign,
    "softplus": log1p_exp,
    "leaky_relu": leaky_relu,
    "thresholded_relu": thresholded_relu,
    "elu": elu,
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaled_tanh": lambda x, alpha=1.0, beta=1.0: stanh(x, beta, alpha),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: hardsigmoid(x, alpha, beta),
}


class _Cell(NamedTuple):
    name: str
    sizes: Sequence[Dim]
    """Of each state. The first state is the output."""
    drive: Callable[[Tensor], Tensor]
    """The inputs times their weights, which a layer computes for all steps in one product."""
    step: Callable[[Tensor, _States], _States]
    """From that and the states to the next states."""

    def once(self, inputs: Tensor, states: Any) -> _States:
        if inputs.ndim not in (1, 2):
            raise ShapeError(f"{self.name}: inputs must be [batch, features], but is {inputs.type}")
        return self.step(self.drive(inputs), _initial(states, inputs.shape[:-1], self.sizes, inputs, self.name))

    def over_time(
        self, inputs: Tensor, states: Any, lengths: Tensor | None, time_major: bool, reverse: bool
    ) -> tuple[Tensor, _States]:
        _check_sequences(inputs, time_major, self.name)
        x, live = inputs if time_major else swapaxes(inputs, 0, 1), None
        if lengths is not None:
            has_dtype(lengths, dtypes.INTEGERS, f"{self.name}: sequence_length")
            lengths = with_shape(lengths, [x.shape[1]], f"{self.name}: sequence_length").astype(dtypes.INT64)
            lengths = in_range(lengths, 0, None, f"{self.name}: each sequence_length")
            live = iota(x.shape, 0) < expand_dims(lengths, (0, 2))
            x = where(live, x, 0)  # or NaN in the padding would reach the gradients

        def advance(old: _States, now: tuple[Tensor, Tensor | None]) -> tuple[_States, Tensor]:
            driven, is_live = now
            new = self.step(driven, old)
            if is_live is None:
                return new, new[0]
            return tuple(where(is_live, *pair) for pair in zip(new, old, strict=True)), where(is_live, new[0], 0)

        first = _initial(states, x.shape[1:2], self.sizes, x, self.name)
        last, y = scan(advance, first, (self.drive(x), live), reverse=reverse)
        return y if time_major else swapaxes(y, 0, 1), last


def _initial(given: Any, batch: Sequence[Dim], sizes: Sequence[Dim], x: Tensor, name: str) -> _States:
    states = [None] * len(sizes) if given is None else list(given) if isinstance(given, tuple | list) else [given]
    if len(states) != len(sizes):
        raise ArgumentError(f"{name}: the states must be {'(h, c)' if len(sizes) == 2 else 'h'}, but are {given!r}")
    return tuple(
        zeros([*batch, size], x.dtype) if state is None else with_shape(state, [*batch, size], f"{name}: a state")
        for state, size in zip(states, sizes, strict=True)
    )


def _check_sequences(inputs: Tensor, time_major: bool, name: str) -> None:
    if inputs.ndim != 3:
        axes = "time, batch" if time_major else "batch, time"
        raise ShapeError(f"{name}: inputs must be [{axes}, features], but is {inputs.type}")


def _activation(choice: Any, clip: float | None, name: str) -> Callable[[Tensor], Tensor]:
    kind, *parameters = choice if isinstance(choice, tuple | list) else [choice]
    one_of(kind, list(_ACTIVATIONS), f"{name}: an activation")
    bound = None if clip is None else number(clip, f"{name}: clip", above=0)
    return lambda x: _ACTIVATIONS[kind](x if bound is None else elementwise.clip(x, -bound, bound), *parameters)


def _check_count(activations: Any, count: int, name: str) -> None:
    if not isinstance(activations, tuple | list) or len(activations) != count:
        raise ArgumentError(f"{name}: activations must hold {count} of them, but is {activations!r}")


def _hidden_size(weight_hh: Tensor, gates: int, name: str) -> Dim:
    if weight_hh.ndim != 2:
        raise ShapeError(f"{name}: weight_hh must be a matrix [{gates} * hidden, hidden], but is {weight_hh.type}")
    return divided(weight_hh.shape[0], gates, f"{name}: the number of rows of weight_hh")


def _affine(x: Tensor, weight: Tensor, rows: Dim, biases: Sequence[Tensor | None], name: str) -> Tensor:
    y = x @ with_shape(weight, [rows, x.shape[-1]], f"{name}: a weight").T
    for bias in biases:
        y = y if bias is None else y + with_shape(bias, [rows], f"{name}: a bias")
    return y


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [narrow(x, -1, gate * size, size) for gate in range(count)]


def _simple(name: str, weights: _Weights, activation: Any, clip: float | None = None) -> _Cell:
    weight_ih, weight_hh, *biases = weights
    squash, hidden = _activation(activation, clip, name), _hidden_size(weight_hh, 1, name)

    def step(driven: Tensor, states: _States) -> _States:
        return (squash(driven + _affine(states[0], weight_hh, hidden, [], name)),)

    return _Cell(name, [hidden], lambda x: _affine(x, weight_ih, hidden, biases, name), step)


def _gru(
    name: str,
    weights: _Weights,
    activations: Any = ("sigmoid", "tanh"),
    clip: float | None = None,
    reset_after: bool = True,
) -> _Cell:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    _check_count(activations, 2, name)
    gate, squash = (_activation(choice, clip, name) for choice in activations)
    hidden = _hidden_size(weight_hh, 3, name)

    def recurrent(h: Tensor, first: int, count: int) -> list[Tensor]:
        rows = first * hidden, count * hidden
        bias = None if bias_hh is None else narrow(with_shape(bias_hh, [3 * hidden], f"{name}: bias_hh"), 0, *rows)
        return _gates(_affine(h, narrow(weight_hh, 0, *rows), count * hidden, [bias], name), count)

    def step(driven: Tensor, states: _States) -> _States:
        (h,), (x_reset, x_update, x_new) = states, _gates(driven, 3)
        h_reset, h_update, *h_new = recurrent(h, 0, 3 if reset_after else 2)
        reset, update = gate(x_reset + h_reset), gate(x_update + h_update)
        new = squash(x_new + (reset * h_new[0] if reset_after else recurrent(reset * h, 2, 1)[0]))
        return ((1 - update) * new + update * h,)

    return _Cell(name, [hidden], lambda x: _affine(x, weight_ih, 3 * hidden, [bias_ih], name), step)


def _lstm(
    name: str,
    weights: _Weights,
    weight_ho: Tensor | None,
    peepholes: Tensor | None = None,
    activations: Any = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    input_forget: bool = False,
) -> _Cell:
    weight_ih, weight_hh, *biases = weights
    _check_count(activations, 3, name)
    gate, squash = (_activation(choice, clip, name) for choice in activations[:2])
    squash_cell, hidden = _activation(activations[2], None, name), _hidden_size(weight_hh, 4, name)
    peeps = [] if peepholes is None else _gates(with_shape(peepholes, [3 * hidden], f"{name}: peepholes"), 3)
    output_size = hidden if weight_ho is None else weight_hh.shape[1]

    def step(driven: Tensor, states: _States) -> _States:
        h, c = states
        admit, forget, new, show = _gates(driven + _affine(h, weight_hh, 4 * hidden, [], name), 4)
        admit = gate(admit + peeps[0] * c if peeps else admit)
        forget = 1 - admit if input_forget else gate(forget + peeps[1] * c if peeps else forget)
        c = forget * c + admit * squash(new)
        h = gate(show + peeps[2] * c if peeps else show) * squash_cell(c)
        if weight_ho is not None:
            h = h @ with_shape(weight_ho, [hidden, output_size], f"{name}: weight_ho")
        return h, c

    return _Cell(name, [output_size, hidden], lambda x: _affine(x, weight_ih, 4 * hidden, biases, name), step)


@register_composite("simple_rnn_cell")
@real_valued
def simple_rnn_cell(
    inputs: Tensor,
    states: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    activation: Any = "tanh",
) -> Tensor:
    """The next h: activation(inputs @ weight_ihᵀ + bias_ih + h @ weight_hhᵀ + bias_hh). No `states` means zeros."""
    return _simple("simple_rnn_cell", (weight_ih, weight_hh, bias_ih, bias_hh), activation).once(inputs, states)[0]


@register_composite("gru_cell")
@real_valued
def gru_cell(
    inputs: Tensor,
    states: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor:
    """The next h of a gated recurrent unit. The gates are reset, update, new."""
    return _gru("gru_cell", (weight_ih, weight_hh, bias_ih, bias_hh)).once(inputs, states)[0]


@register_composite("lstm_cell")
@real_valued
def lstm_cell(
    inputs: Tensor,
    states: Sequence[Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_ho: Tensor | None = None,
) -> _States:
    """The next (h, c) of an LSTM. The gates are input, forget, cell, output; weight_ho[hidden, size] projects h."""
    return _lstm("lstm_cell", (weight_ih, weight_hh, bias_ih, bias_hh), weight_ho).once(inputs, states)


@register_composite("simple_rnn")
@real_valued
def simple_rnn(
    inputs: Tensor,
    initial_states: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    *,
    activation: Any = "tanh",
    clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """simple_rnn_cell over inputs[batch, time, features]. Returns (each step's h, the last h).

    Past its `sequence_length` a sample outputs zeros and keeps its state. `clip` bounds what the activation is given.
    """
    cell = _simple("simple_rnn", (weight_ih, weight_hh, bias_ih, bias_hh), activation, clip)
    y, (h,) = cell.over_time(inputs, initial_states, sequence_length, time_major, is_reverse)
    return y, h


@register_composite("gru")
@real_valued
def gru(
    inputs: Tensor,
    initial_states: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    *,
    activations: Any = ("sigmoid", "tanh"),
    clip: float | None = None,
    reset_after: bool = True,
) -> tuple[Tensor, Tensor]:
    """gru_cell over time, as simple_rnn. Without `reset_after`, h is reset before it meets its weight."""
    cell = _gru("gru", (weight_ih, weight_hh, bias_ih, bias_hh), activations, clip, reset_after)
    y, (h,) = cell.over_time(inputs, initial_states, sequence_length, time_major, is_reverse)
    return y, h


@register_composite("lstm")
@real_valued
def lstm(
    inputs: Tensor,
    initial_states: Sequence[Tensor | None] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    *,
    weight_ho: Tensor | None = None,
    peepholes: Tensor | None = None,
    activations: Any = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    input_forget: bool = False,
) -> tuple[Tensor, _States]:
    """lstm_cell over time, as simple_rnn. Returns (each step's h, the last (h, c)).

    peepholes[3 * hidden] show c to the input, forget and output gates. With `input_forget`, forget = 1 - input.
    """
    weights = weight_ih, weight_hh, bias_ih, bias_hh
    cell = _lstm("lstm", weights, weight_ho, peepholes, activations, clip, input_forget)
    return cell.over_time(inputs, initial_states, sequence_length, time_major, is_reverse)


@register_composite("quantizing_lstm")
@real_valued
def quantizing_lstm(
    inputs: Tensor,
    initial_states: Sequence[Tensor | None] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    *,
    peepholes: Tensor | None = None,
    activations: Any = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    input_forget: bool = False,
    drops_finished: bool = False,
) -> tuple[Tensor, _States]:
    """`lstm`, whose products see all the inputs, and each step's h, rounded to 256 levels over their range.

    The inputs' range includes the padding up to the longest sequence. In reverse all sequences start together. The
    last h of a finished one stays in the range of h, or with `drops_finished` only for one more step.
    """

    def rounded(x: Tensor) -> Tensor:
        return dequantize_linear(*dynamic_quantize_linear(x))

    weights = weight_ih, weight_hh, bias_ih, bias_hh
    exact = _lstm("quantizing_lstm", weights, None, peepholes, activations, clip, input_forget)
    _check_sequences(inputs, time_major, "quantizing_lstm")
    time_axis, lengths = int(not time_major), sequence_length
    if lengths is None:
        cell = exact._replace(step=lambda driven, states: exact.step(driven, (rounded(states[0]), states[1])))
        return cell.over_time(rounded(inputs), initial_states, None, time_major, is_reverse)

    def in_order(x: Tensor) -> Tensor:
        return reverse_sequences(x, lengths, time_axis, 1 - time_axis) if is_reverse else x

    def step(driven: Tensor, states: _States) -> _States:
        h, c, steps_taken = states
        h = where(steps_taken == steps_taken.max(), h, 0) if drops_finished else h
        return *exact.step(driven, (rounded(h), c)), steps_taken + 1

    x = in_order(rounded(where(iota(inputs.shape, time_axis) < lengths.max(), inputs, 0)))
    first = *_initial(initial_states, lengths.shape, exact.sizes, x, exact.name), None
    y, (h, c, _) = exact._replace(sizes=[*exact.sizes, 1], step=step).over_time(x, first, lengths, time_major, False)
    return in_order(y), tuple(where(expand_dims(lengths, 1) > 0, state, 0) for state in (h, c))


_LAYERS: dict[str, Callable[..., Any]] = {
    "LSTM": lstm,
    "GRU": gru,
    "RNN_TANH": simple_rnn,
    "RNN_RELU": functools.partial(simple_rnn, activation="relu"),
}


@register_composite("rnn")
@real_valued
def rnn(
    inputs: Tensor,
    initial_states: Any,
    weights: Sequence[Sequence[Tensor]],
    mode: str = "LSTM",
    bidirectional: bool = False,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    dropout_p: float = 0.0,
    training: bool = True,
) -> tuple[Tensor, Any]:
    """A stack of "LSTM", "GRU", "RNN_TANH" or "RNN_RELU" layers, with dropout between. Returns (y, the last states).

    `weights` has (weight_ih, weight_hh), with or without (bias_ih, bias_hh), for each direction of each layer.
    The states, h or (h, c), are [layers * directions, batch, hidden]. For an LSTM, each group of weights may end in
    the `weight_ho` that projects h.
    """
    one_of(mode, list(_LAYERS), "rnn: mode")
    _check_sequences(inputs, time_major, "rnn")
    dropout_p = share(dropout_p, "rnn: dropout_p")
    directions, count = 2 if bidirectional else 1, 2 if mode == "LSTM" else 1
    lengths = (2, 3, 4, 5) if mode == "LSTM" else (2, 4)
    complete = all(isinstance(each, tuple | list) and len(each) in lengths for each in weights)
    if not weights or not complete or len(weights) % directions:
        raise ArgumentError(
            "rnn: weights must hold two or four tensors for each direction of each layer, and an LSTM's projection"
        )
    stacked = [len(weights), inputs.shape[1 if time_major else 0]]
    sizes = [weights[0][1].shape[-1]] * count
    if len(weights[0]) % 2:
        sizes[1] = _hidden_size(weights[0][1], 4, "rnn")
    first = _initial(initial_states, stacked, sizes, inputs, "rnn")
    y, last = inputs, []
    for layer in range(0, len(weights), directions):
        x, outputs = dropout(y, dropout_p, training=training) if layer and dropout_p else y, []
        for place in range(layer, layer + directions):
            options = {"sequence_length": sequence_length, "time_major": time_major, "is_reverse": place > layer}
            start, own = [state[place] for state in first], list(weights[place])
            options |= {"weight_ho": own.pop()} if len(own) % 2 else {}
            output, states = _LAYERS[mode](x, start if mode == "LSTM" else start[0], *own, **options)
            outputs.append(output)
            last.append(states if mode == "LSTM" else [states])
        y = concatenate(outputs, -1)
    final = tuple(stack(kind) for kind in zip(*last, strict=True))
    return y, final if mode == "LSTM" else final[0]
