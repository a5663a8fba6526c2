"""The variants that the minimum cut proposes, judged by plain liveness and without a backend."""

import math

import numpy as np
from hypothesis import given, settings

import pirkit as pk
from passes.checkpoints import Costs, recomputing_variants
from tests.ir.programs import program_of
from tests.training.derivatives import gradient_of, normal
from tests.training.test_control_gradients import branches, mask_in_a_branch, recurrence
from tests.training.test_grad import RECIPES, from_recipe

VIEWS = ("constant", "reshape", "transpose", "broadcast", "barrier")


def elements(value):
    return math.prod(size if isinstance(size, int) else 1 for size in value.shape)


def work(op):
    return 0 if op.name in VIEWS else elements(op.result) * (50 if op.name == "matmul" else 1)


def variants(function, arrays):
    prog, feed = program_of(gradient_of(function), *arrays)
    pk.to_prim(prog)
    pk.simplify(prog)
    return prog, feed, list(recomputing_variants(prog, Costs(elements, work)))


def most_alive(prog):
    """The most elements that are stored at one time."""
    alive, most = set(prog.entry.results), 0
    for op in reversed(prog.entry.ops):
        alive -= set(op.results)
        for value in op.operands:
            while value.op and value.op.name in VIEWS and value.op.operands:
                value = value.op.operands[0]
            alive |= {value} if value.op and value.op.operands else set()
        most = max(most, sum(map(elements, alive)))
    return most


def assert_same_results(prog, feed, found):
    expected = pk.interpret(prog, feed)
    for variant in found:
        pk.verify(variant)
        np.testing.assert_equal(pk.interpret(variant, feed), expected)


@settings(max_examples=20)
@given(RECIPES)
def test_every_variant_gives_the_same_bits(recipe):
    assert_same_results(*variants(from_recipe(recipe * 2), normal((2, 3), (2, 3))))


def test_control_flow_reads_recomputed_values():
    def function(x, w):
        for part in (branches, recurrence, mask_in_a_branch, branches):
            x = pk.tanh(pk.exp(x) * part(pk.sin(pk.cos(x)), w))
        return x

    prog, feed, found = variants(function, normal(3, 3))
    assert found
    assert_same_results(prog, feed, found)


def test_cheap_ops_go_before_matrix_products():
    def function(x, w):
        for _ in range(4):
            x = pk.gelu(x @ w)
        return x

    prog, _, found = variants(function, normal((40, 4), (4, 4)))
    assert found[0].op_counts()["matmul"] == prog.op_counts()["matmul"]
    assert most_alive(found[0]) < 0.7 * most_alive(prog)


def test_a_chain_of_equal_layers_needs_about_the_root_of_its_length():
    def function(x):
        for _ in range(64):
            x = pk.tanh(x)
        return x

    prog, _, found = variants(function, normal(1))
    assert most_alive(prog) >= 64
    assert min(map(most_alive, found)) <= math.sqrt(2 * 64) + 3
