"""Attention and recurrent layers that stay whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dtypes
from pir.ops import broadcast_to, concatenate, expand_dims, swapaxes, zeros
from pir.ops.movement import reshaped
from pirkit.formats.onnx_export.nodes import node, nodes, whole
from prim_rules.rewrites.axes import sliced
from prim_rules.rewrites.registry import result_type

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}


@whole("Attention", "attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, **options: Any
) -> Tensor | None:
    is_plain = options["window"] == (None, None) and options["return_scores"] is None and not dropout_p
    if query.ndim < 4:  # the op wants a batch and heads
        lift = (0, 1) if query.ndim == 2 else 1
        query, key, value = (expand_dims(x, lift) for x in (query, key, value))
        mask = expand_dims(mask, 1) if mask is not None and mask.ndim == 3 else mask
    shared_batch = query.ndim == 4 and query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]
    if not is_plain or not shared_batch or query.shape[1] % key.shape[1] != 0 or isinstance(options["offset"], Tensor):
        return None
    scale = options["scale"]
    if options["offset"] != 0 or not (scale is None or (isinstance(scale, int | float) and scale > 0)):
        return None
    if mask is not None:
        if mask.dtype not in (dtypes.BOOL, query.dtype):
            return None
        mask = broadcast_to(mask, (*mask.shape[:-2], query.shape[2], key.shape[2]))
    attributes = {"is_causal": int(is_causal), "scale": scale, "softcap": options["softcap"]}
    gives = query.type.with_shape((*query.shape[:3], value.shape[3]))
    return reshaped(node("Attention", query, key, value, mask, gives=gives, **attributes), result_type().shape)


@whole("RotaryEmbedding", "rotary_embedding")
def _rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    """x is [batch, heads, length, size], and the angles are the same for each head."""
    if x.ndim != 4 or cos.shape[-3:-2] not in ((), (1,)) or not isinstance(cos.shape[-1], int) or x.shape[3] % 2 != 0:
        return None
    shape = (x.shape[0], x.shape[2], cos.shape[-1])
    cos, sin = (reshaped(broadcast_to(each, (shape[0], 1, *shape[1:])), shape) for each in (cos, sin))
    return node("RotaryEmbedding", x, cos, sin, interleaved=int(interleaved), rotary_embedding_dim=2 * shape[2])


def _recurrent(
    op_type: str, order: Sequence[int], arguments: Sequence[Any], activations: Sequence[Any], **attributes: Any
) -> list[Tensor] | None:
    """One direction. `order` lists the rule's gates in ONNX's order."""
    x, states, weight, recurrence, input_bias, hidden_bias, lengths, time_major, is_reverse = arguments
    hidden, count = recurrence.shape[1], 2 if op_type == "LSTM" else 1
    is_usual = all(isinstance(name, str) and name in _ACTIVATIONS for name in activations)
    # A sample of length 0 keeps its state in the rule, and gives zeros in onnxruntime.
    if not is_usual or x.ndim != 3 or not isinstance(hidden, int) or lengths is not None or attributes["clip"]:
        return None

    def reordered(gates: Tensor | None) -> Tensor:
        gates = zeros([len(order) * hidden], x.dtype) if gates is None else gates
        return expand_dims(concatenate([sliced(gates, 0, gate * hidden, hidden) for gate in order]), 0)

    x = x if time_major else swapaxes(x, 0, 1)
    steps, batch = x.shape[:2]
    states = states if isinstance(states, tuple | list) else [states] * count
    initial = [None if state is None else expand_dims(broadcast_to(state, (batch, hidden)), 0) for state in states]
    y, *finals = nodes(
        op_type,
        x,
        reordered(weight),
        reordered(recurrence),
        concatenate([reordered(input_bias), reordered(hidden_bias)], 1),
        None,
        *initial,
        gives=[x.type.with_shape((steps, 1, batch, hidden)), *[x.type.with_shape((1, batch, hidden))] * count],
        hidden_size=hidden,
        direction="reverse" if is_reverse else None,
        activations=[_ACTIVATIONS[name] for name in activations],
        **attributes,
    )
    y = reshaped(y, (steps, batch, hidden))
    return [y if time_major else swapaxes(y, 0, 1), *(reshaped(state, (batch, hidden)) for state in finals)]


@whole("RNN", "simple_rnn")
def _rnn(*arguments: Any, activation: Any, clip: Any) -> list[Tensor] | None:
    return _recurrent("RNN", [0], arguments, [activation], clip=clip)


@whole("GRU", "gru")
def _gru(*arguments: Any, activations: Any, clip: Any, reset_after: bool) -> list[Tensor] | None:
    return _recurrent("GRU", [1, 0, 2], arguments, activations, clip=clip, linear_before_reset=int(reset_after))


@whole("LSTM", "lstm")
def _lstm(*arguments: Any, activations: Any, clip: Any, input_forget: bool, **extras: Any) -> list[Tensor] | None:
    if input_forget or any(extra is not None for extra in extras.values()):
        return None
    return _recurrent("LSTM", [0, 3, 1, 2], arguments, activations, clip=clip)
