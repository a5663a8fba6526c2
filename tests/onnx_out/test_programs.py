"""Whole programs: names, dynamic sizes, regions, gradients, state, random numbers and files."""

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.tensor import emit
from pirkit.formats import onnx_writing
from tests.onnx_out.exporting import assert_exports, assert_same, exported, op_types, program, run, run_onnxruntime

rng = np.random.default_rng(0)
SMALL = ["Add", "Sub", "Mul", "Div", "Less", "Where", "Reshape", "Gather", "Concat", "ReduceSum", "Identity", "Tanh"]


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def dynamic(function, *shapes):
    with pk.Program() as prog:
        results = function(*(prog.input(f"x{i}", shape, "float32") for i, shape in enumerate(shapes)))
        for i, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            prog.output(f"y{i}", result)
    return prog


def test_names_dims_and_unused_parameters_are_kept():
    with pk.Program() as prog:
        x = prog.input("the input", ["batch size", 4], "float32")
        prog.input("ignored", [], "int8")
        w = prog.parameter("add_0", normal(4, 2))
        prog.buffer("unused", np.arange(3))
        for name, value in {"y": x @ w + 1, "again": x @ w + 1, "the input": x, "copy": x, "add_0": w * 2}.items():
            prog.output(name, value)
        prog.output("fixed", pk.ones([2]))
    before = str(prog)
    model = assert_exports(prog, {"the input": normal(3, 4), "ignored": np.zeros((), np.int8)})
    assert [value.name for value in model.graph.input] == ["the input", "ignored"]
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch size"
    assert {"unused", "add_0.value"} <= {tensor.name for tensor in model.graph.initializer}
    assert str(prog) == before


def test_an_output_cannot_take_the_name_of_another_input(tmp_path):
    with pk.Program() as prog:
        prog.output("x", prog.input("x", [2], "float32") + 1)
    with pytest.raises(pk.PirError, match="'x'"):
        pk.save(prog, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("opset", [13, 18])
def test_formulas_of_sizes(opset):
    def sliced(x):
        n = x.shape[0]
        parts = x[1::2], x[::-1], x[:-3], x[n // 2 :: -2], x[2:5]
        return *parts, pk.concatenate([x, x]).reshape(n, 2 * x.shape[1]), pk.arange(n * n - 3) % 4, x.sum(0) / (n + 1)

    sizes = [(1, 2), (4, 3), (7, 1)] + [(0, 2), (3, 0)] * (opset > 13)
    assert_exports(dynamic(sliced, ["n", "m"]), *({"x0": normal(*shape)} for shape in sizes), opset=opset)


def test_writes_and_sizes_from_data():
    def written(x):
        y, z = x + 0, x * 1
        y[1:, ::2] = x[:-1, ::2]
        z[x > 0] = 5
        return y, z, x[x > 0] * 2, pk.arange((x > 0).sum())

    assert_exports(dynamic(written, ["n", 3]), *({"x0": normal(n, 3)} for n in (1, 4)), {"x0": -np.ones((2, 3), "f")})


def test_cond():
    prog = dynamic(lambda x: pk.cond(x.sum() > 0, lambda: (x * 2, x[1:], x), lambda: (pk.tanh(x), x, x)), ["n"])
    feeds = [{"x0": np.float32([1, 2, 3])}, {"x0": np.float32([-1, -2])}]
    assert "If" in op_types(assert_exports(prog, *feeds))
    plain = dynamic(lambda x: pk.cond(x.sum() > 0, lambda: x * 2, lambda: pk.tanh(x)), ["n"])
    assert_exports(plain, *feeds, target=SMALL)


def test_while_with_a_growing_carry():
    def grow(x):
        def step(i, seen):
            return i + 1, pk.concatenate([seen, pk.cond(i % 2 == 0, lambda: seen[-1:] * 2, lambda: x[:1])])

        count, seen = pk.while_loop(lambda i, seen: seen.shape[0] + 0 * i < 6, step, (pk.constant(0), x))
        return count, seen, pk.mean(seen)

    for options in ({}, {"keep": ()}, {"opset": 13}):
        assert_exports(dynamic(grow, ["n"]), *({"x0": normal(n)} for n in (1, 4, 9)), **options)


def scanned(x, w):
    carry, ys = pk.scan(lambda h, row: (pk.tanh(h + row * w), h * 2), pk.zeros(w.shape), x)
    return carry, ys, *pk.grad(ys.sum() + carry.sum(), [x, w])


def test_scan_and_its_gradient():
    feed = {"x0": normal(4, 3), "x1": normal(3)}
    static = dynamic(scanned, [4, 3], [3])
    assert "Scan" in op_types(assert_exports(static, feed))
    assert_exports(static, feed, target=SMALL)
    assert_exports(static, feed, target=[*SMALL, "Loop"])
    empty = {"x0": normal(0, 2), "x1": normal(2)}
    assert "Loop" in op_types(assert_exports(dynamic(scanned, ["t", "n"], ["n"]), feed, empty))


def test_the_gradient_of_a_network():
    with pk.Program() as prog:
        x, labels = prog.input("x", ["batch", 2, 8, 7], "float32"), prog.input("labels", ["batch"], "int64")
        weights = {
            name: prog.parameter(name, normal(*shape)) for name, shape in {"k": (3, 2, 3, 2), "w": (3, 5)}.items()
        }
        h = pk.max_pool2d(pk.gelu(pk.conv2d(x, weights["k"], stride=2, padding=1)), 2)
        loss = pk.cross_entropy(pk.layer_norm(h.mean([2, 3]), [3]) @ weights["w"], labels)
        prog.output("loss", loss)
        for name, gradient in zip(("dx", *weights), pk.grad(loss, [x, *weights.values()]), strict=True):
            prog.output(name, gradient)
    feeds = [{"x": normal(n, 2, 8, 7), "labels": rng.integers(0, 5, n)} for n in (1, 3)]
    assert_exports(prog, *feeds, tolerance=1e-3)


def test_updated_state_goes_out_and_may_be_fed_back():
    with pk.Program() as prog:
        total = prog.buffer("total", np.float32([1, 2]))
        prog.output("before", total * 1)
        total += prog.input("x", [2], "float32")
    model, feed = exported(prog), {"x": np.float32([10, 20])}
    first = run(model, feed)
    assert_same(run(model, feed | {"total": first["total.next"]}), {"before": np.float32([11, 22])})
    assert_same(first, {"before": np.float32([1, 2]), "total.next": np.float32([11, 22])})


def test_the_key_of_the_next_run_gives_its_numbers():
    prog = dynamic(lambda x: (pk.dropout(x), pk.dropout(x), pk.randn([3])), ["n"])
    feed = {"x0": np.ones(64, np.float32)}
    pk.interpret(prog, feed)
    model = assert_exports(prog, feed)
    assert not np.array_equal(run(model, feed)["y0"], run(model, feed | {"random_key": np.array(5, np.uint64)})["y0"])


def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writing, "LARGEST_MESSAGE", 5000)
    with pk.Program() as prog:
        weights = [prog.parameter(f"w{i}", normal(30, 30)) for i in range(3)]
        prog.output("y", weights[0] @ weights[1] + weights[2] + prog.parameter("small", normal(30)))
    for _ in range(2):  # the second save replaces the first
        prog.state["w0"] = normal(30, 30)
        pk.save(prog, tmp_path / "model.onnx")
        onnx.checker.check_model(tmp_path / "model.onnx")
        assert_same(run_onnxruntime(tmp_path / "model.onnx", {}), pk.interpret(prog, {}))
        assert_same(pk.interpret(pk.load(tmp_path / "model.onnx"), {}), pk.interpret(prog, {}))
        assert len(list(tmp_path.iterdir())) == 2
    assert (tmp_path / "model.onnx").stat().st_size < 2000


@pytest.mark.slow
def test_over_two_gigabytes(tmp_path):
    with pk.Program() as prog:
        tables = [prog.parameter(f"table{i}", np.full((2**18, 2**10), i + 1, np.float32)) for i in range(2)]
        prog.output("y", sum(table[prog.input(f"row{i}", [], "int64")] for i, table in enumerate(tables)))
    pk.save(prog, tmp_path / "model.onnx")
    feed = {"row0": np.array(5), "row1": np.array(-1)}
    assert_same(run_onnxruntime(tmp_path / "model.onnx", feed), {"y": np.full(2**10, 3, np.float32)})


@pytest.mark.parametrize("opset", [6, 99, "18", True])
def test_a_bad_opset(opset):
    with pytest.raises(pk.PirError, match="opset must be from 7"):
        exported(program(pk.exp, normal(2))[0], opset=opset)


def test_the_opset_rises_only_when_the_model_needs_it():
    def opset(function, **options):
        return assert_exports(*program(function, normal(3)), **options).opset_import[0].version

    assert opset(pk.gelu) == opset(pk.exp, target=["Exp", "Gelu"]) == 18
    assert opset(pk.gelu, target=["Gelu"]) == 20
    assert opset(pk.expm1, target=["Expm1", "Exp", "Tanh", "Add", "Mul"]) == 18
    assert exported(program(pk.expm1, normal(3))[0], target=["Expm1"]).opset_import[0].version == 29
    with pytest.raises(pk.PirError, match="opset 18"):
        exported(program(lambda x: x & 6, np.int32([1]))[0], opset=13)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("opset", [14, None, 21])
def test_reducing_an_axis_that_turns_out_empty(dtype, opset):
    prog, feed = program(lambda x: (x.max(0), x.min(0), x.sum(0), x.any(0)), np.ones((3, 1), dtype), dynamic=True)
    assert_exports(prog, feed, {"x0": np.ones((0, 1), dtype)}, opset=opset)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16"])
def test_reducing_a_count_of_elements_whose_sign_is_not_proved(dtype):
    with pk.Program() as prog:
        x = prog.input("x", ["n", "n"], dtype)
        windows = emit("unfold", x, axes=(0,), window=(2,), strides=(1,), dilations=(1,))
        prog.output("most", windows.max())
        prog.output("least", windows.min())
    assert_exports(prog, *({"x": np.arange(1, n * n + 1).reshape(n, n).astype(dtype)} for n in (3, 2)))


def test_a_maximum_by_sorting_takes_an_empty_axis():
    prog, feed = program(lambda x: x.max(0), normal(3), dynamic=True)
    assert_exports(prog, feed, {"x0": np.ones(0, feed["x0"].dtype)}, target=["TopK", "Pad", "Reshape"])


def test_an_old_opset_has_no_bfloat16_loops():
    def doubled(x):
        return pk.while_loop(lambda y: y < 9, lambda y: [y * 2], [x.astype("bfloat16")])[0].astype("float32")

    with pytest.raises(pk.PirError, match="Loop has no bfloat16 in opset 14"):
        exported(program(doubled, np.float32(1))[0], opset=14)
