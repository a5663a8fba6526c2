"""The generated functions of sizes agree with the evaluator of dims."""

import operator
import random

from pir import dims
from pirkit.backend.runtime.formulas import formula, numbered

SYMBOLS = [dims.symbol(name) for name in ("n", "m", "import os")]


def _random_dim(rng, depth):
    if not depth:
        return rng.choice([*SYMBOLS, rng.randint(1, 5)])
    combine = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, dims.dim_max, dims.dim_min])
    left, right = _random_dim(rng, depth - 1), _random_dim(rng, rng.randrange(depth))
    return combine(left, right) if right != 0 else left


def test_random_sizes():
    rng, places = random.Random(0), numbered(SYMBOLS)
    for _ in range(200):
        shape = _random_dim(rng, 3), (_random_dim(rng, 2), dims.broadcast_size(SYMBOLS[:2]))
        sizes = {symbol: rng.randrange(6) for symbol in places}
        size_of = dims.evaluator(sizes)
        assert formula(shape, places)(list(sizes.values())) == (size_of(shape[0]), tuple(map(size_of, shape[1])))


def test_a_sum_of_thousands_of_sizes():
    places = numbered(dims.symbol(f"n{number}") for number in range(4000))
    assert formula(dims.total(places), places)([2] * 4000) == 8000
