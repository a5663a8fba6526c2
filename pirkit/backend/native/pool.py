"""The process's one pool of worker threads, and the entry point of the driver that feeds it."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from pirkit.system import on_fork

from . import driver
from .loader import load_kernels

_METH_FASTCALL = 0x80
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


def _python_api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """A private prototype, as the attributes of `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_calloc = _python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_new_method = _python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _immortal(size: int) -> int:
    """Zeroed, aligned memory that is never freed: workers may still read it while the interpreter shuts down."""
    if not (address := _calloc(size + 128, 1)):
        raise MemoryError
    return address + -address % 128


class Pool:
    """Daemon threads that never leave native code. `threads` counts them and the caller."""

    threads: int
    _growing: threading.Lock

    def __init__(self) -> None:
        self.address = _immortal(8 * driver.POOL_WORDS)
        self._words = (ctypes.c_int64 * driver.POOL_WORDS).from_address(self.address)
        self._method = _MethodDefinition.from_address(_immortal(ctypes.sizeof(_MethodDefinition)))
        self._method.name, self._method.flags = b"run", _METH_FASTCALL
        self._forget_workers()
        on_fork(after_in_child=self._forget_workers)

    def bind(self, table: np.ndarray) -> Callable[..., Any]:
        """The driver as a built-in method of `table`."""
        self._method.code, table[driver.TABLE_POLL] = load_kernels([driver.RUN, driver.POLL])
        return _new_method(ctypes.addressof(self._method), table, None)

    def grow(self, threads: int) -> None:
        """Start the workers that a run on `threads` threads needs."""
        work, worker = load_kernels([driver.WORK, driver.WORKER])
        with self._growing:
            self._words[driver.WORK_KERNEL] = work
            while self.threads < min(threads, driver.MAX_THREADS):
                # Counted first: an interrupt may lose a worker, but must never lead to two with one number.
                number, self.threads = self.threads, self.threads + 1
                if not (lock := _new_lock()):
                    raise MemoryError
                _acquire(lock, 1)
                self._words[driver.LOCK + number * driver.SLOT] = lock
                thread = threading.Thread(
                    target=_Kernel(worker), args=(self.address, number, 0, 0), name=f"pirkit-{number}", daemon=True
                )
                with suppress(RuntimeError):  # the system is out of threads; the others steal this one's share
                    thread.start()

    def _forget_workers(self) -> None:
        ctypes.memset(self.address, 0, 8 * driver.POOL_WORDS)
        self.threads = 1
        self._growing = threading.Lock()


POOL = Pool()
