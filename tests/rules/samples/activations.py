import numpy as np
from scipy import special, stats

import pirkit as pk
from tests.rules.sample_arrays import in_float64, integers, normal
from tests.rules.sample_table import Case

X = normal(3, 6, scale=4)


def case(op, *arguments, formula, **attributes):
    return Case(op, *arguments, reference=in_float64(formula), **attributes)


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
    case(pk.relu, X, formula=lambda x: np.maximum(x, 0)),
    case(pk.relu, integers(-3, 3, 5), formula=lambda x: np.maximum(x, 0)),
    case(pk.relu6, X, formula=lambda x: x.clip(0, 6)),
    case(pk.hardtanh, X, -2, 3, formula=np.clip),
    case(pk.thresholded_relu, X, formula=lambda x: x * (x > 1)),
    case(pk.leaky_relu, X, 0.2, formula=lambda x, slope: np.maximum(x, slope * x)),
    case(pk.prelu, normal(2, 3, 4), normal(3), formula=lambda x, w: x.clip(0) + w[:, None] * x.clip(max=0)),
    case(pk.prelu, normal(2, 3, 4), normal(4), "NLC", formula=lambda x, w, _: x.clip(0) + w * x.clip(max=0)),
    case(pk.elu, X, 2.0, formula=lambda x, alpha: x.clip(0) + alpha * np.expm1(x.clip(max=0))),
    case(pk.celu, X, 2.0, formula=lambda x, alpha: x.clip(0) + (alpha * np.expm1(x / alpha)).clip(max=0)),
    case(pk.selu, X, formula=selu),
    case(pk.sigmoid, X, formula=special.expit),
    case(pk.hardsigmoid, X, formula=lambda x: np.interp(x, [-3, 3], [0, 1])),
    case(pk.silu, X, formula=lambda x: x * special.expit(x)),
    case(pk.swish, X, 1.7, formula=lambda x, beta: x * special.expit(beta * x)),
    case(pk.hardswish, X, formula=lambda x: x * np.interp(x, [-3, 3], [0, 1])),
    case(pk.gelu, X, formula=lambda x: x * stats.norm.cdf(x)),
    case(pk.gelu, X.astype("float16"), approximate=True, formula=gelu_by_tanh),
    case(pk.softplus, X, formula=lambda x: np.logaddexp(x, 0)),
    case(pk.softplus, X, 2, 5, formula=lambda x, beta, top: np.where(beta * x > top, x, np.logaddexp(beta * x, 0) / 2)),
    case(pk.log_sigmoid, X * 20, formula=special.log_expit),
    case(pk.mish, X, formula=lambda x: x * np.tanh(np.logaddexp(x, 0))),
    case(pk.softsign, X, formula=lambda x: x / (1 + np.abs(x))),
    case(pk.stanh, X, formula=lambda x: 1.7159 * np.tanh(0.67 * x)),
    case(pk.hardshrink, X, 2, formula=lambda x, threshold: x * (np.abs(x) > threshold)),
    case(pk.softshrink, X, 2, formula=lambda x, threshold: x - x.clip(-threshold, threshold)),
    case(pk.tanhshrink, X, formula=lambda x: x - np.tanh(x)),
    case(pk.glu, normal(4, 3), 0, formula=glu),
    case(pk.swiglu, X, formula=swiglu),
    case(pk.swiglu, X, normal(3, 6, seed=1), formula=swiglu),
    case(pk.maxout, normal(2, 6, 4), 3, formula=lambda x, n: np.max([x[:, i::n] for i in range(n)], 0)),
    case(pk.softmax, X, axis=-1, formula=special.softmax),
    case(pk.softmax, normal(3, 4, 2, dtype="float16", scale=9), axis=1, formula=special.softmax),
    Case(pk.softmax, X, dtype="float64", reference=lambda x, dtype: special.softmax(x.astype(dtype), -1)),
    case(pk.log_softmax, X * 30, axis=-1, formula=special.log_softmax),
    case(pk.log_softmax, np.ones((3, 2), "float32"), axis=0, formula=special.log_softmax),
    case(pk.hardmax, X, 0, formula=lambda x, _: np.eye(len(x))[x.argmax(0)].T),
]
