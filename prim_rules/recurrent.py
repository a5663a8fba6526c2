"""Recurrent cells, and whole layers as a `scan` of them.

Weights are [gates * hidden, inputs] and [gates * hidden, hidden], with the gates in the order of Paddle and PyTorch.
An activation is a name, or (name, alpha, beta) for one that has parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pir import Tensor, dtypes, register_composite
from pir.errors import ArgumentError, DTypeError, ShapeError
from pir.ops import (
    concatenate,
    exp,
    expand_dims,
    expm1,
    iota,
    log1p,
    logistic,
    scan,
    swapaxes,
    tanh,
    where,
    with_shape,
    zeros,
)
from prim_rules.arguments import divided, one_of
from prim_rules.precision import real_valued
from prim_rules.random import dropout
from prim_rules.shapes import narrow

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn", "simple_rnn", "simple_rnn_cell"]

_States: TypeAlias = "tuple[Tensor, ...]"
_Step: TypeAlias = "Callable[[Tensor, _States], _States]"
"""From the inputs times their weights, and the states, to the next states. The first state is the output."""


def _clipped(x: Tensor, low: float, high: float) -> Tensor:
    return where(x < low, low, where(x > high, high, x))


_ACTIVATIONS: dict[str, Any] = {
    "tanh": tanh,
    "sigmoid": logistic,
    "relu": lambda x: where(x <= 0, 0, x),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: where(x > 0, x, 0) + log1p(exp(where(x > 0, -x, x))),
    "leaky_relu": lambda x, alpha=0.01: where(x > 0, x, alpha * x),
    "thresholded_relu": lambda x, alpha=1.0: where(x <= alpha, 0, x),
    "elu": lambda x, alpha=1.0: where(x > 0, x, alpha * expm1(where(x > 0, 0, x))),
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaled_tanh": lambda x, alpha=1.0, beta=1.0: alpha * tanh(beta * x),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: _clipped(alpha * x + beta, 0, 1),
}


def _activation(choice: Any, clip: float | None, name: str) -> Callable[[Tensor], Tensor]:
    kind, *parameters = choice if isinstance(choice, tuple | list) else [choice]
    one_of(kind, list(_ACTIVATIONS), f"{name}: an activation")
    if clip is not None and not clip > 0:
        raise ArgumentError(f"{name}: clip must be a positive number, but is {clip!r}")
    return lambda x: _ACTIVATIONS[kind](x if clip is None else _clipped(x, -clip, clip), *parameters)


def _hidden_size(weight_hh: Tensor, gates: int, name: str) -> Any:
    if weight_hh.ndim != 2:
        raise ShapeError(f"{name}: weight_hh must be a matrix [{gates} * hidden, hidden], but is {weight_hh.type}")
    return divided(weight_hh.shape[0], gates, f"{name}: the number of rows of weight_hh")


def _affine(x: Tensor, weight: Tensor, rows: Any, biases: Sequence[Tensor | None], name: str) -> Tensor:
    y = x @ with_shape(weight, [rows, x.shape[-1]], f"{name}: a weight").T
    for bias in biases:
        y = y if bias is None else y + with_shape(bias, [rows], f"{name}: a bias")
    return y


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [narrow(x, -1, gate * size, size) for gate in range(count)]


def _simple_step(weight_hh: Tensor, activation: Any, clip: float | None, name: str) -> _Step:
    squash = _activation(activation, clip, name)
    return lambda driven, states: (squash(driven + _affine(states[0], weight_hh, driven.shape[-1], [], name)),)


def _gru_step(
    weight_hh: Tensor, bias_hh: Tensor | None, activations: Any, clip: float | None, reset_after: bool, name: str
) -> _Step:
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

    return step


def _lstm_step(
    weight_hh: Tensor,
    weight_ho: Tensor | None,
    name: str,
    peepholes: Tensor | None = None,
    activations: Any = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    input_forget: bool = False,
) -> _Step:
    gate, squash = (_activation(choice, clip, name) for choice in activations[:2])
    squash_cell, hidden = _activation(activations[2], None, name), _hidden_size(weight_hh, 4, name)
    peeps = [] if peepholes is None else _gates(with_shape(peepholes, [3 * hidden], f"{name}: peepholes"), 3)

    def step(driven: Tensor, states: _States) -> _States:
        h, c = states
        admit, forget, new, show = _gates(driven + _affine(h, weight_hh, 4 * hidden, [], name), 4)
        admit = gate(admit + peeps[0] * c if peeps else admit)
        forget = 1 - admit if input_forget else gate(forget + peeps[1] * c if peeps else forget)
        c = forget * c + admit * squash(new)
        h = gate(show + peeps[2] * c if peeps else show) * squash_cell(c)
        if weight_ho is not None:
            h = h @ with_shape(weight_ho, [hidden, weight_hh.shape[1]], f"{name}: weight_ho")
        return h, c

    return step


def _initial(given: Any, batch: Sequence[Any], sizes: Sequence[Any], x: Tensor, name: str) -> _States:
    states = [None] * len(sizes) if given is None else list(given) if isinstance(given, tuple | list) else [given]
    if len(states) != len(sizes):
        raise ArgumentError(f"{name}: the states must be {'(h, c)' if len(sizes) == 2 else 'h'}, but are {given!r}")
    return tuple(
        zeros([*batch, size], x.dtype) if state is None else with_shape(state, [*batch, size], f"{name}: a state")
        for state, size in zip(states, sizes, strict=True)
    )


def _check_inputs(inputs: Tensor, ranks: Sequence[int], axes: str, name: str) -> None:
    if inputs.ndim not in ranks:
        raise ShapeError(f"{name}: inputs must be [{axes}], but is {inputs.type}")


def _once(
    step: _Step, inputs: Tensor, states: Any, weight: Tensor, biases: Any, rows: Any, sizes: Any, name: str
) -> _States:
    _check_inputs(inputs, (1, 2), "batch, features", name)
    return step(_affine(inputs, weight, rows, biases, name), _initial(states, inputs.shape[:-1], sizes, inputs, name))


def _over_time(
    step: _Step,
    inputs: Tensor,
    states: Any,
    drive: Callable[[Tensor], Tensor],
    sizes: Sequence[Any],
    lengths: Tensor | None,
    time_major: bool,
    reverse: bool,
    name: str,
) -> tuple[Tensor, _States]:
    _check_inputs(inputs, (3,), "time, batch, features" if time_major else "batch, time, features", name)
    x, live = inputs if time_major else swapaxes(inputs, 0, 1), []
    if lengths is not None:
        if lengths.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"{name}: sequence_length must hold integers, but is {lengths.type}")
        lengths = with_shape(lengths, [x.shape[1]], f"{name}: sequence_length").astype(dtypes.INT64)
        live = [iota(x.shape, 0) < expand_dims(lengths, (0, 2))]
        x = where(live[0], x, 0)  # or NaN in the padding would reach the gradients

    def advance(old: _States, now: list[Tensor]) -> tuple[_States, Tensor]:
        new = step(now[0], old)
        if lengths is None:
            return new, new[0]
        return tuple(where(now[1], *pair) for pair in zip(new, old, strict=True)), where(now[1], new[0], 0)

    # The inputs meet their weights in one product, outside the loop.
    last, y = scan(advance, _initial(states, x.shape[1:2], sizes, x, name), [drive(x), *live], reverse=reverse)
    return y if time_major else swapaxes(y, 0, 1), last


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
    name = "simple_rnn_cell"
    step, hidden = _simple_step(weight_hh, activation, None, name), _hidden_size(weight_hh, 1, name)
    return _once(step, inputs, states, weight_ih, [bias_ih, bias_hh], hidden, [hidden], name)[0]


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
    step = _gru_step(weight_hh, bias_hh, ("sigmoid", "tanh"), None, True, "gru_cell")
    hidden = _hidden_size(weight_hh, 3, "gru_cell")
    return _once(step, inputs, states, weight_ih, [bias_ih], 3 * hidden, [hidden], "gru_cell")[0]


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
    step, hidden = _lstm_step(weight_hh, weight_ho, "lstm_cell"), _hidden_size(weight_hh, 4, "lstm_cell")
    sizes = [hidden if weight_ho is None else weight_hh.shape[1], hidden]
    return _once(step, inputs, states, weight_ih, [bias_ih, bias_hh], 4 * hidden, sizes, "lstm_cell")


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
    name = "simple_rnn"
    step, hidden = _simple_step(weight_hh, activation, clip, name), _hidden_size(weight_hh, 1, name)
    drive = functools.partial(_affine, weight=weight_ih, rows=hidden, biases=[bias_ih, bias_hh], name=name)
    y, (h,) = _over_time(step, inputs, initial_states, drive, [hidden], sequence_length, time_major, is_reverse, name)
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
    step, hidden = (
        _gru_step(weight_hh, bias_hh, activations, clip, reset_after, "gru"),
        _hidden_size(weight_hh, 3, "gru"),
    )
    drive = functools.partial(_affine, weight=weight_ih, rows=3 * hidden, biases=[bias_ih], name="gru")
    y, (h,) = _over_time(step, inputs, initial_states, drive, [hidden], sequence_length, time_major, is_reverse, "gru")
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
    step = _lstm_step(weight_hh, weight_ho, "lstm", peepholes, activations, clip, input_forget)
    hidden = _hidden_size(weight_hh, 4, "lstm")
    sizes = [hidden if weight_ho is None else weight_hh.shape[1], hidden]
    drive = functools.partial(_affine, weight=weight_ih, rows=4 * hidden, biases=[bias_ih, bias_hh], name="lstm")
    return _over_time(step, inputs, initial_states, drive, sizes, sequence_length, time_major, is_reverse, "lstm")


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
    The states, h or (h, c), are [layers * directions, batch, hidden].
    """
    one_of(mode, list(_LAYERS), "rnn: mode")
    _check_inputs(inputs, (3,), "time, batch, features" if time_major else "batch, time, features", "rnn")
    directions, count = 2 if bidirectional else 1, 2 if mode == "LSTM" else 1
    if (
        not weights
        or len(weights) % directions
        or not all(isinstance(w, tuple | list) and len(w) in (2, 4) for w in weights)
    ):
        raise ArgumentError("rnn: weights must hold two or four tensors for each direction of each layer")
    stacked = [len(weights), inputs.shape[1 if time_major else 0]]
    first = _initial(initial_states, stacked, [weights[0][1].shape[-1]] * count, inputs, "rnn")
    y, last = inputs, []
    for layer in range(0, len(weights), directions):
        x, outputs = dropout(y, dropout_p, training=training) if layer and dropout_p else y, []
        for place in range(layer, layer + directions):
            options = {"sequence_length": sequence_length, "time_major": time_major, "is_reverse": place > layer}
            start = [state[place] for state in first]
            output, states = _LAYERS[mode](x, start if mode == "LSTM" else start[0], *weights[place], **options)
            outputs.append(output)
            last.append(states if mode == "LSTM" else [states])
        y = concatenate(outputs, -1)
    final = tuple(concatenate([expand_dims(state, 0) for state in kind]) for kind in zip(*last, strict=True))
    return y, final if mode == "LSTM" else final[0]
