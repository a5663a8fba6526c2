"""Models with int4 and float8 tensors, through `pirkit lower` and `pirkit check`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import pirkit as pk
from pir import dtypes
from tests.onnx_out.command_line import feed_for, lower, model, outputs, pirkit, toml
from tests.onnx_out.exporting import assert_exports, assert_same, program

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def blocked(dtype="int4", rows=70):
    """An odd number of columns, and a last block that is not full."""
    rng, blocks = np.random.default_rng(0), -(-rows // 16)
    codes, zeros = (rng.integers(-8, 8, (count, 33)).astype(dtype) for count in (rows, blocks))
    text = f"""(float[n, {rows}] x) => (float[n, 33] y) {{
        w = DequantizeLinear<axis = 0, block_size = 16>(codes, scales, zeros)
        y = MatMul(x, w) }}"""
    return model(text, 21, codes=codes, zeros=zeros, scales=rng.uniform(0.01, 0.1, (blocks, 33)).astype(np.float32))


def largest_weight(file):
    return max(file.graph.initializer, key=lambda tensor: np.prod(tensor.dims))


@pytest.mark.parametrize(
    ("target", "stored", "has_node"),
    [
        ("", TensorProto.INT4, False),
        ("own", TensorProto.INT4, True),
        ("Cast,Sub,Mul,Gather,MatMul", TensorProto.INT4, False),
        (toml("DequantizeLinear MatMul", 'dtypes = ["float32", "int8"]'), TensorProto.INT8, True),
    ],
)
def test_a_blocked_weight_stays_quantised(target, stored, has_node):
    lowered = lower(blocked(), target, "--check")
    assert largest_weight(lowered.file).data_type == stored
    assert ("DequantizeLinear" in lowered.ops) == has_node


def test_an_opset_without_int4_gets_bytes():
    assert largest_weight(lower(blocked(), flags="--opset 18").file).data_type == TensorProto.INT8


@pytest.mark.parametrize("external", [False, True])
def test_a_loaded_model_runs_and_is_written_packed(external):
    source = blocked("uint4", rows=71)
    feed = feed_for(source)
    expected = outputs(source, feed)
    onnx.save(source, "in.onnx", save_as_external_data=external)
    pk.save(pk.load("in.onnx"), "model.pir")
    prog = pk.load("model.pir")
    assert_same(pk.compile(prog)(feed), expected)
    pk.save(prog, "out.onnx", external_data=external)
    written = onnx.load("out.onnx")
    assert len(largest_weight(written).raw_data) == (71 * 33 + 1) // 2
    assert_same(outputs(written, feed), expected)
    assert pirkit("check in.onnx out.onnx")[0] == 0


def test_the_check_finds_one_wrong_code():
    onnx.save(source := blocked(), "in.onnx")
    codes = numpy_helper.to_array(largest_weight(source)).astype(np.int8)
    codes[40, 7] ^= 1
    largest_weight(source).CopyFrom(numpy_helper.from_array(codes.astype("int4"), "codes"))
    onnx.save(source, "out.onnx")
    assert pirkit("check in.onnx out.onnx")[0] == 1


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
@pytest.mark.parametrize("target", ["own", "Cast,Add,Sub,Mul,Div,Round,Max,Min,Where,Less,Equal,Not"])
def test_quantised_activations(dtype, target):
    text = """(float[n, 9] x) => (float[n, 9] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero) }"""
    lower(
        model(text, 21, scale=np.float32(0.003 if "float" in dtype else 0.2), zero=np.zeros((), dtype)),
        target,
        "--check",
    )


def test_the_check_feeds_and_compares_narrow_tensors():
    text = "(float8e5m2[n] x) => (float8e4m3fn[n] y) {{ y = Cast<to = 17, saturate = {}>(x) }}"
    onnx.save(model(text.format(1), 21), "in.onnx")
    onnx.save(model(text.format(0), 21), "other.onnx")
    assert pirkit("lower in.onnx -o out.onnx --check")[0] == 0
    assert pirkit("check in.onnx other.onnx")[0] == 1
    np.savez("in.npz", x=np.float32([0.5, -1024]))
    assert pirkit("run in.onnx --input in.npz -o out.npz")[0] == 0
    assert np.load("out.npz")["y"].tolist() == [0.5, -448]


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e5m2", "float8_e4m3fnuz"])
def test_casts_and_moves_export_with_their_meaning(dtype):
    x = np.float32([-1e6, -8.7, -2.6, -0.3, 0, 0.7, 1.5, 7.9, 15.5, 1e6, np.nan])
    prog, feed = program(lambda x: pk.concatenate([x.astype(dtype)[::-1], x.astype(dtype)]).astype("float32"), x)
    assert_exports(prog, feed)


def test_arithmetic_in_a_model_is_refused():
    onnx.save(model("(int4[2] x) => (int4[2] y) { y = Mean(x, x) }", 21), "in.onnx")
    with pytest.raises(pk.PirError, match="Mean-13 takes no int4; it is only for storage"):
        pk.load("in.onnx")


@pytest.mark.parametrize("rounding", ["up", "down", "nearest"])
def test_powers_of_two(rounding):
    x = np.float32([2.0**-127, 1.2 * 2.0**-127, 1.5 * 2.0**-127, 1e-45, 0, 1, 1.01, 1.49, 1.5, 3e38, np.nan])
    onnx.save(
        model(f'(float[11] x) => (float8e8m0[11] y) {{ y = Cast<to = 24, round_mode = "{rounding}">(x) }}', 24),
        "in.onnx",
    )
    y = pk.interpret(pk.load("in.onnx"), {"x": x})["y"]
    assert y.dtype == dtypes.FLOAT8_E8M0
    assert y.tobytes() == numpy_helper.to_float8e8m0(x, True, rounding).tobytes()


def test_mlir_gets_bytes():
    onnx.save(blocked(), "in.onnx")
    status, printed = pirkit("lower in.onnx -o out.mlir --shape n=2 --target stablehlo")
    assert status == 0, printed
    assert "70x33xi8" in Path("out.mlir").read_text()


@pytest.mark.parametrize("dtype", ["int4", "int8", "float8_e4m3fn"])
def test_blocks_without_a_zero_point(dtype):
    codes = np.random.default_rng(0).integers(-8, 8, (40, 300)).astype(dtype)
    with pk.Program() as prog:
        scales = prog.input("scales", [3, 300], "float32")
        prog.output("y", pk.dequantize_linear(prog.buffer("codes", codes), scales, axis=0, block_size=16))
    options = {"opset": 21} if dtype == "int8" else {}
    written = assert_exports(prog, {"scales": np.linspace(0.1, 2, 900, dtype=np.float32).reshape(3, 300)}, **options)
    assert [node.op_type for node in written.graph.node] == ["DequantizeLinear"]
