"""The oracle of capture: the same source, run by Python on NumPy arrays."""

import copy

import numpy as np

import pirkit as pk
from pir import trees


def floats(*values):
    return np.array(values, "float32")


SIGNS = [(floats(1, 2, 3),), (floats(-1, -2, -3),), (floats(40, -1, 0.5),)]


def among(group):
    """A decorator that adds its function to a list of cases."""
    return lambda function: group.append(function) or function


def assert_same(actual, expected):
    assert trees.structure(actual) == trees.structure(expected)
    for got, wanted in zip(trees.leaves(actual), trees.leaves(expected), strict=True):
        if isinstance(wanted, str):
            assert got == wanted
            continue
        if isinstance(wanted, np.ndarray | np.generic):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


def check(function, calls=SIGNS, **options):
    """Compare results and arguments after each call, and give the captured function."""
    static = pk.to_static(function, **options)
    for args in calls:
        mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(static(*mine), function(*theirs))
        assert_same(mine, theirs)
    return static


def check_one_graph(function, calls=SIGNS, **options):
    static = check(function, calls, full_graph=True, **options)
    assert str(static.explain()) == "one graph"
    return static


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset
