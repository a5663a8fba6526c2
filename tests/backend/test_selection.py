"""Sorting and top-k against NumPy's stable sort."""

import numpy as np
import pytest

import pirkit as pk
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal

EDGES = [-np.inf, -2, -1e-45, -0.0, 0.0, 1e-45, 3, np.inf, np.nan, -np.nan]


def stable_order(x, axis, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, "stable")


def rows_of(rng, length, dtype):
    """Any bits; many ties; in order; against it; all equal."""
    bits = rng.integers(0, 256, length * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    ties = rng.choice(np.array(EDGES, dtype) if bits.dtype.kind == "f" else np.resize(bits, 3), length)
    return np.stack([bits, ties, np.sort(bits), np.sort(bits)[::-1], np.resize(bits[:1], length)])


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("float32", True), ("float32", False), ("float64", True), ("float16", False), ("uint32", True), ("int64", False)],
)
def test_any_count_of_any_length(dtype, largest):
    arrays, shapes = (np.zeros((1, 1), dtype), np.zeros(1, bool)), [("rows", "n"), ("k",)]
    prog, _ = built(lambda x, k: pk.topk(x, k.shape[0], largest=largest)[1], *arrays, shapes=shapes)
    run, rng = pk.compile(prog), np.random.default_rng(0)
    for length in (0, 1, 2, 15, 17, 64, 65, 128, 129, 200, 1000, 5003):
        x = rows_of(rng, length, dtype)
        expected = stable_order(x, 1, largest)
        for count in {min(each, length) for each in (0, 1, 8, 40, 100, length // 4, length)}:
            np.testing.assert_array_equal(run({"x0": x, "x1": np.zeros(count, bool)})["y0"], expected[:, :count])
    with pytest.raises(pk.PirError, match="at least k elements"):
        run({"x0": x[:, :3], "x1": np.zeros(4, bool)})


@pytest.mark.parametrize(("shape", "axis", "dtype"), [((3, 700, 90), 1, "float32"), ((40_000, 2), 0, "bool")])
def test_a_sort_along_any_axis(shape, axis, dtype):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)
    prog, feed = built(lambda x: (pk.argsort(x, axis, descending=True), pk.argsort(x, axis)[1:, 1:2]), x)
    whole, part = pk.compile(prog, threads=2)(feed).values()
    np.testing.assert_array_equal(whole, stable_order(x, axis, True))
    np.testing.assert_array_equal(part, stable_order(x, axis, False)[1:, 1:2])


def test_top_k_stores_only_k_of_each_row():
    prog, _ = built(lambda x: pk.topk(x * 2, 5)[1], normal(3, 1000))
    assert {value.type.size for kernel in kernels_of(prog) for value in kernel.writes} == {15}


def test_one_long_row_needs_no_room_for_idle_threads():
    prog, feed = built(pk.argsort, normal(100_000))
    alone, run = pk.compile(prog, threads=1), pk.compile(prog, threads=4)
    assert run.peak_bytes(feed) < 1.01 * alone.peak_bytes(feed)
    np.testing.assert_array_equal(run(feed)["y0"], np.argsort(feed["x0"], kind="stable"))


@pytest.mark.parametrize("right", [False, True])
def test_searchsorted_at_any_length(right):
    with pk.Program() as prog:
        steps, x = prog.input("steps", ["n"], "float32"), prog.input("x", [3, "m"], "float32")
        prog.output("y", pk.searchsorted(steps, x, right=right))
    run, rng = pk.compile(prog), np.random.default_rng(0)
    for count in (0, 1, 2, 7, 8, 100_000):
        steps, x = (
            np.sort(rng.integers(0, 50, count).astype("float32")),
            rng.integers(-2, 53, (3, 40)).astype("float32"),
        )
        x[0, :3] = np.nan, np.inf, -np.inf
        np.testing.assert_array_equal(
            run({"steps": steps, "x": x})["y"], steps.searchsorted(x, "right" if right else "left")
        )


def test_searchsorted_refuses_a_scalar_sequence():
    with pk.Program(), pytest.raises(pk.PirError, match="the sequence must have an axis"):
        pk.searchsorted(pk.ones([]), pk.ones([3]))


@pytest.mark.parametrize("shape", [(9, 20), (3, 9, 20), (2, 9, 3, 20)])
def test_an_index_that_is_expanded_over_the_last_axis(shape):
    axis, rng = min(len(shape) - 2, 1), np.random.default_rng(0)
    x, index = rng.standard_normal(shape, "float32"), rng.integers(-9, 9, (*shape[:-1], 1))

    def both(x, index):
        index = pk.broadcast_to(index, shape)
        return pk.take_along_axis(x, index, axis), pk.put_along_axis(x, index, x * 2, axis, "add")

    prog, feed = built(both, x, index)
    assert_compiles_right(prog, feed)
    assert "gather(float32" not in pk.compile(prog).source()
    with pytest.raises(IndexError, match="out of range"):
        pk.compile(prog)(feed | {"x1": index + 18})
