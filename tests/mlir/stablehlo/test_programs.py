"""Control flow, dynamic sizes, gradients and state, in IREE."""

import numpy as np
import pytest

import pirkit as pk
from pirkit.formats.mlir.export import write_mlir
from tests.mlir.stablehlo.running import assert_match, op_counts, traced

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def counted(steps, step, start, **limit):
    return pk.while_loop(lambda i, _: i < steps, lambda i, y: (i + 1, step(y)), (pk.constant(0), start), **limit)


def recurrence(h, xs):
    return pk.scan(lambda h, x: (pk.tanh(h + x), h * 2), h, xs, reverse=True)


def test_control_flow():
    x = normal(5)
    assert_match(
        {
            "a branch that changes a size": traced(lambda x: pk.cond(x.sum() > 0, lambda: x[:2], lambda: x + 1), x),
            "a loop that is cut short": traced(lambda x: counted(9, lambda y: y * x, x, max_iterations=3), x),
            "a loop that grows": traced(lambda x: counted(3, lambda y: pk.concatenate([y, x]), x), x),
            "a scan": traced(recurrence, normal(3), normal(5, 3)),
        }
    )


def test_dynamic_sizes():
    weight, x = normal(6, 4), (["b", "n", 6], normal(2, 5, 6))
    assert_match(
        {
            "a product": traced(lambda x: (x @ pk.constant(weight)).reshape([x.shape[0], x.shape[1], 2, 2]), x),
            "a reshape": traced(lambda x: x[:, 1:].reshape([-1, 3]), x),
            "a size from data": traced(lambda x: x[x > 0], normal(7)),
        }
    )


@pytest.mark.slow
def test_more_dynamic_sizes():
    kernel, image = normal(4, 2, 3, 3), normal(2, 4, 8, 9)

    def layer(x):
        return pk.max_pool2d(pk.conv2d(x, pk.constant(kernel), stride=2, padding=1, groups=2), 2)

    assert_match(
        {
            "any image": traced(layer, (["b", 4, "h", "w"], image)),
            "any batch": traced(layer, (["b", 4, 8, 9], image)),
            "a scan": traced(recurrence, (["d"], normal(3)), (["n", "d"], normal(5, 3))),
            "a row": traced(pk.matmul, ([1, "k"], normal(1, 5)), (["k", 3], normal(5, 3))),
            "a sum over any length": traced(pk.matmul, ([2, 3, "k"], normal(2, 3, 5)), (["k", 4], normal(5, 4))),
            "a column": traced(pk.matmul, (["m", "k"], normal(2, 5)), (["k", 1], normal(5, 1))),
            "an outer product": traced(pk.matmul, ([2, "m", 1], normal(2, 5, 1)), normal(1, 3)),
            "one query": traced(pk.matmul, normal(1, 3, 1, 4), ([1, 3, 4, "n"], normal(1, 3, 4, 5))),
            "one row of scores": traced(
                pk.matmul, ([1, 3, 1, "n"], normal(1, 3, 1, 5)), ([1, 3, "n", 4], normal(1, 3, 5, 4))
            ),
            "a loop": traced(lambda x: counted(3, lambda y: y * x, x), (["n"], normal(5))),
            "a backward slice": traced(lambda x: x[::-2], (["n"], normal(5))),
        }
    )


@pytest.mark.slow
def test_what_iree_would_fail_on_in_the_plain_form():
    image = normal(1, 2, 4, 8)
    assert_match(
        {
            "a conv of one row": traced(lambda x, w: pk.conv2d(x, w, stride=3), image, normal(3, 2, 3, 3)),
            "a pool of one row": traced(lambda x: pk.avg_pool2d(x, 3), image),
            "a gather of one element": traced(pk.det, normal(2, 2)),
            "a count of all": traced(lambda x: (x == x).astype("float32").sum(), np.arange(6).reshape(3, 2)),
            "a long sort": traced(lambda x: pk.argsort(x, 0), normal(9000)),
            "a float64 function": traced(pk.tanh, np.linspace(-2, 2, 5)),
            "nothing": traced(lambda x: (x.sum(0), x.reshape([-1])), (["n", 3], normal(0, 3))),
        }
    )


def training_step(batch):
    with pk.Program(seed=3) as prog:
        x, label = prog.input("x", [batch, 8], "float32"), prog.input("label", [batch], "int64")
        w = prog.parameter("w", normal(8, 3))
        loss = pk.cross_entropy(pk.dropout(x, 0.25) @ w, label)
        pk.adamw(loss, [w], lr=0.05)
        prog.output("loss", loss)
    return prog, {"x": normal(6, 8), "label": RNG.integers(0, 3, 6)}


def test_a_training_step_draws_the_same_mask_and_returns_its_state():
    assert_match({"adamw": training_step(6)})


@pytest.mark.slow
def test_gradients():
    def of_layers(x, w):
        y = pk.max_pool2d(pk.relu(pk.conv2d(x, w, stride=2, padding=1)), 2)
        return pk.grad((pk.softmax(pk.gelu(y), 1) ** 2).sum(), [x, w])

    def of_loops(h, xs):
        last, ys = recurrence(h, xs)
        _, y = counted(3, lambda y: y * last, h, max_iterations=4)
        return pk.grad(ys.sum() + pk.cond(y.sum() > 0, lambda: y * y, lambda: pk.sin(y)).sum(), [h, xs])

    assert_match(
        {
            "layers": traced(of_layers, normal(2, 3, 8, 8), normal(4, 3, 3, 3)),
            "loops": traced(of_loops, normal(3), normal(5, 3)),
            "any batch": training_step("batch"),
        }
    )


def test_a_reduction_of_weights_is_folded():
    with pk.Program() as prog:
        mask = prog.buffer("mask", np.ones((3, 2), bool))
        prog.output("y", prog.input("x", [3], "float32") / mask.astype("float32").sum(1))
    assert op_counts(prog) == {"stablehlo.divide": 1}


def test_dynamic_files_keep_to_what_iree_has():
    kernel = normal(4, 3, 3, 3)
    prog, _ = traced(
        lambda x: pk.conv2d(x, pk.constant(kernel)).reshape([x.shape[0], -1]), (["b", 3, "h", "w"], normal(1, 3, 5, 5))
    )
    assert not {"stablehlo.convolution", "stablehlo.dynamic_reshape"} & op_counts(prog).keys()
    assert op_counts(prog, shape={"h": 5, "w": 5})["stablehlo.convolution"] == 1


def test_an_assumption_is_never_lost(tmp_path):
    from pir.ops import assume

    def halved(x):
        assume(x.shape[0], ">=", 2, "there are two rows")
        return x / 2

    prog, _ = traced(lambda x: pk.cond(x.sum() > 0, lambda: halved(x), lambda: x), (["rows"], normal(3)))
    with pytest.raises(pk.PirError, match=r"(?s)there are two rows.*--shape rows=SIZE"):
        write_mlir(prog, tmp_path / "model.mlir", target="stablehlo")
    with pytest.raises(pk.PirError, match="there are two rows"):
        write_mlir(prog, tmp_path / "model.mlir", target="stablehlo", shape={"rows": 1})
    assert not list(tmp_path.iterdir())
    assert op_counts(prog, shape={"rows": 2})["stablehlo.if"] == 1
