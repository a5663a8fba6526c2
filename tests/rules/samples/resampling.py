import numpy as np

import pirkit as pk
from tests.rules.layer_references import channels_last, like
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def as_torch(x, **options):
    return Case(pk.interpolate, x, **options, reference=like("interpolate", **options))


def doubled_from_the_origin(x, axes, **_):
    return sampled(x, np.arange(2 * x.shape[-1]) / 2)


def sampled(x, places):
    return np.apply_along_axis(lambda row: np.interp(places, np.arange(len(row)), row), -1, x).astype(x.dtype)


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
    Case(
        pk.resample,
        line,
        [-1],
        [9],
        [np.array(1.5, "float32")],
        "linear",
        "asymmetric",
        reference=lambda x, axes, sizes, scales, *_: sampled(x, np.arange(9) / scales[0]),
    ).checked_with(derivatives=0),
]
