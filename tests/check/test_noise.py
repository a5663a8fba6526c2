"""Right models that differ by what precision, chance or the oracle explains."""

import re
from unittest.mock import Mock

import numpy as np
import pytest

import pirkit as pk
from pirkit.check import arbitration, session
from pirkit.check.comparing import compare_models
from pirkit.check.model import Model
from pirkit.check.request import Request
from tests.check.models import lowered, normal, pair, write

VECTOR = "(float[n] x) => (float[n] y)"
MATRIX = "(float[n, 32] x) => (float[n, 32] y)"
WEIGHTS = {
    **{"one": 1.0, "two": 2.0, "step": 0.0123, "per_step": 1 / 0.0123, "i1": [1], "zero8": np.uint8(128)},
    **{"w": normal(32, 32) / 6, "v": normal(32, 32, seed=1) / 6, "ones": np.ones(32, np.float32)},
    **{"w16": normal(32, 32).astype(np.float16) / 6, "ones16": np.ones(32, np.float16)},
    "w8": (normal(32, 32) * 40).clip(-127, 127).astype(np.int8),
}
QUANTISED = "q{0}, s{0}, z{0} = DynamicQuantizeLinear({0}) i{0} = MatMulInteger(q{0}, w8, z{0}) "
QUANTISED += "f{0} = Cast<to = 1>(i{0}) c{0} = Mul(s{0}, step) {1} = Mul(f{0}, c{0}) "

SOURCES = {
    "float16 inside": "h = Cast<to = 10>(x) m = MatMul(h, w16) l = LayerNormalization(m, ones16) g = Gelu(l) "
    "s = Softmax(g) y = Cast<to = 1>(s)",
    "dynamic int8": "a = LayerNormalization(x, ones) " + QUANTISED.format("a", "b") + "g = Gelu(b) "
    f"{QUANTISED.format('g', 'y')}",
    "QDQ": "g = Gelu(x) q = QuantizeLinear(g, step, zero8) d = DequantizeLinear(q, step, zero8) y = MatMul(d, w)",
    "activations": "a = Sigmoid(x) b = Softplus(x) c = Mish(x) d = Elu(x) e = HardSwish(x) y = Sum(a, b, c, d, e)",
    "the tail of gelu": "y = Gelu(x)",
    "log softmax": "m = MatMul(x, w) y = LogSoftmax(m)",
    "outside the domain": "a = Log(x) b = Sqrt(x) y = Add(a, b)",
}
TWINS = {
    "another order of products": ("m = MatMul(x, w) y = MatMul(m, v)", "m = MatMul(w, v) y = MatMul(x, m)"),
    "a product for a quotient": ("q = Div(x, step) y = Floor(q)", "q = Mul(x, per_step) y = Floor(q)"),
    "tanh by sigmoid": ("y = Tanh(x)", "d = Mul(x, two) s = Sigmoid(d) t = Mul(s, two) y = Sub(t, one)"),
    "a source that cancels": ("a = Add(x, one) y = Sub(a, one)", "y = Identity(x)"),
    "a source that overflows": ("e = Exp(x) a = Add(e, one) y = Div(e, a)", "y = Sigmoid(x)"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_lowering_agrees(name, tmp_path):
    source = write(tmp_path / "a.onnx", f"{MATRIX} {{ {SOURCES[name]} }}", 20, **WEIGHTS)
    report = pk.compare(source, lowered(source))
    assert report.verdict == "agree", report


@pytest.mark.parametrize("name", ["float16 inside", "dynamic int8", "QDQ"])
def test_a_fault_shows_through_coarse_noise(name, tmp_path):
    body = SOURCES[name]
    assert pk.compare(*pair(tmp_path, MATRIX, body, body.replace("Gelu", "Relu"), 20, **WEIGHTS)).verdict == "differ"


@pytest.mark.parametrize("name", TWINS)
def test_another_formula_agrees(name, tmp_path):
    report = pk.compare(*pair(tmp_path, MATRIX, *TWINS[name], **WEIGHTS))
    assert report.verdict == "agree", report


def test_float64_is_held_to_its_own_precision_unless_it_was_narrowed(tmp_path):
    header, body = "(double[n] x) => (double[n] y)", "s = Mul(x, x) y = Sqrt(s)"
    source, rounded = pair(tmp_path, header, body, "f = Cast<to = 1>(x) d = Cast<to = 11>(f) y = Abs(d)")
    assert pk.compare(source, rounded).verdict == "differ"
    assert pk.compare(source, lowered(source, narrow=True)).verdict == "agree"


def test_a_chaotic_model_is_inconclusive(tmp_path):
    steps = " ".join(f"m{i} = Mul(x{i}, two) n{i} = Mul(m{i}, two) x{i + 1} = Sin(n{i})" for i in range(40))
    start = "x0 = {} " + steps + " y = Identity(x40)"
    source, other = start.format("Div(x, step)"), start.format("Mul(x, per_step)")
    report = pk.compare(*pair(tmp_path, MATRIX, source, re.sub(r"([mnx]\d+)", r"own_\1", other), **WEIGHTS))
    assert report.verdict == "inconclusive" and "one rounding" in report.reasons[0]


def test_a_tolerance_is_a_share_of_the_largest_output(tmp_path):
    models = pair(tmp_path, VECTOR, "y = Identity(x)", "y = Add(x, shift)", shift=0.5)
    feed = {"x": np.float32([0, 100])}
    assert pk.compare(*models, inputs=feed, tolerance=0.0051).ok
    report = pk.compare(*models, inputs=feed, tolerance=0.0049)
    assert report.verdict == "differ" and report.outputs[0].error == 0.005


def test_the_oracle_drops_a_nan(tmp_path):
    source = write(tmp_path / "a.onnx", "(float[2] x) => (float[1] y) { y = ReduceMax(x) }")
    report = pk.compare(source, pk.load(source), inputs={"x": np.float32([1, np.nan])})
    assert report.verdict != "differ" and "onnxruntime is the side that is off, on a.onnx" in report.notes[0]


@pytest.fixture
def quantised_conv(tmp_path):
    text = """(uint8[1, 8, 5, 5] x) => (uint8[1, 4, 3, 3] y) { y = QLinearConv(x, s, z, w, s, wz, out, z) }"""
    weights = {"s": 0.02, "out": 0.4, "z": np.uint8(128), "wz": np.int8(0)}
    source = write(tmp_path / "a.onnx", text, w=(normal(4, 8, 3, 3) * 70).clip(-127, 127).astype(np.int8), **weights)
    return source, lowered(source)


@pytest.fixture
def saturating_kernel(monkeypatch):
    """What onnxruntime does on AVX2, whatever this machine's CPU is: it errs on the model that has the op."""
    run = session.Session.run

    def saturating(self, feed):
        outputs = run(self, feed)
        return {"y": outputs["y"].clip(100, 156)} if self._model_name == "a.onnx" else outputs

    monkeypatch.setattr(session.Session, "run", saturating)


def test_a_quantised_conv_agrees_on_this_cpu(quantised_conv):
    assert pk.compare(*quantised_conv).ok


def test_the_oracle_saturates(quantised_conv, saturating_kernel):
    for models in (quantised_conv, quantised_conv[::-1]):
        report = pk.compare(*models)
        assert report.ok and "onnxruntime is the side that is off, on a.onnx" in report.notes[0], report


def test_pirkits_word_alone_does_not_overrule_the_oracle(quantised_conv, saturating_kernel, monkeypatch):
    monkeypatch.setattr(arbitration, "ReferenceEvaluator", Mock(side_effect=NotImplementedError))
    assert pk.compare(*quantised_conv).verdict == "inconclusive"


@pytest.mark.parametrize("body", ["y = Softplus(x)", "y = LeakyRelu(x)"])
def test_a_fault_of_the_importer_is_not_taken_for_noise(body, tmp_path, monkeypatch):
    source = write(tmp_path / "a.onnx", f"{VECTOR} {{ {body} }}")
    with pk.Program() as misread:
        x = misread.input("x", ["n"], "float32")
        misread.output("y", pk.log(1 + pk.exp(x)) if "Softplus" in body else pk.relu(x))
    monkeypatch.setattr("pirkit.check.model.read_model", lambda *args, **options: misread)
    assert pk.compare(source, misread).verdict == "differ"


def test_a_source_that_only_onnxruntime_reads(tmp_path):
    fused = "y = com.microsoft.QuickGelu<alpha = 2.0>(x)"
    right, wrong = (f"d = Mul(x, {factor}) s = Sigmoid(d) y = Mul(x, s)" for factor in ("two", "one"))
    assert pk.compare(*pair(tmp_path, MATRIX, fused, right, **WEIGHTS)).verdict == "agree"
    assert pk.compare(*pair(tmp_path, MATRIX, fused, wrong, **WEIGHTS)).verdict == "differ"


NOISY = "r = RandomNormalLike(x) y = Add(x, r)"
RANDOM = {
    "normal": NOISY,
    "seeded": "r = RandomUniformLike<seed = 3.0>(x) y = Add(x, r)",
    "dropout": "t = Cast<to = 9>(one) m = MatMul(x, w) y = Dropout(m, step, t)",
    "bernoulli": "p = Sigmoid(x) y = Bernoulli(p)",
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_model_agrees_with_its_lowering(name, tmp_path):
    source = write(tmp_path / "a.onnx", f"{MATRIX} {{ {RANDOM[name]} }}", **WEIGHTS)
    report = pk.compare(source, lowered(source))
    assert report.verdict == "agree", report


def test_a_small_fault_shows_under_the_same_draws(tmp_path):
    source, wrong = pair(tmp_path, MATRIX, NOISY, "r = RandomNormalLike(x) a = Add(x, r) y = Add(a, tiny)", tiny=1e-3)
    assert pk.compare(source, lowered(wrong)).verdict == "differ"


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ("r = RandomNormalLike(x) y = Sub(x, r)", "agree"),
        ("r = RandomNormalLike<scale = 1.2>(x) y = Add(x, r)", "differ"),
        ("r = RandomNormalLike<mean = 0.2>(x) y = Add(x, r)", "differ"),
        ("r = RandomUniformLike<low = -1.732, high = 1.732>(x) y = Add(x, r)", "differ"),
        ("r = RandomNormal<shape = [1]>() y = Add(x, r)", "differ"),
        ("y = Identity(x)", "differ"),
    ],
)
def test_models_that_draw_freely_are_judged_by_their_distributions(other, verdict, tmp_path):
    report = pk.compare(*pair(tmp_path, MATRIX, NOISY, other))
    assert report.verdict == verdict and "distribution" in str(report), report


def test_random_outputs_that_cost_too_much_are_inconclusive(tmp_path, monkeypatch):
    monkeypatch.setattr("pirkit.check.comparing._DRAWING_BUDGET", 0)
    header, start = "(float[1] x) => (float[1] y, float[1] z)", "p = Sigmoid(x) y = Bernoulli(p) "
    report = compare_models(
        *map(Model, pair(tmp_path, header, start + "z = Relu(x)", start + "z = Relu(x)")), Request()
    )
    assert report.verdict == "inconclusive" and "y is random" in report.reasons[0]
    assert pk.compare(*pair(tmp_path, header, start + "z = Relu(x)", start + "z = Abs(x)")).verdict == "differ"


def test_a_kernel_that_fails_only_when_it_is_run(tmp_path):
    text = "(uint8[1, 1, 3, 3] x) => (int32[1, 2, 2, 2] y) { y = ConvInteger(x, w, zx, zw) }"
    weights = {"w": np.arange(8, dtype=np.uint8).reshape(2, 1, 2, 2), "zx": np.uint8(1), "zw": np.uint8([0, 1])}
    source = write(tmp_path / "a.onnx", text, **weights)
    report = pk.compare(source, lowered(source))
    assert report.ok and "fails in onnxruntime" in report.notes[0] and "interpreter" in report.oracle


def test_mel_bands_whose_edges_are_swapped(tmp_path):
    text = "(float low, float high) => (float[?, ?] y) { y = MelWeightMatrix(bands, length, rate, low, high) }"
    source = write(tmp_path / "a.onnx", text, bands=4, length=16, rate=8000)
    assert pk.compare(source, lowered(source), inputs={"low": np.float32(3000), "high": np.float32(100)}).ok


def test_pooling_that_sizes_of_1_leave_nothing_for(tmp_path):
    body = "a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) b = AveragePool<kernel_shape = [3, 3]>(a)"
    source = write(
        tmp_path / "a.onnx", f"(float[n, 2, h, w] x) => (float[n, 2, 1, 1] y) {{ {body} y = GlobalAveragePool(b) }}"
    )
    report = pk.compare(source, lowered(source))
    assert report.ok, report


def test_sizes_at_which_only_onnxruntime_pools(tmp_path):
    text = "(float[1, 1, n] x) => (float[1, 1, ?] y) { y = MaxPool<kernel_shape = [2], strides = [2]>(x) }"
    source = write(tmp_path / "a.onnx", text)
    text = text.partition("{")[0] + "{ a = Slice(x, i0, last, i2, i2) b = Slice(x, i1, end, i2, i2) y = Max(a, b) }"
    other = write(tmp_path / "b.onnx", text, i0=[0], i1=[1], i2=[2], last=[-1], end=[2**62])
    for each in (other, lowered(source)):
        report = pk.compare(source, each)
        assert report.ok and "only onnxruntime" in report.coverage.skipped["sizes of 1"], report
        assert 1 not in report.coverage.sizes["n"]
    assert pk.compare(source, other, inputs={"x": normal(1, 1, 1)}).verdict == "differ"


@pytest.mark.parametrize(("columns", "stored"), [(256, "float32"), (64, "float16"), (256, "float16")])
@pytest.mark.parametrize(("fault", "verdict"), [(0, "agree"), (1e-3, "differ")])
def test_a_product_of_whole_numbers_may_be_summed_in_any_order(columns, stored, fault, verdict):
    """The weight is too large to be shaken itself, or has so few bits that it looks exact."""
    w = (normal(512, columns) / 20).astype(stored).astype("float32")
    with pk.Program() as prog:
        prog.output("y", prog.input("x", [256, 512], "float32") @ prog.parameter("w", w))

    def term_by_term(path, feed):
        return {"y": sum(feed["x"][:, [k]] * w[k] for k in range(512)) + np.float32(fault)}

    x = np.random.default_rng(0).integers(-6, 7, (256, 512)).astype("float32") / 2
    assert pk.compare(prog, prog, inputs={"x": x}, runner=term_by_term).verdict == verdict
