"""The gradient of a loop that reads and writes rows costs what those rows do."""

import random

import numpy as np
import pytest

import pirkit as pk
from pir import dims
from pirkit.backend.codegen.blocks import Workload
from pirkit.backend.native import Control
from pirkit.backend.runtime.assembly import Call, Label, Steer
from tests.backend.programs import built, normal


def counted(step, y, count):
    return pk.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, step(i, y)), [pk.zeros((), "int64"), y], count)[1]


def reading(x):
    return counted(lambda i, total: pk.tanh(total + x[i] * x[0] + x.reshape(-1)[i]), pk.zeros(4, x.dtype), len(x))


def writing(x):
    return counted(lambda i, y: pk.set_value(y, i, pk.tanh(x[i] + y[i - 1] * y[i - 2])), x * 2, len(x))


def branching(x):
    def step(i, y):
        return pk.cond(y[i, 0] > 0, lambda: pk.set_value(y, i + pk.arange(2) - 1, pk.tanh(x[i] * y[i - 1])), lambda: y)

    return counted(step, x * 2, len(x))


def nesting(x):
    def row(y, i):
        def cell(y, j):
            return pk.set_value(y, (i, j), pk.tanh(x[i, j] + y[i - 1, j] * y[i, j - 1])), None

        return pk.scan(cell, y, pk.arange(4))

    return pk.scan(row, x * 2, pk.arange(len(x)))[0]


def work_of_an_iteration(run):
    """What the kernels and the copies inside loops amount to."""
    work = 0
    for segment in run._runner.segments():
        instructions = segment._assembly.instructions
        jumps = [(n, each) for n, each in enumerate(instructions) if isinstance(each, Steer)]
        loops = [range(instructions.index(j.operands[0]), n) for n, j in jumps if isinstance(j.operands[0], Label)]
        for number in {number for loop in loops for number in loop}:
            if isinstance(each := instructions[number], Call):
                load = Workload.of(each.kernel)
                work += dims.product([load.outer, *load.blocked, load.work_per_row])
            elif isinstance(each, Steer) and each.control == Control.COPY:
                work += each.operands[2]
    return work


@pytest.mark.parametrize("function", [reading, writing, branching, nesting])
def test_time_and_memory_are_linear(function):
    def gradient(x):
        return pk.grad(function(x).sum(), [x])[0]

    x = normal(9, 4).astype("float64")
    direction = normal(10, 4)[1:] * 1e-6
    prog, _ = built(lambda x: function(x).sum(), x)
    slope = (pk.interpret(prog, {"x0": x + direction})["y0"] - pk.interpret(prog, {"x0": x - direction})["y0"]) / 2
    runs = {rows: pk.compile(built(gradient, np.zeros((rows, 4)))[0]) for rows in (9, 900)}
    np.testing.assert_allclose((runs[9]({"x0": x})["y0"] * direction).sum(), slope, rtol=1e-5)
    assert work_of_an_iteration(runs[900]) == work_of_an_iteration(runs[9]) > 0
    assert runs[900].peak_bytes({"x0": np.zeros((900, 4))}) < 12 * 900 * 4 * 8


def _steps(rng, depth, scan):
    """A random function of x, a table and a position, which gives the next table."""
    actions = rng.choices(["row", "cells", "window", "whole"] + ["branch", "loop"] * depth, k=rng.randint(1, 3))
    inner = [_steps(rng, depth - 1, scan) if depth else None for _ in actions]
    shifts = [rng.randrange(3) for _ in actions]

    def step(x, y, i):
        for action, other, shift in zip(actions, inner, shifts, strict=True):
            if action == "row":
                y = pk.set_value(y, i, pk.sin(y[i - shift] * x[i]))
            elif action == "cells":
                places = pk.stack([i, i - shift, i - 4])
                y = pk.set_value(y, (places, 1), y.reshape(-1)[places] * x[:3, 0])
            elif action == "window":
                y = pk.set_value(y, slice(1, 3), pk.cos(y[shift : shift + 2]) * x[i])
            elif action == "whole":
                y = pk.set_value(y, i, pk.sin((y * x).sum(0)))
            elif action == "branch":
                y = pk.cond(y[i, 0] > 0, lambda y=y, f=other: f(x, y, i), lambda y=y: pk.set_value(y, 0, y[i] ** 2))
            else:
                y = scan(lambda y, j, f=other: f(x, y, (i + j) % 4), y, 2)
        return y

    return step


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 200))])
def test_first_and_second_gradients_equal_those_of_the_unrolled_loop(seed):
    def rolled(step, y, count):
        return pk.scan(lambda y, i: (step(y, i), None), y, pk.arange(count))[0]

    def unrolled(step, y, count):
        for i in range(count):
            y = step(y, pk.full((), i, "int64"))
        return y

    def gradients(x, scan):
        step = _steps(random.Random(seed), 1 + (seed >= 8), scan)
        (first,) = pk.grad((scan(lambda y, i: step(x, y, i), pk.tanh(x), 3) ** 2).sum(), [x])
        return first, *pk.grad(pk.sin(first).sum(), [x])

    x = np.random.default_rng(seed).uniform(-1, 1, (4, 3))
    (prog, feed), (reference, _) = (built(lambda x, scan=scan: gradients(x, scan), x) for scan in (rolled, unrolled))
    pk.verify(prog)
    for actual, expected in zip(pk.interpret(prog, feed).values(), pk.interpret(reference, feed).values(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_the_gradient_of_a_concat_of_many_dynamic_sizes_has_short_formulas():
    arrays = [normal(number % 3, 2) for number in range(64)]

    def gradients(*xs):
        return pk.grad((pk.concatenate(xs) ** 2).sum(), xs)

    prog, feed = built(gradients, *arrays, shapes=[(f"n{number}", 2) for number in range(64)])
    for actual, x in zip(pk.interpret(prog, feed).values(), arrays, strict=True):
        np.testing.assert_allclose(actual, 2 * x, rtol=1e-6)
    starts = [op.attributes["starts"][0] for op in prog.walk() if op.name == "slice"]
    assert 64 < sum(len(dims.terms(start)) for start in starts) < 64 * 6
