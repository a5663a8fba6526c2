"""Who may take a name: a cell that runs again, and a rule that is older than a built-in op."""

import numpy as np
import onnxruntime
import pytest

import pirkit as pk
from pir.composite import COMPOSITE_TABLE
from pir.reserved import RESERVED

pytestmark = pytest.mark.usefixtures("scratch_rules")

X = np.array([[2, 1], [1, 3]], "float32")
CELL = "@pk.register_composite\ndef shifted(x):\n    return x + {}\n"


def program(function):
    with pk.Program() as prog:
        prog.output("y", function(prog.input("x", [2, 2], "float32")))
    return prog


def test_a_cell_that_runs_again_replaces_its_rule():
    notebook = {"__name__": "__main__", "pk": pk}
    exec(CELL.format(1), notebook)
    old = program(first := notebook["shifted"])
    exec(CELL.format(2), notebook)
    assert np.array_equal(first(X), X + 2) and np.array_equal(pk.interpret(old, {"x": X})["y"], X + 1)
    for source, module in [(CELL.format(3), {"__name__": "other", "pk": pk}), (CELL.format(3) * 2, notebook)]:
        with pytest.raises(pk.PirError, match="already registered"):
            exec(source, module)


def test_every_newer_name_gives_way():
    assert RESERVED - {"yield"} <= pk.composites() | pk.PRIMITIVES
    built_in = {name for name, composite in COMPOSITE_TABLE.items() if composite.is_built_in}
    for name in (built_in | pk.PRIMITIVES) - RESERVED:
        rule = pk.register_composite(name)(lambda x: x + 1)
        prog = program(rule)
        pk.to_prim(prog, blacklist=[name])
        assert prog.op_counts() == {rule.op_name: 1}
        assert np.array_equal(pk.interpret(prog, {"x": X})["y"], X + 1)
        with pytest.raises(pk.PirError, match="already registered"):
            pk.register_composite(name)(lambda x: x)
    with pytest.raises(pk.PirError, match="already registered"):
        pk.register_composite("softmax")(lambda x: x)


def test_the_built_in_goes_on_beside_a_rule_of_its_name(tmp_path):
    earlier = program(lambda x: pk.solve(x, x))
    solve = pk.register_composite("solve", reference=lambda a, b: a * b)(lambda a, b: a * b)
    prog = program(lambda x: solve(x, x) + pk.solve(x, x))
    assert prog.op_counts() == {"solve": 1, "pirkit.solve": 1, "add": 1}
    np.testing.assert_allclose(pk.interpret(pk.parse(str(prog)), {"x": X})["y"], X * X + np.eye(2), atol=1e-6)
    for each, expected in [(prog, X * X + np.eye(2)), (earlier, np.eye(2))]:
        pk.save(each, tmp_path / "model.onnx")
        (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
        np.testing.assert_allclose(y, expected, atol=1e-6)
    assert not COMPOSITE_TABLE["solve"].overrides_built_in
    pk.register_composite("solve", override=True)(lambda a, b: a - b)
    assert not solve(X, X).any() and pk.solve(X, X).any()


def test_override_still_replaces_a_newer_built_in():
    pk.register_composite("lgamma", override=True)(lambda x: x)
    assert np.array_equal(pk.lgamma(X), X)


def test_a_file_with_a_rule_that_a_primitive_is_now_named_after():
    text = str(program(pk.register_composite("longer")(lambda x: x * 2))).replace("longer", "stretch")
    assert np.array_equal(pk.interpret(pk.parse(text), {"x": X})["y"], X * 2)


def test_another_built_in_under_a_name_is_not_the_built_in(tmp_path):
    pk.register_composite("relu", override=True)(pk.sigmoid)
    pk.save(program(pk.relu), tmp_path / "model.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-X)), rtol=1e-6)


def test_torch_op_tells_the_two_apart():
    torch = pytest.importorskip("torch")
    own, x = pk.register_composite("ldexp")(lambda x, y: x - y), torch.ones(2)
    assert [pk.torch_op(rule)(x, x).tolist() for rule in (own, "ldexp", pk.ldexp)] == [[0, 0], [0, 0], [2, 2]]
