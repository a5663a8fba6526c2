"""Every primitive exports, on its own samples: in each dtype, with dynamic sizes, in old opsets and by each form."""

import numpy as np
import onnx
import pytest

import pirkit as pk
from passes.legalize.diagnostics import TargetError
from passes.legalize.ways import ANNOTATIONS
from pir import dtypes
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from pirkit.formats.onnx_export.nodes import CONVERTERS
from prim_rules.rewrites.catalogue import BUILT_IN
from tests.onnx_out.exporting import EVERY_OP, assert_exports, assert_same, exported, op_types, program, run

SAMPLED = sorted(name for name, primitive in PRIMITIVE_TABLE.items() if primitive.samples)


def samples(name):
    return list(PRIMITIVE_TABLE[name].samples(np.random.default_rng(0)))


def sample_program(name, sample, dtype=None, dynamic=False):
    def retyped(x):
        if dtype is None or x.dtype != np.float64:
            return x
        return dtypes.convert(x if dtype in dtypes.FLOATS else np.floor(x * 3).astype(np.int64), dtype)

    arrays = [retyped(np.asarray(x)) for x in sample.operands]
    return program(lambda *xs: emit(name, *xs, **sample.attributes), *arrays, dynamic=dynamic)


def test_every_primitive_has_a_way_out():
    written_directly = {"constant", "read_dim", "require", "debug_print", *ANNOTATIONS}
    collectives = {name for name in PRIMITIVE_TABLE if name.startswith("mesh_")}  # only in a rank's private program
    assert PRIMITIVE_TABLE.keys() - CONVERTERS.keys() - BUILT_IN.keys() - written_directly - collectives == set()


@pytest.mark.parametrize("name", SAMPLED)
def test_samples(name):
    for sample in samples(name):
        # The only oracle with a float64 Erf, ONNX's reference, computes it in float32.
        in_float32 = name == "erf" and sample.operands[0].dtype == np.float64
        assert_exports(*sample_program(name, sample), tolerance=1e-7 if in_float32 else None)


@pytest.mark.parametrize("name", [name for name in SAMPLED if not PRIMITIVE_TABLE[name].scalar])
def test_samples_in_other_dtypes_and_with_dynamic_sizes(name):
    exported_in = set()
    for position, sample in enumerate(samples(name)):
        for dtype in sorted(dtypes.ALL, key=str)[position % 2 :: 2] + [dtypes.FLOAT32]:
            try:
                case = sample_program(name, sample, dtype, dynamic=dtype == dtypes.FLOAT32)
            except pk.PirError:
                continue  # the primitive does not take this dtype, or its attributes fix the sizes
            assert_exports(*case, tolerance=0.1 if dtype in dtypes.HALVES else None)
            exported_in.add(dtype)
    assert len(exported_in) > 1


REFUSED_IN = {
    7: "and or xor floordiv mod erf read_dim",
    9: "and or xor floordiv mod",
    11: "and or xor",
    13: "and or xor",
}
"""By opset, the primitives that it has no ops for."""


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21, 26])
def test_opsets(opset):
    refused = set()
    for name in sorted(set(SAMPLED) - {"cast"}):  # its samples have bfloat16, which came with opset 13
        chosen = [s for s in samples(name) if all(x.dtype.name in ("float64", "int64") for x in s.operands)]
        for sample in chosen[:2]:
            try:
                model = assert_exports(*sample_program(name, sample, dtypes.FLOAT32), opset=opset)
                assert model.opset_import[0].version == opset
            except TargetError:
                refused.add(name)
    assert refused == set(REFUSED_IN.get(opset, "").split())


EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-8, -1e-8, 40.0, -40.0, 1e20, np.inf, -np.inf, np.nan]


def edge_operands(name, dtype):
    if dtype in dtypes.FLOATS:
        values = np.array([x for x in EDGES if name not in ("sin", "cos", "floordiv") or abs(x) != 1e20], dtype)
    else:
        extremes = [dtypes.lowest(dtype), dtypes.highest(dtype)]
        values = np.array([*np.array([0, 1, 2, 3, 7, 8, 33, 64, -1, -2, -7]).astype(dtype), *extremes], dtype)
    return np.meshgrid(values, values) if "{1}" in PRIMITIVE_TABLE[name].scalar else [values]


ELEMENTWISE = [name for name in SAMPLED if PRIMITIVE_TABLE[name].scalar and name not in ("select", "cast", "bitcast")]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_edge_values(name):
    taken = {sample.operands[0].dtype for sample in samples(name)} - dtypes.HALVES - {dtypes.FLOAT64}
    assert taken
    for dtype in taken:
        assert_exports(*program(lambda *xs: emit(name, *xs), *edge_operands(name, dtype)))


def test_casts_saturate():
    x = np.array([*EDGES, 300, -300, 2.0**31, 2.0**63, 2.0**64], np.float32)
    assert_exports(*program(lambda x: [x.astype(dtype) for dtype in sorted(dtypes.BITS, key=str)], x))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_integer_sums_are_exact_and_wrap(dtype):
    x = np.array([np.iinfo(dtype).max - 12345, 3, np.iinfo(dtype).max // 2], dtype)
    assert_exports(*program(lambda x: (pk.sum(x[:2], dtype=dtype), pk.sum(x, dtype=dtype)), x, dynamic=True))


@pytest.mark.parametrize("op_type", ["ReduceMean", "CumSum"])
def test_a_long_half_precision_sum_is_widened(op_type):
    prog, feed = program(pk.sum, np.full(100_000, 0.25, np.float16))
    target = [op_type, "Mul", "Slice", "Reshape"]
    assert run(exported(prog, target=[*target, "Cast"]), feed)["y0"] == np.float16(25_000)
    with pytest.raises(TargetError):
        exported(prog, target=target)


def test_small_arguments_keep_their_precision():
    prog, feed = program(lambda x: (pk.expm1(x) / x, pk.log1p(x) / x), np.float32([1e-8, -3e-6, 2e-4, 0.01]))
    assert_exports(prog, feed, tolerance=1e-6)


def fallback_cases(name, count):
    if name not in ELEMENTWISE:
        return [sample_program(name, sample, dtypes.FLOAT32) for sample in samples(name)[:count]]
    taken = {sample.operands[0].dtype.name for sample in samples(name)} & {"float32", "int32", "bool"}
    operands = [edge_operands(name, np.dtype(dtype)) for dtype in sorted(taken)]
    return [program(lambda *xs: emit(name, *xs), *arrays) for arrays in operands]


@pytest.mark.parametrize("breadth", [5, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(set(SAMPLED) - {"random_bits"}))
def test_fallbacks(name, breadth):
    """Take from the target, one at a time, the ops that the export chose, until it is refused."""
    cases = fallback_cases(name, breadth // 2)
    assert cases
    for prog, feed in cases:
        overflows = name == "pow" and feed["x0"].dtype == np.int32  # which Pow leaves to the runtime
        removed, seen = [frozenset(["Pow"] * overflows)], set()
        for lacking in removed:
            try:
                model = exported(prog, target=EVERY_OP - lacking, opset=26)
            except TargetError as error:
                assert seen and all(gap["add"] for gap in error.missing)  # with every op, it is never refused
                continue
            if (used := frozenset(op_types(model))) not in seen:
                seen.add(used)
                assert_same(run(model, feed), pk.interpret(prog, feed))
                removed += [lacking | {op_type} for op_type in sorted(used)][: max(breadth - len(removed), 0)]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_negative_integer_powers_in_a_target_that_has_pow(dtype):
    prog, feed = program(pk.power, np.array([0, 0, 0, 2, -1, 3], dtype), np.array([-2, -1, 0, -1, -3, 2], dtype))
    model = exported(prog, target=["Pow", "Where", "Less", "Equal", "And", "Cast"])
    assert "Pow" in op_types(model)
    assert [y.tolist() for y in run(model, feed).values()] == [[0, 0, 1, 0, -1, 9]]


@pytest.mark.parametrize("options", [{}, {"narrow": True}, {"fallback": True}])
def test_a_constant_output_is_an_initializer_if_no_op_can_copy_it(options):
    def outputs(x):
        return x.reshape(3, 0), *[pk.constant(np.int32([1, 2]))] * 2, pk.constant(2.5, "float32")

    assert_exports(*program(outputs, np.zeros((0, 2), "float32")), target=["Exp"], **options)


def test_an_output_that_repeats_an_input_needs_an_op_that_copies_it():
    with pytest.raises(TargetError, match="Identity"):
        exported(program(lambda x: x, np.zeros(2, "float32"))[0], target=["Exp"])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32"])
def test_narrow_powers_wrap_in_a_target_that_has_pow(dtype):
    base, exponent = np.array([-3, -1, 100]).astype(dtype), np.array([3, 5, 20], dtype)
    prog, feed = program(pk.power, base, exponent)
    assert_same(run(exported(prog, target=EVERY_OP), feed), {"y0": base**exponent})


def test_an_empty_output_keeps_its_dynamic_size_or_is_refused():
    prog, feed = program(lambda x: x[:, :0], np.zeros((3, 2), "float32"), dynamic=True)
    assert_exports(prog, feed, target=["Shape", "Gather", "Slice", "Concat", "Reshape", "Expand"])
    with pytest.raises(TargetError):
        exported(prog, target=["Identity"])


def test_a_draw_has_no_unsigned_where():
    """onnxruntime 1.30 has no kernel for one, and would refuse every model with a dropout."""
    graph = onnx.shape_inference.infer_shapes(exported(program(lambda x: pk.dropout(x, 0.5), np.ones(3))[0])).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    chosen = {types[node.output[0]] for node in graph.node if node.op_type == "Where"}
    assert chosen and not chosen & {onnx.TensorProto.UINT32, onnx.TensorProto.UINT64}
