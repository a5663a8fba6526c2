"""A lowered file computes what its source does, or fails. onnxruntime on the source is the oracle."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import pirkit as pk
from passes.legalize.diagnostics import TargetError
from pirkit.cli import main
from tests.onnx_in.models import floats, model, read_onnx, session_of
from tests.onnx_out.exporting import EVERY_OP, assert_same, exported, op_types, run_onnxruntime

RUNTIME_ERROR = pytest.raises(Exception, match="assumption")


def assert_like_source(source, feeds, **options):
    """Interpreted, compiled, reloaded and exported, whole and in primitives."""
    prog = read_onnx(source)
    lowered = pk.parse(str(prog))
    lowered.state.update(prog.state)
    pk.to_prim(lowered), pk.simplify(lowered), pk.prune(lowered)
    compiled, files = pk.compile(prog), [exported(prog, **options), exported(lowered, **options)]
    for feed in feeds:
        expected = run_onnxruntime(source, feed)
        for given in (pk.interpret(prog, feed), pk.interpret(lowered, feed), compiled(feed)):
            assert_same(given, expected)
        for file in files:
            assert_same(run_onnxruntime(file, feed), expected)
    return files[0]


def vectors(*pairs):
    return [{"x": floats(n) + 1, "y": floats(m) * 2} for n, m in pairs]


SIZES = [(1, 3), (3, 1), (3, 3), (1, 1)]


@pytest.mark.parametrize(
    "body",
    [
        "s = Add(x, y)  z = ReduceMean(s)",
        "s = Sum(x, y, x)  t = Mul(s, y)  z = Softmax(t)",
        "c = Less(x, y)  s = Where(c, x, y)  z = Concat<axis = 0>(s, x)",
        "s = Max(x, y)  n = Shape(s)  z = Cast<to = 1>(n)",
        "n = Shape(y)  s = Expand(x, n)  z = ReduceSum(s)",
        'z = Einsum<equation = "i,i->i">(x, y)',
    ],
)
def test_a_dynamic_size_of_1_broadcasts(body):
    assert_like_source(model(f"(float[n] x, float[m] y) => (float[k] z) {{ {body} }}"), vectors(*SIZES))


@pytest.mark.parametrize(
    ("declared", "body", "shapes"),
    [
        ("float[a, 2, 3] x, float[b, 3, 2] y", "MatMul", [[(1, 2, 3), (4, 3, 2)], [(4, 2, 3), (1, 3, 2)]]),
        ("float[2, a] x, float[b] y", "PRelu", [[(2, 3), (1,)], [(2, 3), (3,)]]),
        ("float[a, 4] x, float[3, b] y", "Sub", [[(1, 4), (3, 1)], [(3, 4), (3, 1)], [(3, 4), (3, 4)]]),
        ("float[a, b] x, float[c, d] y", "Div", [[(1, 2), (3, 1)], [(0, 2), (1, 2)], [(2, 2), (2, 2)]]),
    ],
)
def test_each_kind_of_broadcast(declared, body, shapes):
    source = model(f"({declared}) => (float[] z) {{ s = {body}(x, y)  z = Flatten<axis = 0>(s) }}")
    assert_like_source(source, [{"x": floats(*x), "y": floats(*y) + 5} for x, y in shapes])


def test_the_bias_of_gemm_broadcasts():
    source = model("(float[n, 2] x, float[a, b] c) => (float[n, 3] z) { z = Gemm(x, w, c) }", w=floats(2, 3))
    assert_like_source(source, [{"x": floats(4, 2), "c": floats(*c)} for c in itertools.product((1, 4), (1, 3))])


def test_a_size_from_data_broadcasts():
    source = model("(float[n] x, float[m] y) => (float[k] z) { c = Less(x, top)  s = Compress(x, c)  z = Add(s, y) }",
                   top=np.float32(0))  # fmt: skip
    feeds = [{"x": np.float32(x), "y": floats(m)} for x, m in [([-1, 1], 3), ([-1, -2, 1], 2), ([-1, -2], 1)]]
    assert_like_source(source, feeds)


@pytest.mark.parametrize("without", [{"Expand"}, {"Expand", "ConstantOfShape"}, {"Shape"}])
def test_broadcasting_in_a_poorer_target(without):
    body = "s = Add(x, y)  z = ReduceSum(s)" if "Shape" in without else "n = Shape(y)  z = Expand(x, n)"
    source = model(f"(float[n] x, float[m] y) => (float[k] z) {{ {body} }}")
    assert_like_source(source, vectors(*SIZES), target=EVERY_OP - without)


def test_sizes_that_do_not_broadcast_are_an_error(run):
    prog = read_onnx(model("(float[n] x, float[m] y) => (float[k] z) { z = Add(x, y) }"))
    with pytest.raises(pk.PirError, match=r"does not broadcast.*2 is neither 1 nor 3"):
        run(prog, *vectors((2, 3)))


def test_the_gradient_of_a_broadcast_sums_where_it_grew(run):
    prog = read_onnx(model("(float[n] x, float[m] y) => (float[k] z) { z = Mul(x, y) }"))
    with prog:
        prog.output("dx", pk.grad(pk.sum(prog.outputs["z"]), [prog.inputs["x"]])[0])
    for feed in vectors(*SIZES, (1, 0)):
        spread = np.broadcast_arrays(feed["x"], feed["y"])[1]
        expected = spread.sum(keepdims=True) if feed["x"].size == 1 else spread
        np.testing.assert_allclose(run(prog, feed)["dx"], expected, rtol=1e-6, strict=True)


def test_equal_sizes_pay_nothing_for_broadcasting():
    text = "(float[n] x, float[{}] y) => (float[k] z) {{ s = Add(x, y)  z = Softmax(s) }}"
    apart, together = (read_onnx(model(text.format(name))) for name in "mn")
    assert "stretch" not in together.op_counts()
    assert op_types(exported(apart)) == {"Add", "Softmax"}
    assert pk.compile(apart).source().count("def ") == pk.compile(together).source().count("def ") == 1


SQUEEZED = "(float[n, 3] x) => (float[a, b] y) { s = Squeeze(x)  y = Softmax<axis = 0>(s) }"
BRANCHED = """(float[n, 3] x) => (float[a, b] y) {
    n = Shape<end = 1>(x)  alone = Equal(n, one)
    s = If<then_branch = t () => (float[3] r) { r = Squeeze(x, zero) },
           else_branch = e () => (float[n, 3] r) { r = Identity(x) }>(alone)
    y = Softmax<axis = 0>(s) }"""
IN_A_LOOP = """(float[n, 3] x) => (float[n, 3] y) {
    y = Loop<body = b (int64 i, bool go, float[n, 3] v) => (bool on, float[n, 3] w) {
        on = Identity(go)  s = Squeeze(v)  t = Softmax<axis = 0>(s)  w = Add(t, v) }>(two, "", x) }"""


@pytest.mark.parametrize("without", [set(), {"Gather"}, {"Cast"}])
@pytest.mark.parametrize("text", [SQUEEZED, BRANCHED, IN_A_LOOP], ids=["squeeze", "if", "loop"])
def test_the_file_fails_where_a_rank_would_change(text, without, tmp_path):
    source = model(text, one=np.int64([1]), zero=np.int64([0]), two=np.int64(2))
    assert_like_source(source, [{"x": floats(n, 3)} for n in (2, 5)], target=EVERY_OP - without)
    prog = read_onnx(source)
    pk.to_prim(prog), pk.simplify(prog), pk.prune(prog)
    pk.save(prog, tmp_path / "model.pir")
    with RUNTIME_ERROR:
        run_onnxruntime(exported(pk.load(tmp_path / "model.pir"), target=EVERY_OP - without), {"x": floats(1, 3)})


def test_a_target_that_cannot_fail_names_the_shape_that_settles_it(tmp_path, capsys):
    source = model(SQUEEZED)
    with pytest.raises(TargetError, match="--shape n=SIZE"):
        exported(read_onnx(source), target=["Softmax"])
    onnx.save(source, tmp_path / "in.onnx")
    for n in (1, 4):
        line = ["lower", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--target", "Softmax,Reshape"]
        assert main([*line, "--shape", f"n={n}"]) == 0
        feed = {"x": floats(n, 3)}
        assert_same(run_onnxruntime(tmp_path / "out.onnx", feed), run_onnxruntime(source, feed))


def test_an_input_with_a_default_can_still_be_fed(tmp_path):
    source = model(
        "(float[2] x, float[2, 2] w, float top, int64[2] k) => (float[2] y, int64[2] z) "
        '{ p = MatMul(x, w)  y = Clip(p, "", top)  z = Neg(k) }',
        w=floats(2, 2), top=np.float32(0.1), k=np.int64([1, 2]),
    )  # fmt: skip
    x, given = {"x": floats(2)}, {"w": floats(2, 2) * 3, "top": np.array(9, np.float32), "k": np.int64([5, 6])}
    assert_like_source(source, [x, x | given, *(x | {name: array} for name, array in given.items()), x])
    pk.save(read_onnx(source), tmp_path / "model.pir")
    assert_same(pk.compile(pk.load(tmp_path / "model.pir"))(x | given), run_onnxruntime(source, x | given))


def test_an_old_model_lists_weights_that_cannot_be_fed():
    source = model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", opset=8, w=floats(2))
    source.ir_version = 3
    assert [each.name for each in exported(read_onnx(source)).graph.input] == ["x"]


def test_an_unknown_ops_subgraph_keeps_its_opset():
    source = model(
        "(float[2, 3, 4] x) => (float[2, 3, 4] y) "
        "{ y = custom.Call<body = b (float[2, 3, 4] u) => (float[2, 3, 4] v) { v = Softmax(u) }>(x) }",
        opset=11,
    )
    prog = read_onnx(source, keep_unknown=True)
    assert {each.domain: each.version for each in exported(prog).opset_import} == {"": 11, "custom": 3}
    with pytest.raises(TargetError, match="only in opset 11"):
        exported(prog, opset=18)


@pytest.mark.parametrize("stale", ["1, 4", "2, 4", "n, 1"])
def test_declared_sizes_of_an_unknown_op_are_not_trusted(stale):
    body = "{ a = custom.Twice(x)  y = ReduceMean(a, axes) }"
    source = model(f"(float[n, 4] x) => (float[1, 1] y) <float[{stale}] a> {body}", axes=np.int64([0, 1]))
    file = exported(read_onnx(source, keep_unknown=True), keep=[])
    header = '<domain: "custom", opset_import: ["": 18]>'
    file.functions.append(onnx.parser.parse_function(header + "Twice (x) => (y) { y = Add(x, x) }"))
    x = floats(3, 4)
    np.testing.assert_allclose(run_onnxruntime(file, {"x": x})["y"], [[2 * x.mean()]], rtol=1e-5)


def noisy():
    with pk.Program() as prog:
        prog.output("y", pk.dropout(prog.input("x", [256], "float32")))
    return prog, {"x": np.ones(256, np.float32)}


@pytest.mark.parametrize("without", [set(), {"RandomUniform"}])
def test_each_run_of_a_file_draws_new_numbers(without):
    prog, feed = noisy()
    session = session_of(exported(prog, **({"target": EVERY_OP - without} if without else {})))
    assert len({session.run(None, feed)[0].tobytes() for _ in range(5)}) == 5


def test_a_fed_key_gives_pirkits_stream_and_is_required_if_the_target_cannot_draw():
    prog, feed = noisy()
    files = [exported(prog), exported(prog, target={op for op in EVERY_OP if not op.startswith("Random")})]
    for _ in range(2):
        keyed, expected = feed | {"random_key": prog.state.random_key()}, pk.interpret(prog, feed)
        for file in files:
            assert_same(run_onnxruntime(file, keyed), expected)
    with pytest.raises(ValueError, match="random_key"):
        run_onnxruntime(files[1], feed)


@pytest.mark.parametrize(
    "loop",
    [
        'y = Loop<body = b (int64 i, bool go) => (bool on, float[8] r) { on = Identity(go)  r = DRAW }>(three, "")',
        "y = Scan<num_scan_inputs = 1, body = b (float[8] row) => (float[8] r) { r = DRAW }>(x)",
    ],
    ids=["loop", "scan"],
)
@pytest.mark.parametrize("draw", ["RandomUniform", "RandomNormal"])
def test_a_seeded_node_draws_other_numbers_in_each_iteration(loop, draw, run):
    body = loop.replace("DRAW", f"{draw}<seed = 1.0, shape = [8]>()")
    prog = read_onnx(model(f"(float[3, 8] x) => (float[3, 8] y) {{ {body} }}", three=np.int64(3)))
    feed = {"x": floats(3, 8)}
    first = run(prog, feed)
    assert len(np.unique(first["y"])) == 24
    assert_same(run(prog, feed), first)
    assert_same(run_onnxruntime(exported(prog), feed), first)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [1.3, 0.7, 0.1, 2.5, 1 / 3])
def test_a_resized_axis_has_the_size_of_the_float32_product(scale, mode):
    text = '(float[1, 1, 1, {}] x) => (float[1, 1, 1, m] y) {{ y = Resize<mode = "{}">(x, "", scales) }}'
    scales = np.float32([1, 1, 1, scale])
    feeds = {n: {"x": floats(1, 1, 1, n)} for n in (10, 30, 90)}
    for declared, sizes in [("n", feeds), (90, [90])]:
        source = model(text.format(declared, mode), scales=scales)
        prog = read_onnx(source)
        for feed in map(feeds.get, sizes):
            expected = run_onnxruntime(source, feed)
            if (mode, scale) == ("nearest", 1.3):  # the two oracles part at a near tie, where either will do
                longer = {"x": np.pad(feed["x"], [(0, 0)] * 3 + [(0, 1)], "edge")}
                (pixels,) = ReferenceEvaluator(model(text.format("n", mode), scales=scales)).run(None, longer)
                pixels = pixels[..., : expected["y"].size]
                expected = {"y": np.where(pk.interpret(prog, feed)["y"] == pixels, pixels, expected["y"])}
            assert_same(pk.interpret(prog, feed), expected, 1e-4)
            assert_same(run_onnxruntime(exported(prog), feed), expected, 1e-4)


@pytest.mark.parametrize(
    "body",
    [
        """r = If<then_branch = t () => (float[a, b] s) { s = Squeeze(x) },
                  else_branch = e () => (float[a, b] s) { s = Identity(x) }>(c)""",
        """r = Loop<body = b (int64 i, bool go) => (bool on, float[a, b] s) {
            on = Identity(go)  s = Squeeze(x) }>(one, c)""",
        """r = Loop<body = b (int64 i, bool go) => (bool on, float[a, b] s) {
            on = Identity(go)  s = Squeeze(x) }>(one, "")""",
        """r = Loop<body = b (int64 i, bool go) => (bool on, float[a, b] s) { on = Identity(go)
            s = If<then_branch = t () => (float[a, b] u) { u = Squeeze(x) },
                   else_branch = e () => (float[a, b] u) { u = Identity(x) }>(c) }>(one, "")""",
    ],
    ids=["if", "while", "scan", "nested"],
)
def test_an_assumption_holds_in_a_region_that_gives_only_a_shape(body):
    text = f"(float[n, 3] x, bool c) => (int64[1] y) {{ {body}  y = Shape<start = -2, end = -1>(r) }}"
    source = model(text, one=np.int64(1))
    feeds = [{"x": floats(n, 3), "c": np.array(c)} for n, c in [(2, True), (1, True), (1, False)]]
    file = assert_like_source(source, feeds[::2] if body.startswith("r = If") else feeds[:1])
    with RUNTIME_ERROR:
        run_onnxruntime(file, feeds[1])
    prog = read_onnx(source)
    pk.prune(prog)
    for each in (prog, pk.extract(prog)):
        with pytest.raises(pk.PirError, match="Squeeze names no axes"):
            pk.compile(each)({name: feeds[1][name] for name in each.inputs})


@pytest.mark.parametrize(
    ("body", "n"),
    [
        ("q = Mul(n, n)  r = Cast<to = 6>(q)", 70_000),
        ("c = Cast<to = 6>(n)  q = Mul(c, c)  r = Div(q, c)", 70_000),
        ("c = Cast<to = 1>(n)  r = Mul(c, c)", 4099),
        ("r = Cast<to = 1>(n)", 2**24 + 1),
    ],
)
def test_a_size_wraps_and_rounds_in_32_bits_as_in_the_source(body, n):
    source = model(f"(float[n, 0] x) => (int64[1] y) {{ n = Shape<end = 1>(x)  {body}  y = Cast<to = 7>(r) }}")
    feed = {"x": np.zeros((n, 0), np.float32)}
    assert_like_source(source, [feed])
    assert_same(run_onnxruntime(exported(read_onnx(source, keep_nodes=True)), feed), run_onnxruntime(source, feed))


@pytest.mark.parametrize(
    "text",
    [
        "(float[k] s, uint8[k] p) => (float[2, 3] y) { y = DequantizeLinear(q, s, p) }",
        "(float[k] s, uint8[k] p) => (uint8[2, 3] y) { x = Cast<to = 1>(q)  y = QuantizeLinear(x, s, p) }",
        '(float[k] s, uint8[k] p) => (int32[3, 3] y) { t = Transpose(q)  y = MatMulInteger(t, q, "", p) }',
    ],
)
def test_a_dynamic_number_of_scales_may_be_1(text):
    source = model(text, q=np.uint8([[1, 20, 3], [40, 5, 60]]))
    assert_like_source(source, [{"s": np.float32([0.7, 2, 3][:k]), "p": np.uint8([9, 1, 4][:k])} for k in (1, 3)])


@pytest.mark.parametrize(
    ("text", "bad"),
    [
        ("(float[3, 1, 2] x, float k) => (float[] y) { y = Dropout(x, k, yes) }", np.float32(1.5)),
        ("(float[3, 1, 2] x, float k) => (float[] y) { y = Dropout(x, k, yes) }", np.float32(-1)),
        ('(float[t, 1, 2] x, int32[1] k) => (float[] y) { y = RNN(x, w, w, "", k) }', np.int32([4])),
    ],
)
def test_a_fed_ratio_or_length_must_be_in_range(text, bad, run):
    prog = read_onnx(model(text, yes=np.array(True), w=floats(1, 2, 2)))
    with pytest.raises(pk.PirError, match="must be from 0 to"):
        run(prog, {"x": floats(3, 1, 2), "k": np.asarray(bad)})


def test_an_input_with_a_default_can_be_fed_to_a_part(tmp_path):
    source = model("(float[2] x, float[2] w) => (float[2] y) { p = Mul(x, w)  y = Neg(p) }", w=np.float32([1, 1]))
    onnx.save(source, tmp_path / "in.onnx")
    assert main(["extract", str(tmp_path / "in.onnx"), "--outputs", "p", "-o", str(tmp_path / "out.onnx")]) == 0
    part, x = pk.extract(read_onnx(source), outputs=["p"]), np.float32([1, 2])
    for feed, expected in [({"x": x}, x), ({"x": x, "w": x}, x * x)]:
        assert_same(run_onnxruntime(tmp_path / "out.onnx", feed), {"p": expected})
        assert_same(pk.compile(part, memory_budget=2**20)(feed), {"p": expected})
