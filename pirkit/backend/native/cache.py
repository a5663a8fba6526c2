"""Object code on disk, by content hash. Whatever goes wrong here costs a recompile and nothing more.

What is read here is run, so it is used only if nobody but this user and root can have written it.
"""

import hashlib
import importlib.util
import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

from pirkit.system import other_writers

from .cpu import host_cpu

SIZE_LIMIT = 256 << 20
PLAN_PREFIX = "plan-"
"""Of the keys under which lies no kernel, but the plan of a program."""
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32

# Listing the folder is slow, so a process does it at its first write and then once per sixteenth of the limit.
_bytes_until_eviction = 0


@dataclass(frozen=True)
class CacheUsage:
    """What the kernel cache holds; `size` and `limit` are in bytes. `distrust` says why it is not used, if so."""

    directory: Path
    kernels: int
    size: int
    limit: int
    distrust: str | None


def cache_usage() -> CacheUsage:
    """Where the kernel cache is and how full."""
    entries = _entries()
    kernels = sum(not path.name.startswith(PLAN_PREFIX) for _, _, path in entries)
    return CacheUsage(_directory(), kernels, sum(size for _, size, _ in entries), SIZE_LIMIT, _distrust())


def clear_cache() -> None:
    """Delete every cached kernel. Those already loaded stay valid."""
    for _, _, path in _entries():
        with suppress(OSError):
            path.unlink()


def key_of(source: str) -> str:
    """A hash of everything that decides the object code of `source`."""
    return hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:40]


def symbol_of(key: str) -> str:
    """The name of a kernel in its object code."""
    return f"pirkit_{key}"


def read(key: str) -> bytes | None:
    """The object code stored under `key`, if it is there and intact."""
    path = _directory() / (key + _SUFFIX)
    if _distrust():
        return None
    try:
        with path.open("rb") as file:
            if other_writers(os.fstat(file.fileno())):  # asked of the open file, which nobody can swap
                return None
            content = file.read()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return code


def write(key: str, code: bytes) -> None:
    """Store `code` under `key`, if the disk allows."""
    global _bytes_until_eviction
    directory = _directory()
    with suppress(OSError):
        directory.parent.mkdir(mode=0o755, parents=True, exist_ok=True)  # whatever the umask would allow
        directory.mkdir(mode=0o700, exist_ok=True)
        if _distrust():
            return
        # The draft has the suffix too, so that one left by a killed process is evicted in its turn.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(draft, directory / (key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)
    _bytes_until_eviction -= len(code)
    if _bytes_until_eviction < 0:
        _bytes_until_eviction = SIZE_LIMIT // 16
        _evict(down_to=SIZE_LIMIT - _bytes_until_eviction)


def _distrust() -> str | None:
    directory = _directory()
    with suppress(OSError):
        # In a sticky folder, such as /tmp, others can add entries but not replace them.
        if directory.parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            return f"every user may write to {directory.parent}"
        if writers := other_writers(directory.stat()):
            return f"{writers} may write to {directory}"
    return None


def _evict(down_to: int) -> None:
    kept = 0
    for _, size, path in sorted(_entries(), reverse=True):
        kept += size
        if kept > down_to:
            with suppress(OSError):
                path.unlink()


def _entries() -> list[tuple[int, int, Path]]:
    """The last use, size and path of each cached kernel."""
    entries = []
    with suppress(OSError):
        for path in _directory().glob("*" + _SUFFIX):
            with suppress(OSError):  # another process may have just evicted it
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    return entries


def _directory() -> Path:
    return Path(os.environ.get("PIRKIT_CACHE_DIR") or platformdirs.user_cache_dir("pirkit"), "kernels")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@cache
def _toolchain() -> bytes:
    digest = hashlib.sha256(f"{host_cpu()} {llvmlite.__version__}".encode())
    files = sorted(Path(__file__).parent.glob("*.py"))
    # numba's version, without the import or importlib.metadata's scan of every installed package.
    if (numba := importlib.util.find_spec("numba")) and numba.origin:
        files += Path(numba.origin).parent.glob("_version.py")
    for path in files:
        digest.update(path.read_bytes())
    return digest.digest()
