"""Real models as StableHLO in IREE, against their sources in onnxruntime. Each takes IREE minutes to compile."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from pirkit.check.mlir.iree import Iree
from pirkit.formats.mlir.export import write_mlir
from tests import pretrained
from tests.onnx_out.exporting import run_onnxruntime

pytestmark = pytest.mark.slow


def in_iree(prog, folder, **options):
    """A function from a feed to the results, by name."""
    signature = write_mlir(prog, folder / "model.mlir", target="stablehlo", **options).signature
    del prog
    iree = Iree(folder / "model.mlir", signature, folder)
    (folder / "model.mlir").unlink()
    names = [name for name, _ in signature.results]
    return lambda feed: dict(zip(names, iree.run([feed[name] for name, _ in signature.arguments]), strict=True))


def assert_close(given, expected):
    assert given.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(given[name], x, rtol=0, atol=1e-4 * np.abs(x).max(), err_msg=name, strict=True)


@pytest.mark.models
def test_minilm_at_any_size(tmp_path):
    run = in_iree(pk.load(pretrained.minilm()), tmp_path)
    for feed in (pretrained.token_feed(2, 16), pretrained.token_feed(1, 37)):
        assert_close(run(feed), run_onnxruntime(pretrained.minilm(), feed))


@pytest.mark.models
@pytest.mark.parametrize(("name", "size"), [("resnet50", 224), ("mobilenet_v2", 224), ("unet", 64), ("unet", None)])
def test_image_models(name, size, tmp_path):
    source, shape = getattr(pretrained, name)(), size and {"batch": 1, "height": size, "width": size}
    feed = pretrained.image_feed(1, size) if size else pretrained.image_feed(2, 40)
    assert_close(in_iree(pk.load(source), tmp_path, shape=shape)(feed), run_onnxruntime(source, feed))


@pytest.mark.models
def test_distilgpt2_with_a_cache_at_two_lengths(tmp_path):
    source = pretrained.distilgpt2_with_cache()
    run = in_iree(pk.load(source), tmp_path)
    for feed in (pretrained.cache_feed(past=3, new=4), pretrained.cache_feed(past=21, new=1)):
        assert_close(run(feed), run_onnxruntime(source, feed))


def test_a_transformer_trains(tmp_path):
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "train_transformer.py")
    prog = example["training_step"]()
    run = in_iree(prog, tmp_path, shape={"batch": 32})
    state = {name: prog.state[name] for name in prog.updates}
    for step in range(3):
        results = run({**state, **example["batch"](step), "random_key": prog.state.random_key()})
        state = {name: results[f"{name}.next"] for name in state}
        np.testing.assert_allclose(results["loss"], pk.interpret(prog, example["batch"](step))["loss"], rtol=1e-4)
    for name in (name for name in state if name.endswith("weight.exp_avg")):
        assert_close({name: state[name]}, {name: prog.state[name]})
