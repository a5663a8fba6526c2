"""Windows, positions of extremes, running sums and gathers, whose vectors lie across the axis that they work on."""

import itertools

import numpy as np
import pytest

import pirkit as pk
from pir.ops import windows
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal


def with_edges(*shape, dtype="float32"):
    """Many ties, and a few of each special value."""
    values = [-2, -0.0, 0.0, 1, 3, -np.inf, np.inf, np.nan]
    return np.random.default_rng(shape).choice(values, shape, p=[0.194] * 5 + [0.01] * 3).astype(dtype)


def primitives_of(prog):
    return [op.name for kernel in kernels_of(prog) for op in kernel.ops]


@pytest.mark.parametrize("shape", [(2, 3, 11, 37), ("n", 3, "h", "w")])
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: pk.max_pool2d(x, 5, 1, 2),
        lambda x: pk.max_pool2d(x, (2, 3), (3, 2), 1, ceil_mode=True, dilation=(2, 1)),
        lambda x: pk.avg_pool2d(x, 3, (1, 3), 1),
        lambda x: windows(pk.pad(x, [1, 2, 1, 0], value=2.0), [2, 3], [2, 4], [1, 4], [1, 1]).sum((4, 5)),
    ],
)
def test_small_windows_are_shifted_slices(pool, shape):
    prog, feed = built(pool, with_edges(2, 3, 11, 37), shapes=[shape])
    assert_compiles_right(prog, feed, 1e-6)
    assert "unfold" not in primitives_of(prog)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int32"])
def test_positions_of_extremes_take_one_pass(dtype):
    x = with_edges(3, 21, 70, dtype=dtype) if "float" in dtype else (normal(3, 21, 70) * 2).astype("int8").astype(dtype)
    prog, feed = built(lambda x: (pk.argmax(x, 1), pk.argmin(x, 0)), x)
    np.testing.assert_equal(list(pk.compile(prog)(feed).values()), [x.argmax(1), x.argmin(0)])
    assert sum(name.startswith("reduce") for name in primitives_of(prog)) == 2


def test_positions_of_maxima_in_padded_windows():
    x = with_edges(2, 3, 9, 41)
    x[0, 0] = -np.inf
    assert_compiles_right(*built(lambda x: pk.max_pool2d(x, 3, 2, 1, return_mask=True), x), 0)


@pytest.mark.parametrize("shape", [(5, 7, 150), (2, 40, 33), (40, 2000)])
def test_each_lane_keeps_its_own_total(shape):
    assert_compiles_right(*built(lambda x: (pk.softmax(x, -2), x.prod(-2), x.min(-2)), normal(*shape)))


def test_a_running_sum_along_rows_adds_in_order():
    x = normal(3, 1001) * np.float32(10) ** (np.arange(1001, dtype="float32") % 9)
    prog, feed = built(lambda x: (pk.cumsum(x, 1), pk.grad(pk.cumsum(x, 1), [x], x)[0]), x, shapes=[("n", "t")])
    assert_compiles_right(prog, feed, 0)
    for length in (3, 17, 1001):
        cancelling = np.resize(np.array([1e30, -1e30, 1, 3e20, 0, -3e20, 2], "float32"), (3, length))
        assert_compiles_right(prog, {"x0": cancelling}, 0)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float64"])
def test_running_sums_of_each_kind(dtype):
    x = (normal(5, 77) * 30).astype(dtype)
    assert_compiles_right(*built(lambda x: pk.cumsum(x, 1, dtype), x), 0)


@pytest.mark.parametrize("step", [-1, 2, 3, 4])
def test_short_strides_at_every_length(step):
    prog, _ = built(lambda x, y: (x[::step], pk.pad(y, [3, 2])[::step]), normal(1), normal(1) > 0, shapes=[["n"]] * 2)
    run = pk.compile(prog)
    assert "load_shuffled(" in run.source()
    for length in range(150):
        x = normal(length)
        np.testing.assert_equal(list(run({"x0": x, "x1": x > 0}).values()), [x[::step], np.pad(x > 0, [3, 2])[::step]])


def test_rows_that_share_their_indices():
    prog, _ = built(lambda x, i: pk.pad(x[:, i], [0, 0, 2, 0]), normal(1, 1), np.arange(1), shapes=[("m", "n"), ("k",)])
    run, rng, x = pk.compile(prog), np.random.default_rng(0), normal(70, 90)
    for spread in (1, 7, 8, 9, 15, 16, 17, 60):
        for count in (1, 16, 45):
            index = rng.integers(90 - spread, 90, count) - rng.choice([0, 90], count)
            np.testing.assert_array_equal(run({"x0": x, "x1": index})["y0"], np.pad(x[:, index], [(0, 0), (2, 0)]))
    with pytest.raises(IndexError, match="index 90"):
        run({"x0": x, "x1": np.array([88, 89, 90])})


def test_each_width_gathers_neighbours_in_pairs():
    prog, _ = built(
        lambda x, i, j: x[i] - 2 * x[j], normal(1), np.arange(1), np.arange(1), shapes=[["n"], ["k"], ["k"]]
    )
    run, rng = pk.compile(prog), np.random.default_rng(0)
    assert "gather_pairs(" in run.source()
    for size, count, steps in itertools.product([1, 2, 90], [1, 16, 45], [[0], [1], [0, 1], [1] * 20 + [2], [0, -1]]):
        x, i = normal(size), rng.integers(size, size=count)
        j = np.clip(i + rng.choice(steps, count), 0, size - 1)
        np.testing.assert_array_equal(run({"x0": x, "x1": i, "x2": j})["y0"], x[i] - 2 * x[j])
    with pytest.raises(IndexError, match="index 90"):
        run({"x0": x, "x1": np.array([88, 89]), "x2": np.array([89, 90])})


def test_a_gather_of_rows_and_then_columns_is_one_that_checks_both():
    x, rows, columns = normal(3, 9, 40), np.arange(20) % 9 - 3, np.arange(70) // 2
    prog, feed = built(lambda x, i, j: pk.take(pk.take(x, i, 1), j, 2), x, rows, columns)
    run = pk.compile(prog)
    np.testing.assert_array_equal(run(feed)["y0"], x[:, rows][:, :, columns])
    assert primitives_of(prog).count("gather") == 1 and "gather_near(" in run.source()
    for name in ("x1", "x2"):
        with pytest.raises(IndexError, match="out of range"):
            run(feed | {name: feed[name] + 6})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, grid: pk.grid_sample(x, grid),
        lambda x, w, grid: pk.roi_align(x, abs(grid[0, :, :2].reshape((-1, 4))) * 5, pk.full([2], 3), 3, 1.0, 2),
        lambda x, w, grid: pk.conv2d(pk.interpolate(pk.conv2d(x, w), scale_factor=2, mode="bilinear"), w),
        lambda x, w, grid: pk.conv2d(pk.pad(pk.conv2d(x, w), [1] * 4, "reflect"), w),
    ],
)
def test_gathers_with_the_channels_last(function):
    prog, feed = built(function, normal(2, 17, 5, 6), normal(17, 17, 1, 1), normal(2, 6, 7, 2))
    assert_compiles_right(prog, feed)
    gathers = [op for kernel in kernels_of(prog) for op in kernel.ops if op.name == "gather"]
    assert {op.result.shape[-1] for op in gathers if op.operands[0].ndim == 4} == {17}
