"""What depends on the operating system. It asks for a feature rather than a name where it can, and imports no pirkit.

The branches for macOS and Windows follow those systems' documentation; the tests run them only against stand-ins.
"""

from __future__ import annotations

import ctypes
import errno
import math
import os
import shlex
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple


def _module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        return None


_fcntl, _msvcrt = _module("fcntl"), _module("msvcrt")
_IS_LINUX = sys.platform == "linux"

# Kernels

CLOCK: int | None = getattr(time, "CLOCK_UPTIME_RAW", getattr(time, "CLOCK_MONOTONIC", None))
"""For clock_gettime. The first is macOS's, whose CLOCK_MONOTONIC counts whole microseconds."""
COARSE_CLOCK = 6 if _IS_LINUX else CLOCK  # CLOCK_MONOTONIC_COARSE takes a few nanoseconds to read

IS_MAIN_THREAD = "PyThread_get_thread_native_id() == getpid()" if _IS_LINUX else "pthread_main_np()"
"""In the kernel language."""


def why_no_kernels() -> str | None:
    """What this system lacks. Kernels call its C library, and take a pointer for a little-endian int64."""
    if CLOCK is None or not sys.platform.startswith(("linux", "darwin", "freebsd")):
        return f"they need the POSIX clocks and threads of Linux or macOS, and this system ({sys.platform}) lacks them"
    if sys.maxsize < 2**63 - 1 or sys.byteorder != "little":
        return "they need a 64-bit Python on a little-endian CPU"
    return None


def arm_features() -> dict[str, bool]:
    """Which products of bytes Linux reports of an Arm CPU, by LLVM's names. LLVM only infers them from known CPUs."""
    if not _IS_LINUX:
        return {}
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    hwcap, hwcap2 = getauxval(16), getauxval(26)
    return {"dotprod": bool(hwcap >> 20 & 1), "i8mm": bool(hwcap2 >> 13 & 1)}


# Processes


def on_fork(**hooks: Callable[[], object]) -> None:
    """As os.register_at_fork. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def yield_core() -> None:
    if hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(0)  # on Windows, this gives up the rest of the time slice


def allowed_cores(pid: int = 0) -> set[int]:
    """Those that a process may run on; by default this one."""
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def default_threads() -> int:
    """The number of cores that this process may run on, capped by its cgroups' CPU quota."""
    return min([len(allowed_cores()), *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The quotas, in whole cores, of the cgroups listed in `membership` and of their ancestors."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / ancestor for ancestor in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit() and period.isdigit():
                    yield max(1, math.ceil(int(quota) / int(period)))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class Process(NamedTuple):
    name: str
    parent: int


def lists_processes() -> bool:
    """Whether `living_processes` finds any."""
    return _IS_LINUX


def living_processes() -> dict[int, Process]:
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            head, _, tail = (path / "stat").read_text(errors="replace").rpartition(")")
            state, parent, *_ = tail.split()
            if state != "Z":
                found[int(path.name)] = Process(head.partition("(")[2], int(parent))
    return found


def kill(pid: int) -> None:
    """Windows has no SIGKILL, but there any other signal ends a process as surely."""
    os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def command_words(command: str) -> list[str]:
    """Split as a shell would. On Windows a backslash is part of a path, and escapes nothing."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, in a heap for each thread, which would add up to the weights again."""
    if _IS_LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


# Files

MOVES_OPEN_FILES = sys.platform != "win32"
"""Whether a file can be renamed or removed while it is open."""
NO_FOLLOW: int = getattr(os, "O_NOFOLLOW", 0)
_SECONDS_BETWEEN_TRIES = 0.02


def lock(descriptor: int, wait: bool) -> bool:
    """False if the file system has no locks, or if another holds this one and we may not `wait`."""
    while True:
        try:
            if _fcntl:
                _fcntl.flock(descriptor, _fcntl.LOCK_EX | (0 if wait else _fcntl.LOCK_NB))
            elif _msvcrt:
                _msvcrt.locking(descriptor, _msvcrt.LK_NBLCK, 1)  # LK_LOCK would give up after ten seconds
            return bool(_fcntl or _msvcrt)
        except OSError as error:
            if _fcntl or not wait or error.errno != errno.EACCES:
                return False
        time.sleep(_SECONDS_BETWEEN_TRIES)


def unlock(descriptor: int) -> None:
    """Closing is not enough: a fork may have copied the descriptor, and Windows takes its time."""
    if _fcntl:
        _fcntl.flock(descriptor, _fcntl.LOCK_UN)
    else:
        _msvcrt.locking(descriptor, _msvcrt.LK_UNLCK, 1)


def flush_to_disk(descriptor: int) -> None:
    if hasattr(_fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves the data in the drive's cache
        with suppress(OSError):
            _fcntl.fcntl(descriptor, _fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def copy_owner(status: os.stat_result, path: Path) -> None:
    """As far as this user may, and the file system has owners."""
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(path, owner, group)


def other_writers(status: os.stat_result) -> str | None:
    """Who may write to a file, besides this user and root. Windows's modes do not say, so there anyone may."""
    if not hasattr(os, "geteuid"):
        return "other users"
    if status.st_uid not in (0, os.geteuid()):
        return f"its owner, user {status.st_uid},"
    return "other users" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None
