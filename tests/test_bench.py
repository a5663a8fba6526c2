"""The benchmarks' bookkeeping. Nothing here is timed."""

import numpy as np
import onnx.parser
import pytest

from bench import simplify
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


def test_a_section_is_written_and_the_others_stay(tmp_path):
    page, old = tmp_path / "page.md", "# Title\n<!-- bench -->\nfigures\n<!-- /bench -->\n"
    page.write_text(old)
    for text in ("first", "second"):
        report.write_section(page, "bench-simplify", text)
    assert page.read_text() == old + "\n<!-- bench-simplify -->\nsecond\n<!-- /bench-simplify -->\n"


@pytest.mark.parametrize(
    ("script", "cell", "failure"),
    [
        ("onnx.save(model, sys.argv[2])", "2", ""),
        ("model.graph.node[1].op_type = 'Abs'; onnx.save(model, sys.argv[2])", "2 (fails)", "outputs differ"),
        ("sys.exit('no such op')", "(fails)", "status 1: no such op"),
    ],
)
def test_simplifiers_are_counted_and_checked(tmp_path, monkeypatch, script, cell, failure):
    text = '<ir_version: 8, opset_import: ["" : 17]> main (float[2] x) => (float[2] y) { a = Identity(x) y = Neg(a) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    script = f"import sys, onnx; model = onnx.load(sys.argv[1]); {script}"
    monkeypatch.setitem(simplify.COMMANDS, simplify.PEER, lambda *files: ["-c", script, *files])
    row = simplify.measure("tiny", tmp_path / "model.onnx", {"x": np.float32([1, 2])}, 1, simplify.COMMANDS)
    assert f"| tiny | 2 | 1 | {cell} |" in simplify.table([row])
    assert failure in row.outcomes[simplify.PEER].failure and ("×" in simplify.table([row])) == (not failure)
