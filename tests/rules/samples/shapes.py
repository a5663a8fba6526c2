import numpy as np

import pirkit as pk
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case

X = normal(2, 3, 4)

SAMPLES = [
    Case(pk.flatten, X, 1, reference=lambda x, _: x.reshape(len(x), -1)),
    Case(pk.flatten, normal(), reference=np.ravel),
    Case(pk.flatten, normal(2, 0, 3), stop_axis=1, reference=lambda x, **_: np.concatenate(list(x))),
    Case(pk.unflatten, normal(3, 8), 1, [-1, 2], reference=lambda x, *_: x.reshape(len(x), -1, 2)),
    Case(pk.squeeze, normal(1, 3, 1), reference=np.squeeze),
    Case(pk.squeeze, normal(1, 3, 1), axis=[-1], reference=lambda x, axis: x[:, :, 0]),
    Case(pk.unsqueeze, normal(2, 3), [0, 2, -1], reference=lambda x, _: x[None, :, None, :, None]),
    Case(pk.stack, [X, X + 1], axis=-2, reference=np.stack),
    Case(pk.stack, [normal(), normal(seed=1)], reference=np.stack),
    Case(pk.unbind, X, 1, reference=lambda x, axis: list(np.moveaxis(x, axis, 0))),
    Case(pk.split, X, [1, -1, 2], -1, reference=lambda x, _, axis: np.split(x, [1, -2], axis)),
    Case(pk.chunk, X, 2, axis=2, reference=np.split),
    Case(pk.expand, normal(3, 1), [2, -1, 4], reference=lambda x, _: np.broadcast_to(x, (2, len(x), 4))),
    Case(pk.expand_as, normal(3, 1), X, reference=lambda x, y: np.broadcast_to(x, y.shape)),
    Case(pk.tile, normal(2, 3), [2, 1, 3], reference=np.tile),
    Case(pk.tile, X, [0], reference=np.tile),
    Case(pk.repeat_interleave, X, 2, axis=1, reference=np.repeat),
    Case(pk.repeat_interleave, normal(2, 2), np.array([0, 3, 0, 1]), reference=np.repeat),
    Case(pk.flip, X, [0, -1], reference=np.flip),
    Case(pk.flip, normal(0, 2), 0, reference=np.flip),
    Case(pk.roll, X, [1, -6], [1, 2], reference=np.roll),
    Case(pk.roll, integers(0, 9, 2, 3), 2, reference=np.roll),
    Case(pk.rot90, X, reference=np.rot90),
    Case(pk.rot90, X, -1, (2, 1), reference=np.rot90),
]
