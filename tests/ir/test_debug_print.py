"""debug_print runs exactly once, in order, whatever is done to its program; and no export keeps it."""

import numpy as np
import onnxruntime
import pytest

import pirkit as pk

pytestmark = pytest.mark.usefixtures("scratch_rules")

FEED = {"x": np.array([1, 2], "float32")}


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def noisy_rule():
    @pk.register_composite
    def noisy(x):
        y = x * x + x
        pk.debug_print("rule", y)
        return y

    return noisy


def everywhere(call=lambda f, x: f(x), gradient=False):
    """Prints in a rule, in loops and in a branch, twice alike, and where no result is used."""
    noisy = noisy_rule()

    def step(carry, x):
        total, count = carry
        pk.debug_print("step {} at {}", count, x)
        return (total + x * x, count + 1), None

    def block(x):
        pk.debug_print("start")
        noisy(x)
        y = noisy(x)
        (total, _), _ = pk.scan(step, (pk.zeros([]), 0), y)
        pk.cond(total > 0, lambda: pk.debug_print("taken"), lambda: pk.debug_print("not taken"))
        pk.debug_print("start")
        return pk.while_loop(lambda t: t < 100, lambda t: pk.debug_print("while", t) or t * 2, total, 5)

    with pk.Program() as prog:
        x = prog.input("x", ["n"], "float32")
        y = call(block, x)
        prog.output("y", y)
        for _ in range(gradient):
            y = pk.grad(y, [x])[0].sum()
        prog.output("last", y)
    return prog


EXPECTED = [
    "start",
    *["rule [2. 6.]"] * 2,
    "step 0 at 2.0",
    "step 1 at 6.0",
    "taken",
    "start",
    "while 40.0",
    "while 80.0",
]


def reloaded(prog, path):
    pk.save(prog, path / "prog.pir")
    return pk.load(path / "prog.pir")


@pytest.mark.parametrize("gradient", [0, 1, 2])
@pytest.mark.parametrize("call", [lambda f, x: f(x), pk.recompute], ids=["plain", "recompute"])
def test_each_prints_once_and_in_order(call, gradient, lines, tmp_path):
    prog = everywhere(call, gradient)
    for transform in (lambda _: None, pk.prune, pk.simplify, pk.to_prim, pk.simplify, pk.to_composite):
        transform(prog)
        pk.interpret(prog, FEED)
        assert lines() == EXPECTED
    pk.interpret(reloaded(prog, tmp_path), FEED)
    assert lines() == EXPECTED


def test_compiled(lines):
    run = pk.compile(everywhere(pk.recompute, gradient=1))
    run.peak_bytes(FEED)
    assert run(FEED)["last"] == 4 * (2 * 2 * 3 + 2 * 6 * 5)
    run(FEED)
    assert lines() == EXPECTED * 2


def test_a_print_in_a_vjp_runs_with_the_gradient_alone(lines, run):
    spy = pk.register_composite("spy", vjp=lambda g, y, x: pk.debug_print("g", g) or g)(lambda x: x)
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        y, _ = pk.scan(lambda total, item: (total + spy(item) * item, None), 0.0, x)
        prog.output("y", y)
    run(prog, FEED)
    assert lines() == []
    with prog:
        prog.output("dx", pk.grad(y, [x])[0])
    run(prog, FEED)
    assert lines() == ["g 2.0", "g 1.0"]


def test_raising_adds_no_print(lines):
    noisy = noisy_rule()
    with pk.Program() as prog:
        x = prog.input("x", [2], "float32")
        prog.output("y", x * x + x)
    assert pk.to_composite(prog, [noisy]).raised == {"noisy": 1}
    pk.interpret(prog, FEED)
    assert lines() == []


def test_exports_drop_it(lines, tmp_path):
    prog = everywhere()
    pk.save(prog, tmp_path / "prog.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "prog.onnx").run(["y"], FEED) == [160]
    pk.save(prog, tmp_path / "prog.mlir", target="stablehlo", shape={"n": 2})
    assert "not taken" not in (tmp_path / "prog.mlir").read_text()
    with pytest.raises(pk.PirError):
        pk.legalize(prog, pk.Target(["add"]))
    pk.interpret(prog, FEED)
    assert lines() == EXPECTED
    pk.legalize(prog, pk.Target({"noisy", *pk.PRIMITIVES}))
    assert "noisy" in prog.op_counts()
    assert pk.interpret(prog, FEED)["y"] == 160
    assert lines() == []


@pytest.mark.parametrize("breaks", [False, True])
def test_under_to_static(breaks, lines):
    noisy = noisy_rule()

    @pk.to_static
    def function(x):
        y = pk.exp(noisy(x) * 0).sum()
        if y > 0:
            pk.debug_print("positive")
        if breaks:
            float(y)
        pk.debug_print("gradient", pk.grad(y, [x])[0])

    for _ in range(2):
        function(FEED["x"])
        assert lines() == ["rule [2. 6.]", "positive", "gradient [0. 0.]"]


def test_the_text_is_no_format_string(lines):
    with pk.Program() as prog:
        x = prog.input("x", ["n"], "float32")
        pk.debug_print("{0.__class__} \x1b[2J {:.2f} of {}", x, x.shape[0], x > 1)
        with pytest.raises(pk.PirError, match="places for 2 tensors, but 1"):
            pk.debug_print("{} {}", x)
        with pytest.raises(pk.PirError, match="a text and then tensors"):
            pk.debug_print(x)
    pk.interpret(pk.parse(str(prog)), FEED)
    assert lines() == [r"{0.__class__} \x1b[2J [1.00 2.00] of 2 [False  True]"]


def test_a_scan_that_could_be_one_kernel_still_prints(lines):
    def step(total, row):
        pk.debug_print("step")
        return total * row, total

    with pk.Program() as prog:
        x = prog.input("x", [3, 4], "float32")
        prog.output("dx", pk.grad(pk.scan(step, pk.ones([4]), x)[1].sum(), [x])[0])
    assert pk.compile(prog)({"x": np.ones((3, 4), "float32")})["dx"][:, 0].tolist() == [2, 1, 0]
    assert lines() == ["step"] * 3
