"""Target lists, rewrites, approximations, fixed shapes, narrowing, and the error when nothing fits."""

import numpy as np
import onnx
import pytest
import scipy.special

import pirkit as pk
from passes import rewriting
from pirkit.formats.onnx_export import write_onnx
from pirkit.formats.onnx_limits import op_types as listed
from tests.onnx_out.exporting import assert_exports, exported, op_types, program, run

X = np.random.default_rng(0).standard_normal((2, 5)).astype(np.float32)
ARITHMETIC = ["Add", "Sub", "Mul", "Div"]


@pytest.fixture(autouse=True)
def no_rewrite_outlives_its_test():
    yield
    rewriting.REGISTERED.clear()


@pytest.mark.parametrize(
    "content",
    [
        b"Add\nMatMul\nReduceSum\n",
        b"\xef\xbb\xbfadd,\r\n\r\n  MATMUL ,reducesum  \r\n",
        b"# ops, such as Conv\nAdd MatMul # caf\xe9\rReduceSum\tAdd",
        "Add; MatMul;\u00a0ReduceSum\n".encode("utf-16"),
        b'["Add", "ai.onnx.MatMul", "onnx::ReduceSum", "com.example.Unused"]',
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (tmp_path / "ops").write_bytes(content)
    expected = {"Add", "MatMul", "ReduceSum", *["com.example.Unused"] * (b"Unused" in content)}
    assert listed(tmp_path / "ops") == listed(str(tmp_path / "ops")) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"Add\nMatMull", "line 2: 'MatMull'.*'MatMul'"), (b"# none\n", "names no op"), (b"\x08\0\x12", "short text")],
)
def test_bad_files(content, message, tmp_path):
    (tmp_path / "ops.txt").write_bytes(content)
    with pytest.raises(pk.PirError, match=message):
        listed(tmp_path / "ops.txt")
    with pytest.raises(pk.PirError, match=r"cannot read the target absent\.txt"):
        listed("absent.txt")


def test_what_stays_whole():
    prog, feed = program(lambda x: pk.softmax(pk.layer_norm(x, [5])), X)
    small = [*ARITHMETIC, "Sqrt", "Exp", "ReduceSum", "ReduceMax", "Reshape"]

    def kept(**options):
        return op_types(assert_exports(prog, feed, **options)) & {"Softmax", "LayerNormalization", "ReduceMean"}

    assert kept() == {"Softmax", "LayerNormalization"}
    assert kept(target=small) == kept(keep=()) == set()
    assert kept(target=[*small, "ReduceMean"]) == {"ReduceMean"}
    assert kept(keep=["SOFTMAX"]) == kept(target=small, keep=["Softmax"]) == {"Softmax"}
    assert kept(keep=["layer_norm"]) == {"LayerNormalization"}
    with pytest.raises(pk.PirError, match="did you mean"):
        exported(prog, keep=["Softmaxx"])


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (lambda x: pk.rsqrt(x * x), ["Mul", "Sqrt", "Div"]),
        (lambda x: -x, ["Mul"]),
        (lambda x: -x, ["Sub"]),
        (pk.sigmoid, ["Exp", "Add", "Div", "Mul"]),
        (pk.sigmoid, ["Tanh", "Add", "Mul"]),
        (pk.relu, ["Max"]),
        (pk.relu, ["Greater", "Where"]),
        (lambda x: (x[0] <= x[1], x[0] > x[1], x[0] != x[1]), ["Gather", "Reshape", "Less", "Equal", "Not", "Or"]),
        (lambda x: x.sum(1) + x.min(1), ["MatMul", "Reshape", "ReduceMax", "Neg", "Add"]),
        (
            lambda x: pk.conv1d(x[None], np.float32([[[1, 2, 3], [4, 5, 6]]]), padding=1, stride=2),
            ["MatMul", "Reshape", "Gather", "Concat", "Transpose"],
        ),
    ],
)
def test_exact_rewrites(function, target):
    assert_exports(*program(function, X), target=target)


def test_the_error_names_everything_that_is_missing(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pk.Program() as prog:
        x = prog.input("x", ["n", 5], "float32")
        pk.sin(x)  # dead, so it needs nothing
        y = pk.gelu(x)
        prog.output("y", pk.log(y) / x.shape[0])
    with pytest.raises(pk.PirError) as raised:
        pk.save(prog, path, target=[*ARITHMETIC, "Tanh", "Cast", "Reshape"])
    message, line = str(raised.value), y.value.op.location.source
    assert f"missing Erf, for erf in gelu\n    needed by {line}" in message
    assert "--allow-approximate" in message and "--shape" in message
    assert message.endswith("add to the target: Erf, Log, Shape")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    assert_exports(prog, {"x": X + 5}, target=[*ARITHMETIC, "Cast", "Reshape", "Erf", "Log", "Shape"])


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 4e-7), (np.float64, 6e-8)])
def test_erf_is_approximated_within_its_reported_bound(dtype, bound, tmp_path):
    x = np.concatenate([np.linspace(-7, 7, 100_001), [1e30, np.inf, -np.inf]]).astype(dtype)
    prog, feed = program(pk.erf, x)
    report = write_onnx(prog, tmp_path / "model.onnx", target=["Add", "Mul", "Tanh"], allow_approximate=True)
    assert f"{bound:g}" in report.approximations[0].bound
    assert (
        np.abs(run(onnx.load(tmp_path / "model.onnx"), feed)["y0"] - scipy.special.erf(x.astype(float))).max() < bound
    )
    assert not write_onnx(prog, tmp_path / "model.onnx", target=["Erf"], allow_approximate=True).approximations


def test_a_users_rewrites():
    prog, feed = program(lambda x: pk.log(x * x + 1) + pk.sin(x * 1e-3), X)
    pk.register_rewrite("log")(lambda x: pk.asinh((x - 1 / x) / 2))
    pk.register_rewrite("sin", error_bound=1e-8)(lambda x: x)
    assert_exports(prog, feed, target=[*ARITHMETIC, "Asinh"], allow_approximate=True)
    with pytest.raises(pk.PirError, match="absolute error at most 1e-08"):
        exported(prog, target=[*ARITHMETIC, "Asinh"])
    pk.register_rewrite("log")(lambda x: x.sum())
    with pytest.raises(pk.PirError, match="must give"):
        exported(prog, target=ARITHMETIC)
    with pytest.raises(pk.PirError, match="did you mean 'erf'"):
        pk.register_rewrite("Erf")


def test_a_fixed_shape_folds_what_follows():
    with pk.Program() as prog:
        x = prog.input("x", ["batch", "n"], "float32")
        pk.require(x.shape[1], ">=", 2, "n must be 2 or more")
        prog.output("y", (x + pk.arange(x.shape[1]).astype("float32")).reshape(-1) / x.size)
    model = assert_exports(prog, {"x": X}, shape={"batch": 2, "n": 5}, target=["Add", "Div", "Reshape"])
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 10
    for shape, message in [({"n": 1}, "2 or more"), ({"bach": 1}, "'batch'"), ({"n": -1}, "whole number")]:
        with pytest.raises(pk.PirError, match=message):
            exported(prog, shape=shape)


@pytest.mark.parametrize("keep", [None, ()], ids=["whole", "lowered"])
def test_a_fixed_shape_must_fit_a_composite(keep):
    prog, _ = program(lambda x: pk.conv1d(x, np.ones((1, 1, 5), np.float32)), X[None, :1], dynamic=True)
    with pytest.raises(pk.PirError, match="must hold a whole window"):
        exported(prog, shape={"n5": 2}, keep=keep)


def test_narrowing():
    def function(x, ids):
        total = pk.while_loop(lambda i: i < ids.sum(), lambda i: i + 2, (pk.constant(0),))[0]
        return pk.take(x, ids, 1) * 0.1, pk.argmax(x, 1) + x.shape[0], x.reshape(-1)[1:], x.astype("int64"), total

    prog, feed = program(function, X.astype(float), np.array([0, -1, 3]), dynamic=True)
    narrow = {name: array.astype(array.dtype.name[:-2] + "32") for name, array in feed.items()}
    for keep in (None, ()):
        outputs = run(exported(prog, narrow=True, keep=keep), narrow)
        for name, expected in pk.interpret(prog, feed).items():
            assert outputs[name].dtype.itemsize == 4
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-6)


@pytest.mark.parametrize("number", [2**40, 1e300, 1e-300])
def test_narrowing_refuses_a_constant_that_does_not_fit(number):
    prog, _ = program(lambda x: x + number, np.ones(2, type(number)))
    with pytest.raises(pk.PirError, match=r"(?s)does not fit in \w+32.*test_targets"):
        exported(prog, narrow=True)


def test_the_error_asks_for_no_needless_op():
    prog, feed = program(lambda x: pk.sin(x) + pk.cos(x) * pk.erf(x), X)
    with pytest.raises(pk.PirError, match="add to the target: Erf, Sin$"):
        exported(prog, target=ARITHMETIC)
    assert_exports(prog, feed, target=[*ARITHMETIC, "Sin", "Erf"])


@pytest.mark.parametrize(
    ("function", "options", "hint"),
    [
        (lambda x: pk.randn(x.shape), {"target": ["Add"]}, "or add RandomNormalLike"),
        (pk.erf, {"opset": 8}, "(?s)pass opset=9 or --opset 9.*allow_approximate=True or --allow-approximate"),
        (lambda x: pk.scan(lambda a, b: (a + b, a), x[0], x)[0], {"target": ["Add"]}, "--shape .* unrolls the loop"),
    ],
)
def test_the_error_names_what_else_would_help(function, options, hint):
    with pytest.raises(pk.PirError, match=hint):
        exported(program(function, X, dynamic=True)[0], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["Add"]}, "did you mean 'target'"),
        ({"keep": 3}, "names of ops"),
        ({"narrow": "no"}, "True or False"),
        ({"metadata": {"classes": 3}}, "strings to strings"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(pk.PirError, match=message):
        pk.save(program(pk.exp, X)[0], tmp_path / "model.onnx", **options)


@pytest.mark.parametrize(("dynamic", "suffix"), [(False, ""), (False, "Like"), (True, "Like")])
def test_a_random_op_that_the_target_names_draws_anew(dynamic, suffix):
    def draws(x):
        return pk.randn(x.shape), pk.normal(1.0, 3.0, x.shape), pk.uniform(x.shape, min=2.0, max=4.0)

    prog, feed = program(draws, np.zeros(20_000, np.float32), dynamic=dynamic)
    target = [f"RandomNormal{suffix}", f"RandomUniform{suffix}", "Add", "Mul", "Shape", "Expand"]
    model = exported(prog, target=target)
    assert [value.name for value in model.graph.input] == ["x0"]
    first, second, uniform = run(model, feed).values()
    np.testing.assert_allclose([first.mean(), first.std(), second.mean(), second.std()], [0, 1, 1, 3], atol=0.15)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() <= 4


def test_the_error_offers_to_keep_a_composite_whole():
    with pytest.raises(
        pk.PirError, match=r"(?s)missing Exp, for exp in softmax.*or add Softmax, to keep these nodes whole"
    ):
        exported(program(pk.softmax, X)[0], target=[*ARITHMETIC, "ReduceSum", "ReduceMax", "Reshape"])
