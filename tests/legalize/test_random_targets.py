"""Random programs for random targets: an error that changes nothing, or a legal program that means the same."""

import random
from collections import Counter

import numpy as np
import pytest

import pirkit as pk
from passes.legalize.diagnostics import TargetError
from pir import dtypes
from pir.errors import DTypeError
from pir.interpreter import run_observed
from tests.fuzz.checks import Case
from tests.fuzz.moves import NAMES
from tests.fuzz.recipes import random_recipe

USUAL = {"add", "mul", "reshape", "broadcast", "cast", "lt", "select", "exp", "log", "div", "dim_value", "while"}
COMPOSITES = ["relu", "clip", "mean", "topk", "tile", "split", "einsum", "addmm", "softmax", "ceil", "trunc_divide"]
STAND_INS = {"int64": "int32", "float64": "float32", "float16": "float32", "bfloat16": "float32", "bool": "int32"}


def random_target(rng):
    """The arguments of a Target, and those of `legalize`."""
    share, ops = rng.choice([0.6, 0.8, 0.9, 1]), {}
    for name in [*sorted(pk.PRIMITIVES), *COMPOSITES]:
        if rng.random() < (0.97 if name in USUAL else share):
            ranks = rng.choice([{4}, {2, 3}, {0, 1, 2}, {3, 4}]) if rng.random() < 0.1 and name not in USUAL else None
            ops[name] = ranks is None or (lambda op, ranks=ranks: all(x.ndim in ranks for x in op.results[:1]))
    lacking = {name for name in STAND_INS if rng.random() < (0.15 if name == "bool" else 0.3)}
    limits = {
        "dtypes": sorted({dtype.name for dtype in dtypes.ALL} - lacking) if lacking else None,
        "max_rank": rng.choice([None, None, 4, 4, 3]),
    }
    return ops, limits, {"fallback": rng.random() < 0.3, "freeze": rng.random() < 0.3}


def assert_fits(block, ops, dtypes, max_rank):
    for op in block.walk():
        if op.name not in ("constant", "require"):
            assert op.name in ops and (ops[op.name] is True or ops[op.name](op)), op
            for x in op.operands if op.name == "read_dim" else (*op.operands, *op.results):  # that gives only a size
                assert max_rank is None or x.ndim <= max_rank, op
                assert dtypes is None or x.dtype.name in dtypes, op


def means_the_same_in(case, kept):
    """Whether the stand-ins hold every number of the runs: the target's dtypes are allowed to round and to wrap."""
    found = []

    def observe(op, arrays):
        for x in arrays:
            if x.dtype.name not in kept and x.dtype != bool:
                is_whole = x.dtype in dtypes.INTEGERS or bool((x == np.rint(x.astype(float))).all())
                found.append(is_whole and np.abs(x.astype(float)).max(initial=0) < (256 if x.itemsize < 8 else 2**24))

    prog = case.lowered.clone()
    case.runs(prog, lambda feed: run_observed(prog, feed, observe))
    return all(found)


def outcome(seed):
    rng = random.Random(f"target {seed}")
    ops, limits, options = random_target(rng)
    recipe = random_recipe(seed, NAMES)
    case = Case(recipe._replace(exact=True, extremes=recipe.extremes and not limits["dtypes"]))
    prog = case.program.clone()
    text = str(prog)
    try:
        report = pk.legalize(prog, pk.Target(ops, **limits), **options)
    except (TargetError, DTypeError) as error:
        assert isinstance(error, TargetError) or "cannot narrow" in str(error)
        assert str(prog) == text
        return "refused"
    pk.verify(prog)
    partitions = {partition.name for partition in report.partitions}
    for block in [op.body.block for op in prog.entry if op.name in partitions] if options["fallback"] else [prog.entry]:
        assert_fits(block, ops, **limits)
    if limits["dtypes"] and not means_the_same_in(case, limits["dtypes"]):
        return "legal"

    def run(feed):
        return pk.interpret(prog, {name: x.astype(prog.inputs[name].dtype) for name, x in feed.items()})

    for actual, wanted in zip(case.runs(prog, run), case.expected, strict=True):
        for name, x in actual.items():
            assert x.dtype.name in (wanted[name].dtype.name, STAND_INS.get(wanted[name].dtype.name)), name
        floats = [name for name, x in wanted.items() if x.dtype in dtypes.FLOATS]
        case.assert_agrees({name: x.astype(wanted[name].dtype) for name, x in actual.items()}, wanted, floats)
    return "same"


def test_random_programs_are_legalised_or_left_alone():
    without_bool, with_idle_casts, without_64_bits = [54, 84, 96], [122, 228], [535, 582]
    outcomes = Counter(map(outcome, [*range(30), *without_bool, *with_idle_casts, *without_64_bits]))
    assert outcomes["same"] >= 15 and outcomes["refused"] >= 3, outcomes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 600))
def test_many_more(seed):
    outcome(seed)


@pytest.mark.parametrize("lacking", ["scan", "erf"])
def test_a_loop_on_the_host_is_not_rewritten_for_the_targets_dtypes(lacking):
    with pk.Program() as prog:
        xs = prog.input("xs", ["n", 3], "float64")
        prog.output("y", pk.scan(lambda total, x: (total + pk.erf(x), pk.round(x)), pk.zeros([3], "float64"), xs)[1])
    target = pk.Target(pk.PRIMITIVES - {"round", lacking}, dtypes=["float32", "int32", "bool"])
    report = pk.legalize(prog, target, fallback=True)
    xs = np.array([[0.25, 1.5, -2.75]])
    np.testing.assert_array_equal(pk.interpret(prog, {"xs": xs})["y"], np.rint(xs))
    assert [(each.op, lacking in each.reason) for each in report.left_out] == [("scan", True)]
