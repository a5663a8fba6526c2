"""onnxruntime's own ops, against its kernels and its schemas."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e4m3fn
from onnxruntime import OrtValue
from onnxruntime.capi import _pybind_state

import pirkit as pk
from pirkit.check.sliding_caches import with_unused_rows_zeroed
from pirkit.cli import main
from pirkit.formats.onnx_export import write_onnx
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_limits import op_types
from pirkit.formats.onnxruntime_ops import DOMAIN, MS, RMS_NORM, SIGNATURES, definition_of, domain_and_type
from tests.onnx_in.models import model, read_onnx, session_of
from tests.onnx_in.onnxruntime_cases import CASES, Case, Fed, codes, real, scales, tokens
from tests.onnx_in.support_table import onnxruntime_section

SMALL_TARGET = Path(__file__).parents[2] / "examples" / "small_target.txt"

LAST_CASES = list({case.op_type: case for case in CASES}.values())


def assert_close(given, expected):
    """Codes may differ by a step, where the real number lies close to a tie. That is rare."""
    for got, want in zip(given, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)
        else:
            steps = np.abs(got.astype(int) - want)
            assert steps.max() <= 1 and steps.mean() <= 0.02


def lowered(model, folder, **options):
    write_onnx(import_onnx(model, keep_nodes=True, keep_unknown=True).program, folder / "out.onnx", **options)
    return onnx.load(folder / "out.onnx")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op_type)
def test_means_what_the_kernel_computes(case):
    prog = read_onnx(case.model())
    pk.verify(prog)
    assert_close(pk.interpret(prog, case.feed).values(), in_onnxruntime(case))


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=() if any(x is last for last in LAST_CASES) else pytest.mark.slow) for x in CASES],
    ids=lambda case: case.op_type,
)
def test_lowers_to_standard_ops(case, tmp_path):
    standard = lowered(case.model(), tmp_path)
    onnx.checker.check_model(standard, full_check=True)
    assert [each.domain for each in standard.opset_import] == [""]
    assert_close(session_of(standard).run(None, case.feed), in_onnxruntime(case))


@pytest.mark.parametrize("case", LAST_CASES, ids=lambda case: case.op_type)
def test_stays_whole_if_the_target_lists_it(case, tmp_path):
    source = case.model()
    (given,) = source.graph.node
    target = [f"{given.domain}.{given.op_type}".lstrip(".")]
    (kept,) = lowered(source, tmp_path, target=target).graph.node
    assert (kept.name, kept.domain, kept.op_type) == (given.name, given.domain, given.op_type)
    assert (kept.attribute, kept.output) == (given.attribute, given.output)
    assert list(filter(None, kept.input)) == list(filter(None, given.input))


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_onnxruntimes(name):
    schemas = _pybind_state.get_all_operator_schema()
    (theirs,) = (
        each for each in schemas if (each.domain, each.name, each.since_version) == (*domain_and_type(name), 1)
    )
    ours = definition_of(name)

    def formals(listed):
        return [(each.name, each.option.name, set(each.types)) for each in listed]

    def described(attribute):
        default = onnx.AttributeProto.FromString(attribute._default_value)
        return attribute.type.name, attribute.required, default.i, default.f, default.s

    assert formals(ours.inputs) == formals(theirs.inputs) and formals(ours.outputs) == formals(theirs.outputs)
    assert ours.attributes.keys() == theirs.attributes.keys()
    assert all(described(each) == described(theirs.attributes[key]) for key, each in ours.attributes.items())


def test_the_support_page_lists_them():
    assert (SMALL_TARGET.parents[1] / "docs" / "onnx-support.md").read_text().endswith(onnxruntime_section())


def one_node(op_type, *inputs, outputs="y", **attributes):
    return Case(op_type, inputs, outputs, attributes)


def interpreted(case):
    return list(pk.interpret(read_onnx(case.model()), case.feed).values())


def in_onnxruntime(case, opset=17):
    return session_of(with_unused_rows_zeroed(case.model(opset))).run(None, case.feed)


@pytest.mark.parametrize("opset", [11, 16])
def test_layer_normalization_before_the_standard_had_it(opset, tmp_path):
    case = one_node("LayerNormalization", tokens(8), real(8), real(8), outputs="yyy", epsilon=0.1)
    expected = in_onnxruntime(case, opset)
    assert_close(pk.interpret(read_onnx(case.model(opset)), case.feed).values(), expected)
    for options in ({"target": ["LayerNormalization"]}, {"opset": opset}):
        result = lowered(case.model(opset), tmp_path, **options)
        onnx.checker.check_model(result, full_check=True)
        assert_close(session_of(result).run(None, case.feed), expected)


def test_those_without_a_cpu_kernel():
    x, skip, gamma, beta, bias = real(2, 3, 3, 4), real(2, 4), real(4), real(4), real(4)

    def normalised(x):
        groups = x.reshape(2, 9, 2, 2)
        centred = groups - groups.mean((1, 3), keepdims=True)
        return (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape) * gamma + beta

    fed, total, first = Fed(x, "bhw-"), x + skip[:, None, None] + bias, Fed(np.moveaxis(x, 3, 1), "b-hw")
    gate = in_onnxruntime(one_node("Gelu", Fed((x + bias)[..., 2:], "----")))[0]
    filters = real(5, 2, 2, 4)
    convolved = in_onnxruntime(one_node("FusedConv", first, np.moveaxis(filters, 3, 1), activation="Relu"))[0]
    for case, *expected in (
        (one_node("BiasAdd", fed, bias, fed), x + bias + x),
        (one_node("BiasSplitGelu", fed, bias), (x + bias)[..., :2] * gate),
        (one_node("GroupNorm", fed, gamma, beta, groups=2, activation=1), normalised(x) / (1 + np.exp(-normalised(x)))),
        (
            one_node("GroupNorm", first, gamma, beta, groups=2, activation=0, channels_last=0),
            np.moveaxis(normalised(x), 3, 1),
        ),
        (
            one_node("SkipGroupNorm", fed, gamma, beta, skip, bias, outputs="yy", groups=2, activation=0),
            normalised(total),
            total,
        ),
    ):
        assert_close(interpreted(case), expected)
    assert_close([np.maximum(interpreted(one_node("NhwcConv", fed, filters))[0], 0)], [np.moveaxis(convolved, 1, 3)])


def test_forms_that_the_cpu_kernels_lack_equal_those_that_they_have():
    qkv, weights = real(2, 3, 2, 3, 8), (real(8), real(8))
    apart = [Fed(qkv[:, :, :, which].reshape(2, 3, 16), "bs-") for which in range(3)]
    expected = in_onnxruntime(one_node("MultiHeadAttention", *apart, num_heads=2))
    for inputs in ([Fed(qkv, "bs---")], [apart[0], Fed(qkv[:, :, :, 1:], "bs---")]):
        assert_close(interpreted(one_node("MultiHeadAttention", *inputs, num_heads=2)), expected)

    def grouped(*inputs, more=(), **attributes):
        sizes = np.int32([2, 1]), np.int32(3)
        inputs = *inputs, None, None, *sizes, *more
        return one_node("GroupQueryAttention", *inputs, outputs="yyy", num_heads=2, kv_num_heads=2, **attributes)

    def normalised(which, epsilon):
        x = qkv[:, :, :, which]
        return Fed((x / np.sqrt((x * x).mean(3, keepdims=True) + epsilon) * weights[which]).reshape(2, 3, 16), "bs-")

    with_norms = grouped(*apart, more=(*[None] * 7, *weights), qk_norm_epsilon=0.1, k_norm_epsilon=0.5)
    assert_close(interpreted(with_norms), in_onnxruntime(grouped(normalised(0, 0.1), normalised(1, 0.5), apart[2])))


def with_shared_caches(case, row):
    """onnxruntime runs SparseAttention only where each cache's input and output are one buffer.

    In a batch it reads the scores of a shorter sequence from the wrong place, so it gets one at a time.
    """
    session = session_of(case.model())
    feed = {name: (x[row : row + 1] if x.ndim else x).copy() for name, x in case.feed.items()}
    feed["x7"] = feed["x8"].reshape(())
    binding, values = session.io_binding(), {name: OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    ("new", "lengths", "packed", "attributes"),
    [
        (55, [55, 55], False, {"scale": 0.1}),
        (40, [40, 40], True, {"do_rotary": 1, "rotary_interleaved": 1}),
        (1, [64, 35], False, {"do_rotary": 1}),
        (3, [50, 50], True, {}),
    ],
)
def test_sparse_attention(new, lengths, packed, attributes, tmp_path):
    qkv = (tokens(128, new), None, None) if packed else (tokens(size, new) for size in (64, 32, 32))
    caches = (Fed(real(2, 2, 64, 16), "b---") for _ in "kv")
    rows = np.int32([[0, 1, 3, 5, 7], [0, 1, 2, 5, 8]])
    columns = np.int32([[0, 0, 1, 1, 2, 1, 3, -1], [0, 1, 0, 1, 2, 0, 2, 3]])
    sizes = Fed(np.array(max(lengths), np.int32), ""), Fed(np.int32(lengths), "b")
    angles = (real(64, 8), real(64, 8)) if attributes.get("do_rotary") else ()
    attributes = attributes | {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16}
    case = one_node("SparseAttention", *qkv, *caches, rows, columns, *sizes, *angles, outputs="yyy", **attributes)
    expected = list(map(np.concatenate, zip(*(with_shared_caches(case, row) for row in (0, 1)), strict=True)))
    assert_close(interpreted(case), expected)
    if new == 1:
        assert_close(session_of(lowered(case.model(), tmp_path)).run(None, case.feed), expected)
        assert lowered(case.model(), tmp_path, target=["SparseAttention"]).graph.node[0].name == "fused"


FOUR_BITS = one_node("MatMulNBits", tokens(64), codes(64, 2, 16), scales(64, 2), K=64, N=64, block_size=32)


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"target": SMALL_TARGET, "freeze": True}])
@pytest.mark.parametrize("op_type", ["MatMulNBits", "GatherBlockQuantized", "DynamicQuantizeMatMul", "QGemm"])
def test_quantised_weights_stay_as_they_are(op_type, options, tmp_path):
    case = next(each for each in CASES if each.op_type == op_type)
    weight = max((x for x in case.inputs if isinstance(x, np.ndarray)), key=np.size)
    result = lowered(case.model(), tmp_path, **options)
    assert weight.tobytes() in [onnx.numpy_helper.to_array(x).tobytes() for x in result.graph.initializer]
    assert_close(session_of(result).run(None, case.feed), in_onnxruntime(case))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": ["Gelu"]}, ("", "Gelu")),
        ({"target": ["Gelu", "com.microsoft::gelu"]}, (DOMAIN, "Gelu")),
        ({"keep": [MS + "Gelu"]}, (DOMAIN, "Gelu")),
    ],
)
def test_a_name_that_the_standard_has_too_means_the_standards_op(options, expected, tmp_path):
    (node,) = lowered(one_node("Gelu", tokens(4)).model(), tmp_path, **options).graph.node
    assert (node.domain, node.op_type) == expected


def test_a_target_limits_them_like_any_op(tmp_path):
    for bits, stays in ((4, True), (8, False)):
        ops = [*op_types(SMALL_TARGET), "MatMulNBits"]
        (tmp_path / "t.toml").write_text(f"ops = {ops}\n[limits.MatMulNBits.attributes]\nbits = [{bits}]")
        result = lowered(FOUR_BITS.model(), tmp_path, target=tmp_path / "t.toml")
        assert ("MatMulNBits" in [node.op_type for node in result.graph.node]) == stays


@pytest.mark.parametrize("attribute", [{"weight_prepacked": 1}, {"from_a_later_release": 0}])
def test_a_part_that_is_not_read_makes_an_unknown_op(attribute, tmp_path):
    source = FOUR_BITS._replace(attributes=FOUR_BITS.attributes | attribute).model()
    with pytest.raises(
        pk.PirError, match=f"MatMulNBits of the domain com.microsoft, with the attribute '{min(attribute)}'"
    ):
        read_onnx(source)
    source.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y0", onnx.TensorProto.FLOAT, [None] * 3))
    for options in ({"target": ["MatMulNBits"]}, {"target": ["Add"], "keep": [MS + "MatMulNBits"]}):
        assert lowered(source, tmp_path, **options).graph.node[0].attribute == source.graph.node[0].attribute


@pytest.mark.parametrize(
    ("change", "message"),
    [({"bits": 3}, "bits must be"), ({"K": 128}, "scale, one for each block"), ({"N": 60}, "reshape")],
)
def test_attributes_that_do_not_fit_the_weights(change, message):
    with pytest.raises(pk.PirError, match=message):
        read_onnx(FOUR_BITS._replace(attributes=FOUR_BITS.attributes | change).model())


@pytest.mark.parametrize("more", ["", ", sliding_window_cache = 1, local_window_size = 12"])
def test_a_check_finds_sizes_at_which_onnxruntime_runs_a_decoder(more, tmp_path, capsys):
    decoder = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        decoder (float[batch, new, 32] qkv, int64[batch, total] mask, float[batch, 1, past, 8] key,
                 float[batch, 1, past, 8] value) => (float[batch, new, 16] y, float[batch, 1, ?, 8] keys)
                <int64[1] one = {{1}}> {{
            count = ReduceSum<keepdims = 0>(mask, one)  last = Sub(count, one)  lengths = Cast<to = 6>(last)
            size = Shape<start = 1>(mask)  whole = Cast<to = 6>(size)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1{more}>(
                qkv, "", "", key, value, lengths, whole)
        }}""")
    onnx.save(decoder, tmp_path / "in.onnx")
    assert main(["lower", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--check"]) == 0
    assert re.search(r"onnxruntime \S+ ran the source", capsys.readouterr().out)


@pytest.mark.parametrize(("options", "opset"), [([], 18), (["--keep", "ImageScaler"], 9)])
def test_a_retired_op_stays_only_in_an_opset_that_has_it(options, opset, tmp_path, capsys):
    source = model(
        "(float[n, 1, 2, 2] x) => (float[n, 1, 2, 2] y) { y = ImageScaler<scale = 0.5, bias = [1.0]>(x) }", 7
    )
    onnx.save(source, tmp_path / "in.onnx")
    assert main(["lower", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--check", *options]) == 0
    assert re.search(r"onnxruntime \S+ ran the source; onnxruntime", capsys.readouterr().out)
    result = onnx.load(tmp_path / "out.onnx")
    assert (result.opset_import[0].version, result.graph.node[0].op_type == "ImageScaler") == (opset, bool(options))


def test_a_cache_of_float8_which_the_cpu_kernel_lacks():
    def attended(new, past, *steps, **attributes):
        inputs = query, Fed(new, "bs-"), Fed(new, "bs-"), past, past, np.int32([2, 2]), np.int32(3), *steps
        return one_node("GroupQueryAttention", *inputs, outputs="yyy", num_heads=2, kv_num_heads=1, **attributes)

    query, new, past = tokens(16, 1), real(2, 1, 8), real(2, 1, 2, 8).astype(float8_e4m3fn)
    options = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    y, *caches = interpreted(attended(new, past, *[None] * 5, *np.float32([[0.5], [0.5]]), **options))
    expected = in_onnxruntime(attended((2 * new).astype(float8_e4m3fn).astype("f") / 2, past.astype("f") / 2))
    assert_close([y, *(cache.astype("f") / 2 for cache in caches)], expected)


def test_a_sequence_that_is_longer_than_its_cache_is_an_error():
    case = [each for each in CASES if each.op_type == "GroupQueryAttention"][3]
    with pytest.raises(pk.PirError, match="cached tokens"):
        pk.interpret(read_onnx(case.model()), case.feed | {"x5": np.int32([5, 1]), "x6": np.int32(5)})
    with pytest.raises(pk.PirError, match="must have room"):
        pk.interpret(read_onnx(case.model()), case.feed | {"x6": np.int32(6)})


@pytest.mark.parametrize("op_type", [RMS_NORM, "SkipLayerNormalization", "GroupQueryAttention", "MatMulNBits"])
def test_in_float16(op_type, tmp_path):
    def halved(x):
        if isinstance(x, Fed):
            return x._replace(array=halved(x.array))
        return x.astype(np.float16) if x is not None and x.dtype == np.float32 else x

    case = next(each for each in CASES if each.op_type == op_type)
    case = case._replace(inputs=tuple(map(halved, case.inputs)))
    for given in (interpreted(case), session_of(lowered(case.model(), tmp_path)).run(None, case.feed)):
        for got, want in zip(given, in_onnxruntime(case), strict=True):
            np.testing.assert_allclose(got, want, rtol=4e-3, atol=4e-3, strict=True)


def test_a_target_without_loops_is_told_what_packed_sequences_need(tmp_path, capsys):
    onnx.save(next(case for case in LAST_CASES if case.op_type == "GatedDeltaNet").model(), tmp_path / "in.onnx")
    assert main(["lower", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--target", str(SMALL_TARGET)])
    assert "missing Loop, for scan in linear_attention" in capsys.readouterr().err


def test_a_check_tries_no_position_beyond_int64(tmp_path):
    """onnxruntime's GridSample overflows there."""
    case = one_node("GridSample", Fed(real(1, 1, 3, 3), "----"), Fed(real(1, 4, 4, 2), "----"), padding_mode="border")
    onnx.save(case.model(), tmp_path / "in.onnx")
    assert main(["lower", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx")]) == 0
    report = pk.compare(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert report.verdict == "agree" and max(np.abs(trial.feed["x1"]).max() for trial in report.trials) < 2**62
