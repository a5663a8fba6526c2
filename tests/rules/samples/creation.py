import numpy as np

import pirkit as pk
from prim_rules.creation import mark_ids
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case


def marked(ids, depth, off, on, axis, wrap):
    rows = np.full((len(ids), depth), off)
    for row, place in zip(rows, ids, strict=True):
        if -depth * wrap <= place < depth:
            row[place] = on
    return np.moveaxis(rows, -1, axis)


SAMPLES = [
    Case(pk.full_like, normal(2, 3), 1.5, reference=np.full_like),
    Case(pk.full_like, normal(0), 7, dtype="int8", reference=np.full_like),
    Case(pk.numel, normal(2, 3), reference=lambda x: np.int64(x.size)),
    Case(pk.eye, 3, 4, reference=lambda *sizes: np.eye(*sizes, dtype="float32")),
    Case(pk.eye, 2, dtype="int32", reference=np.eye),
    Case(pk.linspace, -1, 0.3, 7, dtype="float64", reference=np.linspace),
    Case(pk.linspace, normal(), normal(seed=1), 1, dtype="float32", reference=np.linspace),
    Case(pk.logspace, 0, 3, 4, base=2, dtype="float32", reference=np.logspace),
    Case(pk.meshgrid, normal(2), normal(3), normal(4), reference=lambda *xs: np.meshgrid(*xs, indexing="ij")),
    Case(pk.meshgrid, [normal(2), normal(3)], reference=lambda xs: np.meshgrid(*xs, indexing="ij")),
    Case(pk.one_hot, integers(0, 5, 2, 3, dtype="int32"), 5, reference=lambda x, n: np.eye(n, dtype="float32")[x]),
    *(
        Case(mark_ids, np.array([2, -1, 3, 0, -4]), 3, normal(), normal(seed=1), 0, wrap, reference=marked)
        for wrap in (True, False)
    ),
    Case(pk.sequence_mask, np.array([2, 0, 3]), reference=lambda x: np.tri(4, 3, -1, dtype="int64")[x]),
]
