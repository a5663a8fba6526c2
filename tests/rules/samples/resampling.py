import numpy as np

import pirkit as pk
from tests.rules.layer_references import channels_last, like, normal
from tests.rules.sample_table import Case


def as_torch(x, **options):
    return Case(pk.interpolate, x, **options, reference=like("interpolate", **options))


def doubled_from_the_origin(x, axes, **_):
    places = np.arange(2 * x.shape[-1]) / 2
    return np.apply_along_axis(lambda row: np.interp(places, np.arange(len(row)), row), -1, x).astype(x.dtype)


def depth_to_space(x, block):
    n, c, h, w = x.shape
    y = np.empty((n, c // block**2, h * block, w * block), x.dtype)
    for place, part in enumerate(np.split(x, block**2, 1)):
        y[..., place // block :: block, place % block :: block] = part
    return y


def space_to_depth(x, block):
    return np.concatenate([x[..., row::block, column::block] for row in range(block) for column in range(block)], 1)


line, image = normal(2, 3, 7), normal(2, 3, 5, 8)

SAMPLES = [
    as_torch(image, scale_factor=(1.5, 0.75), mode="bilinear"),
    as_torch(image, size=(7, 3), mode="bilinear", align_corners=True),
    as_torch(image, size=(1, 11), mode="bicubic"),
    as_torch(image, size=(3, 11), mode="bicubic", antialias=True),
    as_torch(image, size=(2, 3), mode="bilinear", antialias=True),
    as_torch(image, size=(3, 3), mode="area"),
    as_torch(line, scale_factor=2.5, mode="nearest"),
    as_torch(line, size=4, mode="nearest-exact"),
    as_torch(line.astype("float16"), scale_factor=1.5, mode="linear", recompute_scale_factor=True),
    as_torch(normal(1, 2, 3, 4, 5), size=4, mode="trilinear"),
    Case(
        pk.interpolate,
        normal(2, 4, 5, 3),
        scale_factor=2,
        data_format="NHWC",
        reference=channels_last(like("interpolate", scale_factor=2)),
    ),
    Case(
        pk.resample, line, [-1], scales=[2], mode="linear", coordinates="asymmetric", reference=doubled_from_the_origin
    ),
    Case(pk.pixel_shuffle, normal(2, 8, 3, 5), 2, reference=like("pixel_shuffle", 2)),
    Case(pk.pixel_unshuffle, normal(2, 3, 4, 6), 2, reference=like("pixel_unshuffle", 2)),
    Case(pk.depth_to_space, normal(2, 8, 3, 5), 2, reference=depth_to_space),
    Case(pk.space_to_depth, normal(2, 3, 4, 6), 2, reference=space_to_depth),
    Case(pk.channel_shuffle, normal(2, 6, 3, 4), 2, reference=like("channel_shuffle", 2)),
]
