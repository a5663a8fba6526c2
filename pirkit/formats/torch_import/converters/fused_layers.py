"""The single ops that torch.nn's attention and encoder layers turn into for inference."""

from __future__ import annotations

from typing import Any

from pir import Tensor
from pir.ops.movement import reshaped
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converts

_PADDING_MASK = 1


def _attended(sources: list[Tensor], heads: int, weights: list[Tensor], mask: Any, mask_type: Any) -> list[Tensor]:
    """The result and each head's attention weights. Here a mask hides a key wherever it is not 0, whatever it holds."""
    in_weight, in_bias, out_weight, out_bias = weights
    parts = zip(sources, pk.split(in_weight, 3), pk.split(in_bias, 3), strict=True)
    projected = (pk.linear(x, weight.T, bias) for x, weight, bias in parts)
    query, key, value = [pk.swapaxes(reshaped(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2) for x in projected]
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    y, shares = pk.attention(query, key, value, seen, return_scores="normalized")
    return [pk.linear(reshaped(pk.swapaxes(y, 1, 2), sources[0].shape), out_weight.T, out_bias), shares]


@converts("_native_multi_head_attention")
def multi_head_attention(call: Call, query: Tensor, key: Tensor, value: Tensor, _: int, heads: int, *rest: Any) -> Any:
    *weights, mask, need_weights, averaged, mask_type = rest
    y, shares = _attended([query, key, value], heads, weights, mask, mask_type)
    if not need_weights:
        return y, None if call.example[1] is None else pk.zeros(call.shape_of(call.example[1]), y.dtype)
    return y, pk.mean(shares, 1) if averaged else shares


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    *projections, use_gelu, norm_first, epsilon = rest[:7]
    *norms, up, up_bias, down, down_bias, mask, mask_type = rest[7:]

    def attend(x: Tensor) -> Tensor:
        return _attended([x, x, x], heads, projections, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = pk.linear(x, up.T, up_bias)
        return pk.linear(pk.gelu(hidden) if use_gelu else pk.relu(hidden), down.T, down_bias)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(pk.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = pk.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x
