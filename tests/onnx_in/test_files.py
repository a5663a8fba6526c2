"""Weights, external data, unknown ops and bad files."""

import numpy as np
import onnx
import pytest
from onnx import helper

import pirkit as pk
from pir.composite import COMPOSITE_TABLE
from tests.onnx_in.models import floats, model, read_onnx
from tests.onnx_out.exporting import exported

SCALE = "(float[n, 4] x) => (float[n, 4] y) { y = Mul(x, w) }"


def test_initializers_keep_their_names_used_or_not():
    text = "(float[n, 4] x, float[4] w) => (float[n, 4] y) { y = Mul(x, w) }"
    source = model(text, w=floats(4), spare=floats(2).astype(np.float16), steps=np.array(7))
    prog = read_onnx(source)
    assert (list(prog.inputs), list(prog.parameters), list(prog.buffers)) == (["x"], ["w", "spare"], ["steps"])
    prog.state["w"] = np.full(4, 2, np.float32)
    np.testing.assert_array_equal(pk.interpret(prog, {"x": floats(1, 4)})["y"], 2 * floats(1, 4))
    assert list(read_onnx(source, constants={"w": floats(4)}).parameters) == ["spare"]


def test_a_sparse_initializer():
    source = model(SCALE)
    values, indices = onnx.numpy_helper.from_array(floats(2), "w"), onnx.numpy_helper.from_array(np.array([1, 3]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    np.testing.assert_array_equal(read_onnx(source).state["w"], [0, floats(2)[0], 0, floats(2)[1]])


def test_large_weights_are_read_straight_from_the_file(tmp_path):
    weights = {"big": floats(200, 100), "w": floats(4), "other": np.arange(10_000), "last": floats(3)}
    source, path = model(SCALE, **weights), tmp_path / "m.onnx"
    source.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    data = source.SerializeToString()
    path.write_bytes(data)
    state = pk.load(path).state
    assert list(state) == list(weights)
    for name, array in weights.items():
        np.testing.assert_array_equal(state[name], array, strict=True)
    for length in range(70_000, len(data) - 30, 9_973):
        path.write_bytes(data[:length])
        with pytest.raises(pk.PirError, match="cut short"):
            read_onnx(path)


def with_external_weight(folder, **entries):
    source = model(SCALE, w=floats(4))
    (weight,) = source.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(source.SerializeToString())
    (folder / "data.bin").write_bytes(b"pad" + floats(4).tobytes())
    return folder / "m.onnx"


def test_external_data_is_read_from_the_models_folder(tmp_path):
    path = with_external_weight(tmp_path, location="data.bin", offset=3, length=16)
    np.testing.assert_array_equal(pk.load(path).state["w"], floats(4))
    with pytest.raises(pk.PirError, match="load the model by its path"):
        read_onnx(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"location": "{parent}/other.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "missing.bin"}, "no such file"),
        ({"location": "data.bin", "offset": 4}, "takes 16 bytes"),
        ({"location": "data.bin", "offset": -1}, "takes 16 bytes"),
        ({"location": "data.bin", "length": 10**12}, "takes 16 bytes"),
        ({"location": "data.bin", "offset": "x"}, "cannot be read"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    (tmp_path / "other.bin").write_bytes(floats(4).tobytes())
    entries = entries | {"location": entries["location"].format(parent=tmp_path)}
    path = with_external_weight(tmp_path / "model", **entries)
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(pk.PirError, match=f"m.onnx: .*'w'.*{message}"):
        read_onnx(path)


def test_all_unsupported_ops_are_listed_with_their_nodes():
    source = model("""(bool c, float[2] x) => (float[2] y) {
        [first] a = custom.Gelu(x)  [second] b = custom.Gelu(a)
        y = If<
            then_branch = t () => (float[2] r) { [inner] r = Imagined(b) },
            else_branch = e () => (float[2] r) { r = Abs(b) }
        >(c)
    }""")
    with pytest.raises(pk.PirError, match=r"Gelu of the domain custom: at first, second\n.*Imagined.*: at inner"):
        read_onnx(source)


@pytest.mark.parametrize("name", ["ScaledAdd", "custom.ScaledAdd", "scaled_add"])
def test_a_users_rule_supplies_an_op(name):
    pk.register_composite(name)(lambda x, y, z=None, scale=1.0, mode="": x + scale * len(mode) * z)
    try:
        prog = read_onnx(
            model('(float[n] x) => (float[n] y) { y = custom.ScaledAdd<scale = 2.0, mode = "ab">(x, "", x) }')
        )
    finally:
        del COMPOSITE_TABLE[name]
    assert prog.op_counts() == {name: 1}
    np.testing.assert_array_equal(pk.interpret(prog, {"x": [1.0]})["y"], [5])


def test_an_unknown_op_with_known_types_is_kept():
    text = '(float[n] x) => (float[] y) {} {{ a = custom.Odd<sizes = [1, 2], mode = "m">(x, "", x)  y = Relu(a) }}'
    source = model(text.format("<float[n, ?, 3] a>"))
    prog = read_onnx(source, keep_unknown=True)
    pk.to_prim(prog)
    pk.simplify(prog)
    (op,) = (op for op in pk.parse(str(prog)).walk() if op.name == "foreign")
    node, original = exported(prog).graph.node[0], source.graph.node[0]
    assert (node.domain, node.op_type, node.input, node.attribute) == (
        "custom",
        "Odd",
        original.input,
        original.attribute,
    )
    assert (op.attributes["version"], op.result.ndim) == (3, 3)
    with pytest.raises(pk.PirError, match="Odd of the domain custom cannot be run"):
        pk.interpret(prog, {"x": [1.0]})
    with pytest.raises(pk.PirError, match=r"(?s)Odd.*Last.*declared the type and rank of 'a'"):
        read_onnx(model(text.format("").replace("Relu", "custom.Last")), keep_unknown=True)


def nested_loops(depth):
    body = nested_loops(depth - 1) if depth else "y = Abs(x)"
    return f'y = Loop<body = g (int64 i, bool go, float[2] x) => (bool go, float[2] y) {{ {body} }}>("", "", x)'


def functions(count, body):
    header = '<domain: "custom", opset_import: ["": 18, "custom": 3]>'
    chain = (f"{header} F{i} (x) => (y) {{ {body.format(next=f'custom.F{i + 1}')} }}" for i in range(count))
    return "y = custom.F0(x) } " + " ".join(chain) + f" {header} F{count} (x) => (y) {{ y = Abs(x)"


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Relu(nothing)", "gives 'nothing'"),
        ("y = Relu(x)  y = Abs(x)", "'y' is defined twice"),
        ("x = Constant<value_float = 1.0>()  y = Abs(x)", "'x' is defined twice"),
        ("y = Add(x)", "at least 2 inputs"),
        ("y = Softmax<axes = 1>(x)", "did you mean 'axis'"),
        ("y = Softmax<axis = 1.0>(x)", "must be INT"),
        ("y = Softmax<axis = 5>(x)", "axis 5 is out of range"),
        ("y = Concat(x, x)", "needs the attribute 'axis'"),
        ("y = Shape(x)", "declared as float32"),
        ("s = Cast<to = 8>(x)  y = Cast<to = 1>(s)", "STRING"),
        ("s = Constant<value_ints = [1000000, 1000000]>()  y = ConstantOfShape(s)", "the limit is"),
        ("s = Constant<value_ints = [1000000000000]>()  y = Tile(x, s)", "the limit is"),
        ("z = Constant<value_float = 0.0>()  n = Constant<value_float = 1e12>()  d = Constant<value_float = 1.0>()  y = Range(z, n, d)", "the limit is"),  # noqa: E501
        (nested_loops(20), "expands to more than"),
        (functions(1, "y = custom.F0(x)"), "calls itself"),
        (functions(500, "y = {next}(x)"), "nested more than"),
        (functions(30, "a = {next}(x)  y = {next}(a)"), "expands to more than"),
    ],
    ids=lambda text: text[:30],
)  # fmt: skip
def test_a_bad_graph_is_refused_with_its_file_and_cause(tmp_path, nodes, message):
    path = tmp_path / "bad.onnx"
    path.write_bytes(model(f"(float[2] x) => (float[] y) {{ {nodes} }}").SerializeToString())
    with pytest.raises(pk.PirError, match=f"bad.onnx: .*{message}"):
        read_onnx(path)


def test_a_size_that_is_squared_again_and_again():
    steps = " ".join(f"s{i} = Shape(x{i})  x{i + 1} = Tile(x{i}, s{i})" for i in range(60))
    with pytest.raises(pk.PirError, match="formula"):
        read_onnx(model(f"(float[n] x0) => (float[?] x60) {{ {steps} }}"))


def test_nodes_out_of_order_are_sorted():
    prog = read_onnx(model("(float[1] x) => (float[1] y) { y = Neg(a)  a = Abs(x) }"))
    np.testing.assert_array_equal(pk.interpret(prog, {"x": [-2.0]})["y"], [-2])


def test_versions_outside_the_range_are_refused():
    with pytest.raises(pk.PirError, match="opset 99"):
        read_onnx(model(SCALE, 99, w=floats(4)))
    with pytest.raises(pk.PirError, match="Mul in opset 6"):
        read_onnx(model(SCALE, 6, w=floats(4)))


def test_a_tensor_that_claims_more_than_it_holds():
    source = model(SCALE, w=floats(4))
    for size, message in ((10**9, "holds 16"), (10**12, "the limit is"), (-4, "negative")):
        source.graph.initializer[0].dims[0] = size
        with pytest.raises(pk.PirError, match=f"'w'.*{message}"):
            read_onnx(source)


def test_a_corrupt_file_loads_or_raises_a_pir_error(tmp_path):
    source = model(
        """(float[n, 4] x, bool c) => (float[] y) {
            s = Shape(x)  t = Transpose<perm = [1, 0]>(x)  r = Reshape(t, s)  m = Gemm<transB = 1>(r, w)
            y = If<
                then_branch = a () => (float[] p) { p = Softmax<axis = 0>(m) },
                else_branch = b () => (float[] q) { q = Pad<mode = "edge">(m, pads) }
            >(c)
        }""",
        w=floats(1, 4),
        pads=np.array([0, 1, 0, 1]),
    )
    data, rng, path, refused = source.SerializeToString(), np.random.default_rng(0), tmp_path / "m.onnx", 0
    for attempt in range(1500):
        damaged = bytearray(data[:attempt] if attempt < len(data) else data)
        if attempt >= len(data):
            damaged[rng.integers(len(data))] = rng.integers(256 if attempt % 2 else 12)
        path.write_bytes(damaged)
        try:
            prog = read_onnx(path)
        except pk.PirError as error:
            assert "m.onnx" in str(error)
            refused += 1
        else:
            pk.verify(prog)
    assert 1000 < refused < 1500
