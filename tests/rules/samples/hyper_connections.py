import numpy as np

from prim_rules.hyper_connections import engram_gate, merge_streams, stream_rms_norm, update_streams
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import by_formula


def normalized(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def updated(streams, update, gates, mixing):
    return np.einsum("tck,tch->tkh", mixing, streams) + gates * update[:, None]


def gated(key, query, value, key_weight, query_weight):
    score = (normalized(key, key_weight) * normalized(query, query_weight)).sum(-1, keepdims=True)
    score /= key.shape[-1] ** 0.5
    return value[:, None] / (1 + np.exp(-np.sign(score) * np.sqrt(abs(score))))


streams, gates, weight = normal(2, 3, 4), normal(2, 3, 1), normal(3, 4)

SAMPLES = [
    by_formula(stream_rms_norm, streams, weight, formula=normalized),
    by_formula(merge_streams, streams, gates, 0.5, formula=lambda x, gates, scale: scale * (x * gates).sum(1)),
    by_formula(update_streams, streams, normal(2, 4), gates, normal(2, 3, 3), formula=updated),
    by_formula(
        engram_gate, streams, normal(2, 3, 4, seed=1), normal(2, 4), weight, normal(3, 4, seed=1), formula=gated
    ),
]
