import runpy

import numpy as np
import pytest

from tests.capture.function_generator import FunctionGenerator
from tests.capture.oracle import check, check_one_graph


def generated(seed, awkward, folder):
    source = FunctionGenerator(seed, awkward).source()
    print(source)  # shown if the test fails
    path = folder / "generated.py"
    path.write_text(source)
    rng = np.random.default_rng(seed)
    calls = [(rng.integers(-4, 5, 4), rng.integers(-4, 5, 4), np.int64(n), []) for n in (0, 1, 2, 3, 3)]
    return runpy.run_path(path)["generated"], calls


def seeds(quick, total):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(total)]


@pytest.mark.parametrize("seed", seeds(60, 300))
def test_nested_control_flow_and_writes_are_one_graph_that_equals_numpy(seed, tmp_path, compiled):
    check_one_graph(*generated(seed, False, tmp_path))
    assert len(compiled) == 1


@pytest.mark.parametrize("seed", seeds(60, 300))
def test_views_and_side_effects_equal_numpy(seed, tmp_path):
    function, calls = generated(seed, True, tmp_path)
    shared = np.arange(4)
    check(function, [*calls, (shared, shared, np.int64(2), [])])


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_generated_functions_in_kernels(seed, tmp_path, kernels):
    check_one_graph(*generated(seed, False, tmp_path))
