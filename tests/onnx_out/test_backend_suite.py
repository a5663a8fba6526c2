"""ONNX's own node cases, imported and written again, give in onnxruntime what they give on the interpreter."""

import numpy as np
import onnx
import pytest

import pirkit as pk
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs
from tests.onnx_in.suite import all_cases
from tests.onnx_out.exporting import assert_same, exported, run


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, ()], ids=["whole", "lowered"])
def test_round_trips(keep):
    done = 0
    for case in (case for case in all_cases() if case.in_scope and "expanded" not in case.name):
        model = onnx.ModelProto.FromString(case.model)
        feed = dict(zip((value.name for value in fed_inputs(model)), case.data_sets[0][0], strict=True))
        try:
            prog = import_onnx(model, example=feed).program
        except pk.PirError:
            continue
        feed = {name: feed[name] for name in prog.inputs}
        expected = pk.interpret(prog.clone(), feed)
        is_half = any(x.dtype == np.float16 for x in expected.values())
        assert_same(run(exported(prog, keep=keep), feed), expected, 5e-2 if is_half else 2e-4)
        done += 1
    assert done > 1300
