import cProfile
import pstats

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import assert_same, floats, program_of

pytestmark = pytest.mark.usefixtures("scratch_rules")
X = floats([1, -2, 3], [0, 5, -1])


def chain(repeats=1):
    def function(x):
        for _ in range(repeats):
            x = pk.silu(pk.layer_norm(pk.gelu(pk.softmax(x)), [3]))
        return x

    return program_of(function, X, shapes=[["batch", 3]])


def composites_in(prog):
    return [op.name for op in prog.walk() if op.name not in pk.PRIMITIVES]


def test_lowering_reaches_a_fixed_point_and_changes_no_bit():
    prog, feed = chain()
    before = pk.interpret(prog, feed)["y0"]
    report = pk.to_prim(prog)
    pk.verify(prog)
    assert not composites_in(prog)
    assert_same(pk.interpret(prog, feed)["y0"], before)
    assert (report.lowered["silu"], report.lowered["sigmoid"]) == (1, 1)
    assert prog.outputs["y0"].op.location.rules == ("silu",)
    text = str(prog)
    assert not pk.to_prim(prog).lowered
    assert str(prog) == text


@pytest.mark.parametrize(
    ("options", "left", "reason"),
    [
        ({"blacklist": ["gelu", pk.sigmoid]}, ["gelu", "sigmoid"], "in the blacklist"),
        ({"blacklist": "softmax"}, ["softmax"], "in the blacklist"),
        ({"whitelist": {"softmax", "silu"}}, ["gelu", "layer_norm", "sigmoid"], "not in the whitelist"),
        ({"whitelist": ["gelu"], "blacklist": ["gelu"]}, ["softmax", "gelu", "layer_norm", "silu"], "blacklist"),
        ({"start_idx": 2}, ["softmax", "gelu"], "before start_idx"),
        ({"backward_length": 1}, ["silu"], "backward_length"),
        ({"start_idx": 1, "backward_length": 2}, ["softmax", "layer_norm", "silu"], "start_idx"),
        ({"start_idx": 3, "backward_length": 3}, ["softmax", "gelu", "layer_norm", "silu"], "start_idx"),
        ({"start_idx": 0, "backward_length": 0}, [], "left 0"),
    ],
)
def test_options_choose_what_is_left_and_the_report_says_why(options, left, reason):
    prog, _ = chain()
    report = pk.to_prim(prog, **options)
    assert composites_in(prog) == left
    assert report.left.total() == len(left)
    assert reason in str(report)


def test_handles_stay_valid():
    with pk.Program() as prog:
        hidden = pk.softmax(prog.input("x", [2, 3], "float32"))
        value = hidden.value
        prog.output("y", hidden)
    pk.to_prim(prog)
    assert hidden.value is value is prog.outputs["y"]
    assert value.op.name in pk.PRIMITIVES
    with prog:
        prog.output("total", hidden.sum())
    assert pk.interpret(prog, {"x": X})["total"] == pytest.approx(2)


def test_regions_are_lowered_with_their_op_or_alone():
    def function(x):
        return pk.while_loop(lambda y: y.sum() < 9, lambda y: pk.cond(True, pk.relu, pk.gelu, y) + 1, pk.sigmoid(x))

    prog, feed = program_of(function, X)
    before = pk.interpret(prog, feed)["y0"]
    pk.to_prim(prog.blocks[-1])
    assert composites_in(prog) == ["sigmoid", "relu"]
    assert pk.to_prim(prog.blocks).lowered == {"sigmoid": 1, "relu": 1}
    pk.verify(prog)
    assert_same(pk.interpret(prog, feed)["y0"], before)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, approximate=False: pk.relu(x),
        lambda x: pk.relu(x),
        lambda t, exact: pk.relu(t),
        lambda *args, **kwargs: pk.relu(*args),
        pk.relu,
    ],
)
def test_rules_replace_for_one_call(rule):
    prog, feed = program_of(pk.gelu, X)
    other = prog.clone()
    pk.to_prim(prog, rules={"gelu": rule})
    pk.to_prim(other)
    assert not composites_in(prog)
    assert_same(pk.interpret(prog, feed)["y0"], np.maximum(X, 0))
    assert "erf" in other.op_counts()


def test_a_replacement_cannot_ignore_an_attribute_that_was_set():
    prog, _ = program_of(lambda x: pk.gelu(x, approximate=True), X)
    with pytest.raises(pk.PirError, match="rule 'gelu' must take.*approximate"):
        pk.to_prim(prog, rules={"gelu": lambda x: x})


def test_a_whitelist_may_name_primitives():
    prog, _ = program_of(lambda x: pk.softmax(pk.relu(pk.exp(x))), X)
    assert pk.to_prim(prog, whitelist=set(prog.op_counts()) - {"softmax"}).lowered == {"relu": 1}


def test_an_op_whose_rule_is_unknown_here_is_lowered_by_its_body():
    prog, feed = program_of(lambda x: pk.layer_norm(x, [3], x[0]), X)
    text = str(prog).replace("layer_norm", "foreign_norm")
    assert pk.to_prim(pk.parse(text), whitelist=["foreign_norm"]).lowered == {"foreign_norm": 1}
    parsed = pk.parse(text)
    pk.to_prim(parsed, rules={"foreign_norm": lambda x, normalized_shape, weight, bias, epsilon: x * weight})
    assert_same(pk.interpret(parsed, feed)["y0"], X * X[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blacklist": ["sofmax"]}, "no op is named 'sofmax'; did you mean 'softmax'"),
        ({"whitelist": ["LayerNorm"]}, "did you mean 'layer_norm'"),
        ({"rules": {"exp": abs}}, "'exp' is a primitive"),
        ({"blacklist": ["pd_op.silu"]}, "did you mean 'silu'"),
        ({"blacklist": ["where"]}, "pk.where is no composite"),
        ({"blacklist": 3}, "must hold op names"),
        ({"start_idx": 5}, "start_idx must be -1, or from 0 to the block's 4 ops"),
        ({"backward_length": -2}, "backward_length must be"),
        ({"rules": {"sliu": abs}}, "did you mean 'silu'"),
        ({"rules": {"silu": 3}}, "must map op names to functions"),
        ({"rules": {"sigmoid": lambda x: 1 / 0}}, "(?s)rule 'sigmoid' raised ZeroDivisionError.*silu > sigmoid"),
        ({"rules": {"sigmoid": lambda x: pk.silu(x)}}, "recurses forever"),
        ({"rules": {"silu": lambda x: x.sum()}}, r"rule 'silu' must give \[float32\[batch, 3\]\]"),
        ({"rules": {"silu": lambda x: pk.dropout(x)}}, "rule 'silu' draws random numbers"),
    ],
)
def test_a_failure_is_named_and_leaves_the_program_as_it_was(options, message):
    prog, _ = chain()
    before = str(prog)
    with pytest.raises(pk.PirError, match=message):
        pk.to_prim(prog, **options)
    assert str(prog) == before


@pytest.mark.parametrize("passes", [[pk.to_prim], [pk.to_prim, pk.simplify, pk.prune, pk.verify]])
def test_the_work_grows_linearly(passes):
    def calls(repeats):
        with cProfile.Profile() as profile:
            pk.PassManager(passes, verify=False)(chain(repeats)[0])
        return pstats.Stats(profile).total_calls

    calls(1)  # traces the rules
    assert calls(50) <= 10.2 * calls(5)
