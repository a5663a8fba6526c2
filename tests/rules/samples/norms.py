import numpy as np
from scipy.spatial import distance

import pirkit as pk
from tests.rules.sample_arrays import in_float64, normal
from tests.rules.sample_table import Case

X, Y = normal(3, 4), normal(3, 4, seed=1)
norm = in_float64(lambda x, p=2, axis=-1, keepdim=False: np.linalg.norm(x, p, axis, keepdim))


def cosines(x, y):
    return [1 - distance.cosine(a, b) for a, b in zip(x, y, strict=True)]


SAMPLES = [
    *(Case(pk.p_norm, X, p, reference=norm) for p in (2, 0, 1, 0.5, -1.5, np.inf, -np.inf)),
    Case(pk.p_norm, X, 3, asvector=True, reference=lambda x, p, asvector: norm(x.ravel(), p)),
    Case(pk.norm, normal(2, 3, 4), "fro", (0, 2), keepdim=True, reference=norm),
    Case(pk.squared_l2_norm, X, reference=in_float64(lambda x: [np.vdot(x, x)])),
    Case(pk.dist, X, Y[0], 1, reference=lambda x, y, p: norm((x - y).ravel(), p)),
    Case(pk.pairwise_distance, X, Y, reference=in_float64(lambda x, y: norm(x - y + 1e-6))),
    Case(pk.normalize, X, reference=lambda x: x / norm(x, keepdim=True)),
    Case(pk.cosine_similarity, X, Y, reference=in_float64(cosines)),
    Case(pk.clip_by_norm, X, 2, reference=in_float64(lambda x, limit: x * min(1, limit / np.linalg.norm(x)))),
]
