"""Random chains of composites are lowered, respelt and raised again."""

import random
import sys

import pytest

import pirkit as pk
from pir.rewrite import uniform_value
from tests.raising.raising import lowered, names_of, raised

SHAPE = ("n", 4, "t", 8)
LINKS = {
    "layer_norm": lambda x, w, rng: pk.layer_norm(x, 8, *[w, pk.sin(w)][: rng.randint(0, 2)], epsilon=rng.random()),
    "rms_norm": lambda x, w, rng: pk.rms_norm(x, 8, rng.choice([w, None]), rng.choice([1e-6, 0.3])),
    "group_norm": lambda x, w, rng: pk.group_norm(x, 2, rng.random(), w[:4], rng.choice([w[4:], None])),
    "gelu": lambda x, w, rng: pk.gelu(x, rng.random() < 0.5),
    "silu": lambda x, w, rng: pk.silu(x),
    "swiglu": lambda x, w, rng: pk.swiglu(x, pk.cos(x)),
    "hardswish": lambda x, w, rng: pk.hardswish(x),
    "mish": lambda x, w, rng: pk.mish(x),
    "elu": lambda x, w, rng: pk.elu(x, rng.uniform(0.5, 2)),
    "leaky_relu": lambda x, w, rng: pk.leaky_relu(x, rng.random()),
    "hardsigmoid": lambda x, w, rng: pk.hardsigmoid(x, rng.uniform(0.1, 0.3), rng.random()),
    "softplus": lambda x, w, rng: pk.softplus(x, rng.choice([1, 2.5])),
    "softmax": lambda x, w, rng: pk.softmax(x, rng.randrange(4)),
    "log_softmax": lambda x, w, rng: pk.log_softmax(x, rng.randrange(4)),
    "linear": lambda x, w, rng: pk.linear(x, pk.sin(w[:, None] + 2 * w), w),
    "rotary_embedding": lambda x, w, rng: pk.rotary_embedding(x, pk.cos(w[:4]), pk.sin(w[4:]), rng.random() < 0.5),
    "attention": lambda x, w, rng: pk.attention(
        x, pk.sin(x)[:, :2], pk.cos(x)[:, 2:], is_causal=rng.random() < 0.5, scale=rng.choice([None, 0.2])
    ),
}
RESPELLINGS = {
    "add": [lambda x, y: y + x, lambda x, y: x - (-y)],
    "sub": [lambda x, y: x + y * -1, lambda x, y: -(y - x)],
    "mul": [lambda x, y: y * x, lambda x, y: x * 2 * (y * 0.5), lambda x, y: x / (1 / y) if is_number(y) else x * y],
    "div": [lambda x, y: x * (1 / y), lambda x, y: (x * 4) / (y * 4)],
    "neg": [lambda x: x * -1],
    "rsqrt": [lambda x: 1 / pk.sqrt(x), lambda x: 2 * pk.rsqrt(4 * x)],
    "logistic": [lambda x: 1 / (1 + pk.exp(-x))],
    "reduce_sum": [lambda x, axes: (x * 0.5).sum(axes) * 2],
    "matmul": [lambda x, y: (x * 0.25) @ y * 4],
}


def is_number(x):
    return uniform_value(x.value) is not None


def respell(prog, rng):
    for op in prog.entry.ops:
        if op.name in RESPELLINGS and op.result.dtype.kind == "f" and rng.random() < 0.4:
            with pk.insert_before(op):
                op.replace_with(rng.choice(RESPELLINGS[op.name])(*map(pk.Tensor, op.operands), **op.attributes))


@pytest.mark.parametrize("seeds", [[*range(16), 36, 184], pytest.param(range(16, 600), marks=pytest.mark.slow)])
def test_a_chain_comes_back_with_equal_values(seeds):
    missed = {}
    for seed in seeds:
        rng = random.Random(seed)
        chain = rng.choices(list(LINKS), k=4)

        def build(x, w, chain=chain, rng=rng):
            for name in chain:
                x = LINKS[name](x, w, rng)
            return x

        prog = lowered(build, SHAPE, [8])
        respell(prog, rng)
        if (found := names_of(raised(prog, list(LINKS), tolerance=2e-4))) != chain:
            missed[seed] = chain, found
    assert not missed, str(missed)


def test_each_further_layer_takes_as_many_steps_as_the_last():
    def steps(layers):
        def build(x, w):
            for _ in range(layers):
                x = x + pk.gelu(pk.attention(*[pk.layer_norm(x, 8, w)] * 2, pk.sin(x)))
            return x

        prog, calls = lowered(build, SHAPE, [8]), []
        sys.setprofile(lambda frame, event, _: calls.append(None) if event == "call" else None)
        try:
            assert pk.to_composite(prog, ["layer_norm", "gelu", "attention"]).raised.total() == 3 * layers
        finally:
            sys.setprofile(None)
        return len(calls)

    _, small, middle, large = map(steps, (2, 8, 16, 24))
    assert large - middle <= 1.02 * (middle - small)
