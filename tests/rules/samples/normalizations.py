import numpy as np

import pirkit as pk
from prim_rules import normalizations as rules
from tests.rules.layer_references import F, channels_last, in_torch, like, torch
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def mean_variance_norm(x, axis):
    return (x - x.mean(axis, keepdims=True)) / (x.std(axis, keepdims=True) + 1e-9)


def spectral_norm(weight, u, v, axis, power_iters):
    return weight / np.linalg.norm(np.moveaxis(weight, axis, 0).reshape(len(u), len(v)), 2)


def rms_norm(x, shape, weight=None):
    return F.rms_norm(x, shape, weight, 1e-5)


def layer_norm(x, shape, weight=None, bias=None, epsilon=1e-5):
    shape = [shape] if isinstance(shape, int) else shape
    return F.layer_norm(x, shape, *(each if each is None else each.reshape(shape) for each in (weight, bias)), epsilon)


@in_torch
def group_norm(x, groups, weight=None, bias=None, **_):
    return F.group_norm(x, groups, weight, bias)


@in_torch
def instance_norm(x, mean=None, variance=None, weight=None, bias=None, use_input_stats=True):
    return F.instance_norm(x, mean, variance, weight, bias, use_input_stats)


def through_the_jacobian(x, cotangent, center, scale, weight, axis):
    unit, size = (x - center) * scale, x.shape[1]
    jacobian = (np.eye(size, dtype=x.dtype) - (1 + unit[:, :, None] * unit[:, None, :]) / size) * scale[:, :, None]
    return np.einsum("nij,nj->ni", jacobian, cotangent * weight), (cotangent * unit).sum(0), cotangent.sum(0)


rows = normal(3, 5)
statistics = rows.mean(1, keepdims=True), 1 / rows.std(1, keepdims=True)
image, scale, shift = normal(2, 6, 3, 4), normal(6), normal(6, seed=1)

SAMPLES = [
    Case(pk.layer_norm, normal(2, 3, 6), [6], scale, shift, reference=in_torch(layer_norm)),
    Case(pk.layer_norm, image, [3, 4], normal(12), epsilon=0.1, reference=in_torch(layer_norm)),
    Case(pk.layer_norm, 300 * normal(3, 5, dtype="float16"), 5, reference=in_torch(layer_norm)),
    Case(pk.layer_norm, normal(0, 5), 5, reference=in_torch(layer_norm)),
    Case(pk.rms_norm, normal(2, 3, 6), [6], scale, reference=in_torch(rms_norm)),
    Case(pk.rms_norm, 300 * normal(2, 3, 4, dtype="float16"), [3, 4], reference=in_torch(rms_norm)),
    Case(pk.group_norm, image, 2, weight=scale, bias=shift, reference=group_norm),
    Case(pk.group_norm, normal(2, 5, 6), 3, data_format="NLC", reference=channels_last(group_norm)),
    Case(pk.instance_norm, image, weight=scale, bias=shift, reference=instance_norm),
    Case(pk.instance_norm, image, shift, scale**2, use_input_stats=False, reference=instance_norm),
    Case(
        rules.standardized_gradients,
        rows,
        normal(3, 5, seed=1),
        *statistics,
        normal(5),
        [1],
        reference=through_the_jacobian,
    ),
    Case(pk.local_response_norm, image, 4, 0.5, reference=like("local_response_norm", 4, 0.5)),
    # The singular vectors take no gradient, which is exact to first order only.
    Case(pk.spectral_norm, normal(2, 3, 2) + 3, normal(3) ** 2, normal(4), 1, 12, reference=spectral_norm).checked_with(
        derivatives=1
    ),
    Case(rules.mean_variance_norm, image, (0, 2, 3), reference=mean_variance_norm),
    Case(
        pk.weight_norm,
        image,
        scale,
        1,
        reference=in_torch(lambda v, g, axis: torch._weight_norm(v, g[:, None, None], axis)),
    ),
]
