"""The editing API, and the verifier that guards it."""

import numpy as np
import pytest

import pirkit as pk
from pir.dims import symbol
from tests.ir.programs import floats, op_names, program_of


@pytest.fixture
def prog():
    return program_of(lambda x: (y := pk.exp(x)) * y, floats(0, 1))[0]


def result(prog):
    return pk.interpret(prog, {"x0": floats(0, 1)})["y0"]


def test_uses_follow_edits(prog):
    exp, mul = prog.entry.ops
    assert exp.result.uses == [(mul, 0), (mul, 1)]
    mul.set_operand(-1, prog.inputs["x0"])
    assert exp.result.uses == [(mul, 0)]
    assert prog.inputs["x0"].users == [exp, mul]
    exp.result.replace_uses(prog.inputs["x0"])
    exp.erase()
    pk.verify(prog)
    assert result(prog).tolist() == [0, 1]


def test_a_replacement_reaches_outputs_and_takes_the_location(prog):
    _, mul = prog.entry.ops
    with pk.insert_before(mul):
        mul.replace_with(pk.add(*mul.operands))
    assert op_names(prog.entry) == ["exp", "add"]
    assert prog.outputs["y0"].op.location == mul.location
    np.testing.assert_allclose(result(prog), 2 * np.exp([0, 1]), rtol=1e-6)


def test_a_walk_skips_what_is_erased_meanwhile(prog):
    seen = []
    for op in prog.walk():
        seen.append(op.name)
        op.result.users[0].replace_with(op.result)
    assert seen == ["exp"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda exp, mul: exp.erase(), "mul uses its result"),
        (lambda exp, mul: mul.erase(), "yield uses its result"),
        (lambda exp, mul: exp.replace_with(mul.result), "computed from its result"),
        (lambda exp, mul: exp.replace_with(), "1 results, but 0"),
        (lambda exp, mul: mul.set_operand(0, 1.0), "cannot be replaced by 1.0"),
        (lambda exp, mul: mul.set_operand(2, exp.result), "2 operands, so none at position 2"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(prog, edit, message):
    before = str(prog)
    with pytest.raises(pk.PirError, match=message):
        edit(*prog.entry.ops)
    assert str(prog) == before


def _retype(value, shape):
    value.type = value.type.with_shape(shape)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda exp, mul: exp.set_operand(0, mul.result), "exp: operand 0.*not defined before it"),
        (lambda exp, mul: setattr(mul, "name", "times"), "no primitive, and has no body"),
        (lambda exp, mul: setattr(mul, "attributes", {"axis": 0}), "wrong operands, attributes or regions"),
        (lambda exp, mul: _retype(mul.result, [3]), "its results must be"),
        (lambda exp, mul: _retype(exp.operands[0], [symbol("n") * 2]), "no input has each of those sizes alone"),
    ],
)
def test_the_verifier_finds_damage(prog, damage, message):
    damage(*prog.entry.ops)
    with pytest.raises(pk.PirError, match=message):
        pk.verify(prog)


def test_the_verifier_finds_a_size_that_nothing_gives():
    with pytest.raises(pk.PirError, match="no input or earlier op gives the size ghost"):
        program_of(lambda: pk.zeros(["ghost"]))


def test_no_pass_recurses_over_a_long_program():
    def chain(x):
        for _ in range(1500):
            x = pk.sigmoid(x)
        return x

    prog, feed = program_of(chain, np.float32(0))
    pk.PassManager([pk.to_prim, pk.simplify, pk.prune])(prog)
    assert pk.interpret(pk.parse(str(prog.clone())), feed)["y0"] == pytest.approx(0.659046)
