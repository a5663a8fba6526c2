"""ONNX's own node cases: all on the interpreter, and a fixed sample compiled."""

import functools
import zlib
from collections import Counter

import pytest

from tests.onnx_in import suite
from tests.onnx_in.suite import all_cases, run_case
from tests.onnx_in.support_table import support_table

SHARDS = 8


@functools.cache
def outcomes():
    return {case.name: run_case(case) for case in all_cases()}


def test_every_case_matches_or_is_refused():
    failed = {name: outcome.detail for name, outcome in outcomes().items() if outcome.verdict == "failed"}
    assert failed == {}
    cases = [case for case in all_cases() if case.in_scope]
    counts = Counter(outcomes()[case.name].verdict for case in cases)
    assert len(cases) == 2101
    assert counts["passed"] >= 2064
    assert counts["random"] == 10
    assert counts["rounded"] <= 3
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
        assert verdict != "failed", f"{case.name}: {detail}"
        assert verdict != "refused" or run_case(case).verdict == "refused", f"{case.name}: {detail}"


@pytest.mark.parametrize("name", ["test_dft_inverse", "test_attention_4d_causal_fp16_expanded"])
def test_a_wrong_value_does_not_count_as_rounding(name, monkeypatch):
    (case,) = (case for case in all_cases() if case.name == name)
    assert run_case(case).verdict in ("passed", "rounded")
    right = suite._interpreted
    monkeypatch.setattr(suite, "_interpreted", lambda *arguments: [y * 1.002 for y in right(*arguments)])
    assert run_case(case).verdict == "failed"
