"""ONNX's own node cases, imported and written again, give in onnxruntime what they give on the interpreter."""

import functools

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.errors import UnsupportedError
from pirkit.formats.onnx_import import import_onnx
from pirkit.formats.onnx_import.inputs import fed_inputs
from tests.onnx_in.suite import all_cases
from tests.onnx_out.exporting import assert_same, exported, op_types, run, with_key

_IMAGES = "bmp_rgb jpeg2k_rgb jpeg_bgr jpeg_grayscale jpeg_rgb png_rgb pnm_rgb tiff_rgb webp_rgb"
REFUSED = {f"test_image_decoder_decode_{kind}" for kind in _IMAGES.split()}
"""The cases that cannot be imported."""
NEEDING_OTHER_OPS = {"test_loop11", "test_optional_get_element_tensor"}
"""A Loop with scan outputs is rebuilt, and an optional is imported as the tensor that it holds."""

_SAMPLE_STRIDE = 16


def round_trip(case, form):
    model = onnx.ModelProto.FromString(case.model)
    feed = dict(zip((value.name for value in fed_inputs(model)), case.data_sets[0][0], strict=True))
    prog = import_onnx(model, example=feed).program
    expected = pk.interpret(prog.clone(), {name: feed[name] for name in prog.inputs})
    written = exported(prog, keep=None if form == "whole" else ())
    is_half = any(x.dtype == np.float16 for x in expected.values())
    given = run(written, with_key({name: feed[name] for name in prog.inputs}, written, prog))
    assert_same(given, expected, 5e-2 if is_half else 2e-4)


@pytest.mark.parametrize("stride", [_SAMPLE_STRIDE, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "all"])
@pytest.mark.parametrize("form", ["whole", "lowered"])
def test_round_trips(form, stride):
    assert_all_but(REFUSED, functools.partial(round_trip, form=form), stride // 2 * (form == "whole"), stride)


def stays(case):
    model = onnx.ModelProto.FromString(case.model)
    feed = dict(zip((value.name for value in fed_inputs(model)), case.data_sets[0][0], strict=True))
    written = exported(import_onnx(model, example=feed, keep_nodes=True).program, target=sorted(op_types(model)))
    assert len(written.graph.node) <= len(model.graph.node)


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "all"])
def test_each_case_lowers_to_its_own_ops_and_does_not_grow(stride):
    assert_all_but(REFUSED | NEEDING_OTHER_OPS, stays, 0, stride)


def assert_all_but(expected, check, first, stride):
    cases = sorted(case for case in all_cases() if case.in_scope and "expanded" not in case.name)[first::stride]
    refused = set()
    for case in cases:
        try:
            check(case)
        except UnsupportedError:
            refused.add(case.name)
        except Exception as error:
            error.add_note(case.name)
            raise
    assert len(cases) * stride > 1300
    assert refused == expected & {case.name for case in cases}
