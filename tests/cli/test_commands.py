import json
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import onnx.parser
import pytest

import pirkit as pk
from pir import dtypes
from pirkit.cli import demo, main


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """model.pir and in.npz, in the working folder."""
    monkeypatch.chdir(tmp_path)
    with pk.Program() as prog:
        table = prog.parameter("table", np.arange(-3, 3, dtype="float32").reshape(3, 2))
        prog.output("file", pk.relu(table[prog.input("ids", ["n"], "int64")]))
    pk.save(prog, "model.pir")
    np.savez("in.npz", ids=[2, 0])
    return prog


def test_demo_lowers_the_core_composites_and_agrees_with_its_reference(capsys):
    assert main(["demo"]) == 0
    built, lowered, pruned, ran, fitted, checked = capsys.readouterr().out.split("\n\n")
    assert all(name in built for name in ("softmax", "layer_norm", "dropout", "mean"))
    assert "composites: none" in lowered
    before, after = (int(step.splitlines()[0].split()[-2]) for step in (lowered, pruned))
    assert after < before
    assert float(ran.split()[-2]) < 1e-5
    assert "softmax" in fitted and "layer_norm" not in fitted
    assert checked.endswith("the models agree\n")


def test_demo_fails_when_the_result_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr(demo, "compile_and_run", pk.interpret)
    monkeypatch.setattr(pk, "gelu", lambda x, approximate: pk.relu(x))
    assert main(["demo"]) == 1
    assert "TOO LARGE" in capsys.readouterr().out


def test_demo_fails_when_the_lowering_is_wrong(monkeypatch, capsys):
    wrong = pk.rewrite("gelu")(lambda x, approximate: pk.relu(x))
    monkeypatch.setattr(demo, "compile_and_run", pk.interpret)
    monkeypatch.setattr(pk, "legalize", lambda prog, target: pk.apply_rewrites(prog, [wrong]))
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.endswith("the models differ\n")


def test_run_writes_the_very_file_that_was_named(capsys):
    assert main(["run", "model.pir", "--input", "in.npz", "-o", "out", "--threads", "1"]) == 0
    with np.load("out") as outputs:
        assert outputs["file"].tolist() == [[1, 2], [0, 0]]
    assert capsys.readouterr() == ("file: float32[2, 2]\n", "")


def test_run_prints_the_values_when_it_writes_no_file(capsys):
    assert main(["run", "model.pir", "--input", "in.npz"]) == 0
    assert "[[1. 2.]" in capsys.readouterr().out


def save_onnx(graph):
    heading = '<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>'
    onnx.save(onnx.parser.parse_model(f"{heading} main {graph}"), "model.onnx")


def test_run_takes_an_onnx_shape_from_its_input(capsys):
    save_onnx("(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape (x, shape) }")
    x = np.arange(6, dtype="float32")
    np.savez("in.npz", x=x, shape=[-1, 2])
    assert main(["run", "model.onnx", "--input", "in.npz", "-o", "out.npz"]) == 0
    with np.load("out.npz") as outputs:
        assert outputs["y"].tolist() == [[0, 1], [2, 3], [4, 5]]
    for arrays, name in [({"x": x}, "'shape'"), ({"x": x, "shape": [0.5, 2]}, "'shape'"), ({"shape": [3, 2]}, "'x'")]:
        np.savez("in.npz", **arrays)
        assert main(["run", "model.onnx", "--input", "in.npz"]) == 1
        assert name in capsys.readouterr().err


def test_an_unsupported_op_is_named(capsys):
    save_onnx("(float[n] x) => (float[n] y) { y = mine.Frobnicate (x) }")
    assert main(["run", "model.onnx"]) == 1
    assert "Frobnicate" in capsys.readouterr().err


def test_bfloat16_passes_through_npz_files():
    with pk.Program() as prog:
        prog.output("y", -prog.input("x", [2], "bfloat16"))
    pk.save(prog, "model.pir")
    np.savez("in.npz", x=np.array([1.5, -3], dtypes.BFLOAT16))
    assert main(["run", "model.pir", "--input", "in.npz", "-o", "out.npz"]) == 0
    with np.load("out.npz") as outputs:
        assert outputs["y"].view(dtypes.BFLOAT16).tolist() == [-1.5, 3]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"id": [0]}, "unknown input 'id'; did you mean 'ids'?"),
        ({}, "missing input 'ids'"),
        ({"ids": [0.5]}, "input 'ids' must be int64, but is float64"),
        ({"ids": [[0]]}, "input 'ids' must have shape [n], but has [1, 1]"),
        ({"ids": ["a"]}, "input 'ids'"),
        ({"ids": [3]}, "out of range"),
        ({"ids": np.array([{}])}, "in.npz: not an .npz file of numeric arrays"),
    ],
)
def test_a_bad_input_gets_a_short_error_and_keeps_the_old_output(tmp_path, capsys, arrays, cause):
    np.savez("in.npz", **arrays)
    (tmp_path / "out.npz").write_text("old")
    assert main(["run", "model.pir", "--input", "in.npz", "-o", "out.npz"]) == 1
    out, err = capsys.readouterr()
    assert err.startswith("pirkit: error: ") and cause in err and err.count("\n") <= 3
    assert (out, (tmp_path / "out.npz").read_text()) == ("", "old")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("show absent.onnx", "cannot read absent.onnx: No such file"),
        ("show in.npz", "in.npz: not a .pir file"),
        ("show model.pir --rules absent.py", "cannot read absent.py"),
        ("run model.pir --input absent.npz", "cannot read absent.npz"),
        ("run model.pir --input model.pir", "model.pir: not a whole .npz file"),
        ("run model.pir --input in.npz -o ./model.pir", "would overwrite the model"),
        ("run model.pir --input in.npz -o absent/out.npz", "cannot write absent/out.npz"),
    ],
)
def test_a_bad_file_is_named(capsys, command, cause):
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    ["lower model.pir -o out.onnx --target Add --target Mul", "run a --input c --input d", "show a --dot --dot b"],
)
def test_a_repeated_flag_is_not_dropped(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert "may be given only once" in capsys.readouterr().err


def test_a_lack_of_memory_is_reported_as_json(monkeypatch, capsys):
    monkeypatch.setattr("pirkit.cli.profile.load_model", Mock(side_effect=MemoryError))
    assert main(["profile", "model.pir", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {"ok": False, "error": "out of memory"}


def test_a_damaged_npz_file_is_refused_or_read_whole(tmp_path, capsys):
    np.savez_compressed("in.npz", ids=[2, 0])
    content = (tmp_path / "in.npz").read_bytes()
    for position in range(0, len(content), 3):
        (tmp_path / "in.npz").write_bytes(content[:position] + b"\xff" + content[position + 1 :])
        status = main(["run", "model.pir", "--input", "in.npz"])
        out, err = capsys.readouterr()
        assert "[[1. 2.]" in out if status == 0 else err.startswith("pirkit: error: ")


def test_show_prints_a_text_that_loads_again(model, tmp_path, capsys):
    assert main(["show", "model.pir"]) == 0
    (tmp_path / "model.txt").write_text(capsys.readouterr().out)
    assert str(pk.load("model.txt")) == str(model)
    assert main(["show", "model.txt", "--summary"]) == 0
    summary = capsys.readouterr().out
    for line in ("ids: int64[n]", "file: float32[n, 2]", "parameters: 1, with 6 elements in 24 bytes", "1 relu (comp"):
        assert line in summary


def test_show_escapes_control_codes_in_names(capsys):
    with pk.Program() as prog:
        prog.output("\x1b[2J", prog.input("a\nb", ["\x1b"], "bool"))
    pk.save(prog, "model.pir")
    assert main(["show", "model.pir"]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert str(pk.parse(shown)) == str(prog)


@pytest.mark.parametrize("command", ["run", "run -o out.npz", "profile", "check model.pir", "lower -o out.pir --check"])
def test_a_command_escapes_control_codes_in_an_outputs_name(command, capsys):
    with pk.Program() as prog:
        prog.output("\x1b[2J", pk.exp(prog.parameter("w", np.zeros(2, "float32"))))
    pk.save(prog, "model.pir")
    name, *flags = command.split()
    assert main([name, "model.pir", *flags]) == 0
    shown = capsys.readouterr().out
    assert shown and "\x1b" not in shown


def test_a_rules_file_runs_once_and_may_import_its_neighbours(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "neighbour_of_rules.py").write_text("WORD = 'ran'")
    (tmp_path / "rules" / "mine.py").write_text("from neighbour_of_rules import WORD\nprint(WORD)")
    assert main(["show", "model.pir", "--summary", "--rules", "rules/mine.py", "--rules", "rules/mine.py"]) == 0
    assert capsys.readouterr().out.startswith("ran\ninputs:")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1\n1 / 0", "mine.py:2: ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("import pirkit as pk\npk.register_composite('relu')(lambda x: x)", "'relu'"),
    ],
)
def test_a_faulty_rules_file_is_named(tmp_path, capsys, source, cause):
    (tmp_path / "mine.py").write_text(source)
    assert main(["show", "model.pir", "--rules", "mine.py"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("pirkit: error: mine.py") and cause in error


def test_cache_counts_and_clears_only_kernels(tmp_path, monkeypatch, capsys):
    from pirkit.backend.native import cache

    monkeypatch.setenv("PIRKIT_CACHE_DIR", str(tmp_path))
    cache.write("a", bytes(1 << 19))
    assert main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert str(tmp_path) in shown and "kernels: 1\n" in shown and "0.5 MiB" in shown
    assert main(["cache", "--clear"]) == 0
    assert "kernels: 0\n" in capsys.readouterr().out
    assert cache.read("a") is None and (tmp_path / "model.pir").exists()


def test_run_gives_the_new_state_and_goes_on_from_it():
    with pk.Program() as prog:
        total = prog.buffer("total", np.float32([1, 1]))
        total += prog.input("x", [2], "float32")
        prog.output("y", total.sum())
    pk.save(prog, "model.pir")
    state = {}
    for expected in ([2, 3], [3, 5]):
        np.savez("in.npz", x=np.float32([1, 2]), **state)
        assert main(["run", "model.pir", "--input", "in.npz", "-o", "out.npz"]) == 0
        with np.load("out.npz") as outputs:
            state = {"total": outputs["total.next"]}
        assert state["total"].tolist() == expected
