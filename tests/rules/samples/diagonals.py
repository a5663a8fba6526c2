import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def diag_with_padding(x, offset, padding_value):
    return np.where(np.diag(np.ones(len(x), bool), offset), np.diag(x, offset), x.dtype.type(padding_value))


SAMPLES = [
    Case(pk.tril, normal(2, 3, 4), 1, reference=np.tril),
    Case(pk.tril, normal(3, 3) > 0, reference=np.tril),
    Case(pk.triu, normal(4, 3), -1, reference=np.triu),
    Case(pk.diagonal, normal(3, 2, 4), -1, 2, 0, reference=np.diagonal),
    Case(pk.diagonal, normal(2, 3), 5, reference=np.diagonal),
    Case(pk.trace, normal(3, 4, 2), 1, reference=np.trace),
    Case(pk.diag, normal(3), -2, 9, reference=diag_with_padding),
    Case(pk.diag, normal(3, 4), 1, reference=np.diag),
    Case(pk.diag_embed, normal(2, 3), 1, reference=lambda x, k: np.stack([np.diag(row, k) for row in x])),
]
