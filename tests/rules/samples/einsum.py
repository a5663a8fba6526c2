import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def as_numpy(equation, *shapes, dtype="float32"):
    operands = [(3 * normal(*shape, seed=place)).astype(dtype) for place, shape in enumerate(shapes)]
    return Case(pk.einsum, equation, *operands, reference=np.einsum)


SAMPLES = [
    as_numpy("bqhd,bkhd->bhqk", (2, 3, 4, 5), (2, 6, 4, 5)),
    as_numpy("ij, jk, kl", (2, 3), (3, 4), (4, 5)),
    as_numpy("...ii->...i", (2, 3, 3)),
    as_numpy("iji,Jk", (3, 2, 3), (4, 5)),
    as_numpy("...ij,...jk->k...i", (2, 1, 3, 4), (5, 4, 6), dtype="float16"),
    as_numpy("ij,ij->", (1, 3), (4, 3), dtype="int32"),
    as_numpy(",ij,jk->ik", (), (2, 0), (0, 3)),
]
