"""A large model's weights stay in their file between runs."""

import subprocess
import sys

import numpy as np
import pytest

import pirkit as pk
from pirkit.check import model
from pirkit.check.parts import pair_models
from tests.check.models import normal, write


def dense_layers(path, layers, rows, width, last="LogSoftmax", shift=0):
    """Each weight is stored transposed, so that a lowered model copies it as it runs."""
    body = " ".join(f"g{i} = Gemm<transB = 1>(x{i}, w{i}) x{i + 1} = Tanh(g{i})" for i in range(layers))
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.standard_normal((rows, width), np.float32) / np.float32(width**0.5) for i in range(layers)}
    weights["w0"][-1, -1] += shift
    return write(path, f"(float[n, {width}] x0) => (float[n, {rows}] y) {{ {body} y = {last}(x{layers}) }}", **weights)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(model, "_MANY_WEIGHTS", 0)
    monkeypatch.setattr(pair_models, "_HUGE", 0)


def test_released_weights_are_read_again(tmp_path, all_are_large):
    path = dense_layers(tmp_path / "a.onnx", 2, 160, 160)
    source, feed = model.Model(path), {"x0": normal(2, 160)}
    expected = pk.interpret(pk.load(path), feed)["y"]
    for _ in range(2):
        np.testing.assert_array_equal(source.interpret(feed)["y"], expected)
        assert source.program().state.held("w0")[0] is not None
        source.run(feed)
        assert source.program().state.held("w0")[0] is None


def test_the_verdicts_are_those_of_a_small_model(pirkit, tmp_path, all_are_large):
    dense_layers(tmp_path / "a.onnx", 2, 160, 160), dense_layers(tmp_path / "b.onnx", 2, 160, 160, shift=0.01)
    assert pirkit("lower a.onnx -o lowered.onnx --shape n=2 --check --json")["nodes"]["count"] == 5
    assert "(Gemm)" in pirkit("check b.onnx lowered.onnx --json", 1)["divergence"]["source"]


MEASURED = """
import re, sys
from pirkit.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("shape", [(1, 36700, 4096), (28, 2304, 2304)], ids=["one weight", "28 weights"])
def test_600_megabytes_peak_at_three_times_that(tmp_path, shape):
    source, output = dense_layers(tmp_path / "a.onnx", *shape), tmp_path / "b.onnx"
    command = [sys.executable, "-c", MEASURED, "lower", source, "-o", output, "--check"]
    peak = 1024 * int(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])
    size = source.stat().st_size
    source.unlink(), output.unlink()
    print(f"{peak / size:.2f} times its size")
    assert peak <= 3 * size
