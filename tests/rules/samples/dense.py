import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case

TABLE = normal(5, 4)


def embedding(ids, table, padding_idx):
    table[padding_idx] = 0
    return table[ids]


SAMPLES = [
    Case(pk.linear, normal(2, 3, 5), TABLE, normal(4), reference=lambda x, weight, bias: x @ weight + bias),
    Case(pk.linear, normal(5), TABLE, reference=np.matmul),
    Case(pk.embedding, integers(0, 5, 2, 3), TABLE, reference=lambda ids, table: table[ids]),
    Case(pk.embedding, np.array([4, 0, 4], "int32"), TABLE, padding_idx=-1, reference=embedding),
]
