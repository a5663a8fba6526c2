"""Convs, pools, resizes and the ops that move elements: their results, and that they stay whole."""

import itertools

import numpy as np
import pytest

import pirkit as pk
from pir.ops import conv, gather_axes, pad_constant, scatter_axes
from pir.tensor import emit
from prim_rules.resampling import resample
from tests.mlir.tosa.reference import assert_as_interpreted, in_reference_model, normal

IMAGE = normal(2, 4, 9, 8)
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def called(op, *arrays, **options):
    return (lambda *tensors: op(*tensors, **options), *arrays)


def numbered(cases):
    return {f"case {number}": case for number, case in enumerate(cases)}


def test_convs_stay_whole():
    filters, bias, last = normal(6, 4, 3, 2), normal(6), IMAGE.transpose(0, 2, 3, 1)
    plain = [
        (lambda x, geometry=geometry: pk.conv2d(x, pk.constant(filters), pk.constant(bias), *geometry), IMAGE)
        for geometry in [(1, 0, 1), (2, 1, 1), ((3, 4), 0, 1), (2, "SAME", 2), (5, [4, 0, 1, 6], 1)]
    ]
    plain += [
        called(pk.conv2d, last, filters, data_format="NHWC"),
        called(pk.conv2d, IMAGE, np.where(filters > 2, np.inf, filters), padding=2),
        called(pk.conv1d, IMAGE[:, :, 0], filters[..., 0], bias, stride=2, padding=1),
        (lambda x, w: conv(x, w, (2, 1), [(-1, 2), (1, -2)], (1, 1)), IMAGE, filters),
    ]
    transposed = [
        called(pk.conv2d_transpose, IMAGE, normal(4, 6, 3, 2), bias, stride=2, padding=(1, 0), output_padding=1),
        called(pk.conv2d_transpose, last, normal(4, 6, 2, 2), stride=3, data_format="NHWC"),
        called(pk.conv1d_transpose, IMAGE[:, :, 0], normal(4, 6, 4), bias, stride=2, padding=1),
    ]
    others = [
        called(pk.conv2d, IMAGE, normal(8, 1, 3, 3), normal(8), stride=2, padding=1, groups=4),
        called(pk.conv2d, IMAGE, normal(6, 2, 3, 3), bias, groups=2),
        called(pk.conv3d, normal(1, 2, 5, 4, 4), normal(3, 2, 2, 3, 1), stride=2, padding=1),
    ]
    counts = assert_as_interpreted(numbered(plain + transposed + others), **CLOSE).op_counts
    kinds = "conv2d", "transpose_conv2d", "depthwise_conv2d", "conv3d", "matmul"
    assert [counts[kind] for kind in kinds] == [len(plain) + 2, len(transposed), 1, 1, 0]


def test_pools_stay_whole():
    geometries = [(2, None, 0), (3, 2, 1), ((2, 3), (3, 4), (1, 0)), (3, 3, "SAME")]
    spoilt = np.where(normal(*IMAGE.shape, seed=1) > 2, np.nan, np.where(IMAGE < 0.5, -np.inf, IMAGE))
    cases = []
    for (size, stride, padding), ceil_mode in itertools.product(geometries, (False, True)):
        window = {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        cases.append(called(pk.max_pool2d, spoilt, **window))
        cases += [called(pk.avg_pool2d, IMAGE, exclusive=exclusive, **window) for exclusive in (False, True)]
    cases += [called(pool, IMAGE[0], kernel_size=3, padding=1) for pool in (pk.max_pool1d, pk.avg_pool1d)]
    cases += [called(pool, IMAGE, output_size=(3, 2)) for pool in (pk.adaptive_max_pool2d, pk.adaptive_avg_pool2d)]
    counts = assert_as_interpreted(numbered(cases), **CLOSE).op_counts
    assert counts["max_pool2d"] + counts["avg_pool2d"] == len(cases)


def test_layers_that_tosa_lacks():
    cases = [
        called(pk.conv2d_transpose, IMAGE, normal(4, 3, 2, 2), stride=2, groups=2, dilation=2),
        called(pk.conv2d_transpose, IMAGE, normal(4, 3, 2, 2), padding=2),
        called(pk.max_pool2d, IMAGE, kernel_size=2, dilation=2),
        called(pk.lp_pool3d, IMAGE[None], norm_type=2, kernel_size=2),
        called(pk.avg_pool3d, IMAGE[None], kernel_size=2),
        called(pk.adaptive_avg_pool2d, IMAGE, output_size=5),
        called(pk.avg_pool1d, normal(1, 1, 9000), kernel_size=8500, stride=250),
        called(pk.interpolate, IMAGE, size=(11, 5), mode="bicubic"),
        called(pk.interpolate, normal(1, 1, 40, 4), size=(2, 8), mode="bilinear"),
    ]
    assert_as_interpreted(numbered(cases), **CLOSE)


def test_resizes_stay_whole():
    placings = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    modes = [{"mode": "linear"}, *({"rounding": rounding} for rounding in roundings)]
    cases = [
        called(resample, IMAGE[:1, :2], axes=(2, 3), coordinates=coordinates, **mode, **size)
        for coordinates, mode in itertools.product(placings, modes)
        for size in ({"sizes": (18, 6)}, {"scales": (0.6, 1.25)})
    ]
    cases.append(called(resample, IMAGE, axes=(1, 2), sizes=(8, 18), mode="linear"))
    cases.append(called(pk.interpolate, IMAGE[0], scale_factor=3))
    assert assert_as_interpreted(numbered(cases), **CLOSE).op_counts["resize"] == len(cases)


def test_movement_and_indexing():
    x, index = normal(5, 4, 6), np.array([[0, -1], [3, 3]])
    cases = [
        (lambda x: x[::-1, 1::2, 5:0:-3], x),
        (lambda x: pad_constant(x, [1, -1, 0], [-2, 2, 3], -np.inf), x),
        (lambda x, value: pad_constant(x, [1, 0, 0], [0, 2, 0], value), x, np.float32(3)),
        (lambda x: pk.pad(x, [2, 1], "reflect"), x),
        (lambda x: pk.concatenate([x * n for n in range(70)]), x[0, 0]),
        (lambda x: pk.concatenate([x, x], 1), (x * 99).astype("int16")),
        (lambda x: x.reshape([2, 2, 2, 3, 5, 1, 1]).transpose([6, 4, 2, 0, 5, 3, 1]).reshape([-1]), x),
        (lambda x, i: gather_axes(x, [i], [1]), x, index),
        (lambda x, i: gather_axes(x, [i, i], [0, 2]), x > 0, index),
        (lambda x, i: gather_axes(x, [i], [1], batch=1), x[:2], index),
        (lambda x, new: scatter_axes(x, new, [pk.constant([3, -5])], [0], combine="add"), x, x[:2]),
        (lambda x, new, i: scatter_axes(x, new, [i], [0]), x, x[0], np.array(-2)),
        (lambda x, new, i: scatter_axes(x, new, [i.reshape([4])], [0]), x, x[:4], index),
        (lambda x, new, i: scatter_axes(x, new, [i.reshape([4])], [0], combine="add"), x, x[:4], index),
        (lambda x, new: emit("update_slice", x, new, starts=(1, 0, 2), steps=(2, 1, 1)), x, x[:2, :, :3]),
        (lambda x: pk.cumsum(x, 2), x),
        (lambda x: pk.topk(x, 3)[1], x),
        *((lambda x, op=op: op(x, 1), np.where(x > 1.5, np.nan, x.round())) for op in (pk.argmax, pk.argmin, pk.max)),
        (pk.matmul, normal(2, 1, 3, 4), normal(3, 4, 5)),
        (pk.matmul, x, normal(6)),
    ]
    assert_as_interpreted(numbered(cases), **CLOSE)


def test_an_empty_tensor_inside_leaves_no_trace():
    x = normal(3, 4)
    cases = [
        (lambda x: pk.concatenate([x[:0], x * 2]), x),
        (lambda x: x[:, :0] @ x[:0], x),
        (lambda x: pk.exp(x[:, :0]).sum(1), x),
        (lambda x: x[:0].max(0), x),
        (lambda x: pad_constant(x[:0], [1, 0], [1, 0], 5), x),
        (lambda x: pad_constant(x, [-3, 0], [2, 0], 5), x),
        (lambda x: scatter_axes(x, x[:0], [pk.zeros([0], "int64")], [0]), x),
        (lambda x: pk.conv2d(x[:, :0].reshape([1, 0, 3, 3]), pk.zeros([2, 0, 2, 2]), x[0, :2]), x),
        (lambda x: pk.conv2d(x.reshape([1, 1, 3, 4]), pk.ones([1, 1, 1, 1]), stride=9, padding=[2, 0, 0, 0]), x),
    ]
    assert_as_interpreted(numbered(cases))


def test_results_that_no_op_computes():
    with pk.Program() as prog:
        x, ids = prog.input("x", [2], "float32"), prog.input("ids", [2], "int64")
        prog.input("unused", [1], "bool")
        outputs = {"x": x, "a": x + 1, "b": x + 1, "ids": ids.astype("int32"), "c": pk.constant([1, 2])}
        for name, value in outputs.items():
            prog.output(f"{name}'", value)
    run = in_reference_model(prog, {"x": [1, 2], "ids": [3, 4], "unused": [True]})
    assert [y.tolist() for y in run.outputs.values()] == [[1, 2], [2, 3], [2, 3], [3, 4], [1, 2]]


def _conv(x, outputs, size=3, groups=1):
    weight = pk.constant(normal(outputs, x.shape[1] // groups, *[size] * (x.ndim - 2)) / size)
    return (pk.conv2d if x.ndim == 4 else pk.conv1d)(x, weight, pk.constant(normal(outputs)), 1, size // 2, 1, groups)


def _blocks(x):
    x = pk.relu(_conv(x, 6))
    gate = pk.sigmoid(_conv(pk.mean(x, (2, 3), keepdim=True), 6, 1))
    x = x + pk.hardswish(_conv(x * gate, 6, groups=6))
    small = pk.max_pool2d(pk.leaky_relu(_conv(x, 4, groups=2))[:, :, 1:], 2)
    joined = pk.concatenate([pk.interpolate(small, scale_factor=2), x[:, :, ::-1][:, :, :8]], 1)
    return pk.softmax(_conv(pk.instance_norm(joined), 5), 1)


NETWORKS = {
    "blocks": (_blocks, IMAGE, 2),
    "group norm": (
        lambda x: _conv(pk.instance_norm(_conv(x, 6).reshape([2, 2, -1])).reshape([2, 6, 9, 8]), 3),
        IMAGE,
        2,
    ),
    "classes": (lambda x: pk.argmax(_conv(x, 5), 1), IMAGE, 1),
    "signal": (lambda x: _conv(pk.tanh(_conv(x, 6)) * pk.constant(normal(6, 1)), 3), IMAGE[:, :, 0], 2),
    "patches": (lambda x: _conv(x, 6).reshape([2, 6, 72]).transpose([0, 2, 1]) + 1, IMAGE, 1),
    "channels last": (lambda x: _conv(x.transpose([0, 3, 1, 2]) * 2, 6).transpose([0, 2, 3, 1]), IMAGE, 0),
    "no conv": (lambda x: x.transpose([0, 1, 3, 2]) + x.reshape([2, 4, 8, 9]), IMAGE, 1),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_transposes_are_only_at_the_edges(name):
    function, x, transposes = NETWORKS[name]
    assert assert_as_interpreted({"y": (function, x)}, **CLOSE).op_counts["transpose"] == transposes
