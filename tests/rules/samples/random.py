import numpy as np
from scipy import special

import pirkit as pk
from tests.rules.sample_arrays import between, floats, normal
from tests.rules.sample_table import Case

X = normal(20, 10)
WEIGHTS = floats(1, 0, 6, 3)
rng = np.random.default_rng(0)


def dropout(x, p=0.5, axis=None, mode="upscale_in_train", return_mask=False):
    shape = [size if axis in (None, each) else 1 for each, size in enumerate(x.shape)]
    mask = np.broadcast_to(rng.random(shape) >= p, x.shape)
    y = np.where(mask, x / (1 - p) if mode == "upscale_in_train" else x, 0)
    return (y, mask) if return_mask else y


def multinomial(x, count, replacement=False):
    return rng.choice(len(x), count, replacement, x / x.sum(dtype="float64"))


def gumbel_softmax(x, temperature):
    return special.softmax((x + rng.gumbel(size=x.shape)) / temperature, -1).astype(x.dtype)


SAMPLES = [
    Case(pk.dropout, X, 0.25, return_mask=True, reference=dropout),
    Case(pk.dropout, X, 0.3, axis=0, mode="downscale_in_infer", reference=dropout),
    Case(pk.dropout, X, 0.25, training=False, reference=lambda x, p, **_: x),
    Case(pk.dropout, X, 0.25, training=False, mode="downscale_in_infer", reference=lambda x, p, **_: x * (1 - p)),
    Case(pk.dropout, X, 0, reference=lambda x, p: x),
    Case(pk.dropout, X, 1, reference=lambda x, p: np.zeros_like(x)),
    Case(pk.uniform, [200], "float64", 2, 5, reference=lambda shape, _, low, high: rng.uniform(low, high, shape)),
    Case(pk.rand, [200], reference=lambda shape: rng.random(shape, "float32")),
    Case(pk.randn, [20, 10], reference=lambda shape: rng.standard_normal(shape, "float32")),
    Case(pk.normal, X, 3.0, reference=lambda mean, std: rng.normal(mean, std).astype(mean.dtype)),
    Case(pk.randint, -2, 3, [200], reference=rng.integers),
    Case(pk.randperm, 200, reference=rng.permutation),
    Case(pk.bernoulli, between(0, 1, 200), reference=lambda p: rng.binomial(1, p).astype(p.dtype)),
    Case(pk.gumbel_softmax, X, 0.5, reference=gumbel_softmax),
    Case(pk.multinomial, WEIGHTS, 200, True, reference=multinomial),
    Case(pk.multinomial, WEIGHTS, 2, reference=multinomial),
]
