"""`lower --check` judges each node by itself: faults that the outputs hide, and outputs that noise or chance moves."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit.check import comparing
from pirkit.check.comparing import compare_files
from pirkit.check.parts import Lowering
from pirkit.check.request import Request
from pirkit.check.session import Session
from tests.check.models import lowered, normal, write
from tests.onnx_in.models import session_of

MATRIX = "(float[n, 8] x) => (float[n, 8] y)"
BOUNDED = MATRIX + " { s = Sin(x) [squash] t = Tanh(s) y = Mul(t, x) }"
UNSTABLE_TANH = "def tanh_by_exp(x):\n    return (pk.exp(2 * x) - 1) / (pk.exp(2 * x) + 1)"
NO_TANH = "--target Sin,Mul,Exp,Add,Sub,Div"


def rules(op, function, arguments=""):
    Path("rules.py").write_text(f"import pirkit as pk\n@pk.register_rewrite({op!r}{arguments})\n{function}\n")


def chaotic(path, steps=12):
    """Each step multiplies an error by about 30."""
    step = "m{0} = Mul(x{0}, gain) [wave{0}] s{0} = Sin(m{0}) [squash{0}] x{1} = Softsign(s{0})"
    body = " ".join(step.format(i, i + 1) for i in range(steps))
    return write(path, f"(float[16] x0) => (float[16] x{steps}) {{ {body} }}", gain=111.1)


def edited(path, edit):
    model = onnx.load(path)
    edit({node.output[0]: node for node in model.graph.node})
    onnx.save(model, path)


def test_hard_values_show_a_formula_that_the_model_keeps_in_range(pirkit):
    write("m.onnx", BOUNDED), rules("tanh", UNSTABLE_TANH)
    report = pirkit(f"lower m.onnx -o out.onnx --rules rules.py {NO_TANH} --check --reduce small.onnx --json", status=1)
    assert all(output["ok"] for output in report["outputs"])
    assert report["divergence"]["source"] == "squash (Tanh)" and "tanh_by_exp" in report["divergence"]["rules"][0]
    feed = dict(np.load("small.npz"))
    wanted, had = (session_of(onnx.load(path)).run(None, feed)[0] for path in ("small.source.onnx", "small.onnx"))
    np.testing.assert_allclose(wanted, np.tanh(feed["s"]), rtol=1e-5)
    assert np.isnan(had).any()


@pytest.mark.parametrize("flags", ["--range x=-1:1", "--input in.npz", "--tolerance 1e-4"])
def test_hard_values_yield_to_what_the_user_says(pirkit, flags):
    write("m.onnx", BOUNDED), rules("tanh", UNSTABLE_TANH), np.savez("in.npz", x=normal(3, 8))
    text = pirkit(f"lower m.onnx -o out.onnx --rules rules.py {NO_TANH} --check {flags}")
    assert ("squash (Tanh) differs on hard values" in text) == ("tolerance" not in flags)


def test_an_approximation_is_judged_by_the_outputs(pirkit):
    write("m.onnx", BOUNDED), rules("tanh", UNSTABLE_TANH, ", error_bound=1e-6")
    pirkit(f"lower m.onnx -o out.onnx --rules rules.py {NO_TANH} --allow-approximate --check")


def test_a_fault_that_a_later_node_hides(pirkit):
    write("m.onnx", MATRIX + " { [squash] t = Tanh(x) y = Sign(t) }"), rules("tanh", "def same(x):\n    return x * 2")
    text = pirkit("lower m.onnx -o out.onnx --rules rules.py --target Mul,Sign --check", status=1)
    assert "values first diverge at squash (Tanh)" in text


@pytest.mark.parametrize("source", ["m.onnx", "m.pir"])
@pytest.mark.parametrize("output", ["out.onnx", "out.pir"])
def test_a_chaotic_model_gets_a_verdict(pirkit, source, output):
    pk.save(pk.load(chaotic("m.onnx")), "m.pir")
    rules("div", "def by_reciprocal(x, y):\n    return x * pk.reciprocal(y)")
    target = "--rules rules.py --target Mul,Sin,Abs,Add,Reciprocal" if output == "out.onnx" else ""
    np.savez("in.npz", x0=normal(16))
    report = pirkit(f"lower {source} -o {output} {target} --check --input in.npz --json")
    assert report["verdict"] == "agree" and report["nodes"]["count"] >= 36
    assert report["nodes"]["kinds_on_hard_values"] <= 6  # equal nodes get them once


@pytest.mark.parametrize(
    ("edit", "node"),
    [
        (lambda nodes: setattr(nodes["s9"], "op_type", "Cos"), "wave9 (Sin)"),
        (lambda nodes: nodes["s9"].input.__setitem__(0, "m8"), "wave9 (Sin)"),
        (lambda nodes: nodes["x10"].input.__setitem__(0, "s8"), "squash9 (Softsign)"),
    ],
    ids=["op", "wire between nodes", "wire into a rule"],
)
def test_a_fault_in_a_chaotic_model_is_not_taken_for_noise(tmp_path, edit, node):
    source = chaotic(tmp_path / "m.onnx")
    edited(other := lowered(source), edit)
    feed = {"x0": normal(16)}
    assert pk.compare(source, other, inputs=feed).verdict != "agree"
    report = compare_files(source, other, Request([feed]), lowering=Lowering())
    assert report.verdict == "differ" and report.divergence.source == node


def test_narrowing_names_the_node_that_overflows(pirkit):
    body = "[scale] big = Mul(x, factor) [wrap] y = Mod(big, prime)"
    write("m.onnx", f"(int64[n] x) => (int64[n] y) {{ {body} }}", factor=np.array(1000003), prime=np.array(97))
    assert "values first diverge at scale (Mul)" in pirkit("lower m.onnx -o out.onnx --narrow --check", status=1)
    pirkit("lower m.onnx -o out.onnx --narrow --check --range x=0:2000")


def test_parts_that_reach_back_unevenly_agree(pirkit):
    """The two transposes become one, which reads `x`; and the size is read from `x`, not from `b`."""
    body = """a = Transpose<perm = [1, 0, 2]>(x) b = Transpose<perm = [0, 2, 1]>(a) s = Shape(b)
        ones = ConstantOfShape<value = float[1] {1}>(s) y = Add(b, ones) z = Exp(a)"""
    write("m.onnx", f"(float[n, 3, m] x) => (float[3, m, n] y, float[3, n, m] z) {{ {body} }}")
    assert pirkit("lower m.onnx -o out.onnx --check --json")["nodes"]["kinds_on_hard_values"]


RANDOM = {
    "normal": "r = RandomNormalLike<scale = 2.0>(x) t = Mul(r, x) y = Tanh(t)",
    "seeded": "r = RandomUniformLike<seed = 3.0>(x) y = Add(r, x)",
    "dropout": "t = Tanh(x) y = Dropout(t, ratio, yes)",
    "bernoulli": "p = Sigmoid(x) y = Bernoulli(p)",
}


@pytest.mark.parametrize(
    "flags", ["-o out.onnx", "-o out.pir", "-o out.onnx --keep RandomNormalLike,RandomUniformLike"]
)
@pytest.mark.parametrize("kind", RANDOM)
def test_random_models_agree(pirkit, kind, flags):
    write("m.onnx", f"{MATRIX} {{ {RANDOM[kind]} }}", ratio=0.25, yes=np.array(True))
    np.savez("in.npz", x=normal(3, 8))
    assert pirkit(f"lower m.onnx {flags} --check --input in.npz --json")["nodes"]


def test_a_wrong_distribution_is_found_where_the_outputs_hide_it(pirkit, scratch_rules):
    write("m.onnx", MATRIX + " { [noise] r = RandomNormalLike(x) t = Mul(r, tiny) y = Add(t, x) }", tiny=1e-12)
    Path("rules.py").write_text(
        "import pirkit as pk\n@pk.register_composite('randn', override=True)\n"
        "def randn(shape, dtype='float32', seed=None):\n    return pk.rand(shape, dtype, seed=seed) * 2 - 1\n"
    )
    np.savez("in.npz", x=normal(3, 8))
    text = pirkit("lower m.onnx -o out.onnx --rules rules.py --check --input in.npz", status=1)
    assert "diverge at noise (RandomNormalLike)" in text and "distributions differ" in text


def test_a_saturating_kernel_is_called_the_side_that_is_off(pirkit, monkeypatch):
    """As on AVX2, where onnxruntime adds pairs of products in 16 bits. Here it does so on every CPU."""
    header = "(uint8[1, 2, 3, 3] x) => (float[1, 1, 3, 3] y)"
    body = "[conv] q = QLinearConv(x, one, zero, w, one, none, step, zero) y = DequantizeLinear(q, step, zero)"
    weights = {"one": 1.0, "step": 300.0, "zero": np.uint8(0), "none": np.int8(0)}
    write("m.onnx", f"{header} {{ {body} }}", w=np.full((1, 2, 1, 1), 127, np.int8), **weights)
    opened, run = Session.__init__, Session.run

    def note_the_kernel(self, file, *arguments):
        opened(self, file, *arguments)
        self.saturates = any(node.op_type == "QLinearConv" for node in file.nodes())

    def saturated(self, feed):
        highest = {np.dtype("uint8"): round(32767 / 300), np.dtype("float32"): round(32767 / 300) * 300}
        return {name: np.minimum(x, highest[x.dtype]) if self.saturates else x for name, x in run(self, feed).items()}

    monkeypatch.setattr(Session, "__init__", note_the_kernel)
    monkeypatch.setattr(Session, "run", saturated)
    assert "at conv (QLinearConv): onnxruntime is the side that is off" in pirkit("lower m.onnx -o out.onnx --check")


def test_reducing_models_that_share_no_inner_name(pirkit):
    header = "(float[4] x) => (float[4] y, float[4] z)"
    write("a.onnx", header + " { y = Exp(x) t = Neg(x) z = Relu(t) }")
    write("b.onnx", header + " { y = Exp(x) u = Neg(x) z = Abs(u) }")
    pirkit("check a.onnx b.onnx --reduce small.onnx", status=1)
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Neg", "Abs"]
    pirkit("check small.source.onnx small.onnx --input small.npz", status=1)
    assert "was not written" in pirkit("check a.onnx a.onnx --reduce none.onnx") and not Path("none.onnx").exists()


def test_agreeing_nodes_do_not_excuse_an_output_that_none_of_them_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(comparing, "COSTLY_ELEMENTS", 0)
    text = "(float[4] x) => (float[4] y, float[2] k) {{ t = Tanh(x) y = Neg(t) {} }}"
    source = write(tmp_path / "a.onnx", text.format("k = Sqrt(c)"), c=np.float32([4, 9]))
    assert pk.compare(source, write(tmp_path / "b.onnx", text.format(""), k=np.float32([2, 3]))).ok
    assert pk.compare(source, write(tmp_path / "b.onnx", text.format(""), k=np.float32([2, 4]))).verdict == "differ"


def test_nodes_that_agree_in_float16_do_not_excuse_a_float32_output(tmp_path, monkeypatch):
    monkeypatch.setattr(comparing, "COSTLY_ELEMENTS", 0)
    header = "(float[40] x) => (float[40] y)"
    source = write(tmp_path / "a.onnx", header + "{ s = Tanh(x) t = Identity(s) y = Neg(t) }")
    text = header + "{ s = Tanh(x) t = Cast<to = 10>(s) w = Cast<to = 1>(t) y = Neg(w) }"
    assert pk.compare(source, write(tmp_path / "b.onnx", text), ranges={"x": (0.5, 2)}).verdict == "differ"
