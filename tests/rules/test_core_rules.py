"""What is promised of mean, dropout and embedding beyond their values."""

import numpy as np
import pytest

import pirkit as pk
from tests.ir.programs import assert_same, computed, floats, program_of


def test_mean_over_a_symbolic_size(run):
    prog, _ = program_of(lambda x: pk.mean(x, 0), floats(1), shapes=[["n"]])
    assert_same([run(prog, {"x0": x})["y0"] for x in (floats(1, 2), floats(1, 2, 6), floats())], floats(1.5, 3, np.nan))


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_eval_mode_leaves_no_random_op(mode):
    prog, _ = program_of(lambda x: pk.dropout(x, training=False, mode=mode), floats(1))
    pk.to_prim(prog)
    assert "random_bits" not in prog.op_counts()


def test_passes_move_no_random_number(run):
    def function(x):
        pk.dropout(x)
        return pk.dropout(x), pk.dropout(x)

    prog, feed = program_of(function, np.ones(64, "float32"))
    expected = pk.interpret(prog.clone(), feed)
    pk.PassManager([pk.to_prim, pk.simplify, pk.prune])(prog)
    got = run(prog, feed)
    np.testing.assert_equal(got, expected)
    assert not np.array_equal(got["y0"], got["y1"])


@pytest.mark.parametrize("id_", [3, -1])
def test_an_id_outside_the_embedding_is_an_index_error(run, id_):
    with pytest.raises(IndexError):
        computed(pk.embedding, np.array([0, id_]), np.ones((3, 2), "float32"), run=run)


@pytest.mark.parametrize("p", [0, 0.25, 1])
@pytest.mark.parametrize("options", [{"seed": 1}, {"training": False, "mode": "downscale_in_infer"}])
def test_dropout_takes_p_as_a_tensor(p, options):
    def function(x, rate):
        results = [pk.dropout(x, each, **options) for each in (rate, p)]
        return [*results, *(pk.grad(y.sum(), [x])[0] for y in results)]

    y, expected, gradient, expected_gradient = computed(function, np.arange(20, dtype="float32"), floats(p))
    assert_same(y, expected)
    assert_same(gradient, expected_gradient)
