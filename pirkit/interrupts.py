"""Work that Ctrl-C must not cut short, since it would leave a library half imported or LLVM in pieces."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from pirkit.system import on_fork

_Result = TypeVar("_Result")

_SECONDS_BETWEEN_SIGNALS = 0.05  # one that the system gives to another thread does not wake this one

_turn = threading.RLock()
# A child forked in the middle would inherit the pieces too.
on_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def shielded(work: Callable[[], _Result]) -> _Result:
    """`work()`, while no other shielded work runs. Ctrl-C ends the wait for it, and the work goes on to its end."""

    def in_turn() -> _Result:
        with _turn:
            return work()

    return in_background(in_turn, daemon=False)


def in_background(work: Callable[[], _Result], daemon: bool) -> _Result:
    """Python handles signals only in the main thread, so that one waits for another. Exit waits unless `daemon`."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    outcome: Future[_Result] = Future()
    unfinished = threading.Lock()  # unlike a condition, a lock is left in order by an interrupt at any line
    unfinished.acquire()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        unfinished.release()

    try:
        threading.Thread(target=run, name="pirkit-background", daemon=daemon).start()
    except RuntimeError:  # the system is out of threads, or the interpreter is exiting
        return work()
    while not unfinished.acquire(timeout=_SECONDS_BETWEEN_SIGNALS):
        pass
    return outcome.result()
