import numpy as np
from scipy import special, stats

import pirkit as pk
from prim_rules.activations import safe_softmax, shrink
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case, by_formula

X = normal(3, 6, scale=4)


def selu(x):
    return 1.0507009873554805 * (np.maximum(x, 0) + np.minimum(1.6732632423543772 * np.expm1(x), 0))


def gelu_by_tanh(x, approximate):
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def glu(x, axis):
    value, gate = np.split(x, 2, axis)
    return value * special.expit(gate)


def swiglu(x, y=None):
    x, y = np.split(x, 2, -1) if y is None else (x, y)
    return x * special.expit(x) * y


SAMPLES = [
    by_formula(shrink, X, 1.5, 0.5, formula=lambda x, threshold, bias: (x - np.sign(x) * bias) * (abs(x) > threshold)),
    by_formula(pk.relu, X, formula=lambda x: np.maximum(x, 0)),
    by_formula(pk.relu, integers(-3, 3, 5), formula=lambda x: np.maximum(x, 0)),
    by_formula(pk.relu6, X, formula=lambda x: x.clip(0, 6)),
    by_formula(pk.hardtanh, X, -2, 3, formula=np.clip),
    by_formula(pk.thresholded_relu, X, formula=lambda x: x * (x > 1)),
    by_formula(pk.leaky_relu, X, 0.2, formula=lambda x, slope: np.maximum(x, slope * x)),
    by_formula(pk.prelu, normal(2, 3, 4), normal(3), formula=lambda x, w: x.clip(0) + w[:, None] * x.clip(max=0)),
    by_formula(pk.prelu, normal(2, 3, 4), normal(4), "NLC", formula=lambda x, w, _: x.clip(0) + w * x.clip(max=0)),
    by_formula(pk.elu, X, 2.0, formula=lambda x, alpha: x.clip(0) + alpha * np.expm1(x.clip(max=0))),
    by_formula(pk.celu, X, 2.0, formula=lambda x, alpha: x.clip(0) + (alpha * np.expm1(x / alpha)).clip(max=0)),
    by_formula(pk.selu, X, formula=selu),
    by_formula(pk.sigmoid, X, formula=special.expit),
    by_formula(pk.hardsigmoid, X, formula=lambda x: np.interp(x, [-3, 3], [0, 1])),
    by_formula(pk.silu, X, formula=lambda x: x * special.expit(x)),
    by_formula(pk.swish, X, 1.7, formula=lambda x, beta: x * special.expit(beta * x)),
    by_formula(pk.hardswish, X, formula=lambda x: x * np.interp(x, [-3, 3], [0, 1])),
    by_formula(pk.gelu, X, formula=lambda x: x * stats.norm.cdf(x)),
    by_formula(pk.gelu, X.astype("float16"), approximate=True, formula=gelu_by_tanh),
    by_formula(pk.softplus, X, formula=lambda x: np.logaddexp(x, 0)),
    by_formula(
        pk.softplus, X, 2, 5, formula=lambda x, beta, top: np.where(beta * x > top, x, np.logaddexp(beta * x, 0) / 2)
    ),
    by_formula(pk.log_sigmoid, X * 20, formula=special.log_expit),
    by_formula(pk.mish, X, formula=lambda x: x * np.tanh(np.logaddexp(x, 0))),
    by_formula(pk.softsign, X, formula=lambda x: x / (1 + np.abs(x))),
    by_formula(pk.stanh, X, formula=lambda x: 1.7159 * np.tanh(0.67 * x)),
    by_formula(pk.hardshrink, X, 2, formula=lambda x, threshold: x * (np.abs(x) > threshold)),
    by_formula(pk.softshrink, X, 2, formula=lambda x, threshold: x - x.clip(-threshold, threshold)),
    by_formula(pk.tanhshrink, X, formula=lambda x: x - np.tanh(x)),
    by_formula(pk.glu, normal(4, 3), 0, formula=glu),
    by_formula(pk.swiglu, X, formula=swiglu),
    by_formula(pk.swiglu, X, normal(3, 6, seed=1), formula=swiglu),
    by_formula(pk.maxout, normal(2, 6, 4), 3, formula=lambda x, n: np.max([x[:, i::n] for i in range(n)], 0)),
    by_formula(pk.softmax, X, axis=-1, formula=special.softmax),
    by_formula(pk.softmax, normal(3, 4, 2, dtype="float16", scale=9), axis=1, formula=special.softmax),
    Case(pk.softmax, X, dtype="float64", reference=lambda x, dtype: special.softmax(x.astype(dtype), -1)),
    by_formula(pk.log_softmax, X * 30, axis=-1, formula=special.log_softmax),
    by_formula(pk.log_softmax, np.ones((3, 2), "float32"), axis=0, formula=special.log_softmax),
    by_formula(pk.hardmax, X, 0, formula=lambda x, _: np.eye(len(x))[x.argmax(0)].T),
]

MASKED = np.where(np.tri(3, 4, -1, dtype=bool), normal(3, 4), np.float32(-np.inf))
SAMPLES += [Case(safe_softmax, MASKED, reference=lambda x: np.nan_to_num(special.softmax(x, -1)))]
