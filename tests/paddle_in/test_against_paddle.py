"""Comparisons with an installed Paddle: `pytest -m slow tests/paddle_in`."""

import importlib
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import pirkit as pk
from tests.paddle_in.stored import assert_same, runs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# One of each family in paddle.vision.models, and the side of its image.
ARCHITECTURES = {
    "LeNet": 28, "alexnet": 224, "densenet121": 32, "googlenet": 224, "inception_v3": 80, "mobilenet_v1": 32,
    "mobilenet_v2": 64, "mobilenet_v3_small": 32, "resnet18": 64, "resnext50_32x4d": 32, "shufflenet_v2_swish": 32,
    "squeezenet1_1": 64, "vgg11": 32,
}  # fmt: skip


@pytest.fixture(scope="module")
def paddle():
    return pytest.importorskip("paddle")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches(name, paddle, tmp_path):
    importlib.import_module("tests.paddle_in.export").export_architecture(name, ARCHITECTURES[name], tmp_path)
    ((feed, expected),) = runs(tmp_path)
    results = pk.compile(pk.load(tmp_path / "model.json"))(feed)
    for y, wanted in zip(results.values(), expected, strict=True):
        tolerance = 1e-4 * np.abs(wanted).max()
        assert np.abs(wanted[0] - wanted[1]).max() > 10 * tolerance, "the image makes too little difference"
        np.testing.assert_allclose(y, wanted, rtol=0, atol=tolerance, strict=True)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")


def in_paddle(paddle, function, arrays):
    """The value, a cotangent, and the gradients for it."""
    tensors = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    y = function(*tensors)
    cotangent = np.asarray(normal(*y.shape, 1)[..., 0])
    return y.numpy(), cotangent, [each.numpy() for each in paddle.grad(y, tensors, paddle.to_tensor(cotangent))]


def in_pirkit(run, function, arrays, cotangent):
    feed = {f"x{place}": array for place, array in enumerate(arrays)}
    with pk.Program() as prog:
        tensors = [prog.input(name, array.shape, array.dtype) for name, array in feed.items()]
        y = function(*tensors)
        prog.output("y", y)
        for name, gradient in zip(feed, pk.grad(y, tensors, pk.constant(cotangent)), strict=True):
            prog.output(f"d{name}", gradient)
    return run(prog, feed)


X = normal(4, 5, 6)
CALLS = {
    "softmax": (lambda f, x: f.softmax(x), X * 30),
    "softmax over axis 0": (lambda f, x: f.softmax(x, axis=0), X),
    "layer_norm": (lambda f, x, w, b: f.layer_norm(x, [6], w, b), X, normal(6), normal(6) + 1),
    "layer_norm of two axes": (lambda f, x, w: f.layer_norm(x, [5, 6], w, epsilon=1e-3), X / 30, normal(30)),
    "layer_norm without factors": (lambda f, x: f.layer_norm(x, 6), X),
    "mean": (lambda f, x: f.mean(x), X),
    "mean of two axes": (lambda f, x: f.mean(x, axis=[0, -1], keepdim=True), X),
    "dropout in inference": (lambda f, x: f.dropout(x, 0.3, training=False), X),
    "dropout that downscales": (lambda f, x: f.dropout(x, 0.3, training=False, mode="downscale_in_infer"), X),
    "dropout of nothing": (lambda f, x: f.dropout(x, 0.0), X),
    "dropout of everything": (lambda f, x: f.dropout(x, 1.0), X),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_composite_has_paddles_value_and_gradients(name, paddle, run):
    call, *arrays = CALLS[name]
    module = paddle if name.startswith("mean") else paddle.nn.functional
    y, cotangent, gradients = in_paddle(paddle, lambda *xs: call(module, *xs), arrays)
    assert_same(in_pirkit(run, lambda *xs: call(pk, *xs), arrays, cotangent), [y, *gradients])


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_dropout_in_training_is_paddles_but_for_the_mask(mode, paddle, run):
    x = normal(100, 200)
    y, cotangent, (gradient,) = in_paddle(paddle, lambda x: paddle.nn.functional.dropout(x, 0.3, mode=mode), [x])
    ours = in_pirkit(run, lambda x: pk.dropout(x, 0.3, mode=mode), [x], cotangent)
    kept, we_kept = y != 0, ours["y"] != 0
    assert we_kept.mean() == pytest.approx(kept.mean(), abs=0.02)
    np.testing.assert_array_equal(ours["dx0"] != 0, we_kept)
    both = kept & we_kept
    assert_same({name: each[both] for name, each in ours.items()}, [y[both], gradient[both]])


def test_the_conversion_that_a_pdmodel_is_told_works(paddle, tmp_path):
    save = """
        import paddle
        model = paddle.vision.models.LeNet()
        paddle.jit.save(model, "model", [paddle.static.InputSpec([None, 1, 28, 28], name="x")])
        model(paddle.ones([2, 1, 28, 28])).numpy().tofile("y")
    """
    in_the_old_format = os.environ | {"FLAGS_enable_pir_api": "0"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(save)], cwd=tmp_path, env=in_the_old_format, check=True)
    with pytest.raises(pk.PirError) as caught:
        pk.load(tmp_path / "model.pdmodel")
    subprocess.run([sys.executable, "-c", textwrap.dedent(str(caught.value).split("\n", 2)[2])], check=True)
    results = pk.interpret(pk.load(tmp_path / "model.json"), {"x": np.ones((2, 1, 28, 28), "float32")})
    assert_same(results, [np.fromfile(tmp_path / "y", "float32").reshape(2, 10)])
