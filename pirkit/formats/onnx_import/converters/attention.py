"""Attention, rotary embeddings and Einsum."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor, dtypes
from pir.dims import Dim, Shape, SymDim
from pir.ops import as_tensor, expand_dims, gather_axes, iota, pad_constant, require, swapaxes, where, with_shape
from pir.ops.movement import reshaped
from pir.ops.stretching import stretched_to
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.shape_conventions import stretched_einsum
from prim_rules.arguments import divided
from prim_rules.attention import attention, cached_attention, rotary_embedding
from prim_rules.linear_attention import linear_attention

_SCORES = {0: "scaled", 1: "capped", 2: "masked", 3: "normalized"}
UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def split_heads(node: Node, x: Tensor, heads: Any) -> Tensor:
    """[batch, length, heads * size] as [batch, length, heads, size]."""
    if x.ndim != 3 or heads is None or heads < 1:
        raise node.invalid(f"packed heads need an input of rank 3 and a count, but they are {x.type} and {heads}")
    return reshaped(x, [*x.shape[:2], heads, divided(x.shape[2], heads, f"{node.op_type}: the hidden size")])


def merged_heads(x: Tensor) -> Tensor:
    return reshaped(x, [*x.shape[:2], x.shape[2] * x.shape[3]])


def _mask(node: Node, queries: Shape, keys: Dim, dtype: dtypes.DType) -> Tensor | None:
    """The node's mask, filled up to the number of keys, with the padding of an external cache hidden too."""
    mask, lengths = node.optional(3), node.optional(6)
    if mask is not None:
        mask = mask.astype(dtype) if mask.dtype in dtypes.INTEGERS else mask
        mask = stretched_to(mask, [*queries, None])
        hidden = False if mask.dtype == dtypes.BOOL else -math.inf
        if mask.ndim and (node.opset >= 24 or mask.shape[-1] != 1):
            none = [0] * (mask.ndim - 1)
            if mask.shape[-1] != keys:
                missing = keys - mask.shape[-1]
                require(missing, ">=", 0, "Attention: the mask must not be longer than the keys")
                padded = pad_constant(mask, [*none, 0], [*none, missing], hidden)
                if node.opset < 24 and isinstance(mask.shape[-1], SymDim):  # a size of 1 broadcasts
                    padded = where(
                        as_tensor(mask.shape[-1]) == 1,
                        pad_constant(mask, [*none, 0], [*none, 1 - mask.shape[-1]], hidden),
                        padded,
                    )
                mask = padded
    if lengths is None:
        return mask
    filled = iota([1, 1, 1, keys], 3) < expand_dims(lengths, (1, 2, 3))
    return filled if mask is None else where(filled, mask, hidden)


@converts("Attention")
def _attention(node: Node) -> Any:
    query, key, value = (node.input(position) for position in range(3))
    packed, past, lengths = query.ndim == 3, (node.optional(4), node.optional(5)), node.optional(6)
    if packed:
        counts = node["q_num_heads"], node["kv_num_heads"], node["kv_num_heads"]
        query, key, value = (swapaxes(split_heads(node, node.input(i), counts[i]), 1, 2) for i in range(3))
    if not query.ndim == key.ndim == value.ndim == 4:
        raise node.invalid(f"Q, K and V must have rank 3 or 4, but are {query.type}, {key.type} and {value.type}")
    if (past[0] is None) != (past[1] is None) or (past[0] is not None and lengths is not None):
        raise node.invalid("past_key and past_value go together, and not with nonpad_kv_seqlen")
    stage = node.choice("qk_matmul_output_mode", _SCORES)
    dtype = query.dtype
    query = node.in_precision(query, "softmax_precision")
    reach = (node.get(side, -1) for side in ("left_window_size", "right_window_size"))
    options = {
        "attn_mask": _mask(node, query.shape[:3], key.shape[2] + (0 if past[0] is None else past[0].shape[-2]), dtype),
        "is_causal": bool(node["is_causal"]),
        "scale": node["scale"],
        "window": tuple(None if side == -1 else side for side in reach),
        "softcap": node["softcap"] if node["softcap"] > 0 else None,
        "return_scores": stage if node.wants(3) else None,
    }
    if past[0] is not None and past[1] is not None:
        y, key, value, *scores = cached_attention(query, key, value, past[0], past[1], **options)
    else:
        offset = 0 if lengths is None else expand_dims(lengths - query.shape[2], 1)
        result = attention(query, key, value, offset=offset, **options)
        y, *scores = result if node.wants(3) else [result]
    y = merged_heads(swapaxes(y, 1, 2)) if packed else y
    return y.astype(dtype), key, value, *(each.astype(dtype) for each in scores)


@converts("LinearAttention")
def recurrent_attention(node: Node, key_heads: Dim | None = None) -> Any:
    heads, decay, beta = node["v_num_heads"] or node["kv_num_heads"], node.optional(4), node.optional(5)
    if UPDATE_RULES.get(node["update_rule"]) != (decay is not None, beta is not None):
        raise node.invalid(f"the inputs decay and beta do not fit the update_rule {node['update_rule']!r}")
    counts = node["q_num_heads"], key_heads or node["kv_num_heads"], heads
    query, key, value = (split_heads(node, node.input(i), counts[i]) for i in range(3))
    decay = None if decay is None else split_heads(node, decay, heads)
    y, *states = linear_attention(
        query, key, value, node.optional(3), decay, beta, node["scale"] or None, node.wants(2)
    )
    return merged_heads(y), *states


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    original, positions = node.input(0), node.optional(3)
    x = original if original.ndim == 4 else split_heads(node, original, node["num_heads"])
    pairs = (node["rotary_embedding_dim"] or x.shape[-1]) // 2

    def angles(cache: Tensor) -> Tensor:
        cache = cache if positions is None else gather_axes(cache, [positions], [0], wrap=False)
        cache = with_shape(cache, [*cache.shape[:2], pairs], "RotaryEmbedding: a cache, at the positions,")
        return expand_dims(cache, 1 if original.ndim == 4 else 2)

    y = rotary_embedding(x, angles(node.input(1)), angles(node.input(2)), bool(node["interleaved"]))
    return y if original.ndim == 4 else merged_heads(y)


converts("Einsum")(lambda node: stretched_einsum(node["equation"], node.inputs))
