"""`pk.compare` and `pirkit check`: what they take, and what they report."""

import json

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit.cli import main
from tests.check.models import lowered, normal, pair, write
from tests.check.test_faults import FLAG, VECTOR, branches


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(flags="", status=0):
        assert main(["check", "a.onnx", "b.onnx", *flags.split()]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out, parse_constant=pytest.fail) if "--json" in flags else printed.out + printed.err

    return command


def program(function, shape=("n",)):
    with pk.Program() as prog:
        prog.output("y", function(prog.input("x", shape, "float32")))
    return prog


def test_programs_are_compared_and_left_as_they_were():
    with pk.Program() as counter:
        count = counter.buffer("count", np.float32(0))
        counter.update(count, count + 1)
        counter.output("y", pk.dropout(counter.input("x", ["n"], "float32"), 0.5) + count)
    before = counter.state.step
    assert pk.compare(counter, counter.clone())
    assert counter.state["count"] == 0 and counter.state.step == before
    assert not pk.compare(program(pk.relu), program(pk.relu6))


def test_the_report_gives_the_inputs_and_the_element():
    a, b = program(pk.relu), program(pk.relu6)
    report = pk.compare(a, b)
    worst = report.outputs[0].worst
    assert (worst.expected, worst.given) == (report.feed["x"][worst.index[0]], 6)
    assert pk.compare(a, b, inputs=report.feed).verdict == "differ"
    assert str(pk.compare(a, b)) == str(report)


def test_a_range_keeps_an_input_in_its_domain(tmp_path, check):
    pair(tmp_path, VECTOR, "y = Relu(x)", "y = Clip(x, zero, six)", zero=0.0, six=6.0)
    assert check("--json", 1)["verdict"] == "differ"
    assert check("--range x=-1:6 --json")["coverage"]["values"] == {"x": [-1, 6]}
    assert "the models agree" in check("--range x=-inf:6")
    assert "the models differ" in check("--range x=0:6.01", 1)


def test_inputs_may_be_repeated(tmp_path, check):
    pair(tmp_path, VECTOR, "y = Abs(x)", "y = Relu(x)")
    np.savez("up.npz", x=np.float32([1, np.inf]))
    np.savez("down.npz", x=np.float32([-np.inf, 1, 2]))
    assert "covered: 2 trials" in check("--input up.npz --input up.npz")
    report = check("--input up.npz --input down.npz --json", 1)
    assert (report["trial"], report["inputs"]) == ("the given inputs #2", {"x": "float32[3]"})


def test_a_default_may_be_fed(tmp_path):
    models = pair(tmp_path, "(float[n] x, float k) => (float[n] y)", "y = Mul(x, k)", "y = Add(x, x)", k=2.0)
    assert pk.compare(*models, inputs={"x": normal(3)}).ok
    assert pk.compare(*models, inputs={"x": normal(3), "k": np.float32(3)}).verdict == "differ"


def test_the_report_says_what_was_covered(tmp_path, check):
    pair(tmp_path, FLAG, branches(""), branches(""))
    coverage = check("--json")["coverage"]
    assert {1, 2, 4099} <= set(coverage["sizes"]["n"]) and coverage["values"]["x"][1] > 1e4
    assert coverage["branches"]["the then branch of y (If)"] and coverage["branches"]["the else branch of y (If)"]


def test_a_branch_that_no_trial_reached_is_inconclusive(tmp_path, check):
    rare = "s = ReduceSum<keepdims = 0>(x) c = Cos(s) p = Greater(c, two)"
    pair(tmp_path, VECTOR, branches(rare), branches(rare, then="Relu(x)"), two=2.0)
    report = check("--json", 3)
    assert not report["ok"] and report["verdict"] == "inconclusive"
    assert "no trial reached the then branch of y (If)" in report["reasons"][0]
    assert "the check is inconclusive" in check(status=3)


def test_a_branch_that_the_user_rules_out_is_named_but_no_doubt(tmp_path, check):
    pair(tmp_path, FLAG, branches(""), branches("", otherwise="Relu(x)"))
    assert "not reached: the else branch of y (If)" in check("--range p=1:1")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Abs(x) n = Sub(low, a) y = Sqrt(n)", "NaN in every trial"),
        ("c = Less(x, x) y = Compress(x, c)", "empty"),
        ("y = com.microsoft.Unheard(x)", "Unheard"),
        ("i = Cast<to = 7>(low) r = Gather(x, i) y = Add(x, r)", "found no inputs"),
    ],
)
def test_what_was_not_compared_does_not_agree(body, reason, tmp_path):
    report = pk.compare(*pair(tmp_path, "(float[n] x) => (float[?] y)", body, body, low=-1e9))
    assert report.verdict == "inconclusive" and reason in report.reasons[0], report


def test_sequences_and_strings_are_compared(tmp_path):
    header = "(float[n] x) => (seq(float[n]) all, string text)"
    body = 'm = Neg(x) all = SequenceConstruct(x, m) text = Constant<value_string = "a">()'
    assert pk.compare(*pair(tmp_path, header, body, body)).ok
    for wrong in (body.replace("x, m", "m, x"), body.replace("x, m", "x"), body.replace('"a"', '"b"')):
        assert pk.compare(*pair(tmp_path, header, body, wrong)).verdict == "differ"


def test_sizes_at_which_a_dim_broadcasts(tmp_path, check):
    header, start = "(float[n] x, float[m] z) => (float[1] y)", "s = Add(x, z) "
    pair(tmp_path, header, start + "y = ReduceMean(s)", "s = Add(z, x) y = ReduceMean(s)")
    assert check("--shape n=1,m=3 --json")["inputs"] == {"x": "float32[1]", "z": "float32[3]"}
    pair(tmp_path, header, start + "y = ReduceMean(s)", start + "y = ReduceSum(s)")
    assert "the models differ" in check("--shape n=1,m=3", 1)


@pytest.mark.parametrize("folders", [("blobs/aa", "blobs/bb"), ("models--a--b/blobs", "models--a--b/blobs")])
def test_external_data_in_the_hugging_face_cache(folders, tmp_path):
    text = "(float[n, 64] x) => (float[n, 64] y) { m = MatMul(x, w) y = Reshape(m, shape) }"
    plain = write(tmp_path / "plain.onnx", text, w=normal(64, 64), shape=[-1, 64])
    snapshot = tmp_path / "hub/models--a--b/snapshots/1/onnx"
    snapshot.mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 0}
    onnx.save(onnx.load(plain), snapshot / "model.onnx", **options)
    for number, (name, folder) in enumerate(zip(("model.onnx", "model.onnx_data"), folders, strict=True)):
        (blob := tmp_path / "hub" / folder / f"{number}f00").parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).rename(blob)
        (snapshot / name).symlink_to(blob)
    report = pk.compare(snapshot / "model.onnx", lowered(plain))
    assert report.ok and report.oracle.startswith("onnxruntime")
    report = pk.compare(snapshot / "model.onnx", write(plain, text, w=normal(64, 64, seed=1), shape=[-1, 64]))
    assert report.divergence.source == "m (MatMul)"


def test_external_data_outside_the_models_folder_is_refused(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "data").write_bytes(bytes(4))
    path = write(tmp_path / "inner/a.onnx", VECTOR + "{ y = Add(x, w) }", w=1.0)
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../data")
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(pk.PirError, match="outside the model's folder"):
        pk.compare(path, path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"xx": (0, 1)}}, "did you mean 'x'"),
        ({"ranges": {"x": (1, 0)}}, "in that order"),
        ({"ranges": {"x": 1}}, "a low and a high"),
        ({"ranges": [0, 1]}, "must be a mapping"),
        ({"shape": {"m": 1}}, "no dynamic size 'm'"),
        ({"shape": {"n": 1}, "inputs": {"x": [1.0]}}, "cannot be given with inputs"),
        ({"inputs": []}, "empty list"),
        ({"inputs": np.ones(2)}, "must map input names"),
        ({"tolerance": -1}, "from 0 up"),
        ({"runner": "onnxruntime"}, "must be a function"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(pk.PirError, match=message):
        pk.compare(program(pk.relu), program(pk.relu), **options)


@pytest.mark.parametrize("flags", ["--range x", "--range x=1", "--range x=a:b", "--range x=0:1,x=0:2", "--range =0:1"])
def test_bad_ranges(flags, tmp_path, check):
    pair(tmp_path, VECTOR, "y = Abs(x)", "y = Abs(x)")
    assert "--range" in check(flags, 1)


def test_an_input_of_unknown_rank_must_be_given(tmp_path):
    models = pair(tmp_path, "(float[] x) => (float[] y)", "y = Abs(x)", "m = Neg(x) y = Max(x, m)")
    assert "no declared rank" in pk.compare(*models).reasons[0]
    assert pk.compare(*models, inputs={"x": normal(2, 3)}).ok


def test_no_token_is_negative(tmp_path):
    header, table = "(int64[n] ids) => (float[n, 4] y)", normal(1000, 4)
    assert pk.compare(*pair(tmp_path, header, "y = Gather(t, ids)", "i = Abs(ids) y = Gather(t, i)", t=table)).ok


def test_a_range_keeps_out_nan_and_negative_indices(tmp_path):
    header = "(float[n] x, int64[1] i) => (float[1] y)"
    models = pair(
        tmp_path, header, "c = IsNaN(x) z = Where(c, k, x) y = Gather(z, i)", "j = Abs(i) y = Gather(x, j)", k=0.0
    )
    verdicts = [pk.compare(*models, ranges=dict.fromkeys(names, (0, 1))).verdict for names in ("x", "i", "xi")]
    assert verdicts == ["differ", "differ", "agree"]


def test_a_range_lets_a_mask_drop_its_first_place(tmp_path):
    models = pair(tmp_path, "(int64[n] mask) => (int64[1] y)", "y = ReduceMax(mask)", "y = Identity(k)", k=[1])
    assert pk.compare(*models).ok and pk.compare(*models, ranges={"mask": (0, 1)}).verdict == "differ"


@pytest.mark.parametrize("options", [{"inputs": {"x": normal(0)}}, {"shape": {"n": 0}}])
def test_sizes_that_leave_nothing_to_compare(options):
    report = pk.compare(program(pk.relu), program(pk.tanh), **options)
    assert report.verdict == "inconclusive" and "empty" in report.reasons[0]


def test_a_bad_feed_among_several_is_named():
    with pytest.raises(pk.PirError, match="inputs #2: unknown input 'z'"):
        pk.compare(program(pk.relu), program(pk.relu), inputs=[{"x": normal(2)}, {"z": normal(2)}])


def test_the_report_says_when_agreeing_means_less(tmp_path):
    source = write(tmp_path / "a.onnx", VECTOR + "{ y = Tanh(x) }")
    text = "(float[4] x) => (float16[4] y) { t = Tanh(x) s = Mul(t, k) y = Cast<to = 10>(s) }"
    report = pk.compare(source, write(tmp_path / "b.onnx", text, k=1.0))
    assert report.ok and report.notes == [
        "b.onnx has y as float16, not float32; so all of it is held to the precision of float16",
        "b.onnx takes only n = 4, so no other size was tried",
    ]
    assert len(pk.compare(source, tmp_path / "b.onnx", shape={"n": 4}).notes) == 1
    assert pk.compare(source, write(tmp_path / "b.onnx", text, k=1.02)).verdict == "differ"
