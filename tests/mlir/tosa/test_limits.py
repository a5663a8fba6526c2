"""Control flow, and what is refused."""

import tracemalloc

import numpy as np
import pytest

import pirkit as pk
from pir.errors import DTypeError, UnsupportedError
from tests.mlir.tosa.reference import assert_as_interpreted, in_reference_model, normal, program_of

X = normal(3, 4)


def test_loops_are_unrolled_and_branches_selected():
    def branch(x, flag):
        return pk.cond(flag, lambda: pk.log(x), lambda: x[:, pk.constant([3, 0, 0, -1])])

    def counted(x):
        return pk.while_loop(
            lambda i, _: i < 3, lambda i, y: (i + 1, y * 2 + i.astype("float32")), (pk.constant(0), x)
        )[1]

    def until_large(x):
        return pk.while_loop(lambda i, y: (i < 5) & (y < 20), lambda i, y: (i + 1, y * 2), (pk.constant(0), x))[1]

    cases = {f"cond {flag}": (branch, X, flag) for flag in (False, True)}
    cases["scan"] = (lambda xs: pk.scan(lambda carry, x: (carry * x, carry), xs[0], xs, reverse=True)[1], X)
    cases["counted while"] = (counted, X)
    cases |= {f"until {start}": (until_large, np.float32(start)) for start in (1e-3, 3, 50)}
    assert_as_interpreted(cases)


REFUSED = {
    "while": lambda x: pk.while_loop(lambda y: y.sum() < 9, lambda y: (y * 2,), (x,))[0],
    "scan": lambda x: pk.scan(lambda carry, y: (carry + y, carry), x, pk.arange(2000.0))[0],
    "cond": lambda x: pk.cond(x.sum() > 0, lambda: x[x[0].astype("int64")[:3]], lambda: x),
    "nonzero": lambda x: pk.nonzero(x)[0].sum(),
    "bitcast": pk.signbit,
    "mod.*--allow-approximate": lambda x: x % 3,
    "cannot draw random numbers": lambda x: pk.dropout(x, 0.5),
    "no empty tensors": lambda x: x[:0],
    "ranks end at 6": lambda x: x.reshape([1, 1, 1, 1, 1, 3, 4]),
    "no uint32": lambda x: x.astype("uint32"),
    "below 2 GiB": lambda x: pk.broadcast_to(x, [2**27, 3, 4]),
    "no float64.*--allow-approximate": lambda x: pk.exp(x.astype("float64")),
    "does not fit in int32": lambda x: x.astype("int64") + 2**40,
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_names_its_cause_and_writes_nothing(words, tmp_path):
    prog, _ = program_of({"y": (REFUSED[words], X)})
    with pytest.raises((UnsupportedError, DTypeError), match=f"(?s){words}"):
        pk.save(prog, tmp_path / "model.mlir", target="tosa")
    assert not list(tmp_path.iterdir())


def test_sizes_must_be_fixed(tmp_path):
    with pk.Program() as prog:
        prog.output("y", pk.softmax(prog.input("x", ["batch", "length"], "float64")))
    with pytest.raises(UnsupportedError, match="--shape length=SIZE"):
        pk.save(prog, tmp_path / "model.mlir", target="tosa", shape={"batch": 3})
    run = in_reference_model(prog, {"x": X}, shape={"batch": 3, "length": 4}, allow_approximate=True)
    np.testing.assert_allclose(run.outputs["y"], np.exp(X) / np.exp(X).sum(1, keepdims=True), 1e-6)


def test_a_weight_is_not_copied_to_be_transposed(tmp_path):
    weight = np.random.default_rng(0).random((1024, 1024, 2, 2), np.float32)
    with pk.Program() as prog:
        w, x = prog.parameter("w", weight), prog.input("x", [1, 1024, 2, 2], "float32")
        prog.output("y", pk.conv2d(x, w).reshape([1, 1024]) + x.reshape([1, 4096]) @ w.reshape([1024, 4096]).T)
    pk.save(program_of({"y": (pk.exp, X)})[0], tmp_path / "first.mlir", target="tosa")  # which imports what it needs
    tracemalloc.start()
    pk.save(prog, tmp_path / "model.mlir", target="tosa")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 2
