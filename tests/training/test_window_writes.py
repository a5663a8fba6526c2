"""Writes through windows, merged into one write, against NumPy."""

import numpy as np
import pytest

import pirkit as pk
from passes.window_writes import merge_window_writes
from pirkit.backend.preparation import lowered_copy

SHAPE = (3, 4, 40, 5)


def merged(write, shape=SHAPE):
    """The program of `write(x, i, positions)`, which returns a view to read afterwards."""
    with pk.Program() as prog:
        x = prog.input("x", shape, "float64")
        prog.output("view", write(x, prog.input("i", [], "int64"), prog.input("positions", [3], "int64")))
        prog.output("x", x)
    lowered = lowered_copy(prog)
    merge_window_writes(lowered.entry)
    pk.verify(lowered)
    return lowered


def assert_as_numpy(write, prog, i=2):
    feed = {
        "x": np.arange(np.prod(SHAPE), dtype=float).reshape(SHAPE),
        "i": np.int64(i),
        "positions": np.array([1, -1, 1]),
    }
    found = pk.interpret(prog, feed)
    np.testing.assert_array_equal(found["view"], write(*feed.values()), strict=True)
    np.testing.assert_array_equal(found["x"], feed["x"], strict=True)


def through(window, index):
    def write(x, i, positions):
        def filled(items):
            return tuple({"i": i, "p": positions}[item] if isinstance(item, str) else item for item in items)

        view = x[filled(window)] if window else x
        shape = view[filled(index)].shape
        view[filled(index)] = -np.arange(1.0, np.prod(shape) + 1).reshape(shape)
        return view

    return write


@pytest.mark.parametrize(
    ("window", "index"),
    [
        (np.s_[1,], np.s_[:, 7]),
        (np.s_[1,], np.s_[:, "i"]),
        (np.s_["i",], np.s_[:, "p"]),
        (np.s_["i",], np.s_[:, 7:9]),
        (np.s_[:, 1, ::-2], np.s_[:, "p", None]),
        ((), np.s_[:2, :, "i", 1:4]),
    ],
)
def test_a_write_through_a_window_is_one_write(window, index):
    prog = merged(through(window, index))
    assert prog.op_counts()["scatter"] + prog.op_counts()["update_slice"] == 1
    assert_as_numpy(through(window, index), prog)


def test_windows_of_windows_with_a_symbolic_length():
    def write(x, i, _):
        x[1][i][i] = 9
        return x[1]

    prog = merged(write, (3, 4, "length", 5))
    assert prog.op_counts()["scatter"] + prog.op_counts()["update_slice"] == 1
    assert_as_numpy(write, prog)


def test_a_position_is_checked_against_the_window():
    write = through(np.s_[:, :, 4:20], np.s_[:, :, "i"])
    with pytest.raises(IndexError, match=r"16.*size 16"):
        assert_as_numpy(write, merged(write), i=16)


def test_random_windows():
    rng = np.random.default_rng(0)
    basic = [0, -1, "i", None, np.s_[:], np.s_[:], np.s_[1:], np.s_[::-1], np.s_[:1], np.s_[::2], np.s_[2:0]]
    checked = 0
    while checked < 150:
        window, index = (
            tuple(items[k] for k in rng.integers(len(items), size=rng.integers(1, 5)))
            for items in (basic, [*basic, "p", "p"])
        )
        write = through(window, index)
        try:
            write(np.zeros(SHAPE), 2, np.array([1, -1, 1]))
        except (IndexError, TypeError):
            continue
        assert_as_numpy(write, merged(write))
        checked += 1
