"""Attention over a batch whose sequences differ in length."""

from __future__ import annotations

import math
from typing import Any

from pir import Tensor, dtypes, register_composite
from pir.dims import Dim
from pir.dtypes import DTypeLike
from pir.errors import ShapeError
from pir.ops import (
    as_tensor,
    broadcast_to,
    concatenate,
    expand_dims,
    floor,
    gather_axes,
    iota,
    maximum,
    minimum,
    ones,
    pad_constant,
    require,
    round,
    scatter_axes,
    swapaxes,
    where,
    with_shape,
    zeros,
)
from pir.ops.movement import reshaped
from pir.types import as_axis
from prim_rules.arguments import divided, has_dtype, has_rank, in_range, static_int, whole
from prim_rules.attention import attention
from prim_rules.elementwise import clip
from prim_rules.quantization import quantize_linear
from prim_rules.shapes import narrow, stack


@register_composite("padding_bias")
def padding_bias(mask: Tensor, batch: Dim, keys: Dim, fill: float, dtype: DTypeLike = "float32") -> Tensor:
    """What hides the padding when it is added to scores [batch, heads, queries, keys]: `fill` there, else 0.

    The integer `mask` is [batch, keys] or [batch, queries, keys], and positive where a key counts. Or it is a vector
    that begins with the end of each sequence. If it has 2 * batch entries, the starts follow.
    """
    has_dtype(mask, dtypes.INTEGERS, "padding_bias: mask")
    has_rank(mask, (1, 2, 3), "padding_bias: mask")
    batch, keys = whole(batch, "padding_bias: batch"), whole(keys, "padding_bias: keys")
    if mask.ndim > 1:
        counts = expand_dims(mask, (1, 2) if mask.ndim == 2 else 1) > 0
    else:
        position, bounds = iota([1, 1, 1, keys], 3), expand_dims(mask, (1, 2, 3))
        counts = position < narrow(bounds, 0, 0, batch)
        if mask.size != batch:
            starts = narrow(pad_constant(bounds, [0] * 4, [batch, 0, 0, 0]), 0, batch, batch)
            counts = counts & (position >= where(as_tensor(mask.size) == 2 * batch, starts, 0))
    return where(counts, zeros((), dtype), fill)


@register_composite("causal_bias")
def causal_bias(queries: Dim, keys: Dim, offset: Dim = 0, dtype: DTypeLike = "float32") -> Tensor:
    """[queries, keys], with -inf where a key lies after a query's position plus `offset`. The last query sees all."""
    shape = [whole(queries, "causal_bias: queries"), whole(keys, "causal_bias: keys")]
    query = iota(shape, 0)
    counts = (iota(shape, 1) <= query + whole(offset, "causal_bias: offset")) | (query == shape[0] - 1)
    return where(counts, zeros((), dtype), -math.inf)


def past_lengths(lengths: Tensor, new: Dim) -> Tensor:
    """How many of each sequence's tokens were cached before. A first prompt is padded at its end, and has none."""
    return maximum(lengths.astype(dtypes.INT64) - new, 0)


@register_composite("extend_cache")
def extend_cache(past: Tensor, new: Tensor, starts: Tensor, capacity: Dim) -> Tensor:
    """A cache [batch, heads, capacity, size]: each sequence's `past` up to its start, then `new`, then zeros."""
    has_rank(new, (4,), "extend_cache: new")
    has_rank(past, (4,), "extend_cache: past")
    (batch, heads, count, size), held = new.shape, past.shape[2]
    past = with_shape(past, [batch, heads, held, size], "extend_cache: past, to match new,")
    starts = in_range(with_shape(starts, [batch], "extend_cache: starts"), 0, held, "the number of cached tokens")
    capacity, start = whole(capacity, "extend_cache: capacity"), expand_dims(starts, 1)
    position = iota([1, capacity], 1)
    source = where((position >= start) & (position < start + count), position - start, count)
    fresh = gather_axes(pad_constant(new, [0] * 4, [0, 0, 1, 0]), [source], [2], batch=1, wrap=False)
    kept = pad_constant(past, [0] * 4, [0, 0, capacity - held, 0])
    return where(expand_dims(position < start, (1, 3)), kept, fresh)


@register_composite("write_cache")
def write_cache(cache: Tensor, new: Tensor, starts: Tensor | None, axis: int = -2, circular: bool = False) -> Tensor:
    """`cache`, with `new` over its rows along `axis` from `starts`[batch] on. If `circular`, they wrap round."""
    if (axis := as_axis(axis, cache.ndim)) == 0 or new.ndim != cache.ndim:
        raise ShapeError(f"write_cache: new must have the rank of {cache.type}, and the axis cannot be the batch's")
    batch = cache.shape[:1]
    starts = zeros(batch, dtypes.INT64) if starts is None else with_shape(starts, batch, "write_cache: starts")
    new = with_shape(new, (*cache.shape[:axis], new.shape[axis], *cache.shape[axis + 1 :]), "write_cache: new")
    positions = expand_dims(starts, 1) + iota([1, new.shape[axis]], 1)
    positions = positions % cache.shape[axis] if circular else positions
    return scatter_axes(cache, new, [positions], [axis], batch=1, wrap=False)


@register_composite("follow_beams")
def follow_beams(cache: Tensor, sources: Tensor) -> Tensor:
    """A cache [batch * beams, heads, length, size], with each row from the beam in sources[batch, beams, length]."""
    has_rank(cache, (4,), "follow_beams: cache")
    has_rank(sources, (3,), "follow_beams: sources")
    (batch, beams, _), length = sources.shape, cache.shape[2]
    cache = with_shape(cache, [batch * beams, *cache.shape[1:]], "follow_beams: cache")
    sources = in_range(with_shape(sources, [batch, beams, length], "follow_beams: sources"), 0, beams - 1, "a beam")
    rows = reshaped(iota([batch, 1, 1], 0) * beams + sources, [batch * beams, length])
    return swapaxes(gather_axes(swapaxes(cache, 1, 2), [rows, iota([1, length], 1)], [0, 1], wrap=False), 1, 2)


def _channel_scales(scale: Tensor, heads: Dim, size: Dim) -> Tensor:
    return reshaped(scale, [] if scale.size == 1 else [heads, 1, size])


@register_composite("quantize_cache")
def quantize_cache(x: Tensor, scale: Tensor, dtype: DTypeLike) -> Tensor:
    """x[batch, heads, length, size] in steps of `scale`: one number, or one for each head's channel.

    In uint8 a byte holds two codes of 4 bits, each plus 8, the first in its low half.
    """
    has_rank(x, (4,), "quantize_cache: x")
    steps = x.astype(scale.dtype) / _channel_scales(scale, x.shape[1], x.shape[3])
    if dtypes.as_dtype(dtype) != "uint8":
        return quantize_linear(steps, ones((), scale.dtype), dtype=dtype)
    pairs = reshaped(clip(round(steps), -8, 7) + 8, [*x.shape[:3], divided(x.shape[3], 2, "quantize_cache: size"), 2])
    return (pairs[..., 0] + 16 * pairs[..., 1]).astype(dtype)


@register_composite("dequantize_cache")
def dequantize_cache(codes: Tensor, scale: Tensor) -> Tensor:
    """The inverse of quantize_cache."""
    has_rank(codes, (4,), "dequantize_cache: codes")
    steps = codes.astype(scale.dtype)
    if codes.dtype == "uint8":
        high = floor(steps / 16)
        steps = reshaped(stack([steps - 16 * high, high], 4), [*codes.shape[:3], 2 * codes.shape[3]]) - 8
    return steps * _channel_scales(scale, steps.shape[1], steps.shape[3])


@register_composite("block_sparse_bias")
def block_sparse_bias(
    row_starts: Tensor,
    columns: Tensor,
    positions: Tensor,
    heads: Dim,
    keys: Dim,
    block_size: int,
    dtype: DTypeLike = "float32",
) -> Tensor:
    """What hides blocks of scores [batch, heads, queries, keys] when it is added to them: -inf there, else 0.

    The heads take the layouts in turn. Each lists the blocks that count as compressed sparse rows, in
    row_starts[layouts, blocks + 1] and columns[layouts, entries]. The queries lie at positions[batch, queries].
    """
    for name, each in (("row_starts", row_starts), ("columns", columns), ("positions", positions)):
        has_rank(each, (2,), f"block_sparse_bias: {name}")
        has_dtype(each, dtypes.INTEGERS, f"block_sparse_bias: {name}")
    block_size = static_int(block_size, "block_sparse_bias: block_size", at_least=1)
    layouts, blocks = row_starts.shape[0], row_starts.shape[1] - 1
    columns = with_shape(columns, [layouts, columns.shape[1]], "block_sparse_bias: columns").astype(dtypes.INT64)
    # A layout's padding lies past its last row, and so lands in a spare one.
    rows = (expand_dims(narrow(row_starts, 1, 1, blocks), 1) <= iota([1, columns.shape[1], 1], 1)).sum(2)
    places = [iota(columns.shape, 0), rows, where(rows < blocks, columns, 0)]
    table = zeros([layouts, blocks + 1, blocks], "int32")
    table = narrow(scatter_axes(table, ones(columns.shape, "int32"), places, [0, 1, 2], wrap=False), 1, 0, blocks)
    table = gather_axes(table, [iota([whole(heads, "block_sparse_bias: heads")], 0) % layouts], [0], wrap=False)
    table = gather_axes(table, [positions // block_size], [1], wrap=False)
    table = gather_axes(table, [iota([whole(keys, "block_sparse_bias: keys")], 0) // block_size], [3], wrap=False)
    return where(swapaxes(table, 0, 1) > 0, zeros((), dtype), -math.inf)


@register_composite("slide_cache")
def slide_cache(past: Tensor, new: Tensor, seen: Tensor, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """Add `new` to a cache [batch, heads, capacity, size] that keeps at least the last `window` of seen[batch] tokens.

    A full cache drops all but window - 1 rows to take the next one. Its rows lie in order, and zeros follow them.
    Returns all old and new rows, how many tokens of each sequence lie before those, and the next cache.
    """
    has_rank(past, (4,), "slide_cache: past")
    has_rank(new, (4,), "slide_cache: new")
    capacity, count = past.shape[2], new.shape[2]
    require(capacity, ">=", static_int(window, "slide_cache: window", at_least=1), "the cache must hold a window")
    seen = with_shape(seen, past.shape[:1], "slide_cache: seen").astype(dtypes.INT64)

    def dropped(tokens: Tensor) -> Tensor:
        step = capacity - window + 1
        return (maximum(tokens - capacity, 0) + (step - 1)) // step * step

    before, after = dropped(seen), dropped(seen + count)
    rows = extend_cache(past, new, seen - before, capacity + count)
    padded = pad_constant(rows, [0] * 4, [0, 0, 1, 0])
    places = minimum(expand_dims(after - before, 1) + iota([1, capacity], 1), capacity + count)
    return rows, before, gather_axes(padded, [places], [2], batch=1, wrap=False)


@register_composite("ragged_attention")
def ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    is_causal: bool = True,
    window: int | None = None,
    window_stops: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    return_scores: str | None = None,
) -> Any:
    """`attention` on [batch, heads, length, size], to caches of which only the first `lengths`[batch] rows are filled.

    The queries are the last tokens of each sequence, or all of it and then padding. Each sees at most `window` keys,
    its own included; with `window_stops`, padding sees those of the last token. `bias` is added to the scores, and may
    end where the longest sequence does. `sinks`[heads] are the scores of one more key, which every query sees and
    whose value is 0.
    """
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ShapeError(f"ragged_attention: query, key and value must have rank 4, but query is {query.type}")
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    has_dtype(lengths, dtypes.INTEGERS, "ragged_attention: lengths")
    lengths = in_range(with_shape(lengths, [batch], "ragged_attention: lengths"), 0, keys, "a sequence's length")
    lengths = expand_dims(lengths, (1, 2, 3))
    position, own = iota([1, 1, 1, keys], 3), past_lengths(lengths, queries) + iota([1, 1, queries, 1], 2)
    mask = position < lengths
    if is_causal:
        mask = mask & (position <= own)
    if window is not None:
        own = minimum(own, lengths.astype(own.dtype) - 1) if window_stops else own
        mask = mask & (position > own - static_int(window, "ragged_attention: window", at_least=0))
    if bias is not None:
        has_rank(bias, (4,), "ragged_attention: bias")
        mask = where(mask, pad_constant(bias, [0] * 4, [0, 0, 0, keys - bias.shape[3]]), -math.inf)
    if sinks is not None:
        mask = where(mask, zeros((), query.dtype), -math.inf) if bias is None else mask
        sink = reshaped(with_shape(sinks, [heads], "ragged_attention: sinks"), [heads, 1, 1]).astype(mask.dtype)
        mask = concatenate([broadcast_to(x, [batch, heads, queries, x.shape[-1]]) for x in (mask, sink)], 3)
        key, value = (pad_constant(x, [0] * 4, [0, 0, 1, 0]) for x in (key, value))
    y = attention(query, key, value, mask, scale=scale, softcap=softcap, return_scores=return_scores)
    return y if return_scores is None else (y[0], narrow(y[1], 3, 0, keys))
