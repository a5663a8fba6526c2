import io
import runpy
from pathlib import Path

import pytest

import pirkit as pk
from tests.ir.programs import floats, op_names, program_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_pass.py"


def test_passes_run_in_order_and_are_printed():
    prog, _ = program_of(pk.sigmoid, floats(1))
    shown = io.StringIO()
    before, report, after = pk.PassManager([pk.Program.op_counts, pk.to_prim, pk.Program.op_counts], print_to=shown)(
        prog
    )
    assert (before, report.lowered, after) == ({"sigmoid": 1}, {"sigmoid": 1}, {"logistic": 1})
    assert f"# after to_prim\n{prog}" in shown.getvalue()


def test_the_pass_that_breaks_a_program_is_named():
    def tie_knot(prog):
        first, last = prog.entry.ops
        first.set_operand(0, last.result)

    with pytest.raises(pk.PirError, match="pass tie_knot broke the program: exp: operand 0"):
        pk.PassManager([pk.prune, tie_knot])(program_of(lambda x: -pk.exp(x), floats(1))[0])


def test_a_pass_must_edit_in_place():
    with pytest.raises(pk.PirError, match="pass clone returned another Program"):
        pk.PassManager([pk.Program.clone])(pk.Program())


def test_the_example_pass(capsys):
    recognise_silu = runpy.run_path(str(EXAMPLE), run_name="__main__")["recognise_silu"]
    assert "replaced 1 product" in capsys.readouterr().out
    prog, _ = program_of(lambda x: [pk.sigmoid(x) * x, pk.sigmoid(-x) * x], floats(1))
    pk.PassManager([recognise_silu, pk.prune])(prog)
    assert op_names(prog.entry) == ["silu", "neg", "sigmoid", "mul"]


@pytest.mark.parametrize("function", [pk.to_prim, pk.prune, pk.simplify, pk.verify])
def test_a_pass_takes_a_program(function):
    with pytest.raises(pk.PirError, match="takes a Program"):
        function("model.onnx")


def test_bad_arguments_are_named():
    with pytest.raises(pk.PirError, match="a list of passes"):
        pk.PassManager(pk.prune)
    with pytest.raises(pk.PirError, match="print_to must be a stream"):
        pk.PassManager([pk.prune], print_to=True)
