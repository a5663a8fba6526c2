"""onnxruntime's own ops, against its kernels and its schemas."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi import _pybind_state

import pirkit as pk
from pirkit.formats.onnx_export import write_onnx
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnxruntime_ops import DOMAIN, MS, RMS_NORM, SIGNATURES, definition_of, domain_and_type
from tests.onnx_in.models import read_onnx, session_of
from tests.onnx_in.onnxruntime_cases import CASES, Case, Fed, codes, real, scales, tokens

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op_type)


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


@each_case
def test_means_what_the_kernel_computes_and_lowers_to_standard_ops(case, tmp_path):
    expected = session_of(case.model()).run(None, case.feed)
    prog = read_onnx(case.model())
    pk.verify(prog)
    assert_close(pk.interpret(prog, case.feed).values(), expected)
    standard = lowered(case.model(), tmp_path)
    onnx.checker.check_model(standard, full_check=True)
    assert [each.domain for each in standard.opset_import] == [""]
    assert_close(session_of(standard).run(None, case.feed), expected)


@each_case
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
    (theirs,) = (each for each in schemas if (each.domain, each.name) == domain_and_type(name))
    ours = definition_of(name)

    def formals(listed):
        return [(each.name, each.option.name, set(each.types)) for each in listed]

    def attributes(schema, default):
        return {key: (each.type.name, each.required, default(each)) for key, each in schema.attributes.items()}

    def parsed(attribute):
        proto = onnx.AttributeProto.FromString(attribute._default_value)
        return onnx.helper.get_attribute_value(proto) if proto.type else None

    assert formals(ours.inputs) == formals(theirs.inputs) and formals(ours.outputs) == formals(theirs.outputs)
    unset = {key: (kind, required, 0) for key, (kind, required, value) in attributes(theirs, parsed).items()}
    for key, found in attributes(ours, parsed).items():
        assert found == attributes(theirs, parsed)[key] or (
            f"{key}!" in SIGNATURES[name].attributes and found == unset[key]
        )
    assert ours.attributes.keys() == theirs.attributes.keys()
