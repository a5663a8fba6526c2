import numpy as np

import pirkit as pk
from tests.rules.layer_references import F, in_torch, torch
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def heads_first(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=query.ndim == 4
    )


@in_torch
def length_first(query, key, value, *arguments, **options):
    return heads_first(*(x.transpose(1, 2) for x in (query, key, value)), *arguments, **options).transpose(1, 2)


@in_torch
def capped_and_windowed(query, key, value, softcap, window, offset, return_scores):
    scores = softcap * torch.tanh(query @ key.mT / query.shape[-1] ** 0.5 / softcap)
    hidden = ~torch.ones(scores.shape[-2:], dtype=torch.bool).triu(offset - window[0]).tril(offset + window[1])
    weights = scores.masked_fill(hidden, -np.inf).softmax(-1).nan_to_num()
    return weights @ value, weights


@in_torch
def cached(query, key, value, past_key, past_value, is_causal):
    key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(past_key.shape[2])
    return heads_first(query, key, value, mask), key, value


def rotary_embedding(x, cos, sin, interleaved=False):
    n, y = cos.shape[-1], x.copy()
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


q, k, v = normal(2, 6, 4, 7), normal(2, 3, 5, 7), normal(2, 3, 5, 8)
seen = normal(2, 6, 4, 5) > 0.6
paddle_layout = [np.swapaxes(x, 1, 2).copy() for x in (q, k, v)]
one_head = normal(4, 7), normal(5, 7), normal(5, 3)

SAMPLES = [
    Case(pk.attention, q, k, v, seen, reference=in_torch(heads_first)),
    Case(
        pk.attention, q, k, v, np.where(seen[0, 0], normal(4, 5), -np.inf), scale=0.3, reference=in_torch(heads_first)
    ),
    Case(pk.attention, q, k[:, :1], v[:, :1], is_causal=True, reference=in_torch(heads_first)),
    Case(pk.attention, *(40 * x.astype("float16") for x in one_head), reference=in_torch(heads_first)),
    Case(
        pk.attention,
        *one_head,
        softcap=1.5,
        window=(1, 0),
        offset=-1,
        return_scores="normalized",
        reference=capped_and_windowed,
    ),
    Case(pk.scaled_dot_product_attention, *paddle_layout, is_causal=True, reference=length_first),
    Case(pk.scaled_dot_product_attention, *paddle_layout, seen[:, :1, :1], reference=length_first),
    Case(pk.cached_attention, q, normal(2, 3, 4, 7), normal(2, 3, 4, 8), k, v, is_causal=True, reference=cached),
    Case(pk.rotary_embedding, normal(2, 5, 6), normal(5, 3), normal(5, 3, seed=1), reference=rotary_embedding),
    Case(pk.rotary_embedding, q, normal(4, 3), normal(4, 3, seed=1), True, reference=rotary_embedding),
]
