import numpy as np
from scipy import special

import pirkit as pk
from tests.rules.sample_arrays import between, floats, integers, normal
from tests.rules.sample_table import by_formula

X, Y, Z = (normal(3, 4, scale=2, seed=seed) for seed in range(3))
P, Q = (between(0.05, 0.95, 3, 4, seed=seed) for seed in range(2))
SIGNS = np.sign(Z).astype("int64")
CLASSES = integers(0, 4, 3, 2)


def binary_entropy(p, label, pos_weight=1):
    return -pos_weight * special.xlogy(label, p) - special.xlogy(1 - label, 1 - p)


def ignoring(x, label, normalize):
    return np.where(label == -100, 0, binary_entropy(special.expit(x), label)) / np.sum(label != -100)


def log_weighted(x, label, log_weight):
    return (1 - label) * x - log_weight * special.log_expit(x)


def weighted_logits(x, label, weight, pos_weight):
    return np.mean(weight * binary_entropy(special.expit(x), label, pos_weight))


def focal(x, label):
    p = special.expit(x)
    return np.sum(np.where(label, -0.25 * (1 - p) ** 2 * np.log(p), -0.75 * p**2 * np.log(1 - p)))


def weighted_nll(x, label, weight, ignore_index):
    places = [place for place in np.ndindex(label.shape) if label[place] != ignore_index]
    return np.average([-x[n, label[n, i], i] for n, i in places], weights=[weight[label[p]] for p in places])


def cosine_embedding(x, y, label, margin):
    cosine = np.sum(x * y, 1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    return np.mean(np.where(label == 1, 1 - cosine, np.maximum(cosine - margin, 0)))


def triplet(x, y, z, swap):
    near, far, other = (np.linalg.norm(a - b + 1e-6, axis=1) for a, b in [(x, y), (x, z), (y, z)])
    return np.mean(np.maximum(near - np.minimum(far, other) + 1, 0))


SAMPLES = [
    by_formula(pk.square_error_cost, X, Y, formula=lambda x, y: np.square(x - y)),
    by_formula(pk.mse_loss, X, Y, formula=lambda x, y: np.square(x - y).mean()),
    by_formula(pk.l1_loss, X, Y, "sum", formula=lambda x, y, _: np.abs(x - y).sum()),
    by_formula(pk.huber_loss, X, Y, 1.5, formula=lambda x, y, delta: special.huber(delta, x - y)),
    by_formula(pk.smooth_l1_loss, X, Y, delta=2, formula=lambda x, y, delta: special.huber(delta, x - y).mean()),
    by_formula(pk.bce_loss, P, Q, formula=binary_entropy),
    by_formula(pk.binary_cross_entropy, P, Q, P[0], formula=lambda p, q, w: np.mean(w * binary_entropy(p, q))),
    by_formula(pk.log_loss, P, Q, 0.01, formula=lambda p, q, e: -q * np.log(p + e) - (1 - q) * np.log(1 - p + e)),
    by_formula(pk.sigmoid_cross_entropy_with_logits, X, Q, formula=lambda x, q: binary_entropy(special.expit(x), q)),
    by_formula(pk.sigmoid_cross_entropy_with_logits, X[0], np.array([0, -100, 1, 1]), normalize=True, formula=ignoring),
    by_formula(pk.sigmoid_cross_entropy_with_logits, X, Q, log_weight=P * 3, formula=log_weighted),
    by_formula(pk.binary_cross_entropy_with_logits, X, Q, P, pos_weight=P[0] * 3, formula=weighted_logits),
    by_formula(pk.sigmoid_focal_loss, X, (Y > 0).astype("int64"), formula=focal),
    by_formula(pk.kldiv_loss, X, Q, "batchmean", formula=lambda x, q, _: special.rel_entr(q, np.exp(x)).sum() / len(x)),
    by_formula(pk.kldiv_loss, X, Y, "none", True, formula=lambda x, y, *_: special.rel_entr(np.exp(y), np.exp(x))),
    by_formula(pk.nll_loss, normal(3, 4, 2), CLASSES, floats(1, 2, 3, 4), int(CLASSES[0, 0]), formula=weighted_nll),
    by_formula(pk.nll_loss, X, CLASSES[:, 0], reduction="none", formula=lambda x, y, **_: -x[range(len(x)), y]),
    by_formula(pk.nll_loss, X, np.full(3, -100), empty_is_zero=True, formula=lambda *_, **__: 0),
    by_formula(pk.label_smooth, P, formula=lambda p: 0.9 * p + 0.1 / p.shape[1]),
    by_formula(pk.soft_margin_loss, X, SIGNS, formula=lambda x, y: -special.log_expit(x * y).mean()),
    by_formula(pk.margin_ranking_loss, X, Y, SIGNS, 0.5, formula=lambda x, y, s, m: (m - s * (x - y)).clip(0).mean()),
    by_formula(pk.hinge_embedding_loss, X, SIGNS, formula=lambda x, s: np.where(s == 1, x, (1 - x).clip(0)).mean()),
    by_formula(pk.cosine_embedding_loss, X, Y, np.array([1, -1, -1]), -0.5, formula=cosine_embedding),
    by_formula(pk.triplet_margin_loss, X, Y, Z, swap=True, formula=triplet),
]
