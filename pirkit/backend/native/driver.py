"""The four kernels that run all others, and the layout of the memory that they share.

A step's tasks are dealt out as one contiguous *share* for each thread. A thread claims from the front of its own and
then steals from the back of the others'. So successive steps keep their rows in one core's cache, and the caller
never waits for a worker that has not woken: it takes that worker's share itself.
"""

from enum import IntEnum

from pirkit.system import CLOCK, COARSE_CLOCK, IS_MAIN_THREAD

MAX_THREADS = 1024
_LINE = 16  # words that the prefetcher moves together; what different threads write lies this far apart

# A run's words, which lie before its kernels' arguments. CALLER is the thread that started it, and PYTHON its state.
POLL_KERNEL, INTERRUPTED, CALLER, PYTHON, DEADLINE = range(-9, -4)
FAULT_STEP, FAULT_INDEX, FAULT_SIZE, FAULT_RAISED = range(-4, 0)

# A step table is this header, the cells of the arrays, and then each step: its header and its arguments' cells.
POOL, TABLE_POLL, ARRAY_TYPE, TABLE_END, ARRAY_COUNT, CELL_COUNT, MOST_ARGUMENTS, TABLE_HEADER = range(8)
STEP_KERNEL, STEP_UNITS, STEP_GRAIN, STEP_ARGUMENTS, STEP_HEADER = range(5)


class Control(IntEnum):
    """What a step does in place of a kernel, with the three other words of its header: a, b and c."""

    ADD = 1  # cell a becomes cell b + cell c
    SWAP = 2  # of cells a and b
    COPY = 3  # as many bytes as cell c says, to the address in cell a from that in cell b
    JUMP_IF_ZERO = 4  # to step a, if cell b is 0
    JUMP_IF_FALSE = 5  # to step a, if the byte at the address in cell b is 0
    STOP_IF_ZERO = 6  # a fault, if cell a is 0


# The pool. HELD is the thread count of the run that holds it, or 0; EPOCH counts the steps dealt out.
HELD, WORK_KERNEL = range(2)
EPOCH, THREADS, KERNEL, ARGS, START, STOP, GRAIN, SCRATCH, STRIDE, FLOAT_MODE = range(_LINE, _LINE + 10)
PENDING = 2 * _LINE
# Thread t's words are these plus t * SLOT.
SHARE, ASLEEP, LOCK = range(3 * _LINE, 3 * _LINE + 3)
SLOT = _LINE
POOL_WORDS = SHARE + MAX_THREADS * SLOT

# A share is (threads, front, back) in one word. With the step's thread count in it, a worker that is late from an
# earlier run cannot claim a task in a run that has no scratch for it.
_BITS = 24
_MOST_CLAIMS = (1 << _BITS) - 1

_WAVE = 2048  # tasks for each thread; a step with more runs in waves
_SERIAL_ROUNDS = 16  # of loops with no shared step, after which the workers may sleep or serve others
_SPINS = 64  # between looks at the clock
_YIELD_AFTER_NS = 20_000
_SLEEP_AFTER_NS = 200_000
_SIGNALS_EVERY_NS = 50_000_000

# An ndarray's fields follow the object header, whose last word is the type.
_DATA = object.__basicsize__ // 8
_TYPE, _NDIM, _SHAPE, _STRIDES = _DATA - 1, _DATA + 1, _DATA + 2, _DATA + 3

_NANOSECONDS = "clock_gettime({}, clock) + word(clock, 0) * 1000000000 + word(clock, 1)"
NOW, _ROUGHLY_NOW = _NANOSECONDS.format(CLOCK), _NANOSECONDS.format(COARSE_CLOCK)

# Let Python handle signals, if it is time to. Only the main thread does. Any other might be ended when it asks for the
# GIL at exit, while workers still read its stack.
POLL = f"""
def kernel(run, unused, unused_too, unused_also):
    clock = stack_words(2)
    if PyThread_get_thread_ident() != word(run, {CALLER}) or atomic_word(run, {INTERRUPTED}):
        return
    now = {_ROUGHLY_NOW}
    deadline = word(run, {DEADLINE})
    if now > deadline:
        set_word(run, {DEADLINE}, now + {_SIGNALS_EVERY_NS})
        if deadline and {IS_MAIN_THREAD}:
            PyEval_RestoreThread(word(run, {PYTHON}))
            if PyErr_CheckSignals():
                publish_word(run, {INTERRUPTED}, 1)
            set_word(run, {PYTHON}, PyEval_SaveThread())
"""

# Run tasks of the current step until none is left to claim. The step's description is read only after a claim,
# since it cannot change while a claim is pending. An interrupted run's tasks are still claimed, but skipped.
WORK = f"""
def kernel(pool, me, unused, unused_too):
    threads = atomic_word(pool, {THREADS})
    spare = stack_words(1)
    done = 0
    for turn in range(threads):
        slot = {SHARE} + (me + turn) % threads * {SLOT}
        while True:
            share = atomic_word(pool, slot)
            front = (share >> {_BITS}) & {_MOST_CLAIMS}
            back = share & {_MOST_CLAIMS}
            if (front >= back) | (me >= share >> {2 * _BITS}):
                break
            if compare_and_swap(pool, slot, share, share + {1 << _BITS} if turn == 0 else share - 1):
                begin = word(pool, {START}) + (front if turn == 0 else back - 1) * word(pool, {GRAIN})
                end = min(begin + word(pool, {GRAIN}), word(pool, {STOP}))
                scratch = word(pool, {SCRATCH}) + me * word(pool, {STRIDE})
                args = word(pool, {ARGS})
                if me == 0:
                    call_kernel(word(args, {POLL_KERNEL}), args, 0, 0, 0)
                elif done == 0 and float_mode(spare) != word(pool, {FLOAT_MODE}):
                    set_float_mode(spare, word(pool, {FLOAT_MODE}))
                if not atomic_word(args, {INTERRUPTED}):
                    call_kernel(word(pool, {KERNEL}), args, begin, end, scratch, args)
                done += 1
    if done:
        atomic_add(pool, {PENDING}, -done)
"""

# A worker's whole life. It sleeps on one of CPython's locks, which needs no GIL to take or release.
WORKER = f"""
def kernel(pool, me, unused, unused_too):
    clock = stack_words(2)
    slot = pool + 8 * {SLOT} * me
    seen = 0
    idle_since = 0
    while True:
        for spin in range({_SPINS}):
            epoch = atomic_word(pool, {EPOCH})
            if epoch != seen:
                seen = epoch
                if me < atomic_word(pool, {THREADS}):
                    call_kernel(word(pool, {WORK_KERNEL}), pool, me, 0, 0)
                    idle_since = 0
            pause()
        now = {NOW}
        if idle_since == 0:
            idle_since = now
        if (now - idle_since > {_SLEEP_AFTER_NS}) & (me >= atomic_word(pool, {HELD})):
            # A run that took the pool before the flag went up did not see it. Whoever lowers the flag decides.
            atomic_add(slot, {ASLEEP}, 1)
            if me >= atomic_word(pool, {HELD}) or not compare_and_swap(slot, {ASLEEP}, 1, 0):
                PyThread_acquire_lock(word(slot, {LOCK}), 1)
            idle_since = 0
        elif now - idle_since > {_YIELD_AFTER_NS}:
            sched_yield()
"""

# A CPython METH_FASTCALL method of the table's array, `(cells, threads, scratch, stride, *arrays)`: a call through
# ctypes would cost more than a small step. It returns 0, the fault's words as bytes, or 1 for unfit arguments.
RUN = f"""
def kernel(owner, argv, argc, unused):
    table = word(owner, {_DATA})
    arrays = word(table, {ARRAY_COUNT})
    if argc != 4 + arrays:
        return PyLong_FromLongLong(1)
    for i in range(-1, arrays):
        if not PyType_IsSubtype(word(word(argv, 0 if i < 0 else 4 + i), {_TYPE}), word(table, {ARRAY_TYPE})):
            return PyLong_FromLongLong(1)
    given = word(argv, 0)
    if integer(load(int32, 1, given, {2 * _NDIM})) != 1:
        return PyLong_FromLongLong(1)
    length = word(word(given, {_SHAPE}), 0)
    if (length < word(table, {CELL_COUNT})) | ((length > 1) & (word(word(given, {_STRIDES}), 0) != 8)):
        return PyLong_FromLongLong(1)
    threads = min(PyLong_AsLongLong(word(argv, 1)), {MAX_THREADS})
    scratch = PyLong_AsLongLong(word(argv, 2))
    stride = PyLong_AsLongLong(word(argv, 3))
    if PyErr_Occurred():
        return 0
    cells = word(given, {_DATA})
    for i in range(arrays):
        set_word(cells, word(table, {TABLE_HEADER} + i), word(word(argv, 4 + i), {_DATA}))

    pool = word(table, {POOL})
    poll = word(table, {TABLE_POLL})
    spare = stack_words(1)
    args = stack_words({_LINE} + word(table, {MOST_ARGUMENTS})) + {8 * _LINE}
    set_word(args, {POLL_KERNEL}, poll)
    set_word(args, {INTERRUPTED}, 0)
    set_word(args, {CALLER}, PyThread_get_thread_ident())
    set_word(args, {DEADLINE}, 0)
    set_word(args, {FAULT_RAISED}, 0)
    step = table + 8 * ({TABLE_HEADER} + arrays)
    holding = False
    rounds = 0
    current = step
    set_word(args, {PYTHON}, PyEval_SaveThread())
    while step < table + 8 * word(table, {TABLE_END}):
        current = step
        code = word(step, {STEP_KERNEL})
        if code <= {max(Control)}:
            a, b, c = word(step, 1), word(step, 2), word(step, 3)
            step += {8 * STEP_HEADER}
            if code == {Control.ADD}:
                set_word(cells, a, word(cells, b) + word(cells, c))
            elif code == {Control.SWAP}:
                c = word(cells, a)
                set_word(cells, a, word(cells, b))
                set_word(cells, b, c)
            elif code == {Control.COPY}:
                memmove(word(cells, a), word(cells, b), word(cells, c) * (word(cells, a) != word(cells, b)))
            elif code == {Control.STOP_IF_ZERO}:
                if word(cells, a) == 0:
                    set_word(args, {FAULT_RAISED}, 1)
                    break
            else:
                b = word(cells, b)
                if code == {Control.JUMP_IF_FALSE}:
                    b = integer(load(uint8, 1, b, 0))
                if b == 0:
                    step = table + 8 * a
                if step < current:
                    rounds += 1
                    if holding & (rounds > {_SERIAL_ROUNDS}):
                        publish_word(pool, {HELD}, 0)
                        holding = False
                    call_kernel(poll, args, 0, 0, 0)
                    if word(args, {INTERRUPTED}):
                        break
            continue
        units = word(cells, word(step, {STEP_UNITS}))
        grain = max(1, min(units, word(cells, word(step, {STEP_GRAIN}))))
        count = word(step, {STEP_ARGUMENTS})
        for i in range(count):
            set_word(args, i, word(cells, word(step, {STEP_HEADER} + i)))
        step += 8 * ({STEP_HEADER} + count)

        if (units > grain) & (threads > 1) and not holding:
            holding = compare_and_swap(pool, {HELD}, 0, threads)
            for t in range(1, threads if holding else 0):
                slot = pool + 8 * {SLOT} * t
                if atomic_word(slot, {ASLEEP}) and compare_and_swap(slot, {ASLEEP}, 1, 0):
                    PyThread_release_lock(word(slot, {LOCK}))
        stop = 0
        while stop < units:
            start = stop
            stop = min(start + (grain * threads * {_WAVE} if holding else grain), units)
            if stop - start > grain:
                rounds = 0
                claims = (stop - start - 1) // grain + 1
                sharers = min(threads, claims)
                set_word(pool, {KERNEL}, code)
                set_word(pool, {ARGS}, args)
                set_word(pool, {STOP}, stop)
                set_word(pool, {GRAIN}, grain)
                set_word(pool, {START}, start)
                set_word(pool, {SCRATCH}, scratch)
                set_word(pool, {STRIDE}, stride)
                set_word(pool, {FLOAT_MODE}, float_mode(spare))
                publish_word(pool, {PENDING}, claims)
                publish_word(pool, {THREADS}, sharers)
                for t in range(sharers):
                    bounds = ((t * claims // sharers) << {_BITS}) + (t + 1) * claims // sharers
                    publish_word(pool, {SHARE} + t * {SLOT}, (sharers << {2 * _BITS}) + bounds)
                publish_word(pool, {EPOCH}, word(pool, {EPOCH}) + 1)
                call_kernel(word(pool, {WORK_KERNEL}), pool, 0, 0, 0)
                spins = 0
                while atomic_word(pool, {PENDING}):
                    spins += 1
                    pause()
                    if (spins > {4 * _SPINS}) & (spins % {_SPINS} == 0):
                        call_kernel(poll, args, 0, 0, 0)
                        sched_yield()
            else:
                call_kernel(poll, args, 0, 0, 0)
                if not word(args, {INTERRUPTED}):
                    call_kernel(code, args, start, stop, scratch, args)
            if word(args, {INTERRUPTED}):
                break
        if word(args, {INTERRUPTED}) | word(args, {FAULT_RAISED}):
            break
    set_word(args, {FAULT_STEP}, (current - table) // 8)
    if holding:
        publish_word(pool, {HELD}, 0)
    PyEval_RestoreThread(word(args, {PYTHON}))
    if word(args, {INTERRUPTED}):
        return 0
    if word(args, {FAULT_RAISED}):
        return PyBytes_FromStringAndSize(args + {8 * FAULT_STEP}, 24)
    return PyLong_FromLongLong(0)
"""

DRIVER_SOURCES = (RUN, POLL, WORK, WORKER)
