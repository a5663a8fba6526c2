import numpy as np

from prim_rules import sorting as rules
from tests.rules.sample_table import Case

rng = np.random.default_rng(0)
distinct = rng.permutation(15).reshape(3, 5).astype(np.float32)
repeating = rng.integers(0, 2, (9, 3))


def sort(x, axis=-1, descending=False):
    return np.flip(np.sort(x, axis), axis) if descending else np.sort(x, axis)


def topk(x, k, axis=-1, largest=True):
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def unique(x, *wanted, axis=None):
    return np.unique(x.ravel() if axis is None else x, *wanted, axis=axis)


def searchsorted(steps, x, right=False):
    if (np.diff(steps) < 0).any():
        raise ValueError("the sequence is not sorted")
    search = np.vectorize(lambda *pair: np.searchsorted(*pair, "right" if right else "left"), signature="(n),(m)->(m)")
    return search(steps, x)


SAMPLES = [
    Case(rules.searchsorted, np.array([0.5, 3.5, 7.5, 7.5, 9.5], np.float32), distinct, reference=searchsorted),
    Case(rules.searchsorted, np.sort(repeating), repeating[:, :2], right=True, reference=searchsorted),
    Case(rules.sort, distinct, reference=sort),
    Case(rules.sort, repeating, axis=0, descending=True, reference=sort),
    Case(rules.topk, distinct, 2, reference=topk),
    Case(rules.topk, repeating, 4, axis=0, reference=topk),
    Case(rules.topk, repeating, 4, axis=0, largest=False, reference=topk),
    Case(rules.unique, rng.integers(-3, 4, (3, 4)), True, True, True, reference=unique),
    Case(rules.unique, repeating, True, True, True, axis=0, reference=unique),
    Case(rules.unique, distinct, reference=unique),
    Case(rules.unique, np.zeros(0, np.int32), True, True, True, reference=unique),
]
