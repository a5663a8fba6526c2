import numpy as np

import pirkit as pk
from tests.rules.layer_references import channels_last, like
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def unpooled(rank, *shape):
    """Each element goes to the first place of its window."""
    grid = np.indices(shape[2:]) * 2
    indices = np.broadcast_to(np.ravel_multi_index(grid, [2 * size for size in shape[2:]]), shape).copy()
    return Case(getattr(pk, f"max_unpool{rank}d"), normal(*shape), indices, 2, reference=like(f"max_unpool{rank}d", 2))


line, image, volume = normal(2, 3, 9), normal(2, 3, 7, 8), normal(1, 2, 5, 6, 7)
ragged = {"stride": 2, "padding": 1, "ceil_mode": True}

SAMPLES = [
    Case(pk.max_pool1d, line, 2, **ragged, reference=like("max_pool1d", 2, **ragged)),
    Case(pk.max_pool2d, image, 3, 2, 1, reference=like("max_pool2d", 3, 2, 1)),
    Case(
        pk.max_pool2d,
        image,
        (3, 2),
        return_mask=True,
        dilation=(1, 2),
        **ragged,
        reference=like("max_pool2d", (3, 2), return_indices=True, dilation=(1, 2), **ragged),
    ),
    Case(
        pk.max_pool2d,
        normal(2, 7, 8, 3),
        2,
        return_mask=True,
        data_format="NHWC",
        reference=channels_last(like("max_pool2d", 2, return_indices=True)),
    ),
    Case(pk.max_pool2d, (image * 20 - 60).astype("int8"), 3, padding=1, reference=like("max_pool2d", 3, padding=1)),
    Case(pk.max_pool3d, volume, 2, reference=like("max_pool3d", 2)),
    Case(pk.avg_pool1d, line, 3, 2, 1, reference=like("avg_pool1d", 3, 2, 1, count_include_pad=False)),
    Case(pk.avg_pool2d, image, 3, exclusive=False, **ragged, reference=like("avg_pool2d", 3, **ragged)),
    Case(pk.avg_pool2d, image, 3, **ragged, reference=like("avg_pool2d", 3, count_include_pad=False, **ragged)),
    Case(
        pk.avg_pool2d,
        np.full((1, 1, 4, 4), 60000, "float16"),
        2,
        divisor_override=5,
        reference=like("avg_pool2d", 2, divisor_override=5),
    ),
    Case(pk.avg_pool3d, volume, (2, 3, 2), reference=like("avg_pool3d", (2, 3, 2))),
    Case(pk.lp_pool1d, line, 1, 3, reference=like("lp_pool1d", 1, 3)),
    Case(pk.lp_pool2d, image, 2, 3, 2, reference=like("lp_pool2d", 2, 3, 2)),
    Case(pk.lp_pool3d, abs(volume), 2.5, 2, reference=like("lp_pool3d", 2.5, 2)),
    Case(pk.adaptive_avg_pool1d, line, 12, reference=like("adaptive_avg_pool1d", 12)),
    Case(pk.adaptive_avg_pool2d, image, (3, 4), reference=like("adaptive_avg_pool2d", (3, 4))),
    Case(pk.adaptive_avg_pool2d, normal(0, 3, 4, 5), 1, reference=like("adaptive_avg_pool2d", 1)),
    Case(pk.adaptive_avg_pool3d, volume, (2, None, 3), reference=like("adaptive_avg_pool3d", (2, None, 3))),
    Case(pk.adaptive_max_pool1d, line, 4, reference=like("adaptive_max_pool1d", 4)),
    Case(
        pk.adaptive_max_pool2d, image, (3, 5), True, reference=like("adaptive_max_pool2d", (3, 5), return_indices=True)
    ),
    Case(pk.adaptive_max_pool3d, volume, 1, reference=like("adaptive_max_pool3d", 1)),
    unpooled(1, 2, 3, 4),
    unpooled(2, 2, 3, 4, 5),
    unpooled(3, 1, 2, 3, 1, 4),
]
