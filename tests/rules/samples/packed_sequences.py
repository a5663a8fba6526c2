import numpy as np

from prim_rules.packed_sequences import pack_sequences, packed_causal_conv1d, pad_sequences
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def padded(x, offsets, length):
    return np.stack([np.pad(part, [(0, length - len(part)), (0, 0)]) for part in np.split(x, offsets)[1:-1]])


def packed(x, offsets, tokens):
    return np.concatenate([row[:length] for row, length in zip(x, np.diff(offsets), strict=True)])


def convolved(x, offsets, longest, weight, bias, state):
    histories = [np.concatenate([old.T, new]) for old, new in zip(state, np.split(x, offsets)[1:-1], strict=True)]
    y = np.concatenate([each[:-1] * weight[:, 0, 0] + each[1:] * weight[:, 0, 1] for each in histories])
    return y + bias, np.stack([each[-1:].T for each in histories])


x, offsets = normal(5, 2), np.array([0, 3, 3, 5])

SAMPLES = [
    Case(pad_sequences, x, offsets, 4, reference=padded),
    Case(pack_sequences, normal(3, 4, 2), offsets, 5, reference=packed),
    Case(packed_causal_conv1d, x, offsets, 3, normal(2, 1, 2), normal(2), normal(3, 2, 1), reference=convolved),
]
