"""ONNX's own node cases, imported and written again, give in onnxruntime what they give on the interpreter."""

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.errors import UnsupportedError
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs
from tests.onnx_in.suite import all_cases
from tests.onnx_out.exporting import assert_same, exported, op_types, run, with_key

REFUSED = set()
"""The cases that cannot be imported."""

_SAMPLE_STRIDE = 16


def round_trip(case, form):
    model = onnx.ModelProto.FromString(case.model)
    feed = dict(zip((value.name for value in fed_inputs(model)), case.data_sets[0][0], strict=True))
    prog = import_onnx(model, example=feed).program
    expected = pk.interpret(prog.clone(), {name: feed[name] for name in prog.inputs})
    if form == "own ops":
        prog = import_onnx(model, example=feed, keep_nodes=True).program
    own_ops = {"target": sorted(op_types(model))}
    written = exported(prog, **{"whole": {}, "lowered": {"keep": ()}, "own ops": own_ops}[form])
    is_half = any(x.dtype == np.float16 for x in expected.values())
    given = run(written, with_key({name: feed[name] for name in prog.inputs}, written, prog))
    assert_same(given, expected, 5e-2 if is_half else 2e-4)


@pytest.mark.parametrize("stride", [_SAMPLE_STRIDE, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "all"])
@pytest.mark.parametrize("form", ["whole", "lowered"])
def test_round_trips(form, stride):
    cases = sorted(case for case in all_cases() if case.in_scope and "expanded" not in case.name)
    cases = cases[stride // 2 * (form == "whole") :: stride]
    refused = set()
    for case in cases:
        try:
            round_trip(case, form)
        except UnsupportedError:
            refused.add(case.name)
        except Exception as error:
            error.add_note(case.name)
            raise
    assert len(cases) * stride > 1300
    assert refused == REFUSED & {case.name for case in cases}
