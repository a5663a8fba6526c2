import numpy as np

from prim_rules.experts import grouped_linear, route_by_groups, routed_experts
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import by_formula


def formula(x, logits, up, up_bias, down, down_bias, k, normalize=False, activation="silu", alpha=1, beta=0):
    y = np.zeros_like(x)
    for token, scores in enumerate(np.exp(logits)):
        chosen = np.argsort(-scores)[:k]
        for expert in chosen:
            hidden = up[expert] @ x[token] + (0 if up_bias is None else up_bias[expert])
            gate, value = (hidden[::2], hidden[1::2] + beta) if activation == "swiglu" else (hidden, 1)
            result = down[expert] @ (gate / (1 + np.exp(-alpha * gate)) * value)
            share = scores[expert] / (scores[chosen] if normalize else scores).sum()
            y[token] += share * (result + (0 if down_bias is None else down_bias[expert]))
    return y


def by_groups(x, weights, chosen, bias=None):
    return np.einsum("ti,tkio->tko", x, weights[chosen]) + (0 if bias is None else bias[chosen])


def routed(logits, bias, k, groups, k_groups):
    y, scores = np.full_like(logits, -1e4), 1 / (1 + np.exp(-logits))
    for token, merits in enumerate(scores + bias):
        members = sorted(np.split(np.arange(len(bias)), groups), key=lambda group: np.sort(merits[group])[-2:].sum())
        chosen = sorted(np.concatenate(members[-k_groups:]), key=merits.__getitem__)[-k:]
        y[token, chosen] = np.log(scores[token, chosen])
    return y


x, logits, up = normal(2, 5), normal(2, 3), normal(3, 4, 5, scale=0.5)

SAMPLES = [
    by_formula(route_by_groups, normal(2, 9), normal(9), 3, 3, 2, formula=routed),
    by_formula(grouped_linear, x, normal(3, 5, 4), integers(0, 3, 2, 6), normal(3, 4), formula=by_groups),
    by_formula(routed_experts, x, logits, up, None, normal(3, 5, 4), None, k=1, activation="silu", formula=formula),
    by_formula(
        routed_experts,
        *(x, logits, up, normal(3, 4), normal(3, 5, 2), normal(3, 5)),
        **{"k": 2, "normalize": True, "activation": "swiglu", "alpha": 1.7, "beta": 1.0},
        formula=formula,
    ),
]
