"""`pirkit lower` to an .mlir file."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from pirkit.formats.mlir.stablehlo.ops import CONVERTERS, hlo
from prim_rules.rewrites.registry import Lowering
from tests.onnx_out.command_line import model, pirkit

LOWER = "lower in.onnx -o out.mlir --target stablehlo"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "(float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, w) y = Softsign(h) }"
    onnx.save(model(graph, w=(4, 3)), "in.onnx")
    np.savez("feed.npz", x=np.linspace(-2, 2, 8, dtype="float32").reshape(2, 4))


def report_of(line):
    status, printed = pirkit(f"{line} --json")
    return status, json.loads(printed)


def test_the_file_is_run_in_iree():
    status, report = report_of(f"{LOWER} --check --input feed.npz")
    assert (status, report["verdict"], report["runner"]) == (0, "agree", "IREE")
    assert report["arguments"] == [{"name": "x", "type": "float32[n, 4]"}]
    assert report["op_counts"]["stablehlo.dot_general"] == 1


def test_the_check_finds_a_wrong_converter(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "div", [Lowering("div", lambda x, y: hlo("multiply", x, y))])
    status, report = report_of(f"{LOWER} --shape n=2 --check --input feed.npz")
    assert (status, report["verdict"], report["runner"]) == (1, "differ", "IREE")


def test_without_the_tools_the_check_says_what_it_ran(monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, report = report_of(f"{LOWER} --freeze --check")
    assert (status, report["verdict"]) == (0, "agree")
    assert any("out.mlir itself was not run" in note and "iree-compile" in note for note in report["notes"])


@pytest.mark.usefixtures("scratch_rules")
def test_rules_apply_and_are_checked(monkeypatch):
    monkeypatch.setenv("PATH", "")
    rule = "import pirkit as pk\npk.register_composite('softsign', override=True)(lambda x: pk.tanh(x))\n"
    Path("rules.py").write_text(rule)
    status, report = report_of(f"{LOWER} --rules rules.py --check")
    assert (status, report["verdict"], report["op_counts"]["stablehlo.tanh"]) == (1, "differ", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lower in.onnx -o out.mlir", "none was given"),
        ("lower in.onnx -o out.mlir --target Add,Mul", "but got 'Add,Mul'"),
        ("lower in.onnx -o out.onnx --target stablehlo", "must end in .mlir"),
        ("simplify in.onnx -o out.mlir", "writes an .onnx file"),
        (f"{LOWER} --opset 17 --narrow", "--opset, --narrow cannot be used"),
        (f"{LOWER} --keep Gelu --fallback", "--fallback, --keep cannot be used"),
        (f"{LOWER} --no-external-data", "--no-external-data cannot be used"),
        (f"{LOWER} --check --reduce part.mlir", "--reduce cannot be used"),
        (f"{LOWER} --input feed.npz", "only be used with --check"),
    ],
)
def test_options_that_do_not_apply(line, message):
    status, printed = pirkit(line)
    assert status != 0 and message in printed and not list(Path().glob("out.*"))


def test_a_written_file_is_not_taken_for_onnx():
    pirkit(LOWER)
    status, printed = pirkit("check in.onnx out.mlir")
    assert status == 1 and "does not read it" in printed
