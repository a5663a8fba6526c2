"""Compiling many kernels on several cores.

numba holds the GIL, and a fork is not safe among other libraries' threads, so the helpers are new processes. Nothing
rests on them: the caller compiles too, from the start, and takes over whatever a helper fails to deliver.
"""

import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import cache as disk

_MOST_HELPERS = 7  # each holds some 100 MB
# The kernels that make a helper worth its start: fewer, if the caller has to import numba meanwhile.
_KERNELS_FOR_EACH, _KERNELS_WHILE_IMPORTING = 32, 10
_PATIENCE_SECONDS = 5


class Backlog:
    """The sources that nobody has taken yet. Helpers take the long ones, so that short ones even out the end."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._waiting = deque(sorted(sources, key=len))
        self._results: dict[str, Future[bytes | None]] = {source: Future() for source in sources}

    def __iter__(self) -> Iterator[tuple[str, bytes | None]]:
        """Each source once, with its object code, or with None if the caller is to compile it."""
        left = dict(self._results)
        with suppress(IndexError):
            while True:
                del left[source := self._waiting.popleft()]
                yield source, None
                for source in [source for source, result in left.items() if result.done()]:
                    yield source, left.pop(source).result()
        for source, result in left.items():
            code = None
            with suppress(TimeoutError):
                code = result.result(_PATIENCE_SECONDS)
            yield source, code

    def feed(self, helper: "subprocess.Popen[bytes]") -> None:
        assert helper.stdin and helper.stdout
        with suppress(IndexError, OSError, ValueError, EOFError, pickle.UnpicklingError), helper.stdin, helper.stdout:
            pickle.dump(sys.path, helper.stdin)
            helper.stdin.flush()
            pickle.load(helper.stdout)
            while True:
                source, key, code = self._waiting.pop(), None, None
                try:
                    pickle.dump(source, helper.stdin)
                    helper.stdin.flush()
                    key, code = pickle.load(helper.stdout)
                finally:  # another key means another compiler or CPU
                    self._results[source].set_result(code if key == disk.key_of(source) else None)


@contextmanager
def shared_out(sources: Sequence[str], cores: int) -> Iterator[Backlog]:
    backlog, count = Backlog(sources), len(sources) // _KERNELS_FOR_EACH
    if "numba" not in sys.modules:
        count = len(sources) // _KERNELS_WHILE_IMPORTING
    # Where Python is embedded or frozen, its executable is the application.
    is_python = Path(sys.executable or "").name.startswith("python") and not getattr(sys, "frozen", False)
    command = [sys.executable, "-P", str(Path(__file__).with_name("compile_worker.py"))]
    with ExitStack() as helpers:
        with suppress(OSError, RuntimeError):  # the system is out of processes or threads
            for _ in range(min(count, cores - 1, _MOST_HELPERS) if is_python else 0):
                pipe = subprocess.PIPE
                helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
                helpers.callback(helper.wait)
                helpers.callback(helper.kill)
                threading.Thread(target=backlog.feed, args=(helper,), name="pirkit-compile", daemon=True).start()
        yield backlog
