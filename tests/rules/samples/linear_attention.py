import numpy as np

from prim_rules import linear_attention as rules
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def linear_attention(query, key, value, state, decay, beta):
    y = np.empty_like(value)
    for t in range(query.shape[1]):
        state = state * np.exp(decay[:, t, ..., None])
        surprise = value[:, t] - np.einsum("bhk,bhkv->bhv", key[:, t], state)
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], key[:, t], surprise)
        y[:, t] = np.einsum("bhk,bhkv->bhv", query[:, t], state) / query.shape[-1] ** 0.5
    return y, state


k, v = normal(2, 3, 5, 7), normal(2, 3, 5, 8)

SAMPLES = [
    Case(
        rules.linear_attention,
        k,
        normal(2, 3, 5, 7, seed=1) / 3,
        v,
        normal(2, 5, 7, 8),
        -abs(k),
        normal(2, 3, 5),
        reference=linear_attention,
    ),
]
