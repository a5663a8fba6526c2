import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case

IDS, TABLE, OFFSETS = np.array([4, 0, 2, 1, 3, 2, 0]), normal(5, 4), np.array([0, 3, 3])


def embedding_bag(x, weight, offsets, mode="mean", per_sample_weights=None, padding_idx=None):
    rows = weight[x] if per_sample_weights is None else weight[x] * per_sample_weights[:, None]
    owners = np.array([np.flatnonzero(offsets <= place)[-1] for place in range(len(x))])
    bags = [rows[(owners == bag) & (x != padding_idx)] for bag in range(len(offsets))]
    return np.stack([getattr(np, mode)(bag, 0) if len(bag) else np.zeros_like(weight[0]) for bag in bags])


SAMPLES = [
    Case(pk.embedding_bag, IDS, TABLE, OFFSETS, padding_idx=2, reference=embedding_bag),
    Case(pk.embedding_bag, IDS, TABLE, OFFSETS, "max", reference=embedding_bag),
    Case(pk.embedding_bag, IDS, TABLE, OFFSETS, "sum", normal(7), reference=embedding_bag),
]
