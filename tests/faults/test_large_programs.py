"""Passes do work in proportion to a program's size. Work is counted in Python's steps, which no load disturbs."""

import sys
from collections import Counter

import pytest

from pir.collector import collector_paused
from tests.faults.large_programs import SHAPES, stages

_SIZES = 24, 48, 72


def steps_of_each_stage(shape, ops, folder):
    counts, steps = Counter(), 0

    def count(frame, event, argument):
        nonlocal steps
        steps += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        with collector_paused():  # it calls finalisers at any time
            for stage, _ in stages(shape, ops, folder):
                counts[stage], steps = steps, 0
    finally:
        sys.settrace(previous)
    return counts


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
def test_each_further_op_takes_as_many_steps_as_the_last(shape, tmp_path):
    for ops in _SIZES:
        list(stages(shape, ops, tmp_path))  # fills the caches of modules, traced rules and sizes
    small, middle, large = (steps_of_each_stage(shape, ops, tmp_path) for ops in _SIZES)
    growth = {stage: (middle[stage] - small[stage], large[stage] - middle[stage]) for stage in small}
    assert {stage: (first, second) for stage, (first, second) in growth.items() if second > 1.002 * first} == {}
