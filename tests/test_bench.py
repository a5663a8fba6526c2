"""The benchmarks' bookkeeping. Nothing here is timed."""

import numpy as np
import pytest

from bench.harness import report
from bench.harness.case import OURS, all_cases
from bench.harness.results import Result
from bench.harness.rounds import compare_outputs


def result_with(**samples):
    return Result("case", "group", "seconds", 2.5, samples)


def test_every_case_has_its_own_name_and_something_to_compare():
    cases = [case for _, case in all_cases()]
    assert len({case.name for case in cases}) == len(cases) > 50
    assert all(OURS in case.setups and len(case.setups) > 1 for case in cases)


def test_the_ratio_is_to_the_best_peer_round_by_round(tmp_path):
    result = result_with(pirkit=[1, 2, 4], slow=[0.1, 9, 9], quick=[4])
    assert (result.peers, result.ratios, result.ratio) == (["quick", "slow"], [4, 2, 1], 2)
    assert "2.00× (1.00–4.00)" in report.line(result) and "missed" in report.line(result)
    report.write_json([result], {"Machine": "any"}, tmp_path / "results.json")
    assert report.read_results(tmp_path / "results.json") == [result]


@pytest.mark.parametrize("wrong", [[[1, 100.1]], [[1, np.nan]], [[1, 100, 0]], [[1, 100], [0]]])
def test_outputs_that_differ_fail_the_case(wrong):
    result, right = result_with(), [np.array([1, 100.0])]
    outputs = {OURS: list(map(np.array, wrong)), "first": right, "second": [right[0] + 0.001]}
    compare_outputs(outputs, 1e-4, result)
    assert list(result.failures) == [OURS]
