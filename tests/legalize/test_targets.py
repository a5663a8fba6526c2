"""pk.legalize gives a program that fits its target, by a validator of the tests' own, and computes the same."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pirkit as pk
from passes.legalize.diagnostics import TargetError

rng = np.random.default_rng(0)
VIEWS = ["reshape", "transpose", "broadcast"]
MOVES = [*VIEWS, "slice", "concat", "pad"]
ARITHMETIC = ["add", "sub", "mul", "div"]


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def built(function, *arrays):
    feed = {f"x{i}": array for i, array in enumerate(arrays)}
    with pk.Program() as prog:
        prog.output("y", function(*(prog.input(name, x.shape, x.dtype) for name, x in feed.items())))
    return prog, feed


def assert_fits(block, ops, dtypes=None, max_rank=None, static_shapes=False):
    predicates = ops if isinstance(ops, dict) else dict.fromkeys(ops, True)
    for op in block.walk():
        if op.name not in ("constant", "require"):
            assert op.name in predicates and (predicates[op.name] is True or predicates[op.name](op)), op
            for x in (*op.operands, *op.results):
                assert max_rank is None or x.ndim <= max_rank, op
                assert dtypes is None or x.dtype.name in dtypes, op
                assert not static_shapes or all(isinstance(size, int) for size in x.shape), op


def legalized(prog, feed, ops, tolerance=2e-5, options=None, **limits):
    expected = pk.interpret(prog, feed)
    report = pk.legalize(prog, pk.Target(ops, **limits), **(options or {}))
    pk.verify(prog)
    assert_fits(prog.entry, ops, **limits)
    reloaded = pk.parse(str(prog))
    reloaded.state.update(prog.state)
    feed = {name: x.astype(prog.inputs[name].dtype) for name, x in feed.items()}
    for given in (pk.interpret(prog, feed), pk.interpret(reloaded, feed)):
        for name, wanted in expected.items():
            np.testing.assert_allclose(given[name].astype(float), wanted.astype(float), rtol=tolerance, atol=tolerance)
    return report


def with_predicates(names, **predicates):
    return dict.fromkeys(names, True) | predicates


def plain_conv(op):
    attributes = op.attributes
    is_plain = attributes["groups"] == 1 and set(attributes["dilations"]) == set(attributes["strides"]) == {1}
    return op.result.ndim == 4 and is_plain and max(op.operands[1].shape[2:]) <= 3


@pytest.mark.parametrize(
    ("conv", "x", "weight", "geometry"),
    [
        (pk.conv1d, (2, 3, 9), (4, 3, 3), {"padding": 1}),
        (pk.conv3d, (2, 2, 4, 5, 5), (3, 2, 2, 3, 3), {"padding": 1, "stride": [2, 1, 1]}),
        (pk.conv2d, (1, 4, 6, 6), (6, 2, 3, 3), {"groups": 2}),
        (pk.conv2d, (1, 4, 6, 6), (4, 1, 3, 3), {"groups": 4, "padding": 1}),
        (pk.conv2d, (2, 2, 9, 8), (3, 2, 3, 3), {"dilation": 2, "padding": 1}),
        (pk.conv2d, (1, 2, 11, 11), (3, 2, 7, 4), {"stride": 2}),
        (pk.conv1d, (1, 4, 17), (4, 2, 5), {"groups": 2, "dilation": 3, "stride": 2}),
    ],
)
def test_convs_become_the_one_that_the_target_has(conv, x, weight, geometry):
    prog, feed = built(lambda x, w, b: conv(x, w, b, **geometry), normal(*x), normal(*weight), normal(weight[0]))
    legalized(prog, feed, with_predicates([*MOVES, "add"], conv=plain_conv), max_rank=max(len(x), 4))
    assert "conv" in prog.op_counts()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: pk.group_norm(x, 2),
        lambda x: pk.pixel_shuffle(x, 2),
        lambda x: pk.pixel_unshuffle(x, 2),
        lambda x: pk.channel_shuffle(x, 2),
        lambda x: pk.max_pool2d(x, 2),
        lambda x: pk.avg_pool2d(x, 3, 2, 1),
        lambda x: pk.adaptive_avg_pool2d(x, 1),
        lambda x: pk.interpolate(x, scale_factor=2),
        lambda x: pk.conv2d(x, x[:, :4, :3, :3], groups=2),
        lambda x: pk.conv2d_transpose(x, x.transpose([1, 0, 2, 3])[:, :, :2, :2], stride=2),
        lambda x: pk.tile(x, [2, 1, 2, 2]),
        lambda x: (x[:, :, None, :, None] * x[:, None, :, None, :]).sum([1, 3]).max(1),
        lambda x: pk.cumsum(x.reshape(2, 2, 4, 2, 2, 6), 3).reshape(2, -1),
    ],
)
@pytest.mark.parametrize("rank", [4, 5])
def test_axes_are_merged_to_lower_a_rank(function, rank):
    ops = [*MOVES, *ARITHMETIC, "sqrt", "reduce_sum", "reduce_max", "matmul", "gather", "cumsum"]
    legalized(*built(function, normal(2, 8, 4, 6)), ops, 1e-4, max_rank=rank)


def test_softmax_moves_to_the_last_axis_and_a_product_to_rank_3():
    limits = {"softmax": lambda op: op.attributes["axis"] in (-1, 3), "matmul": lambda op: op.result.ndim == 3}
    prog, feed = built(lambda x, w: pk.softmax(x @ w, 1) @ x, normal(2, 3, 4, 4), normal(4, 4))
    legalized(prog, feed, with_predicates(VIEWS, **limits))
    assert prog.op_counts()["softmax"] == 1


def test_a_legal_program_stays_as_it_is():
    prog, _ = built(lambda x: pk.softmax(x * x + x), normal(2, 3))
    before, handle = str(prog), prog.outputs["y"]
    pk.legalize(prog, pk.Target(["softmax", "mul", "add"]))
    assert str(prog) == before and prog.outputs["y"] is handle


def test_the_cheapest_way_is_taken():
    prog, feed = built(lambda x: pk.cumsum(x, 0), normal(256))
    legalized(prog, feed, [*MOVES, "add", "select", "le", "reduce_sum"], 1e-3)
    assert max(x.type.size for op in prog.walk() for x in op.results) == 256  # and not 256 * 256, in fewer ops


def test_int64_becomes_int32_throughout():
    with pk.Program() as prog:
        ids, x = prog.input("ids", ["n"], "int64"), prog.input("x", ["n", 3], "float64")
        table = prog.buffer("table", np.arange(100) * 3)
        prog.output("y", table[ids] + pk.arange(ids.shape[0]) + ids.shape[0] + pk.argsort(x, 1)[:, 0] + pk.argmax(x, 1))
    ops = [*MOVES, "add", "gather", "iota", "dim_value", "argsort", "argmax"]
    feed = {"ids": np.array([5, -1, 7]), "x": rng.standard_normal((3, 3))}
    before, expected = pk.compile(prog), pk.interpret(prog, feed)["y"]
    legalized(prog, feed, ops, dtypes=["int32", "float32"])
    assert prog.state["table"].dtype == prog.outputs["y"].dtype == np.int32
    narrow = {"ids": feed["ids"].astype("int32"), "x": feed["x"].astype("float32")}
    assert pk.compile(prog)(narrow)["y"].tolist() == before(feed)["y"].tolist() == expected.tolist()


def test_bools_become_numbers():
    def function(mask, a, b, x):
        return pk.where((~mask & (a < b)) | (a == b), x, 2 * x) + (mask ^ (a >= 0))

    extremes = np.int32([-(2**31), 2**31 - 1, 0, 1, -1, 5])
    prog, feed = built(function, np.arange(6) % 2 == 0, extremes, extremes[::-1].copy(), normal(6))
    ops = [*MOVES, *ARITHMETIC, "maximum", "minimum", "cast", "gather"]
    assert not legalized(prog, feed, ops, dtypes=["int32", "float32"]).approximations


def test_float16_is_an_approximation_that_names_what_overflows():
    def model():
        with pk.Program() as prog:
            large = prog.input("x", [8], "float32") * prog.parameter("w", np.full(8, 300, "float32"))
            prog.output("y", pk.tanh(large * large))
        return prog, prog.outputs["y"].op.location.source

    (prog, line), target = model(), pk.Target(["mul", "tanh"], dtypes=["float16"])
    with pytest.raises(TargetError, match="allow-approximate"):
        pk.legalize(prog, target)
    report = legalized(
        prog, {"x": normal(8) / 300}, ["mul", "tanh"], 3e-3, {"allow_approximate": True}, dtypes=["float16"]
    )
    assert report.overflows == [line] and report.approximations[0].by == "float16"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (pk.Target(["mul", "tanh"]), r"(?s)missing erf.*--allow-approximate|add to the target: .*erf"),
        (pk.Target({"mul": True, "erf": lambda op: op.result.ndim == 1}), "predicate for erf refuses"),
        (pk.Target(["mul", "erf"], max_rank=1), "max_rank is 1"),
        (pk.Target(["mul", "erf"], dtypes=["int8"]), "lack float32"),
        (pk.Target(["mul", "erff"]), "did you mean 'erf'"),
        (pk.Target({"mul": lambda op: op.nothing}), "predicate for mul raised AttributeError"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(target, message):
    prog, _ = built(lambda x: pk.erf(pk.square(x)), normal(2, 3))
    before, ops = str(prog), list(prog.walk())
    with pytest.raises(pk.PirError, match=message):
        pk.legalize(prog, target)
    pk.verify(prog)
    assert str(prog) == before and list(prog.walk()) == ops


def test_a_constant_that_does_not_fit_changes_nothing():
    prog, _ = built(lambda x: -(x + 2**40), np.arange(3))
    before = str(prog)
    with pytest.raises(pk.PirError, match="does not fit in int32"):
        pk.legalize(prog, pk.Target(["add", "mul", "broadcast"], dtypes=["int32"]))
    assert str(prog) == before


def test_requirements_on_sizes_survive():
    with pk.Program() as prog:
        prog.output("y", prog.input("x", ["n"], "float32") - prog.input("z", ["m"], "float32"))
    legalized(prog, {"x": normal(3), "z": normal(3)}, ["add", "mul", *VIEWS])
    with pytest.raises(pk.PirError, match="must have shape"):
        pk.interpret(prog, {"x": normal(3), "z": normal(2)})
    with pytest.raises(TargetError, match="static_shapes"):
        pk.legalize(prog, pk.Target(["add"], static_shapes=True))


def test_control_flow_is_selected_unrolled_or_kept():
    def function(x):
        total, rows = pk.scan(lambda carry, row: (carry - row, carry * 2), x[0], x)
        return pk.cond(total.sum() > 0, lambda: rows - 1, lambda: -rows)

    plain = [*MOVES, "add", "mul", "reduce_sum", "lt", "select"]
    for ops in (plain, [*plain, "scan", "cond"]):
        prog, feed = built(function, normal(3, 2))
        legalized(prog, feed, ops)
        assert ("scan" in prog.op_counts()) == ("scan" in ops)


def test_own_rewrites_come_first(scratch_rules):
    fused = pk.register_composite("fused_multiply_add")(lambda x, y, z: x * y + z)
    pattern = pk.rewrite(lambda x, y, z: x * y + z)(lambda x, y, z: fused(x, y, z))
    doubled = pk.rewrite("neg")(lambda x: x * -0.5 + x * -0.5)
    prog, feed = built(lambda x: -(x * x + x), normal(4))
    legalized(prog, feed, ["fused_multiply_add", "mul", "add", "broadcast"], options={"rewrites": [pattern, doubled]})
    assert prog.op_counts()["fused_multiply_add"] == prog.op_counts()["add"] == 1


def layer():
    with pk.Program() as prog:
        weights = [prog.parameter(name, normal(*shape)) for name, shape in {"w": (4, 3, 3, 3), "unused": (2,)}.items()]
        statistics = [prog.buffer(name, np.abs(normal(4)) + 0.1) for name in ("mean", "var", "scale", "shift")]
        padded = pk.pad(prog.input("x", [1, 3, 5, 5], "float32"), [0, 0, 0, 0, 1, 1, 1, 1])
        prog.output("y", pk.batch_norm(pk.conv2d(padded, weights[0]), *statistics) * 2)
    return prog, {"x": normal(1, 3, 5, 5)}


def test_frozen_weights_are_folded_and_others_stay():
    prog, feed = layer()
    legalized(prog, feed, ["conv2d", "pad"], 1e-4, {"freeze": True})
    assert prog.op_counts()["conv2d"] == 1 and not prog.state
    prog, feed = layer()
    legalized(prog, feed, [*MOVES, *ARITHMETIC, "conv2d", "sqrt"], 1e-4)
    assert len(prog.state) == 6
    before = pk.interpret(prog, feed)["y"]
    prog.state["shift"] = prog.state["shift"] + 1
    np.testing.assert_allclose(pk.interpret(prog, feed)["y"], before + 2, atol=1e-4)


@pytest.mark.parametrize("dtypes", [None, ["float32"]])
def test_fallback_makes_the_fewest_partitions_without_a_cycle(dtypes, tmp_path):
    def function(x):
        first = x * x + 1
        return (pk.erf(first) * first + pk.sin(x) * 3) - x

    prog, feed = built(function, rng.standard_normal((2, 3)))
    expected, ops = pk.interpret(prog, feed)["y"], ["add", "mul", "broadcast"]
    report = pk.legalize(prog, pk.Target(ops, dtypes=dtypes), fallback=True)
    pk.save(prog, tmp_path / "model.pir")
    for each in (prog, pk.load(tmp_path / "model.pir")):
        np.testing.assert_allclose(pk.compile(each)(feed)["y"], expected, rtol=1e-5, strict=True)
    partitions = [op for op in prog.walk() if op.body]
    assert [op.name for op in partitions] == [each.name for each in report.partitions] == ["partition_0", "partition_1"]
    assert [each.op for each in report.left_out] == ["erf", "sin"]
    for op in partitions:
        assert_fits(op.body.block, ops, dtypes)


def test_the_example_backend_needs_no_onnx():
    example = Path(__file__).parents[2] / "examples" / "own_backend.py"
    assert (
        "relative error" in subprocess.run([sys.executable, example], check=True, capture_output=True, text=True).stdout
    )


@pk.rewrite(lambda h: h * pk.sigmoid(h), error_bound=0.15)
def as_hardswish(h):
    return pk.hardswish(h)


@pytest.mark.parametrize(("more", "is_used"), [([], True), (["exp"], False)])
def test_an_approximate_pattern_is_used_only_where_no_exact_way_fits(more, is_used):
    with pk.Program() as source:
        x = source.input("x", [8], "float32")
        source.output("y", x * pk.sigmoid(x) + x)
    target, prog = pk.Target(["hardswish", "add", "mul", "div", "broadcast", *more]), source.clone()
    report = pk.legalize(prog, target, rewrites=[as_hardswish], allow_approximate=True)
    assert [each.by for each in report.approximations] == ["as_hardswish"] * is_used
    assert set(prog.op_counts()) <= {"constant", *target.ops} and ("hardswish" in prog.op_counts()) == is_used
    feed = {"x": np.linspace(-4, 4, 8, dtype="float32")}
    expected, found = (pk.interpret(each, feed)["y"] for each in (source, prog))
    np.testing.assert_allclose(found, expected, atol=0.15 if is_used else 1e-6)
    if is_used:
        with pytest.raises(pk.PirError, match="cannot be written"):
            pk.legalize(source, target, rewrites=[as_hardswish])
