"""onnxruntime's attention ops, and its rotary embedding."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from pir import Tensor, dims
from pir.dims import Dim
from pir.ops import (
    arange,
    as_tensor,
    broadcast_to,
    concatenate,
    expand_dims,
    gather_axes,
    iota,
    maximum,
    minimum,
    require,
    swapaxes,
    where,
    with_shape,
    zeros,
)
from pir.ops.stretching import stretched_to
from pirkit.formats.onnx_import.converters.attention import merged_heads, split_heads
from pirkit.formats.onnx_import.converters.onnxruntime_layers import plus
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.onnx_import.tensors import element_type
from pirkit.formats.onnxruntime_ops import MS
from prim_rules.arguments import divided, has_rank, in_range
from prim_rules.attention import attention, rotary_embedding
from prim_rules.dense import linear
from prim_rules.normalizations import rms_norm
from prim_rules.padded_attention import (
    block_sparse_bias,
    causal_bias,
    dequantize_cache,
    extend_cache,
    follow_beams,
    padding_bias,
    past_lengths,
    quantize_cache,
    ragged_attention,
    slide_cache,
    write_cache,
)
from prim_rules.shapes import narrow, split, stack


def _heads_first(node: Node, x: Tensor, heads: Dim) -> Tensor:
    return swapaxes(split_heads(node, x, heads), 1, 2)


def _angles(node: Node, cache_at: int, positions: Tensor, pairs: Dim | None = None) -> tuple[Tensor, Tensor]:
    """The cosines and the sines, as [batch, 1, length, pairs]."""
    caches = [node.input(cache_at), node.input(cache_at + 1)]
    if any(cache.ndim != 2 for cache in caches) or positions.ndim != 2:
        raise node.invalid(f"the caches and the positions must be matrices, but are {caches[0].type}, {positions.type}")
    if pairs is not None and caches[0].shape[1] != pairs:  # the kernel takes the rows of a wider one to be this long
        length = caches[0].shape[0]
        caches = [narrow(x.reshape([x.size]), 0, 0, length * pairs).reshape([length, pairs]) for x in caches]
    cos, sin = (expand_dims(gather_axes(cache, [positions], [0], wrap=False), 1) for cache in caches)
    return cos, sin


def _rotated(node: Node, angles: Callable[[Tensor, Dim], tuple[Tensor, Tensor]]) -> Tensor:
    """`angles` takes the input with its heads first, and the number of pairs."""
    x = original = node.input(0)
    width = node["rotary_embedding_dim"]
    if x.ndim != 4:
        size = 2 * node.input(2).shape[-1]
        heads = node["num_heads"] if width else divided(x.shape[-1], size, f"{node.op_type}: the hidden size")
        x = _heads_first(node, x, heads)
    y = rotary_embedding(x, *angles(x, (width or x.shape[3]) // 2), bool(node["interleaved"]))
    return y if original.ndim == 4 else merged_heads(swapaxes(y, 1, 2))


@converts(MS + "RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    def angles(x: Tensor, pairs: Dim) -> tuple[Tensor, Tensor]:
        positions = node.input(1)
        if positions.ndim < 2:  # the first one
            positions = positions.reshape([1, 1]) + arange(x.shape[2])
        return _angles(node, 2, stretched_to(positions, [x.shape[0], None]), pairs)

    return _rotated(node, angles)


@converts(MS + "MRotaryEmbedding")
def _multimodal_rotary_embedding(node: Node) -> Tensor:
    """A token has a position in time, one in height and one in width. Each pair of features turns by one of them."""
    sections, takes_turns = node["mrope_section"], node.choice("mrope_layout", {None: False, 0: False, 1: True})

    def angles(x: Tensor, pairs: Dim) -> tuple[Tensor, Tensor]:
        if len(sections) != 3 or min(sections) < 0 or sum(sections) != pairs:
            raise node.invalid(f"mrope_section must be 3 counts that add up to {pairs}, but is {sections}")
        positions = with_shape(node.input(1), [3, x.shape[0], x.shape[2]], f"{node.op_type}: position_ids")
        pair = arange(pairs)
        takes = [
            (pair % 3 == axis) & (pair < 3 * sections[axis]) if takes_turns else pair >= sum(sections[:axis])
            for axis in (1, 2)
        ]
        cos, sin = (
            where(takes[1], width, where(takes[0], height, time))
            for time, height, width in zip(*(_angles(node, 2, each, pairs) for each in positions), strict=True)
        )
        scale = node.get("scale", 1)
        return (cos, sin) if scale == 1 else (cos * scale, sin * scale)

    return _rotated(node, angles)


def _grouped_heads(node: Node) -> list[Tensor]:
    """The queries, the keys and the values, which the first input may hold side by side."""
    counts = node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]
    if node.optional(1) is None:
        return split(_heads_first(node, node.input(0), sum(counts)), counts, 1)
    return [_heads_first(node, node.input(i), counts[i]) for i in range(3)]


@converts(MS + "SparseAttention")
def _sparse_attention(node: Node) -> Any:
    """onnxruntime writes to the caches in place, so their other rows stay."""
    query, key, value = _grouped_heads(node)
    (batch, heads, new, _), (total,) = query.shape, node.dims(7)
    lengths = node.input(8).reshape([batch])
    starts = past_lengths(lengths, new)
    positions = expand_dims(starts, 1) + iota([1, new], 1)
    if node["do_rotary"]:
        angles = _angles(node, 9, positions)
        query, key = (rotary_embedding(x, *angles, bool(node["rotary_interleaved"])) for x in (query, key))
    caches = write_cache(node.input(3), key, starts), write_cache(node.input(4), value, starts)
    layout = node.input(5), node.input(6)
    bias = block_sparse_bias(*layout, positions, heads, total, node["sparse_block_size"], query.dtype)
    key, value = (narrow(cache, 2, 0, total) for cache in caches)
    y = ragged_attention(query, key, value, lengths, bias, scale=node["scale"] or None)
    return merged_heads(swapaxes(y, 1, 2)), *caches


@converts(MS + "GroupQueryAttention")
def _group_query_attention(node: Node) -> Any:
    query, key, value = _grouped_heads(node)
    batch, heads, new, size = query.shape
    lengths, (total,) = node.input(5).reshape([batch]) + 1, node.dims(6)
    require(total, ">=", new, f"{node.op_type}: total_sequence_length must count the new tokens")
    # onnxruntime's own limit. Stating it lets a check choose sizes at which onnxruntime can run the source.
    message = f"{node.op_type}: several tokens can follow a cache only in a batch of 1"
    require(dims.dim_max(batch - 1, 0) * dims.dim_max(new - 1, 0) * (total - new), "==", 0, message)
    is_first_prompt = as_tensor(total) == new
    lengths = where(is_first_prompt, minimum(lengths.astype("int64"), new), lengths)
    starts = past_lengths(lengths, new)
    if node.optional(14) is not None or node.optional(15) is not None:
        query, key = (
            rms_norm(x, [size], node.input(at), node.get(f"{side}_norm_epsilon", node["qk_norm_epsilon"]))
            for x, at, side in ((query, 14, "q"), (key, 15, "k"))
        )
    if node["do_rotary"]:
        positions, steps = node.optional(9), iota([1, new], 1)
        if positions is None:
            positions = expand_dims(starts, 1) + steps
        else:  # of those of a first prompt, only the first is read
            positions = where(is_first_prompt, positions[0, 0] + steps, narrow(positions, 1, 0, new))
        angles = _angles(node, 7, positions)
        query, key = (rotary_embedding(x, *angles, bool(node["rotary_interleaved"])) for x in (query, key))

    key, value = _as_cached(node, key, "k"), _as_cached(node, value, "v")

    def present(x: Tensor, past: Tensor | None) -> Tensor:
        past = narrow(x, 2, 0, 0) if past is None else past
        capacity = dims.dim_max(total, held := past.shape[2])
        message = f"{node.op_type}: the cache must have room for total_sequence_length, or grow by the new tokens"
        require((capacity - held) * (capacity - held - new), "==", 0, message)
        return extend_cache(past, x, starts, capacity)

    bias, sinks, window = _bias(node, 10, query), node.optional(11), node["local_window_size"]
    if node["sliding_window_cache"]:
        lengths = in_range(lengths, new, None, f"{node.op_type}: a sliding cache takes no padding, so each length")
        key, dropped, next_key = slide_cache(node.input(3), key, starts, window)
        value, _, next_value = slide_cache(node.input(4), value, starts, window)
        lengths, bias = lengths - dropped, None if bias is None else _columns_from(bias, dropped, key.shape[2])
    else:
        next_key, next_value = key, value = present(key, node.optional(3)), present(value, node.optional(4))
    sinks = zeros([heads], query.dtype) if sinks is None and node["smooth_softmax"] == 1 else sinks
    options: dict[str, Any] = {"is_causal": bool(node["causal"]), "window": window if window >= 0 else None}
    options |= {"scale": node["scale"] or None, "softcap": max(node.get("softcap", 0), 0) or None}
    # Only onnxruntime's flash kernel, which has none of these, moves the window on over a prompt's padding.
    if window >= 0 and (query.dtype != "float32" or options["softcap"] or sinks is not None or node.wants(3)):
        options["window_stops"] = True
    key, value = _from_cache(node, key, "k"), _from_cache(node, value, "v")
    if not node.wants(3):
        y = ragged_attention(query, key, value, lengths, bias, sinks, **options)
        return merged_heads(swapaxes(y, 1, 2)), next_key, next_value
    if node["sliding_window_cache"]:
        raise node.unsupported("the scores of a sliding cache")
    stage = node.choice("qk_output", {1: "masked", 2: "normalized"})
    y, scores = ragged_attention(query, key, value, lengths, bias, sinks, return_scores=stage, **options)
    scores = narrow(where(scores == -math.inf, 0, scores), 3, 0, total)
    return merged_heads(swapaxes(y, 1, 2)), next_key, next_value, scores


def _is_quantized(node: Node, side: str) -> bool:
    return node.choice(f"{side}_quant_type", {"NONE": False, "PER_TENSOR": True, "PER_CHANNEL": True})


def _as_cached(node: Node, x: Tensor, side: str) -> Tensor:
    """New keys or values, whose `side` is "k" or "v". The queries see them as the cache holds them."""
    if not _is_quantized(node, side):
        return x
    dtype, bits = node.input(3 + "kv".index(side)).dtype, node["kv_cache_bit_width"]
    if dtype.itemsize != 1 or bits != (4 if dtype == "uint8" else 8):
        raise node.invalid(f"a quantised cache has 8 bits, or 4 in uint8, but it has {bits} in {dtype}")
    return quantize_cache(x, node.input(12 + "kv".index(side)), dtype)


def _from_cache(node: Node, x: Tensor, side: str) -> Tensor:
    if not _is_quantized(node, side):
        return x
    return dequantize_cache(x, node.input(12 + "kv".index(side))).astype(node.input(0).dtype)


def _columns_from(bias: Tensor, firsts: Tensor, count: Dim) -> Tensor:
    """Those past the end are of keys that no query sees."""
    columns = minimum(expand_dims(firsts, 1) + iota([1, count], 1), bias.shape[3] - 1)
    return gather_axes(broadcast_to(bias, [*firsts.shape, *bias.shape[1:]]), [columns], [3], batch=1, wrap=False)


def _bias(node: Node, position: int, query: Tensor) -> Tensor | None:
    bias = node.optional(position)
    return None if bias is None else stretched_to(bias, [*query.shape[:3], None])


def _attended(node: Node, qkv: list[Tensor], past: Any, mask: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """The output, all keys and values, and the scores if the node has them."""
    query, key, value = qkv
    if past is not None:
        key, value = concatenate([past[0], key], 2), concatenate([past[1], value], 2)
    if mask is not None:
        mask = stretched_to(mask, [query.shape[0], key.shape[2]]) if mask.ndim == 2 else mask
        hiding = padding_bias(mask, query.shape[0], key.shape[2], node.get("mask_filter_value", -10000.0), query.dtype)
        bias = hiding if bias is None else hiding + bias
    options: dict[str, Any] = {"scale": node["scale"] or None, "offset": 0 if past is None else past[0].shape[2]}
    is_causal = bool(node["unidirectional"])
    if is_causal and qkv[1].shape[2] != query.shape[2]:
        hiding = causal_bias(query.shape[2], key.shape[2], options["offset"], query.dtype)
        bias, is_causal = hiding if bias is None else bias + hiding, False
    if not node.wants(3):
        y = attention(query, key, value, bias, is_causal=is_causal, **options)
        return [merged_heads(swapaxes(y, 1, 2)), key, value]
    y, scores = attention(query, key, value, bias, is_causal=is_causal, return_scores="masked", **options)
    declared = node.frame.declared.get(node.proto.output[3])  # nothing else says which dtype the scores have
    if declared and (code := declared.type.tensor_type.elem_type):
        scores = scores.astype(element_type(code, "the scores"))
    return [merged_heads(swapaxes(y, 1, 2)), key, value, maximum(scores, float(ml_dtypes.finfo(scores.dtype).min))]


def self_attention(node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias_at: int) -> Any:
    """From queries, keys and values that lie side by side. The cache has keys and values along its first axis."""
    qkv = [_heads_first(node, x, node["num_heads"]) for x in split(projected, node["qkv_hidden_sizes"] or 3, -1)]
    past = None if past is None else with_shape(past, [2, *past.shape[1:]], f"{node.op_type}: past")
    y, key, value = _attended(node, qkv, past, mask, _bias(node, bias_at, qkv[0]))
    return (y, stack([key, value])) if node.wants(1) else y


@converts(MS + "Attention")
def _attention(node: Node) -> Any:
    projected = linear(node.of_one_dtype(0, 1)[0], node.input(1), node.optional(2))
    return self_attention(node, projected, node.optional(3), node.optional(4), 5)


def _biased_heads(node: Node, qkv: list[Tensor], bias: Tensor | None) -> list[Tensor]:
    if len(qkv) != 3:
        raise node.invalid("it needs a query, a key and a value, apart or packed")
    if bias is not None:  # keys and values that have their heads first come from a cache, and have their bias already
        biases = split(bias, [qkv[0].shape[-1], qkv[0].shape[-1], -1])
        qkv = [x if x.ndim == 4 else plus(x, part, node) for x, part in zip(qkv, biases, strict=True)]
    return [x if x.ndim == 4 else _heads_first(node, x, node["num_heads"]) for x in qkv]


def _attended_with_cache(node: Node, qkv: list[Tensor], mask_at: int) -> list[Tensor]:
    """After the mask come the bias, the caches, and how many of their rows are filled if not all."""
    mask, bias = node.optional(mask_at), _bias(node, mask_at + 1, qkv[0])
    if node.optional(mask_at + 2) is None:
        return _attended(node, qkv, None, mask, bias)
    caches = [node.input(mask_at + 2), node.input(mask_at + 3)]
    if node.optional(mask_at + 4) is None:
        return _attended(node, qkv, caches, mask, bias)
    (held,), (batch, _, new, _) = node.dims(mask_at + 4), qkv[1].shape
    require(caches[0].shape[2], ">=", held + new, f"{node.op_type}: the cache must have room for the new tokens")
    past = [narrow(cache, 2, 0, held) for cache in caches]
    if (sources := node.optional(9)) is not None:
        has_rank(sources, (3,), f"{node.op_type}: cache_indirection")
        own = iota([1, sources.shape[1], 1], 1)  # the kernel follows the beams only for a single token
        sources = where(as_tensor(new) == 1, narrow(sources, 2, 0, held), own)
        past = [follow_beams(x, sources) for x in past]
    y, _, _, *scores = _attended(node, qkv, past, mask, bias)
    starts = broadcast_to(as_tensor(held), [batch])
    return [y, *(write_cache(cache, x, starts) for cache, x in zip(caches, qkv[1:], strict=True)), *scores]


@converts(MS + "MultiHeadAttention")
def _multi_head_attention(node: Node) -> Any:
    qkv = [x for x in node.inputs[:3] if x is not None]
    if qkv[-1].ndim == 5:  # [batch, length, heads, which, size]
        qkv = [*qkv[:-1], *(merged_heads(qkv[-1][:, :, :, which]) for which in range(4 - len(qkv)))]
    return _attended_with_cache(node, _biased_heads(node, qkv, node.optional(3)), 4)


@converts(MS + "DecoderMaskedMultiHeadAttention")
def _decoder_attention(node: Node) -> Any:
    x = node.input(0)
    require(x.shape[1] if x.ndim == 3 else 0, "==", 1, f"{node.op_type}: the query must be [batch, 1, size]")
    qkv = split(x, 3, -1) if node.optional(1) is None else node.of_one_dtype(0, 1, 2)
    return _attended_with_cache(node, _biased_heads(node, qkv, node.optional(10)), 3)
