"""Models that Paddle exported give the outputs that Paddle computed."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from pirkit.cli import main
from pirkit.formats.paddle_import.table import CONVERTERS
from tests.paddle_in.stored import ARCHIVE, MODELS, assert_same, runs

SMALL_MODELS = ["cond_while", "lenet", "set_value", "transformer", "unused_skip_prune"]
CASES = sorted({name.partition("/")[0] for name in zipfile.ZipFile(ARCHIVE).namelist()} - {"draws"})


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


def load(name):
    return pk.load(MODELS / name / "model.json")


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_small_model_matches(name, run):
    prog, stored = load(name), np.load(MODELS / name / "io.npz")
    pk.verify(prog)
    (input_name,) = prog.inputs
    for key in [key for key in stored if key.startswith("input")]:
        assert_same(run(prog, {input_name: stored[key]}), [stored[key.replace("input", "output")]])


@pytest.mark.parametrize("name", CASES)
def test_a_case_matches_at_two_sizes(name, cases):
    prog = pk.load(cases / name / "model.json")
    pk.verify(prog)
    for feed, expected in runs(cases / name):
        assert_same(pk.interpret(prog, feed), expected)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "loops" else [pytest.mark.slow]) for n in CASES])
def test_a_case_matches_compiled(name, cases):
    executable = pk.compile(pk.load(cases / name / "model.json"))
    for feed, expected in runs(cases / name):
        assert_same(executable(feed), expected)


def test_random_ops_draw_from_paddles_distributions(cases):
    prog = pk.load(cases / "draws" / "model.json")
    for feed, expected in runs(cases / "draws"):
        for y, wanted in zip(pk.interpret(prog, feed).values(), expected, strict=True):
            assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
            assert abs(y.mean() - wanted.mean()) < 0.2 * wanted.std()
            assert y.std() == pytest.approx(wanted.std(), rel=0.15)


def test_layers_arrive_whole_and_sizes_as_dims():
    prog = load("transformer")
    assert {"layer_norm", "softmax", "dropout"} <= set(prog.op_counts())
    assert not {"read_dim", "dim_value", "stack"} & set(prog.op_counts())
    (x,), (y,) = prog.inputs.values(), prog.outputs.values()
    assert y.shape[0] == x.shape[0] and not isinstance(y.shape[0], int)


def test_unused_weights_stay_through_prune_and_a_file(tmp_path):
    prog = load("unused_skip_prune")
    pk.to_prim(prog)
    pk.prune(prog)
    pk.save(prog, tmp_path / "model.pir")
    again = pk.load(tmp_path / "model.pir")
    assert len(again.state) == 7
    assert again.state["unused_1.w_0"].shape == (3, 3)
    assert again.frozen == {f"eager_tmp_{number}" for number in (4, 5, 6, 7)}


def test_a_model_without_parameters_needs_no_second_file(cases):
    assert not (cases / "activations" / "model.pdiparams").exists()
    assert not pk.load(cases / "activations" / "model.json").state


def test_inference_leaves_the_running_statistics_alone(cases):
    assert not pk.load(cases / "batch_norms" / "model.json").updates


def test_a_loaded_model_can_be_trained():
    prog, feed = load("unused_skip_prune"), {"x": np.float32([[1, 2, 3, 4, 5, 6, 7]])}
    with prog:
        (slope,) = pk.grad(pk.sum(prog.outputs["fetch_name_0"]), [prog.parameters["linear_17.w_0"]])
        prog.output("slope", slope)
    np.testing.assert_array_equal(pk.interpret(prog, feed)["slope"], feed["x"].T.repeat(10, 1))


def test_loading_imports_neither_paddle_nor_onnx():
    script = "import sys, pirkit; pirkit.load(sys.argv[1]); assert not {'paddle', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, MODELS / "lenet" / "model.json"], check=True)


@pytest.mark.parametrize("name", ["cond_while", "set_value", "transformer"])
def test_lower_converts_to_onnx(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["lower", str(MODELS / name / "model.json"), "-o", str(tmp_path / "model.onnx"), "--check"]) == 0
    session, stored = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.load(MODELS / name / "io.npz")
    (y,) = session.run(None, {session.get_inputs()[0].name: stored["input"]})
    assert_same({"y": y}, [stored["output"]])


def test_the_manual_lists_every_op():
    page = (Path(__file__).parents[2] / "docs" / "paddle.md").read_text("utf-8")
    assert page.split("```text")[1].split("```")[0].split() == sorted(CONVERTERS)
