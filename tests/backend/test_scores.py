"""Attention that never stores its scores and skips what a mask hides, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import pirkit as pk
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal

LOWEST = float(np.finfo("float32").min)


def softmax(scores):
    return pk.softmax(scores) if isinstance(scores, pk.Tensor) else scores.softmax(-1)


def library_of(x):
    return pk if isinstance(x, pk.Tensor) else torch


def places(scores):
    rows, columns = (library_of(scores).arange(size) for size in scores.shape[-2:])
    return rows[:, None], columns


def causal(scores, keep):
    row, column = places(scores)
    return softmax(library_of(scores).where(column <= row, scores, -np.inf))


def band_of_a_user(scores, keep):
    row, column = places(scores)
    return softmax(library_of(scores).where(abs(row - column) > 40, -1e9, scores) * 0.5)


def padding_that_is_added(scores, keep):
    """One sequence is all padding, and so has even weights."""
    return softmax(scores + library_of(scores).where(keep[:, None, None], 0.0, LOWEST))


def no_softmax(scores, keep):
    row, column = places(scores)
    return scores * scores * (column > row + 100) / 100


@pytest.mark.parametrize("weights", [causal, band_of_a_user, padding_that_is_added, no_softmax])
def test_masks_with_their_gradients(weights):
    def attend(q, k, v, keep):
        return weights(q @ library_of(q).swapaxes(k, -1, -2) / 4, keep) @ v

    def with_gradients(q, k, v, g, keep):
        y = attend(q, k, v, keep)
        return [y, *pk.grad((y * g).sum(), [q, k, v])]

    shapes = [[3, 2, length, 16] for length in ("queries", "keys", "keys", "queries")]
    prog, _ = built(with_gradients, *[normal(1)] * 4, np.ones(1, bool), shapes=[*shapes, [3, "keys"]])
    assert sum(bool(kernel.spanned) for kernel in kernels_of(prog)) == 2
    runs = [pk.compile(prog, threads=threads) for threads in (1, 3)]
    for queries, keys in [(1, 70), (200, 333), (259, 130)]:
        rng = np.random.default_rng(keys)
        arrays = [rng.standard_normal((3, 2, size, 16), np.float32) for size in (queries, keys, keys, queries)]
        keep = np.abs(np.arange(keys) - [[0], [keys // 2], [3 * keys]]) < keys // 5
        one, three = (run({f"x{n}": x for n, x in enumerate([*arrays, keep])}).values() for run in runs)
        *qkv, g = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
        y = attend(*qkv, torch.from_numpy(keep))
        for ours, threaded, theirs in zip(one, three, [y, *torch.autograd.grad(y, qkv, g)], strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), atol=2e-5 * max(1, theirs.abs().max().item()))
            np.testing.assert_array_equal(ours, threaded)


@pytest.mark.parametrize("options", [{"window": (70, 3), "offset": -20}, {"is_causal": True, "dropout_p": 0.3}])
def test_grouped_heads_blind_queries_and_dropout(options):
    def with_gradients(q, k, v):
        y = pk.attention(q, k, v, **options)
        return [y, *pk.grad((y * y).sum(), [q, k, v])]

    arrays = normal(1, 4, 210, 8), normal(1, 2, 210, 8), normal(1, 2, 210, 8)[..., ::-1].copy()
    assert_compiles_right(*built(with_gradients, *arrays, shapes=[[1, x.shape[1], "length", 8] for x in arrays]))


def test_a_row_that_is_all_hidden_stays_nan():
    def attend(x):
        row, column = pk.arange(x.shape[1])[:, None], pk.arange(x.shape[1])
        return pk.softmax(pk.where(column < row - 100, x @ pk.swapaxes(x, 1, 2), -np.inf)) @ x

    assert_compiles_right(*built(attend, normal(2, 600, 8)))


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "window": (128, None)}, {"dropout_p": 0.1}])
def test_the_gradients_memory_is_linear(options):
    def gradients(q, k, v):
        return pk.grad((pk.attention(q, k, v, **options) ** 2).sum(), [q, k, v])

    prog, _ = built(gradients, *[normal(1)] * 3, shapes=[[1, 2, "length", 64]] * 3)
    run = pk.compile(prog, threads=2)
    short, long = (
        run.peak_bytes(dict.fromkeys(prog.inputs, np.zeros((1, 2, n, 64), "float32"))) for n in (2048, 20480)
    )
    assert long < 11 * short


def test_a_softmax_down_the_columns_stores_no_scores():
    def attend(x):
        row, column = pk.arange(600)[:, None], pk.arange(600)
        return x @ pk.softmax(pk.where(row <= column, pk.swapaxes(x, 1, 2) @ x, -np.inf), 1)

    prog, feed = built(attend, normal(2, 8, 600))
    assert_compiles_right(prog, feed)
    assert all(value.type.size < 600 * 600 for kernel in kernels_of(prog) for value in kernel.writes)


def test_a_large_bias_that_the_scores_make_up_for_is_no_mask():
    def nearest(x):
        return pk.softmax(x @ pk.swapaxes(x, 1, 2) + (x * x).sum(-1)[:, None] * -0.5) @ x

    points = np.arange(512, dtype="float32")[None, :, None] * np.float32([256, 512])
    prog, feed = built(nearest, points)
    np.testing.assert_allclose(pk.compile(prog)(feed)["y0"], points, rtol=1e-6)


def test_a_row_that_only_one_of_two_masks_hides_has_even_weights_there():
    def attend(x):
        scores, row, column = x @ pk.swapaxes(x, 1, 2), pk.arange(512)[:, None], pk.arange(512)
        far, near = (pk.where(column <= row - lag, scores, -1e9) for lag in (100, 0))
        return (pk.softmax(far) + pk.softmax(near)) @ x

    assert_compiles_right(*built(attend, normal(1, 512, 4)))


@pytest.mark.parametrize("is_on_the_scores", [False, True])
def test_a_long_chain_of_ops_on_the_scores_or_their_bias(is_on_the_scores):
    def attend(x, bias):
        terms = [bias, x @ x.T]
        for _ in range(300):
            terms[is_on_the_scores] = terms[is_on_the_scores] * 0.999 + 0.01
        return pk.softmax(terms[0] + terms[1]) @ x

    assert_compiles_right(*built(attend, normal(512, 4), normal(512, 512)), tolerance=1e-4)


@pytest.mark.parametrize(("heads", "fill"), [(2, -np.inf), (1, -1e9)])
def test_padding_counts_where_a_bias_hides_the_rest_of_a_row(heads, fill):
    def attend(x, bias):
        return pk.softmax(pk.where(pk.arange(512) >= 200, x @ pk.swapaxes(x, 1, 2) + bias, -1e9)) @ x

    bias = np.triu(np.full((heads, 512, 512), fill, "float32"), 1)
    assert_compiles_right(*built(attend, normal(2, 512, 4), bias))


def test_padding_counts_where_a_penalty_hides_the_rest_of_a_row():
    def attend(x, penalty):
        return pk.softmax(pk.where(pk.arange(512) >= 200, x @ pk.swapaxes(x, 1, 2) - penalty, -1e9)) @ x

    assert_compiles_right(*built(attend, normal(2, 512, 4), np.triu(np.full((512, 512), 2e9, "float32"), 1)))
