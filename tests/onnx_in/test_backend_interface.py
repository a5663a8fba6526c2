import functools

import numpy as np
import onnx
import pytest
from onnx import helper

import pirkit as pk
from pirkit import onnx_backend
from tests.onnx_in.models import floats, model, read_onnx, session_of
from tests.onnx_in.suite import all_cases


@pytest.fixture
def compilations(monkeypatch):
    programs = []
    monkeypatch.setattr(onnx_backend, "compile", lambda prog, threads: programs.append(prog) or pk.compile(prog))
    return programs


def test_it_specialises_on_the_inputs_that_decide_shapes_and_no_others(compilations):
    text = "(float[n, m] x, float scale, int64[1] axes) => (float[] y) { a = Mul(x, scale)  y = ReduceSum(a, axes) }"
    prepared, axes = onnx_backend.prepare(model(text)), np.array([0])
    for rows, scale, axes[0] in [(2, 1, 0), (3, 2, 1), (4, 3, 0)]:
        x = floats(rows, 3)
        outputs = prepared.run([x, np.float32(scale), axes])
        np.testing.assert_allclose(outputs["y"], (x * scale).sum(axes[0], keepdims=True), rtol=1e-5, strict=True)
    assert len(compilations) == 2


def test_a_dynamic_size_of_1_broadcasts_and_a_wrong_size_does_not():
    prepared = onnx_backend.prepare(model("(float[?] a, float[?] b) => (float[?] y) { y = Add(a, b) }"))
    for size in (3, 1):
        np.testing.assert_array_equal(prepared.run({"a": floats(3), "b": floats(size)})[0], floats(3) + floats(size))
    with pytest.raises(pk.PirError, match="do not broadcast"):
        prepared.run([floats(3), floats(2)])


def test_an_input_with_a_default_and_one_without_a_rank():
    prepared = onnx_backend.prepare(model("(float[] a, float[1] b) => (float[] y) { y = Add(a, b) }", b=floats(1)))
    np.testing.assert_array_equal(prepared.run(floats(3))[0], floats(3) + floats(1))
    np.testing.assert_array_equal(prepared.run({"a": floats(2, 2), "b": [1.0]})[0], floats(2, 2) + 1)
    with pytest.raises(pk.PirError, match=r"takes the inputs \['a'\]"):
        prepared.run({"c": floats(3)})


def test_run_node():
    (y,) = onnx_backend.run_node(
        helper.make_node("Softmax", ["x"], ["y"]), [np.zeros((1, 2, 2), "f")], opset_version=11
    )
    np.testing.assert_array_equal(y, np.full((1, 2, 2), 0.25))


def test_what_it_supports():
    unknown = model("(float[1] x) => (float[1] y) { y = custom.Odd(x) }")
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA")
    assert not onnx_backend.is_compatible(unknown)
    with pytest.raises(pk.PirError, match="Odd"):
        onnx_backend.prepare(unknown)


def assert_alike(got, want):
    if isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    elif want is None:
        assert got is None
    else:
        np.testing.assert_allclose(got, want, 1e-5, strict=True)


def test_sequences_and_optionals_at_a_models_edges(compilations):
    source = model("""(seq(float) parts, optional(float[2]) more, float[n, 2] x) => (seq(float) all, seq(float) rows) {
        given = OptionalHasElement(more)
        all = If(given) <
            then_branch = t () => (seq(float) p) { m = OptionalGetElement(more)  p = SequenceInsert(parts, m) },
            else_branch = e () => (seq(float) q) { q = Identity(parts) }>
        rows = SplitToSequence(x) }""")
    prepared = onnx_backend.prepare(source)
    for parts, more, rows in [
        ([floats(3), floats(1, 2)], floats(2), 3),
        ([floats(3)], None, 1),
        ([floats(3)], None, 2),
    ]:
        feed = {"parts": parts, "more": more, "x": floats(rows, 2)}
        assert_alike(list(prepared.run(feed)), session_of(source).run(None, feed))
    assert len(compilations) == 2
    with pytest.raises(pk.PirError, match="'parts' is a sequence and takes a list"):
        prepared.run([floats(3), None, floats(1, 2)])
    with pytest.raises(pk.PirError, match="where a tensor is needed"):
        read_onnx(source)


def test_the_standards_cases_of_sequences_and_optionals(monkeypatch):
    monkeypatch.setattr(onnx_backend, "compile", lambda prog, threads: functools.partial(pk.interpret, prog))
    count = 0
    for case in (case for case in all_cases() if not case.in_scope):
        source = onnx.ModelProto.FromString(case.model)
        kinds = {value.type.WhichOneof("value") for value in (*source.graph.input, *source.graph.output)}
        for inputs, outputs in case.data_sets if kinds & {"sequence_type", "optional_type"} else ():
            assert_alike(list(onnx_backend.run_model(source, inputs)), outputs)
            count += 1
    assert count >= 20
