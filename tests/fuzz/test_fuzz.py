"""A quick seeded run of the fuzzer, and proof that it can find and shrink a fault. `make fuzz` runs it at length."""

import math
from collections import Counter

import pytest

import pirkit as pk
from passes.rewrites import REWRITES
from pir import dtypes
from pir.rewrite import peephole
from tests.fuzz import checks, large, networks
from tests.fuzz.__main__ import error_of, fuzz
from tests.fuzz.generator import Generator
from tests.fuzz.moves import NAMES
from tests.fuzz.recipes import Step, random_recipe, shrunk


@pytest.mark.parametrize(("group", "count"), [("passes", 80), ("onnx", 25), ("raising", 12), ("compiled", 25)])
def test_every_path_agrees_with_the_interpreter(group, count):
    assert fuzz(group, first=0, count=count, shrinks=False) == 0


def test_the_programs_cover_what_they_should():
    ops, types = Counter(), set()
    for seed in range(120):
        prog = Generator(random_recipe(seed, NAMES)).program
        ops += prog.op_counts()
        types |= {value.type for op in prog.walk() for value in op.results}
    assert {each.dtype for each in types} == dtypes.ALL
    assert {each.ndim for each in types} >= {0, 1, 2, 3, 4}
    assert {dim for each in types for dim in each.shape} >= {0, 1, 19, "m", "n"}
    assert ops.keys() >= {"cond", "while", "scan", "set_value", "scatter", "nonzero", "broadcast", "matmul"}


def test_large_networks_agree_with_pytorch():
    assert fuzz("large", first=0, count=20, shrinks=False) == 0


def test_the_networks_cover_what_they_should():
    built = [networks.Network(networks.random_recipe(seed)) for seed in range(57)]
    convs = [op for each in built for op in each.program.walk() if op.name in ("conv2d", "conv2d_transpose")]
    kinds = {(op.name, op.attributes["data_format"], op.attributes["groups"] > 1) for op in convs}
    assert len(kinds) == 8
    assert any(op.operands[1].shape[1] == 1 < op.attributes["groups"] for op in convs)
    sizes = sorted(max(each.sizes_of(math.prod(each.tensors[0].shape))) for each in built)
    assert sizes[0] > 10_000 and sizes[-1] > networks.STREAMED_ELEMENTS
    assert sum(len({feed["x2"].shape for feed in each.feeds if "x2" in feed}) > 1 for each in built) > 10
    assert sum("gradient2" in each.program.outputs for each in built) > 10


def test_a_network_fails_if_one_element_is_slightly_off(monkeypatch):
    conv2d = pk.conv2d

    def faulty(*operands, **options):
        y = conv2d(*operands, **options)
        return pk.set_value(y, (-1,) * 4, y[-1, -1, -1, -1] + 1e-3)

    recipe = networks.random_recipe(0)._replace(steps=(Step("source", ()), Step("conv", ())))
    assert error_of(large.compiled_network, recipe, networks.Network) is None
    monkeypatch.setattr(pk, "conv2d", faulty)
    assert "is off by" in str(error_of(large.compiled_network, recipe, networks.Network))


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    """The rewrite is right except where y is NaN or a zero."""
    monkeypatch.setitem(REWRITES, "maximum", peephole("maximum")(lambda op, x, y: pk.where(x < y, y, x)))

    def fails(recipe):
        return isinstance(error_of(checks.simplify, recipe), AssertionError)

    recipes = (random_recipe(seed, NAMES) for seed in range(300))
    found = next(recipe for recipe in recipes if len(recipe.steps) > 4 and fails(recipe))
    small = shrunk(found, fails)
    assert fails(small)
    assert len(small.steps) <= 3
    assert sum(choice != 0 for step in small.steps for choice in step.choices) <= 8
