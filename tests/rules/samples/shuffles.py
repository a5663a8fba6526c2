import numpy as np

import pirkit as pk
from tests.rules.layer_references import like
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def depth_to_space(x, block):
    n, c, h, w = x.shape
    y = np.empty((n, c // block**2, h * block, w * block), x.dtype)
    for place, part in enumerate(np.split(x, block**2, 1)):
        y[..., place // block :: block, place % block :: block] = part
    return y


def space_to_depth(x, block):
    return np.concatenate([x[..., row::block, column::block] for row in range(block) for column in range(block)], 1)


SAMPLES = [
    Case(pk.pixel_shuffle, normal(2, 8, 3, 5), 2, reference=like("pixel_shuffle", 2)),
    Case(pk.pixel_unshuffle, normal(2, 3, 4, 6), 2, reference=like("pixel_unshuffle", 2)),
    Case(pk.depth_to_space, normal(2, 8, 3, 5), 2, reference=depth_to_space),
    Case(pk.space_to_depth, normal(2, 3, 4, 6), 2, reference=space_to_depth),
    Case(pk.channel_shuffle, normal(2, 6, 3, 4), 2, reference=like("channel_shuffle", 2)),
]
