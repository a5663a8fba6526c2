"""Every task runs exactly once, in step order, whoever else is using the pool."""

import ctypes
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pirkit.backend.native import StepTable, driver, load_kernels
from pirkit.backend.native.pool import POOL

# Adds 1 to the mirror image of another row, so that a step reads what other threads wrote in the one before.
MIRROR = """
def kernel(args, begin, end, scratch):
    for i in range(begin, end):
        set_word(word(args, 1), i, word(word(args, 0), word(args, 2) - 1 - i) + 1)
"""
RECORD = """
def kernel(args, begin, end, scratch):
    for i in range(begin, end):
        atomic_add(word(args, 0), 3 * i, 1)
        set_word(word(args, 0), 3 * i + 1, end - begin)
        set_word(word(args, 0), 3 * i + 2, scratch)
"""
# Each task waits until all have begun, so this ends only if that many threads take part.
MEET = """
def kernel(args, begin, end, scratch):
    atomic_add(word(args, 0), 0, 1)
    for attempt in range(50_000_000):
        if atomic_word(word(args, 0), 0) == word(args, 1):
            set_word(word(args, 0), 1 + begin, scratch)
            return
        sched_yield()
"""
CHECK = """
def kernel(args, begin, end, scratch):
    for i in range(begin, end):
        checked_index(args, load(int64, 1, word(args, 0), i), word(args, 1), False)
"""


def mirror(threads, size=61, rounds=100):
    (kernel,) = load_kernels([MIRROR])
    table = StepTable([(kernel, 2, 3, [0, 1, 2]), (kernel, 2, 4, [1, 0, 2])] * rounds, [0, 1])

    def run():
        values = np.arange(size)
        assert table.run(np.array([0, 0, size, 1, 7]), [values, np.zeros_like(values)], threads, 0, 0) is None
        np.testing.assert_array_equal(values, np.arange(size) + 2 * rounds)

    return run


def meet(threads):
    table, board = StepTable([(*load_kernels([MEET]), 1, 2, [0, 1])], [0]), np.zeros(1 + threads, np.int64)
    table.run(np.array([0, threads, 1]), [board], threads, 640, 64)
    assert sorted(board[1:]) == [640 + 64 * t for t in range(threads)]


def test_each_unit_runs_once_with_the_scratch_of_a_thread_of_this_run():
    table = StepTable([(*load_kernels([RECORD]), 1, 2, [0])], [0])
    rng = np.random.default_rng(0)
    for units, grain, threads in rng.integers([0, 0, 1], [300, 20, 6], (1000, 3)).tolist():
        record = np.zeros((300, 3), np.int64)
        table.run(np.array([0, units, grain]), [record], threads, 640, 64)
        visits, sizes, scratch = record[:units].T
        assert (visits == 1).all() and not record[units:].any()
        assert (sizes <= max(grain, 1)).all()
        assert set(scratch) <= {640 + 64 * t for t in range(threads)}


def test_more_tasks_than_a_share_can_count():
    source = "def kernel(args, begin, end, scratch):\n    set_word(scratch, 0, word(scratch, 0) + end * (end - begin))"
    units, sums = (1 << 24) + 5, np.zeros((2, 32), np.int64)
    StepTable([(*load_kernels([source]), 0, 1, [])], []).run(np.array([units, 1]), [], 2, sums.ctypes.data, 256)
    assert sums.sum() == units * (units + 1) // 2


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_step_sees_all_of_the_one_before(threads):
    mirror(threads, rounds=2000)()


def test_idle_workers_sleep_and_wake():
    for _ in range(3):
        meet(3)
        while not all(POOL._words[driver.ASLEEP + t * driver.SLOT] for t in range(1, POOL.threads)):
            time.sleep(0.001)


def test_python_threads_share_a_table():
    run = mirror(3)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: run(), range(200)))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_fault_ends_the_run_after_its_step(threads):
    check, record = load_kernels([CHECK, RECORD])
    table = StepTable([(record, 4, 4, [1]), (check, 2, 4, [0, 3]), (record, 4, 4, [1])], [0, 1])
    indices, visits, cells = np.zeros(100, np.int64), np.zeros(3, np.int64), np.array([0, 0, 100, 5, 1])
    indices[[20, 90]] = 8
    assert table.run(cells, [indices, visits], threads, 0, 0) == (1, 8, 5)
    assert visits[0] == 1
    assert table.run(cells, [indices * 0, visits], threads, 0, 0) is None


def test_an_interrupt_ends_a_long_run_and_frees_the_pool():
    source = (
        "def kernel(args, begin, end, scratch):\n    for i in range(100000):\n        atomic_add(word(args, 0), 0, 1)"
    )
    table, count = StepTable([(*load_kernels([source]), 1, 2, [0])] * 50_000, [0]), np.zeros(1, np.int64)
    meet(2)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            table.run(np.array([0, 2, 1]), [count], 2, 0, 0)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert count[0] < 2 * 100_000 * 50_000
    meet(2)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupt_skips_the_rest_of_a_steps_tasks(threads):
    """The fifth task raises the signal, and each takes 10 ms."""
    source = """
def kernel(args, begin, end, scratch):
    clock = stack_words(2)
    atomic_add(word(args, 0), 0, 1)
    if begin == 4:
        call_kernel(word(args, 1), word(args, 2), 0, 0, 0)
    start = clock_gettime(1, clock) + word(clock, 0) * 1000000000 + word(clock, 1)
    while clock_gettime(1, clock) + word(clock, 0) * 1000000000 + word(clock, 1) < start + 10000000:
        pause()
"""
    table, count = StepTable([(*load_kernels([source]), 1, 2, [0, 3, 4])], [0]), np.zeros(1, np.int64)
    raise_signal = ctypes.cast(ctypes.CDLL(None)["raise"], ctypes.c_void_p).value
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            table.run(np.array([0, 1000, 1, raise_signal, signal.SIGUSR1]), [count], threads, 0, 0)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert 5 <= count[0] < 500


@pytest.mark.parametrize("is_flushing", [True, False])
def test_workers_compute_in_the_callers_float_mode(is_flushing):
    torch = pytest.importorskip("torch")
    square = "store(word(args, 3), begin, load(float32, 1, word(args, 2), 0) * load(float32, 1, word(args, 2), 0))"
    source = MEET.replace("    atomic_add", f"    {square}\n    atomic_add")
    table = StepTable([(*load_kernels([source]), 1, 2, [0, 1, 3, 4])], [0, 3, 4])
    try:
        for flushes in (not is_flushing, is_flushing):
            tiny, squares = np.float32([1e-20]), np.ones(3, np.float32)
            torch.set_flush_denormal(flushes)
            table.run(np.array([0, 3, 1, 0, 0]), [np.zeros(4, np.int64), tiny, squares], 3, 0, 0)
            assert squares.tobytes() == np.repeat(tiny * tiny, 3).tobytes()
    finally:
        torch.set_flush_denormal(False)


def test_unfit_arguments_are_refused():
    table = StepTable([(*load_kernels([RECORD]), 1, 2, [0])], [0])
    cells, array = np.zeros(3, np.int64), np.zeros(3)
    unfit_cells = [cells[:2], cells.astype(float), np.zeros(6, np.int64)[::2], np.zeros((3, 1), np.int64)]
    for arguments in [
        (cells, []),
        (cells, [array] * 2),
        (cells, [np.float32(1)]),
        *((c, [array]) for c in unfit_cells),
    ]:
        with pytest.raises(ValueError, match="3 contiguous int64 cells and 1 NumPy arrays"):
            table.run(*arguments, 1, 0, 0)
    with pytest.raises(TypeError):
        table.run(cells, [array], 1, None, 0)
    with pytest.raises(ValueError, match="negative"):
        StepTable([], [-1])
    assert StepTable([], []).run(cells, [], 1, 0, 0) is None


def test_a_fork_gets_its_own_workers_and_both_exit_in_mid_run(python):
    meet(2), mirror(2)
    script = f"""
import os, runpy, threading
tests = runpy.run_path({__file__!r})
meet, run = tests["meet"], tests["mirror"](3, rounds=2000)
def forever():
    while True:
        run()
meet(3)
threading.Thread(target=forever, daemon=True).start()
run()
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    meet(3)
    run()
"""
    assert python("-c", script) == "0"
