import numpy as np

import pirkit as pk
from prim_rules.batch_norm import running_statistics
from tests.rules.sample_table import Case

rng = np.random.default_rng(0)
images, rows, sequences = (rng.standard_normal(shape) for shape in [(2, 3, 2, 4), (5, 3), (2, 4, 3)])
mean, weight, bias = rng.standard_normal((3, 3))
variance = rng.uniform(0.5, 2, 3)


def samples_by_channel(x, data_format):
    channels_last = x if data_format.endswith("C") else np.moveaxis(x, 1, -1)
    return channels_last, channels_last.reshape(-1, channels_last.shape[-1])


def normalised(
    x, mean, variance, weight=1, bias=0, training=False, epsilon=1e-5, data_format="NCHW", use_global_stats=None
):
    x, samples = samples_by_channel(x, data_format)
    if training and not use_global_stats:
        mean, variance = samples.mean(0), samples.var(0)
    y = (x - mean) / np.sqrt(variance + epsilon) * weight + bias
    return y if data_format.endswith("C") else np.moveaxis(y, -1, 1)


def moved(x, mean, variance, momentum=0.9, data_format="NCHW"):
    _, samples = samples_by_channel(x, data_format)
    return momentum * mean + (1 - momentum) * samples.mean(0), momentum * variance + (1 - momentum) * samples.var(0)


SAMPLES = [
    Case(pk.batch_norm, images, mean, variance, weight, bias, reference=normalised),
    Case(pk.batch_norm, images, mean, variance, weight, bias, training=True, reference=normalised),
    Case(pk.batch_norm, rows, None, None, training=True, epsilon=1e-3, reference=normalised),
    Case(pk.batch_norm, sequences, mean, variance, weight, training=True, data_format="NLC", reference=normalised),
    Case(pk.batch_norm, rows, mean, variance, training=True, use_global_stats=True, reference=normalised),
    Case(running_statistics, images, mean, variance, reference=moved),
    Case(running_statistics, sequences, mean, variance, momentum=0.25, data_format="NLC", reference=moved),
]
