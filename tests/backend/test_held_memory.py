"""What runs hold is what `peak_bytes` plans. tracemalloc sees all of NumPy's allocations."""

import gc
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.runtime import arena, memory
from tests.onnx_in.models import model, read_onnx

MIB = 2**20
PYTHONS_OWN = MIB // 2
LAYERS, WIDTH = 12, 512


def state_write(x, number, prog):
    prog.buffer(f"seen{number}", np.zeros((64, WIDTH), "float32"))[0] = x[0]
    return x


def large_state_write(x, number, prog):
    prog.buffer(f"seen{number}", np.zeros((200, WIDTH), "float32"))[:100] = x[:100]
    return x


def sort(x, number, prog):
    return x + pk.argsort(x, 1).astype("float32") / WIDTH


def branch(x, number, prog):
    return pk.cond(x[0, 0] > 0, lambda: x * 2, lambda: x - 1)


def loop(x, number, prog):
    return pk.while_loop(lambda turn, x: turn < 2, lambda turn, x: [turn + 1, x * 0.5], [pk.zeros((), "int64"), x])[1]


def sort_of_ever_fewer_rows(x, number, prog):
    return sort(x[7:], number, prog)


def layers(between):
    with pk.Program() as prog:
        x = prog.input("x", ["n", WIDTH], "float32")
        for number in range(LAYERS):
            x = between(pk.tanh(x - x.mean(0)), number, prog)
        prog.output("y", x)
    return prog


def feed(rows):
    return {"x": np.random.default_rng(0).standard_normal((rows, WIDTH), "float32")}


def most_held(run, feeds):
    gc.collect()
    tracemalloc.start()
    try:
        for each in feeds:
            run(each)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("between", [state_write, large_state_write, sort, branch, loop, sort_of_ever_fewer_rows])
def test_layers_share_their_memory(between):
    prog, given = layers(between), feed(512)
    planned = pk.compile(prog, threads=1).peak_bytes(given)
    assert planned < LAYERS * MIB  # which the layers' results alone would take apart
    pk.compile(prog, threads=1)(given)  # compiles the kernels, and makes the state its own
    run = pk.compile(prog, threads=1, memory_budget=planned)
    run(feed(200))
    assert most_held(run, [given] * 3) <= planned + PYTHONS_OWN
    run = pk.compile(prog, threads=1)
    run(feed(200))
    assert most_held(run, [given] * 3) <= planned + 4 * MIB + PYTHONS_OWN


def test_later_runs_allocate_nothing():
    run, given = pk.compile(layers(state_write)), feed(512)
    for _ in range(2):
        kept = run(given)
    del kept
    assert most_held(run, [given] * 3) < PYTHONS_OWN


def test_results_that_are_kept_are_never_written_again():
    run = pk.compile(layers(sort))
    kept = [run(feed(rows))["y"] for rows in (64, 65, 64, 60, 64)]
    copies = [each.copy() for each in kept]
    for rows in (64, 65, 60, 64):
        run({"x": -feed(rows)["x"]})
    np.testing.assert_equal(kept, copies)


def test_a_budget_holds_while_the_sizes_and_the_variants_change():
    with pk.Program() as prog:
        x = start = prog.input("x", ["n", WIDTH], "float32")
        for _ in range(10):
            x = pk.tanh(x - x.mean(0))
        prog.output("y", pk.grad((x * x).sum(), [start])[0].sum(0))
    feeds = [feed(rows) for rows in (512, 700, 500, 700, 650)]
    budget = pk.compile(prog, threads=1).peak_bytes(feeds[0])
    run = pk.compile(prog, threads=1, memory_budget=budget)
    for each in (*feeds, feed(1)):
        run(each)
    assert most_held(run, feeds) <= budget + PYTHONS_OWN


def test_a_budget_holds_when_the_data_decides_a_size():
    with pk.Program() as prog:
        x, calls = prog.input("x", [1000], "float32"), prog.buffer("calls", np.zeros(4096, "int64"))
        calls[0] += 1
        y = start = pk.tanh(x[x > 0][:, None] * pk.arange(WIDTH).astype("float32") / WIDTH)
        for _ in range(8):
            y = pk.tanh(y - y.mean(0))
        prog.output("y", pk.grad((y * y).sum(), [start])[0].sum(0))
    few, many, too_many = ({"x": np.float32(count - np.arange(1000)) / count} for count in (100, 400, 1000))
    budget = int(0.9 * pk.compile(prog, threads=1).peak_bytes(many))
    expected = pk.compile(prog.clone())(many)["y"]
    run = pk.compile(prog, threads=1, memory_budget=budget)
    for each in (few, many):
        run(each)
    assert run.peak_bytes(many) <= budget
    assert most_held(run, [few, many, few]) <= budget + PYTHONS_OWN
    with pytest.raises(pk.PirError, match="cannot be met"):
        run(too_many)
    np.testing.assert_array_equal(run(many)["y"], expected)
    assert prog.state["calls"][0] == 6


def test_the_cases_of_a_broadcasting_model_share_one_budget():
    prog = read_onnx(model("(float[n, 512] x, float[m, 512] b) => (float[k, 512] y) { y = Add(x, b) }"))
    feeds = [feed(n) | {"b": feed(m)["x"]} for n, m in ((1024, 1024), (1, 1024), (1024, 1))]
    run = pk.compile(prog, threads=1, memory_budget=3 * MIB)
    for each in feeds:
        np.testing.assert_array_equal(run(each)["y"], each["x"] + each["b"])
    assert MIB < most_held(run, feeds) <= 3 * MIB


def test_a_cache_that_grows_at_every_call_is_seldom_planned_or_allocated_again(monkeypatch):
    with pk.Program() as prog:
        y = prog.input("new", [1, WIDTH], "float32")
        for number in range(4):
            cache = pk.concatenate([prog.input(f"past{number}", ["n", WIDTH], "float32"), y])
            prog.output(f"past{number}", cache)
            y = (pk.softmax(cache - cache.mean(0)) * cache).max(0, keepdim=True)
    run, given = pk.compile(prog), {f"past{number}": feed(100)["x"] for number in range(4)}
    calls = Counter()
    for module, name in ((arena, "_pack"), (memory.ArrayPool, "_allocate")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, name=name, call=original: calls.update([name]) or call(*a))
    for _ in range(100):
        last = given | {"new": feed(1)["x"]}
        given = run(last)
    for name, array in pk.interpret(prog, last).items():
        np.testing.assert_allclose(given[name], array, atol=1e-5)
    assert 1 <= calls["_pack"] <= 6 and 1 <= calls["_allocate"] <= 12
