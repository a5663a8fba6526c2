"""ONNX's own node cases: all on the interpreter, and a fixed sample compiled."""

import functools
import zlib
from collections import Counter

import numpy as np
import onnx
import pytest

from pirkit import onnx_backend
from tests.onnx_in.suite import ROUNDED_DIFFERENTLY, all_cases, run_case
from tests.onnx_in.support_table import support_table

SHARDS = 8


@functools.cache
def outcomes():
    return {case.name: run_case(case) for case in all_cases()}


def test_every_case_matches_or_is_refused():
    failed = {name: outcome.detail for name, outcome in outcomes().items() if outcome.verdict == "failed"}
    assert {name: detail for name, detail in failed.items() if name not in ROUNDED_DIFFERENTLY} == {}
    cases = [case for case in all_cases() if case.in_scope]
    counts = Counter(outcomes()[case.name].verdict for case in cases)
    assert len(cases) == 1937
    assert counts["passed"] >= 1900
    assert counts["random"] == 10
    for case in cases:
        verdict, detail = outcomes()[case.name]
        assert verdict != "refused" or any(op_type in detail for op_type in case.op_types), detail
    page = support_table(cases, [outcomes()[case.name] for case in cases], compiled=False)
    assert "| ImageDecoder | unsupported | 0 of 9 |" in page
    assert "| TopK | 7 to 29 | 7 of 7 |" in page


@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_sample_compiled(shard):
    sample = [case for case in all_cases() if case.in_scope and zlib.crc32(case.name.encode()) % 160 == shard]
    assert sample
    for case in sample:
        verdict, detail = run_case(case, compiled=True)
        assert verdict != "failed" or case.name in ROUNDED_DIFFERENTLY, f"{case.name}: {detail}"
        assert verdict != "refused" or run_case(case).verdict == "refused", f"{case.name}: {detail}"


@pytest.mark.parametrize("name", ["test_dft_inverse", "test_dft_inverse_opset19"])
def test_the_inverse_dft_matches_float64_at_the_suites_tolerance(name):
    (case,) = (case for case in all_cases() if case.name == name)
    ((inputs, _),) = case.data_sets
    x = inputs[0].astype(np.float64)
    exact = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    (y,) = onnx_backend.run_model(onnx.load_from_string(case.model), inputs)
    np.testing.assert_allclose(y, np.stack([exact.real, exact.imag], -1), case.rtol, case.atol)
