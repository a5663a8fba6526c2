import json

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.native.driver import NOW
from pirkit.backend.profiling import profile
from pirkit.backend.runtime import timing
from pirkit.cli import main
from tests.viewer.programs import with_regions


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Its ids must be 0 or 1."""
    monkeypatch.chdir(tmp_path)
    with pk.Program() as prog:
        table = prog.parameter("table", np.eye(2, 8, dtype="float32"))
        rows = pk.softmax(table[prog.input("ids", ["batch", "length"], "int64")])
        prog.output("order", pk.nonzero(rows > 0.125)[0])
    pk.save(prog, "model.pir")


def report_of(capsys, *flags):
    status = main(["profile", "model.pir", "--json", *flags])
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] == (status == 0)
    return report


def test_generated_inputs_are_valid_and_have_the_given_sizes(capsys):
    report = report_of(capsys, "--shape", "batch=40", "--shape", "length=7", "--threads", "1")
    assert (report["inputs"], report["threads"]) == ({"ids": "int64[40, 7]"}, 1)
    shares = [kernel["share"] for kernel in report["kernels"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1) and min(shares) > 0
    by_op = {source["op"]: kernel for kernel in report["kernels"] for source in kernel["sources"]}
    assert "exp" in by_op["softmax"]["primitives"]
    assert all(source["location"].startswith("test_profile.py:") for source in by_op["softmax"]["sources"])
    assert any(kernel["name"].startswith("host") and "nonzero" in kernel["primitives"] for kernel in by_op.values())


def test_the_table_names_the_sources_and_the_sizes_that_were_left_open(capsys):
    assert main(["profile", "model.pir", "--shape", "batch=4"]) == 0
    text = capsys.readouterr().out
    assert "Small sizes stand in for length;" in text
    assert "softmax at test_profile.py:" in text


def test_given_inputs_are_used(capsys):
    np.savez("in.npz", ids=[[0, 1, 1]])
    assert report_of(capsys, "--input", "in.npz")["inputs"] == {"ids": "int64[1, 3]"}
    np.savez("in.npz", ids=[[0, 9]])
    assert "9" in report_of(capsys, "--input", "in.npz")["error"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [("bach=2", "did you mean 'batch'"), ("batch", "as in batch=1"), (f"batch={10**17}", "too large")],
)
def test_a_bad_shape_is_named(capsys, shape, message):
    assert message in report_of(capsys, "--shape", shape)["error"]


def test_every_run_starts_from_the_programs_state():
    with pk.Program() as prog:
        position = prog.buffer("position", np.zeros((), "int64"))
        prog.output("y", prog.input("x", [1], "float32")[position])  # a second run would be out of range
        position += 1
    assert profile(prog, {"x": np.ones(1, "float32")}, 1).runs >= 3
    assert prog.state["position"] == 0


def test_a_loops_iterations_add_up_and_a_branch_not_taken_is_left_out(monkeypatch):
    monkeypatch.setattr(timing, "TICK", timing.TICK.replace(NOW, "word(last, 0) + 1000000000"))
    steps = profile(with_regions(), {"x": np.ones(4, "float32")}, 1).steps
    ticks = {op.name: seconds for step, seconds in steps.items() for op in step.sources}
    assert (ticks["tanh"], ticks["exp"], ticks.get("sin")) == (3, 1, None)
