"""Hand-built models: what Paddle's exporter does not write on a CPU, and the edges of its kernels."""

import numpy as np
import pytest

import pirkit as pk
from tests.paddle_in.building import Builder, record, tensor_type


def test_a_write_in_place_shows_under_the_old_id(tmp_path):
    model = Builder()
    x = model.op("exp", model.input("x", [2]))
    before = model.op("assign", x)
    doubling = model.region(lambda: model.op("add_", x, x) and [])
    model.op("if", model.input("flag", [], "bool"), types=[], regions=[doubling, model.region(list)])
    prog = pk.load(model.save(tmp_path, before, x))
    for flag in (False, True):
        results = pk.interpret(prog, {"x": [0.0, 0.0], "flag": flag})
        assert [y.tolist() for y in results.values()] == [[1, 1], [1 + flag] * 2]


def test_batch_norm_in_training_updates_its_statistics(tmp_path):
    model = Builder()
    settings = {"is_test": False, "use_global_stats": False, "trainable_statistics": False, "data_format": "NCHW"}
    operands = model.input("x", [-1, 2]), model.parameter("mean", [2]), model.parameter("variance", [2]), 0, 0
    y, *_ = model.op("batch_norm_", *operands, types=[tensor_type([])] * 6, momentum=0.75, epsilon=0.0, **settings)
    (tmp_path / "model.pdiparams").write_bytes(record(np.zeros(2)) + record(np.ones(2)))
    prog = pk.load(model.save(tmp_path, y))
    np.testing.assert_allclose(pk.interpret(prog, {"x": [[0.0, 2], [4, 4]]})["y0"], [[-1, -1], [1, 1]])
    assert {name: x.tolist() for name, x in prog.state.items()} == {"mean": [0.5, 0.75], "variance": [1.75, 1]}


@pytest.mark.parametrize(("mode", "factor"), [("upscale_in_train", 4), ("downgrade_in_infer", 1)])
def test_dropout_in_training_gives_its_mask(mode, factor, tmp_path):
    model = Builder()
    operands, settings = (model.input("x", [-1]), 0, model.number(0.75)), {"is_test": False, "fix_seed": False}
    results = model.op("dropout", *operands, types=[tensor_type([])] * 2, mode=mode, **settings)
    y, mask = pk.interpret(pk.load(model.save(tmp_path, *results)), {"x": np.ones(4000, "float32")}).values()
    assert mask.dtype == np.uint8 and mask.mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(y, mask * factor)


def test_layer_norm_gives_its_moments(tmp_path):
    model, x = Builder(), np.float32([[1, 3], [2, 8]])
    types = [tensor_type([])] * 3
    results = model.op("layer_norm", model.input("x", [-1, 2]), 0, 0, types=types, epsilon=0.0, begin_norm_axis=1)
    y, mean, variance = pk.interpret(pk.load(model.save(tmp_path, *results)), {"x": x}).values()
    np.testing.assert_allclose(np.c_[y, mean, variance], [[-1, 1, 2, 1], [-1, 1, 5, 9]], rtol=1e-6)


INTS = np.int32([[-119, 51], [4, -1]])


@pytest.mark.parametrize(
    ("op", "arrays", "attributes", "expected"),
    [
        ("round", [INTS], {"decimals": -1}, INTS),
        ("round", [np.int64([2**60 + 1])], {"decimals": 1}, np.int64([2**60 + 1])),
        ("log2", [np.int64([8])], {}, np.float32([3])),
        ("exp", [np.int32([0])], {}, np.float32([1])),
        ("copysign", [INTS, INTS.T], {}, INTS),
        ("copysign", [INTS, -INTS], {}, -INTS),
        ("trace", [INTS], {"offset": 0, "axis1": 0, "axis2": 1}, np.int32(-120)),
        ("hardshrink", [np.float32([0.5, -0.5, 0.25])], {"threshold": 0.5}, np.float32([0.5, -0.5, 0])),
        (
            "nll_loss",
            [np.float32([[1, 2]]), np.int64([1]), None],
            {"ignore_index": 1, "reduction": "mean"},
            np.float32(0),
        ),
    ],
)
def test_where_paddles_kernel_differs_from_the_rule(op, arrays, attributes, expected, tmp_path):
    """The expected values are those of paddlepaddle 3.3.1."""
    model, feed = Builder(), {f"x{place}": x for place, x in enumerate(arrays) if x is not None}
    inputs = [model.input(name, x.shape, f"{x.dtype.kind}{8 * x.itemsize}") for name, x in feed.items()]
    y = model.op(op, *inputs, *[0] * (len(arrays) - len(feed)), **attributes)
    np.testing.assert_array_equal(pk.interpret(pk.load(model.save(tmp_path, y)), feed)["y0"], expected, strict=True)


def test_a_constant_may_be_nan(tmp_path):
    model = Builder()
    assert np.isnan(pk.interpret(pk.load(model.save(tmp_path, model.number(float("nan")))), {})["y0"])


def test_an_input_that_gives_axes_has_to_be_bound(tmp_path):
    model = Builder()
    path = model.save(tmp_path, model.op("unsqueeze", model.input("x", [3]), model.input("axes", [-1], "i64")))
    with pytest.raises(pk.PirError, match="constants="):
        pk.load(path)
    with pytest.raises(pk.PirError, match="did you mean 'axes'"):
        pk.load(path, constants={"axis": [0]})
    prog = pk.load(path, constants={"axes": [0, 2]})
    assert list(prog.inputs) == ["x"] and prog.outputs["y0"].shape == (1, 3, 1)


def test_a_pooling_window_that_holds_nothing_is_refused(tmp_path):
    model = Builder()
    settings = {"pooling_type": "max", "global_pooling": False, "adaptive": False, "ceil_mode": True}
    y = model.op(
        "pool2d", model.input("x", [1, 1, -1, 2]), model.ints(2, 2), strides=[2, 2], paddings=[1, 0], **settings
    )
    prog = pk.load(model.save(tmp_path, y))
    assert pk.interpret(prog, {"x": np.ones((1, 1, 4, 2), "float32")})["y0"].shape == (1, 1, 3, 1)
    with pytest.raises(pk.PirError, match="last window must not be empty"):
        pk.interpret(prog, {"x": np.ones((1, 1, 5, 2), "float32")})


def test_an_input_that_is_returned_twice_gives_two_outputs(tmp_path):
    model = Builder()
    x = model.input("x", [1])
    for column in range(2):
        model.op("fetch", x, name="x", col=column)
    assert list(pk.interpret(pk.load(model.save(tmp_path)), {"x": [3.0]}).items()) == [("x", 3), ("x_1", 3)]


@pytest.mark.parametrize(
    ("scale", "works", "fails", "cause"), [(0.25, 8, 7, "shrink to one pixel"), (1.125, 8, 7, "must change the size")]
)
def test_a_resize_that_paddle_treats_apart_is_refused(scale, works, fails, cause, tmp_path):
    model = Builder()
    settings = {"interp_method": "bilinear", "align_corners": False, "align_mode": 0, "scale": [scale, scale]}
    prog = pk.load(
        model.save(tmp_path, model.op("bilinear_interp", model.input("x", [1, 1, -1, -1]), 0, 0, 0, **settings))
    )
    assert pk.interpret(prog, {"x": np.ones((1, 1, works, works), "float32")})["y0"].shape[2] == works * scale
    with pytest.raises(pk.PirError, match=cause):
        pk.interpret(prog, {"x": np.ones((1, 1, fails, fails), "float32")})


def _written(model, x, y):
    bounds = model.ints(0), model.ints(3), model.ints(1)
    return model.op("set_value_with_tensor", x, y, *bounds, axes=[0], decrease_axes=[], none_axes=[])


_BROADCASTS = {
    "dist": (lambda m, x, y: m.op("dist", x, y, p=2.0), lambda x, y: np.linalg.norm(x - y)),
    "masked_fill": (lambda m, x, y: m.op("masked_fill", y, m.op("equal", x, x), x), lambda x, y: x),
    "masked_select": (lambda m, x, y: m.op("masked_select", y, m.op("equal", x, x)), lambda x, y: y.ravel()),
    "addmm": (lambda m, x, y: m.op("addmm", y, x, x, alpha=1.0, beta=1.0), lambda x, y: y + x @ x),
    "einsum": (lambda m, x, y: m.op("einsum", m.op("builtin.combine", x, y), equation="ij,ij->ij"), np.multiply),
    "set_value": (_written, lambda x, y: y),
}


@pytest.mark.parametrize("name", _BROADCASTS)
def test_a_dynamic_size_of_1_broadcasts(name, tmp_path, run):
    (build, expected), model = _BROADCASTS[name], Builder()
    prog = pk.load(model.save(tmp_path, build(model, model.input("x", [-1, -1]), model.input("y", [-1, -1]))))
    x = np.arange(9, dtype="float32").reshape(3, 3)
    for y in (-x, -x[1:2], -x[:, 1:2]):
        wanted = expected(x, np.broadcast_to(y, x.shape))
        np.testing.assert_allclose(run(prog, {"x": x, "y": y})["y0"], wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("values", [[7], [7, 8]])
def test_a_dynamic_number_of_values_is_put_under_a_mask(values, tmp_path):
    model = Builder()
    x, index = model.input("x", [-1]), model.op("builtin.combine", model.input("mask", [-1], "bool"))
    prog = pk.load(model.save(tmp_path, model.op("index_put", x, index, model.input("v", [-1]), accumulate=False)))
    feed = {"x": np.float32([1, 2, 3]), "mask": [True, False, True], "v": np.float32(values)}
    assert pk.interpret(prog, feed)["y0"].tolist() == [7, 2, values[-1]]


@pytest.mark.parametrize("axes", [(), (0,)])
def test_compile_follows_a_squeeze_that_depends_on_a_size(axes, tmp_path):
    model = Builder()
    scaled = model.op("multiply", model.input("x", [-1, 2]), model.parameter("w", [2]))
    (tmp_path / "model.pdiparams").write_bytes(record(np.array([2, 3])))
    run = pk.compile(pk.load(model.save(tmp_path, model.op("squeeze", scaled, model.ints(*axes)))))
    assert [run({"x": np.ones((n, 2), np.float32)})["y0"].tolist() for n in (1, 2)] == [[2, 3], [[2, 3], [2, 3]]]
