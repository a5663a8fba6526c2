import numpy as np

from prim_rules.gating import decay_gate, delta_decay, gated_rms_norm
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import by_formula


def gated(x, weight, gate, epsilon=1e-5, activation="silu"):
    heads = x.reshape(-1, len(weight))
    y = (heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * weight).reshape(x.shape)
    return y * (gate if activation == "silu" else 1) / (1 + np.exp(-gate))


def decayed(x, bias, log_rate, bound=None):
    rate = np.exp(log_rate)[:, None]
    return -rate * np.logaddexp(x + bias, 0) if bound is None else bound / (1 + np.exp(-rate * (x + bias)))


x, gate = normal(2, 6), normal(2, 6, seed=1)

SAMPLES = [
    by_formula(delta_decay, x, normal(2, 1), normal(2), formula=decayed),
    by_formula(delta_decay, x, gate, normal(2), -3.0, formula=decayed),
    by_formula(decay_gate, x, normal(6), normal(6, seed=1), formula=lambda x, b, s: s * np.logaddexp(x + b, 0)),
    by_formula(gated_rms_norm, x, normal(6), gate, formula=gated),
    by_formula(gated_rms_norm, x, normal(3), gate, 0.5, "sigmoid", formula=gated),
]
