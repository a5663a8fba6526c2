import numpy as np

from prim_rules import padded_attention as rules
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case, by_formula


def padding_bias(mask, batch, keys, fill):
    if mask.ndim > 1:
        return np.where(mask > 0, 0, fill).astype("float32").reshape(batch, 1, -1, keys)
    bias = np.full((batch, 1, 1, keys), fill, "float32")
    for row in range(batch):
        bias[row, ..., mask[batch + row] if len(mask) == 2 * batch else 0 : mask[row]] = 0
    return bias


def causal_bias(queries, keys, offset):
    bias = np.triu(np.full((queries, keys), -np.inf, "float32"), offset + 1)
    bias[-1] = 0
    return bias


def extend_cache(past, new, starts, capacity):
    cache = np.zeros((*new.shape[:2], capacity, new.shape[3]), new.dtype)
    for row, start in enumerate(starts):
        cache[row, :, : start + new.shape[2]] = np.concatenate([past[row, :, :start], new[row]], 1)
    return cache


def ragged_attention(query, key, value, lengths, bias=None, sinks=None, window=99):
    y = np.zeros_like(query)
    for row, head, step in np.ndindex(query.shape[:3]):
        end = max(lengths[row] - query.shape[2], 0) + step + 1
        seen, shared = slice(max(end - window, 0), min(end, lengths[row])), head * key.shape[1] // query.shape[1]
        scores = key[row, shared, seen] @ query[row, head, step] / query.shape[3] ** 0.5
        weights = np.exp(scores + (0 if bias is None else bias[row, 0, step, seen]))
        total = weights.sum() + (0 if sinks is None else np.exp(sinks[head]))
        y[row, head, step] = weights @ value[row, shared, seen] / total
    return y


def slide_cache(past, new, seen, window):
    capacity, count = past.shape[2], new.shape[2]
    rows, cache = np.zeros((*past.shape[:2], capacity + count, past.shape[3]), past.dtype), np.zeros_like(past)
    before = []
    for sequence, tokens in enumerate(seen):
        held = [0]
        for _ in range(tokens + count):
            held.append(held[-1] + 1 if held[-1] < capacity else window)
        known = np.concatenate([past[sequence, :, : held[tokens]], new[sequence]], 1)
        rows[sequence, :, : known.shape[1]], cache[sequence, :, : held[-1]] = known, known[:, -held[-1] :]
        before.append(tokens - held[tokens])
    return rows, np.array(before), cache


def write_cache(cache, new, starts, axis=-2, circular=False):
    cache = cache.copy()
    for row, rows, start in zip(np.moveaxis(cache, axis, 1), np.moveaxis(new, axis, 1), starts, strict=True):
        row[(start + np.arange(len(rows))) % len(row)] = rows
    return cache


def block_sparse_bias(row_starts, columns, positions, heads, keys, block_size):
    bias = np.full((len(positions), heads, positions.shape[1], keys), -np.inf, "float32")
    for row, head, query in np.ndindex(bias.shape[:3]):
        layout, block = head % len(columns), positions[row, query] // block_size
        for column in columns[layout, row_starts[layout, block] : row_starts[layout, block + 1]]:
            bias[row, head, query, column * block_size : (column + 1) * block_size] = 0
    return bias


def follow_beams(cache, sources):
    y = np.empty_like(cache)
    for (row, beam, step), source in np.ndenumerate(sources):
        y[row * sources.shape[1] + beam, :, step] = cache[row * sources.shape[1] + source, :, step]
    return y


def quantize_cache(x, scale, dtype):
    steps = np.rint(x / scale)
    if dtype == "int8":
        return steps.clip(-128, 127).astype(dtype)
    codes = (steps.clip(-8, 7) + 8).astype(dtype)
    return codes[..., ::2] | codes[..., 1::2] << 4


def dequantize_cache(codes, scale):
    return (np.stack([codes & 15, codes >> 4], 4).reshape(*codes.shape[:3], -1).astype("float32") - 8) * scale


scale = abs(normal(3, 1, 4)) / 4 + 0.1
layouts = np.array([[0, 1, 2, 4], [0, 1, 3, 6]]), np.array([[0, 1, 0, 2, -1, -1], [0, 0, 1, 0, 1, 2]])
qkv = normal(2, 4, 3, 2), normal(2, 2, 5, 2), normal(2, 2, 5, 2, seed=1)

SAMPLES = [
    Case(rules.follow_beams, normal(6, 2, 4, 2), integers(0, 3, 2, 3, 4), reference=follow_beams),
    Case(rules.quantize_cache, normal(2, 3, 5, 4), scale, "uint8", reference=quantize_cache),
    Case(rules.quantize_cache, normal(2, 3, 5, 4), np.float32([0.01]), "int8", reference=quantize_cache),
    Case(rules.dequantize_cache, integers(0, 256, 2, 3, 5, 2).astype("uint8"), scale, reference=dequantize_cache),
    Case(rules.causal_bias, 3, 6, 1, reference=causal_bias),
    Case(rules.write_cache, normal(2, 3, 5, 2), normal(2, 3, 2, 2), np.array([3, 0]), reference=write_cache),
    Case(rules.write_cache, normal(2, 4), normal(2, 3), np.array([7, 2]), 1, True, reference=write_cache),
    Case(rules.block_sparse_bias, *layouts, np.array([[0, 2, 3], [3, 4, 5]]), 4, 5, 2, reference=block_sparse_bias),
    Case(rules.padding_bias, integers(0, 2, 2, 5), 2, 5, -9.0, reference=padding_bias),
    Case(rules.padding_bias, np.array([4, 5, 0, 2]), 2, 5, -9.0, reference=padding_bias),
    Case(rules.padding_bias, np.array([4, 1]), 2, 5, -9.0, reference=padding_bias),
    Case(rules.extend_cache, normal(2, 1, 4, 3), normal(2, 1, 2, 3), np.array([4, 1]), 7, reference=extend_cache),
    Case(rules.slide_cache, normal(4, 1, 5, 2), normal(4, 1, 2, 2), np.array([0, 4, 6, 11]), 3, reference=slide_cache),
    by_formula(rules.ragged_attention, *qkv, np.array([5, 2]), formula=ragged_attention),
    by_formula(
        rules.ragged_attention,
        *qkv,
        np.array([3, 4]),
        normal(2, 1, 3, 4),
        normal(4),
        window=2,
        formula=ragged_attention,
    ),
]
