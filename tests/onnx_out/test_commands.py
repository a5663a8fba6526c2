"""`pirkit lower` and `pirkit check`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import pirkit as pk
from passes import rewriting
from pirkit.check import model as compared
from pirkit.cli import main
from tests.onnx_out.exporting import op_types

SOURCE = """
<ir_version: 9, opset_import: ["": 20]>
model (int64[batch, length] ids) => (float[batch, length, 4] y) {
    [embed] rows = Gather(table, ids)
    [project] projected = MatMul(rows, weight)
    [activate] active = Gelu(projected)
    [normalise] y = Softmax(active)
}"""
TARGET = "Gather MatMul Add Sub Mul Div Exp Tanh ReduceMax ReduceSum Unsqueeze"


def write(path, text, **weights):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    weights = {"table": rng.standard_normal((3, 4), np.float32), "weight": rng.standard_normal((4, 4), np.float32)}
    write("in.onnx", SOURCE, **weights)
    write("bent.onnx", SOURCE, **weights | {"weight": weights["weight"] * 1.01})
    (tmp_path / "ops.txt").write_text(TARGET)
    yield tmp_path
    rewriting.REGISTERED.clear()


@pytest.fixture
def pirkit(capsys):
    def command(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return command


def test_lower_and_check(pirkit):
    report = pirkit("lower in.onnx -o out.onnx --target ops.txt --allow-approximate --check --json")
    assert report["ok"] and report["oracle"].startswith("onnxruntime")
    assert report["inputs"] == {"ids": "int64[2, 3]"}
    assert 0 < report["outputs"][0]["error"] < 1e-5
    assert report["approximations"][0]["sources"] == ["activate (Gelu)"]
    assert set(report["op_counts"]) == op_types(onnx.load("out.onnx")) <= set(TARGET.split())
    assert "the models agree" in pirkit("check in.onnx out.onnx --shape length=9")
    assert "the models differ" in pirkit("check in.onnx out.onnx --tolerance 1e-12", 1)


def test_nothing_is_written_when_an_op_is_missing(pirkit, folder):
    report = pirkit("lower in.onnx -o out.onnx --target ops.txt --json", 1)
    assert [(gap["add"], gap["sources"]) for gap in report["missing"]] == [(["Erf"], ["activate (Gelu)"])]
    assert report["add"] == ["Erf"]
    assert not (folder / "out.onnx").exists()


def test_keep_shape_and_narrow(pirkit):
    report = pirkit("lower in.onnx -o out.onnx --keep softmax --shape batch=1 --narrow --check --json")
    assert report["inputs"] == {"ids": "int64[1, 2]"}
    assert "Softmax" in report["op_counts"] and "Gelu" not in report["op_counts"]


def test_what_was_not_kept_is_noted_with_the_reason(pirkit):
    assert pirkit("lower in.onnx -o out.onnx --keep gelu,softmax --keep p_norm --opset 18 --json")["notes"] == [
        "kept no gelu: it needs opset 20",
        "kept no p_norm: the model has none",
    ]


def test_lower_to_pir_and_back(pirkit):
    text = pirkit("lower in.onnx -o out.pir --keep Softmax,relu --check")
    assert "kept no relu" in text and "kept no Softmax" not in text
    assert set(pk.load("out.pir").op_counts()) - pk.PRIMITIVES == {"softmax"}
    pirkit("lower out.pir -o fixed.pir --shape batch=4 --check")
    assert pk.load("fixed.pir").inputs["ids"].shape[0] == 4
    assert "interpreter ran the source" in pirkit("lower out.pir -o out.onnx --check")


def test_a_wrong_rewrite_is_traced_to_its_node_and_rule(pirkit, folder):
    rules = "import pirkit as pk\n@pk.register_rewrite('erf')\ndef too_rough(x):\n    return pk.tanh(x)\n"
    (folder / "rules.py").write_text(rules)
    text = pirkit("lower in.onnx -o out.onnx --target ops.txt --rules rules.py --check", 1)
    assert "first diverge at activate (Gelu), in rule gelu > erf by too_rough" in text


def test_a_rules_file_offers_its_patterns(pirkit, folder):
    pattern = "@pk.rewrite(lambda x: pk.softmax(pk.gelu(x)))\ndef squash(x):\n    return pk.tanh(x)\n"
    (folder / "rules.py").write_text("import pirkit as pk\n" + pattern)
    report = pirkit("lower in.onnx -o out.onnx --target Gather,MatMul,Tanh --rules rules.py --json")
    assert report["op_counts"] == {"Gather": 1, "MatMul": 1, "Tanh": 1}


def test_a_pattern_leaves_the_nodes_that_it_does_not_match(pirkit, folder):
    text = "(float[n] x) => (float[n] y) { g = com.microsoft.QuickGelu(x) l = Log(g) y = Exp(l) }"
    opsets = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>'
    onnx.save(onnx.parser.parse_model(f"{opsets} m {text}"), folder / "fused.onnx")
    pattern = "@pk.rewrite(lambda x: pk.exp(pk.log(x)))\ndef undo(x):\n    return pk.relu(x)\n"
    (folder / "rules.py").write_text("import pirkit as pk\n" + pattern)
    report = pirkit("lower fused.onnx -o out.onnx --target QuickGelu,Log,Exp,Relu --rules rules.py --json")
    assert report["op_counts"] == {"QuickGelu": 1, "Relu": 1}


@pytest.mark.parametrize(
    ("function", "flag", "advice"),
    [
        (
            "x, approximate: x * pk.tanh(x)",
            "",
            "or pass allow_approximate=True or --allow-approximate, for gelu by <lambda>",
        ),
        ("x, approximate: x * pk.tanh(x)", "--allow-approximate --check", "approximated; --tolerance says"),
        ("x: x", "--allow-approximate", "must take the operands and attributes of gelu, (x, approximate)"),
        ("x, approximate: np.tanh(x)", "--allow-approximate", "write pk.NAME for np.NAME"),
    ],
)
def test_a_failure_says_why_a_rewrite_did_not_help(pirkit, folder, function, flag, advice):
    rules = f"import numpy as np, pirkit as pk\npk.register_rewrite('gelu', error_bound=1)(lambda {function})\n"
    (folder / "rules.py").write_text(rules)
    assert advice in pirkit(f"lower in.onnx -o out.onnx --target ops.txt --rules rules.py {flag}", 1)


def test_a_changed_weight_is_traced_to_its_node(pirkit):
    pirkit("lower bent.onnx -o lowered.onnx")
    pirkit("lower bent.onnx -o lowered.pir")
    for other in ("bent.onnx", "lowered.onnx", "lowered.pir"):
        assert pirkit(f"check in.onnx {other} --json", 1)["divergence"]["source"] == "project (MatMul)"


def test_without_onnxruntime(pirkit, monkeypatch):
    monkeypatch.setattr(compared, "installed_runtime", lambda: None)
    assert pirkit("lower in.onnx -o out.onnx --check --json")["oracle"] == compared.INTERPRETER
    assert pirkit("check in.onnx bent.onnx --json", 1)["divergence"]["source"] == "project (MatMul)"


def test_a_source_that_onnxruntime_cannot_open(pirkit):
    text = """<ir_version: 9, opset_import: ["": 18]> m (float[2, 3, 4] x, float[1, 5, 4] w, float[1, 5, 5] r)
    => (float[2, 3, 1, 5] y) { y = RNN<layout = 1, hidden_size = 5>(x, w, r) }"""
    write("batch_first.onnx", text)
    report = pirkit("lower batch_first.onnx -o out.onnx --check --json")
    assert report["oracle"] == compared.INTERPRETER and "onnxruntime cannot run" in report["notes"][0]


def test_given_inputs(pirkit):
    np.savez("good.npz", ids=np.zeros((1, 6), np.int64))
    np.savez("bad.npz", idz=np.zeros((1, 6), np.int64))
    assert pirkit("check in.onnx in.onnx --input good.npz --json")["inputs"] == {"ids": "int64[1, 6]"}
    assert "did you mean 'ids'" in pirkit("check in.onnx in.onnx --input bad.npz", 1)
    assert "fixed it at 3" in pirkit("lower in.onnx -o out.onnx --shape batch=3 --check --input good.npz", 1)
    assert "given by both" in pirkit("check in.onnx in.onnx --input good.npz --constants good.npz", 1)


def test_a_constant_replaces_a_default_in_both_models(pirkit):
    header = '<ir_version: 9, opset_import: ["": 18]> m (float[n] x, float[1] k) => (float[n] y)'
    write("default.onnx", header + "{ y = Mul(x, k) }", k=np.float32([2]))
    np.savez("k.npz", k=np.float32([3]))
    assert "the models agree" in pirkit("check default.onnx default.onnx --constants k.npz")
    pirkit("lower default.onnx -o out.onnx")
    assert "the models agree" in pirkit("check default.onnx out.onnx --constants k.npz")
    write("fixed.onnx", header.replace(", float[1] k", "") + "{ y = Mul(x, k) }", k=np.float32([2]))
    assert "the models differ" in pirkit("check default.onnx fixed.onnx --constants k.npz", 1)


def test_an_output_that_only_the_other_model_has_is_named(pirkit):
    header = '<ir_version: 9, opset_import: ["": 18]> m (float[n] x) => (float[n] y'
    write("a.onnx", header + ") { y = Abs(x) }")
    write("b.onnx", header + ", float[n] z) { y = Abs(x) z = Neg(x) }")
    assert pirkit("check a.onnx b.onnx --json")["notes"] == ["only b.onnx has the output z"]


def test_dims_without_a_real_name_may_differ(pirkit):
    model = onnx.load("in.onnx")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    onnx.save(model, "unnamed.onnx")
    np.savez("in.npz", ids=np.zeros((1, 6), np.int64))
    assert "the models agree" in pirkit("check unnamed.onnx in.onnx --input in.npz")


def test_given_inputs_leave_no_size_to_choose(pirkit, capsys):
    with pytest.raises(SystemExit, match="2"):
        pirkit("check in.onnx in.onnx --input in.npz --shape batch=3")
    assert "--shape: not allowed with argument --input" in capsys.readouterr().err


def test_an_input_that_decides_a_shape_is_bound(pirkit):
    text = """<ir_version: 9, opset_import: ["": 18], metadata_props: ["classes": "cat, dog"]>
    m (float[n, 3] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }"""
    write("axes.onnx", text)
    np.savez("rows.npz", axes=[1])
    np.savez("columns.npz", axes=[0])
    assert "--constants" in pirkit("lower axes.onnx -o out.onnx", 1)
    assert "float32[n, 1]" in pirkit("show axes.onnx --constants rows.npz")
    report = pirkit("lower axes.onnx -o out.onnx --constants rows.npz --check --json")
    assert report["oracle"].startswith("onnxruntime") and list(report["inputs"]) == ["x"]
    assert {each.key: each.value for each in onnx.load("out.onnx").metadata_props} == {"classes": "cat, dog"}
    assert "the models differ" in pirkit("check axes.onnx out.onnx --constants columns.npz", 1)
    assert "the models agree" in pirkit("check axes.onnx axes.onnx --constants columns.npz")
    assert "no input 'axes'" in pirkit("check in.onnx in.onnx --constants rows.npz", 1)


def test_a_check_that_cannot_succeed_says_why(pirkit):
    header = '<ir_version: 9, opset_import: ["": 18, "my": 1]> m (float[n] x) => (float[n] y)'
    write("own.onnx", header + "{ y = my.Op(x) }")
    assert "the check is inconclusive" in pirkit("lower own.onnx -o out.onnx --check", 3)
    pirkit("lower in.onnx -o out.onnx --shape batch=2")
    assert "fixed it at 2" in pirkit("check in.onnx out.onnx --shape batch=3", 1)
    (note,) = pirkit("lower in.onnx -o out.onnx --opset 29 --check --json")["notes"]
    assert "opset" in note and "::" not in note


def test_generated_inputs_meet_the_models_needs(pirkit):
    with pk.Program() as prog:
        x, y = prog.input("x", ["n", 1, "width"], "float32"), prog.input("y", ["m", "k"], "float32")
        rows = pk.take(y, prog.input("rows", [50], "int32") + 1, 0)
        prog.output("z", pk.log(pk.max_pool1d(x, 20)).reshape(-1, 6).sum() + (rows @ pk.ones([11, 2])).sum())
    pk.save(prog, "needy.pir")
    report = pirkit("lower needy.pir -o out.onnx --check --json")
    assert report["ok"] and not report["notes"]
    assert report["inputs"]["y"].endswith(", 11]")


@pytest.mark.parametrize(
    ("body", "problem"),
    [("y = Log(x)", "NaN"), ("y = Concat<axis = 0>(x, x)", "types differ"), ("z = Abs(x)", "no such output")],
)
def test_mismatches_that_are_no_matter_of_degree(pirkit, body, problem):
    header = '<ir_version: 9, opset_import: ["": 18]> m (float[20] x) => (float[?] {0}) {{ {1} }}'
    write("a.onnx", header.format("y", "t = Abs(x) y = Log(t)"))
    write("b.onnx", header.format(body[0], body))
    assert problem in pirkit("check a.onnx b.onnx --json", 1)["outputs"][0]["problem"]


def test_an_unknown_op_passes_through(pirkit):
    text = """<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
    m (float[n] x) => (float[n] y) <float[n] h> { [fused] h = com.microsoft.SampleOp<__note = 1.5>(x) y = Relu(h) }"""
    write("custom.onnx", text)
    pirkit("lower custom.onnx -o out.onnx --target Max,sampleop --check")
    onnx.checker.check_model("out.onnx", full_check=True)
    given, kept = (onnx.load(path).graph.node[0] for path in ("custom.onnx", "out.onnx"))
    assert (kept.name, kept.domain, kept.attribute) == (given.name, given.domain, given.attribute)
    assert "missing SampleOp" in pirkit("lower custom.onnx -o out.onnx --target Max", 1)
    assert "SampleOp" in pirkit("lower custom.onnx -o out.pir", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lower absent.onnx -o out.onnx", "absent.onnx"),
        ("lower in.onnx -o out.bin", ".pir, .onnx or .mlir"),
        ("lower in.onnx -o out.pir --narrow", "--narrow"),
        ("lower in.onnx -o out.onnx --opset 0", "opset must be"),
        ("lower in.onnx -o out.onnx --tolerance 0", "--check"),
        ("lower in.onnx -o out.onnx --shape batch", "batch=1"),
        ("lower in.onnx -o out.onnx --shape bach=1", "batch"),
        ("lower in.onnx -o out.onnx --target absent.txt", "absent.txt"),
        ("lower in.onnx -o out.onnx --keep ,", "name of an op"),
        ("lower in.onnx -o in.onnx --check", "another file"),
        ("check in.onnx ops.txt", "ops.txt"),
        (f"check in.onnx in.onnx --shape batch={10**17}", "'ids', int64[batch, length], is too large"),
    ],
)
def test_bad_command_lines(pirkit, folder, line, message):
    assert message in pirkit(line, 1)
    assert not list(folder.glob("out.*"))


def test_lowering_loads_no_compiler():
    script = "from pirkit.cli import main; import sys; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "lower", "in.onnx", "-o", "out.onnx"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "onnx" in loaded
    assert not {"numba", "llvmlite", "onnxruntime", "scipy"} & set(loaded)
