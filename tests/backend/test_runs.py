"""What a call may and may not do to arrays and to the program's state."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pirkit as pk
from tests.backend.programs import built, kernel_count, normal


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_returned_array_is_never_overwritten(size):
    prog, _ = built(lambda x: x + 1, normal(size))
    run = pk.compile(prog)
    whole = [run({"x0": np.full(size, step, "float32")})["y0"] for step in range(4)]
    views = [run({"x0": np.full(size, step, "float32")})["y0"][1:] for step in range(4)]
    for _ in range(4):
        run({"x0": np.full(size, 9, "float32")})
    assert [set(array.tolist()) for array in whole + views] == [{1}, {2}, {3}, {4}] * 2


def test_outputs_share_memory_with_nothing():
    with pk.Program() as prog:
        x, w = prog.input("x", [4], "float32"), prog.parameter("w", normal(4))
        y = x + 1
        for name, value in {"a": x, "b": w, "c": y, "d": y.reshape(2, 2), "e": w * 2, "f": pk.ones(4)}.items():
            prog.output(name, value)
    run, feed = pk.compile(prog), {"x": normal(4)}
    expected = pk.interpret(prog, feed)
    for _ in range(2):
        for name, array in run(feed).items():
            np.testing.assert_array_equal(array, expected[name])
            array[...] = 99


def _cache_program(fixed_row):
    with pk.Program() as prog:
        cache = prog.buffer("cache", np.zeros((2048, 256), "float32"))
        row, look = prog.input("row", [256], "float32"), prog.input("look", [], "int64")
        place = prog.input("place", [], "int64")
        cache[5 if fixed_row else place] = row
        prog.output("seen", cache[look])
    return prog


def _cache_feed(value, look=5):
    return {"row": np.full(256, value, "float32"), "place": np.array(5), "look": np.array(look)}


@pytest.mark.parametrize("fixed_row", [False, True])
def test_writing_a_row_of_a_buffer_costs_a_row(fixed_row):
    run = pk.compile(_cache_program(fixed_row))
    run(_cache_feed(1))
    tracemalloc.start()
    seen = run(_cache_feed(2))["seen"]
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(seen.tolist()) == {2}
    assert max(allocated, run.peak_bytes(_cache_feed(2))) < 50_000


@pytest.mark.parametrize("fixed_row", [False, True])
def test_a_write_in_place_spares_snapshots_and_is_undone_when_the_run_fails(fixed_row):
    prog = _cache_program(fixed_row)
    run = pk.compile(prog)
    run(_cache_feed(1))
    snapshot = prog.state["cache"]
    run(_cache_feed(2))
    with pytest.raises(IndexError, match="9999"):
        run(_cache_feed(3, look=9999))
    assert (snapshot[5, 0], prog.state["cache"][5, 0], prog.state["cache"].sum()) == (1, 2, 512)


def test_a_loop_writes_its_carry_in_place_but_not_the_callers_array():
    def fill(table):
        def step(row, table):
            table[row] = table[row - 1] + 1
            return row + 1, table

        return pk.while_loop(lambda row, _: row < 50, step, [pk.ones((), "int64"), table])[1]

    prog, feed = built(fill, np.zeros((50, 4096), "float32"))
    run = pk.compile(prog)
    assert run(feed)["y0"][:, 7].tolist() == list(range(50))
    assert not feed["x0"].any()
    assert run.peak_bytes(feed) < 1.2 * feed["x0"].nbytes


@pytest.mark.parametrize("index", [7, -8, 2**62])
def test_an_index_out_of_range_is_reported(index):
    prog, feed = built(lambda x, ids: pk.exp(x[ids]), normal(7, 3), np.array([0] * 20 + [index]))
    with pytest.raises(IndexError, match=rf"index {index} is out of range for an axis of size 7\n.*test_runs.py"):
        pk.compile(prog)(feed)


def test_of_several_lookups_in_a_kernel_the_one_that_failed_is_named():
    def embed(words, kinds, ids):
        first = words[ids]
        return first + kinds[ids]

    prog, feed = built(embed, normal(9, 4), normal(2, 4), np.array([0, 5]))
    assert kernel_count(prog) == 1
    with pytest.raises(IndexError, match=rf"size 2\n.*test_runs.py:{embed.__code__.co_firstlineno + 2}\b"):
        pk.compile(prog)(feed)


def test_requirements_on_sizes_are_checked():
    prog, _ = built(lambda x: x.reshape(-1, 4), normal(8), shapes=[("n",)])
    with pytest.raises(pk.PirError, match="n = 7"):
        pk.compile(prog)({"x0": normal(7)})


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(pk.PirError, match="threads"):
        pk.compile(built(pk.exp, normal(2))[0], threads=threads)


def test_calls_from_many_threads_and_after_a_fork():
    prog, _ = built(lambda x: pk.softmax(x @ x.T).sum(0), normal(1, 64), shapes=[("n", 64)])
    run = pk.compile(prog, threads=2)
    feeds = [{"x0": normal(rows, 64)} for rows in range(150, 166)]
    expected = [run(feed)["y0"] for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        for actual, wanted in zip(pool.map(run, feeds * 5), expected * 5, strict=True):
            np.testing.assert_array_equal(actual["y0"], wanted)
    if (child := os.fork()) == 0:
        os._exit(0 if np.array_equal(run(feeds[0])["y0"], expected[0]) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_runs_that_update_state_take_turns():
    with pk.Program() as prog:
        count = prog.buffer("count", np.zeros((), "int64"))
        count += 1
    run = pk.compile(prog)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [{}] * 400))
    assert prog.state["count"] == 400


def test_the_peak_follows_sizes_that_come_from_data_and_leaves_the_state_alone():
    with pk.Program() as prog:
        x, calls = prog.input("x", [10_000], "float32"), prog.buffer("calls", np.zeros((), "int64"))
        calls += 1
        prog.output("y", x[x > 0][:, None] * pk.ones(100))
    run = pk.compile(prog)
    few, many = (run.peak_bytes({"x": (np.arange(10_000) < n).astype("float32")}) for n in (10, 5000))
    assert few < 100_000 < 5000 * 100 * 4 <= many
    assert prog.state["calls"] == 0


def test_an_index_is_checked_even_if_its_element_is_then_dropped():
    prog, feed = built(lambda x, ids: (x[ids] + 1)[:1], normal(3, 4), np.array([0, 9]))
    with pytest.raises(IndexError, match="index 9"):
        pk.compile(prog)(feed)


def test_a_size_that_nothing_gives_is_named():
    with pk.Program() as prog:
        prog.output("y", pk.zeros(["q"]))
    with pytest.raises(pk.PirError, match="size q is unknown"):
        pk.compile(prog)({})


def test_a_value_that_is_returned_twice_is_copied_by_its_kernel():
    def twice(x):
        y = x + 1
        return y, y, y.reshape((-1,))

    prog, feed = built(twice, normal(70, 90))
    first, second, flat = pk.compile(prog)(feed).values()
    first[...] = 0
    np.testing.assert_array_equal(second, feed["x0"] + 1)
    assert not np.shares_memory(second, flat)
    assert kernel_count(prog) == 1
