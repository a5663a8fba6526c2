"""Running a function, or its gradient, on arrays; and central differences to judge the gradient by."""

import numpy as np

import pirkit as pk
from tests.ir.programs import program_of


def run(function, *arrays, shapes=None, compiled=False):
    prog, feed = program_of(function, *arrays, shapes=shapes)
    return list((pk.compile(prog)(feed) if compiled else pk.interpret(prog, feed)).values())


def gradient_of(function):
    return lambda *xs: pk.grad(function(*xs), xs)


def central_differences(function, arrays, shapes=None, step=1e-6):
    prog, feed = program_of(function, *arrays, shapes=shapes)
    slopes = []
    for name, array in feed.items():
        slopes.append(np.zeros_like(array))
        for place in np.ndindex(array.shape):
            nudge = np.zeros_like(array)
            nudge[place] = step
            high, low = (pk.interpret(prog, {**feed, name: array + sign * nudge})["y0"].sum() for sign in (1, -1))
            slopes[-1][place] = (high - low) / (2 * step)
    return slopes


def assert_matches_differences(function, *arrays, shapes=None, order=1, compiled=False):
    expected = central_differences(function, arrays, shapes)
    found = run(gradient_of(function), *arrays, shapes=shapes, compiled=compiled)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=1e-7, strict=True)
    if order > 1:

        def of_gradient(*xs):
            return sum(pk.sin(gradient).sum() for gradient in pk.grad(function(*xs), xs))

        assert_matches_differences(of_gradient, *arrays, shapes=shapes, order=order - 1, compiled=compiled)


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape)) for shape in shapes]
