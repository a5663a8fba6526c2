"""Threads, forks, Ctrl-C and very many calls."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.runtime import launch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def counter(size=8192):
    """Adds 1 to half of a buffer that is large enough to be written in place, then loops `turns` times."""
    with pk.Program() as prog:
        table, calls = prog.buffer("table", np.zeros(size, "int64")), prog.buffer("calls", np.zeros((), "int64"))
        turns = prog.input("turns", [], "int64")
        table[: size // 2] += 1
        calls += 1
        (done,) = pk.while_loop(lambda n: n != turns, lambda n: [n + 1], [table[0] - calls])
        prog.output("done", done)
    return prog


def assert_consistent(prog, calls=None):
    calls = int(prog.state["calls"]) if calls is None else calls
    assert (prog.state["calls"], set(prog.state["table"][:4096].tolist())) == (calls, {calls})


@contextmanager
def ctrl_c(after):
    """Python's handler of SIGINT, after so many seconds of this process's own time."""
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, after)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@pytest.fixture(params=["interpreter", "compiled"])
def runner(request):
    return pk.compile if request.param == "compiled" else lambda prog: lambda feed: pk.interpret(prog, feed)


def test_ctrl_c_ends_an_endless_loop_and_undoes_the_run(runner):
    run = runner(prog := counter())
    run({"turns": 2})
    with ctrl_c(after=0.05):
        run({"turns": -1})
    assert_consistent(prog, calls=1)
    assert run({"turns": 3})["done"] == 3
    assert_consistent(prog, calls=2)


def is_interrupted(call, lines):
    """Whether `call` gets as far as a Ctrl-C after so many lines of the executable and the state."""

    def trace(frame, event, argument):
        nonlocal lines
        lines -= event == "line" and frame.f_code.co_filename.endswith(("executable.py", "state.py"))
        if lines < 0:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_at_any_line_leaves_the_state_whole(runner):
    run = runner(prog := counter())
    run({"turns": 0})
    lines = 0
    while is_interrupted(lambda: run({"turns": 0}), lines):
        assert_consistent(prog)
        lines += 1
    assert lines > 10


def test_ctrl_c_at_any_line_restores_all_packed_weights_or_none():
    ones = np.ones((128, 128), "float32")
    with pk.Program() as prog:
        prog.output("y", prog.input("x", ones.shape, "float32") @ prog.parameter("a", ones) @ prog.parameter("b", ones))
    pk.compile(prog)({"x": ones})
    snapshot, lines = prog.clone().state, 0
    prog.state.update({"a": -ones, "b": -ones})
    while is_interrupted(lambda: prog.state.update(snapshot), lines):
        assert prog.state["a"][0, 0] == prog.state["b"][0, 0]
        prog.state.update({"a": -ones, "b": -ones})
        lines += 1
    assert lines > 10 and prog.state["a"][0, 0] == prog.state["b"][0, 0] == 1


def test_threads_make_the_first_call_together():
    with pk.Program() as prog:
        x, w = prog.input("x", ["n", 16], "float32"), prog.parameter("w", np.eye(16, dtype="float32"))
        y = x @ (w * 2)
        prog.output("y", pk.while_loop(lambda y: y.max() < 100, lambda y: [y * 2], [y[y > 0]])[0])
    run, barrier = pk.compile(prog, threads=2), threading.Barrier(8)

    def work(number):
        barrier.wait()
        x = np.random.default_rng(number).integers(-9, 9, (number + 1, 16)).astype("float32")
        expected = x[x > 0] * 2 ** np.ceil(np.log2(100 / x.max()))
        return all(np.array_equal(run({"x": x})["y"], expected) for _ in range(30))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def forks_go_on_while_a_thread_repeats(call, in_child):
    stop = threading.Event()
    call()

    def keep_running():
        while not stop.is_set():
            call()

    def child_is_right():
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)
                in_child()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            are_right = all(child_is_right() for _ in range(8))
        finally:
            stop.set()
        running.result()
    return are_right


def test_a_fork_while_another_thread_updates_the_state(runner):
    run = runner(prog := counter())

    def in_child():
        run({"turns": 1})
        assert_consistent(prog)

    assert forks_go_on_while_a_thread_repeats(lambda: run({"turns": 50}), in_child)


def test_a_fork_while_another_thread_updates_a_layer():
    layer, x = pk.BatchNorm(8), np.ones((64, 8, 32, 32), "float32")
    assert forks_go_on_while_a_thread_repeats(lambda: layer(x), lambda: np.testing.assert_array_equal(layer(x), 0))


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth_of_memory(sizes, calls):
    with pk.Program() as prog:
        x, total = prog.input("x", ["n", "m"], "float32"), prog.buffer("total", np.zeros((), "float32"))
        total += 1
        prog.output("y", pk.dropout(x).sum(1))
    run, data = pk.compile(prog, threads=2), np.ones(200 * 200, "float32")

    def memory_after(steps):
        for step in steps:
            rows, columns = divmod(step % sizes + 201, 200)
            run({"x": data[: rows * columns].reshape(rows, columns)})
        gc.collect()
        return np.array([sys.getallocatedblocks(), resident_bytes()])

    warm = memory_after(range(calls // 3))
    blocks, resident = memory_after(range(calls // 3, calls)) - warm
    assert prog.state["total"] == calls
    return blocks, resident


@pytest.mark.parametrize(("sizes", "calls"), [(3, 100_000), (10**9, 12_000)], ids=["few sizes", "ever new sizes"])
def test_many_calls_do_not_grow_memory(sizes, calls):
    # In a process of its own: on a heap that other tests have left, free pages become resident as they are reused.
    script = f"import runpy, sys; print(*runpy.run_path(sys.argv[1])['growth_of_memory']({sizes}, {calls}))"
    done = subprocess.run([sys.executable, "-c", script, __file__], capture_output=True, text=True, check=True)
    blocks, resident = map(int, done.stdout.split())
    assert blocks < calls // 3 and resident < 2**21


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_kernel_that_would_take_an_hour(threads):
    with pk.Program() as prog:
        x, y = prog.input("x", ["n"], "float32"), prog.input("y", ["m"], "float32")
        prog.output("z", pk.tanh(x[:, None] - y).sum(1))
    run, small = pk.compile(prog, threads=threads), {"x": np.ones(3, "float32"), "y": np.ones(2, "float32")}
    run(small)
    large = {"x": np.zeros(50_000_000, "float32"), "y": np.ones(100_000, "float32")}
    with ctrl_c(after=0.05):
        run(large)
    assert run(small)["z"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: pk.tanh(x[:, None] - x).sum(),
        lambda x, y: pk.tanh(y[:, None, None] + x[:, None] - x).max((1, 2)),
        lambda x, y: (pk.arange(x.shape[0] * x.shape[0]) % 7).sum(),
    ],
    ids=["one sum", "a few rows", "one loop"],
)
def test_ctrl_c_ends_one_unit_that_would_take_an_hour(function, threads):
    with pk.Program() as prog:
        prog.output("z", function(prog.input("x", ["n"], "float32"), prog.input("y", ["m"], "float32")))
    run, small = pk.compile(prog, threads=threads), {"x": np.float32([0, 1, 3]), "y": np.float32([1, 2])}
    run(small)
    for _ in range(2):  # the first may be interrupted as it compiles
        with ctrl_c(after=0.3):
            run(small | {"x": np.zeros(10_000_000, "float32")})
    np.testing.assert_allclose(run(small)["z"], pk.interpret(prog, small)["z"], atol=1e-6)


def test_kernels_that_poll_give_the_same_bits(monkeypatch):
    rng = np.random.default_rng(0)
    feed = {"x": rng.standard_normal((70, 300), "float32"), "w": rng.standard_normal((300, 900), "float32")}
    with pk.Program() as prog:
        y = prog.input("x", ["n", 300], "float32") @ prog.input("w", [300, 900], "float32")
        prog.output("y", pk.softmax(y)), prog.output("total", pk.tanh(y[:, :, None] - y[0]).sum())
    plain = pk.compile(prog, threads=2)(feed)
    monkeypatch.setattr(launch, "_LONG_WORK", 0)
    monkeypatch.setattr(launch, "_LONG_PRODUCT_WORK", 0)
    np.testing.assert_equal(pk.compile(prog, threads=2)(feed), plain)


INTERRUPTED_IMPORTS = """
import os, signal, sys, time
import numpy as np
import pirkit as pk

def interrupt(event, arguments):
    if event == "import" and arguments[0] == sys.argv[1] and not interrupts:
        os.kill(os.getpid(), signal.SIGINT)
        while not interrupts:
            time.sleep(0.01)

with pk.Program() as prog:
    prog.output("y", prog.input("x", [], "float32") + 1)
interrupts, y = [], None
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
while y is None:
    try:
        y = pk.compile(prog)({"x": np.float32(1)})["y"]
    except KeyboardInterrupt:
        interrupts.append(1)
print(y, len(interrupts))
"""


@pytest.mark.parametrize("module", ["llvmlite.binding.targets", "numba.core.types.containers"])
def test_ctrl_c_while_the_first_run_imports_the_compiler(module, tmp_path):
    command, environment = [sys.executable, "-c", INTERRUPTED_IMPORTS, module], {"PIRKIT_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.stdout == "2.0 1\n", done.stderr
