"""Each kernel compiles once, and no state of the disk costs more than a recompile."""

import ctypes
import errno
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from pirkit.backend.native import (
    cache,
    cache_usage,
    clear_cache,
    compile_pool,
    compiled_count,
    host_cpu,
    load_kernels,
    loader,
)
from pirkit.cli import main


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PIRKIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def new_source():
    return f"def kernel(args, begin, end, scratch):\n    set_word(args, 0, {uuid.uuid4().int >> 66})"


def compiles(source):
    """How many kernels a process that has not yet loaded `source` compiles for it."""
    loader._addresses.pop(source, None)
    before = compiled_count()
    load_kernels([source])
    return compiled_count() - before


def test_equal_sources_compile_once_and_report_progress():
    a, b = new_source(), new_source()
    reports, before = [], compiled_count()
    first, second, third = load_kernels([a, b, a], lambda *report: reports.append(report))
    assert first == third != second
    assert load_kernels([b], lambda *report: reports.append(report)) == [second]
    assert (compiled_count() - before, reports) == (2, [(0, 2), (1, 2), (2, 2)])


def test_threads_share_their_compiles():
    sources, before = [new_source() for _ in range(3)], compiled_count()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(load_kernels, [sources] * 4))
    assert results == [results[0]] * 4
    assert compiled_count() - before == 3


def test_a_warm_process_does_not_import_numba(python):
    source = new_source()
    load_kernels([source])
    script = f"""
import ctypes, sys
from pirkit.backend.native import compiled_count, load_kernels
result = ctypes.c_int64()
ctypes.CFUNCTYPE(None, ctypes.c_void_p)(*load_kernels([{source!r}]))(ctypes.byref(result))
print(compiled_count(), "numba" in sys.modules, str(result.value) in {source!r} and result.value != 0)
"""
    assert python("-c", script) == "0 False True"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_entry_is_replaced(directory, damage):
    source = new_source()
    assert compiles(source) == 1
    (entry,) = directory.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(source), compiles(source)] == [1, 0]


def test_an_unusable_directory_costs_a_recompile(directory):
    directory.write_text("a file is in the way")
    source = new_source()
    assert [compiles(source), compiles(source)] == [1, 1]
    clear_cache()
    assert cache_usage().kernels == 0


@pytest.mark.parametrize(
    ("place", "mode", "is_used"),
    [
        ("..", 0o777, False),
        ("..", 0o1777, True),
        (".", 0o770, False),
        (".", 0o1777, False),
        (".", 0o755, True),
        ("*", 0o620, False),
        ("*", 0o602, False),
        ("*", 0o644, True),
    ],
)
def test_code_that_others_may_have_written_is_not_run(directory, place, mode, is_used):
    source = new_source()
    compiles(source)
    (next(directory.iterdir()) if place == "*" else directory / place).chmod(mode)
    assert compiles(source) == (0 if is_used else 1)


def test_nothing_is_stored_in_such_a_folder_and_the_command_says_why(directory, capsys):
    directory.mkdir()
    directory.chmod(0o777)
    compiles(new_source())
    assert main(["cache"]) == 0 and not list(directory.iterdir())
    assert f"not used, since other users may write to {directory}" in capsys.readouterr().out


def test_of_other_users_caches_only_roots_is_used(directory, monkeypatch):
    source = new_source()
    compiles(source)
    is_root = os.geteuid() == 0
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert compiles(source) == (0 if is_root else 1)
    for path in (*directory.iterdir(), directory) if is_root else ():
        os.chown(path, 12345, -1)
        assert compiles(source) == 1
        os.chown(path, 0, -1)


def test_a_full_disk_leaves_no_draft(directory, monkeypatch):
    def fail(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert compiles(new_source()) == 1
    assert not list(directory.iterdir())


def test_the_least_recently_used_are_evicted(directory, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 3500)
    monkeypatch.setattr(cache, "_bytes_until_eviction", 0)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(directory / f"{key}.kernel", (age, age))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]
    assert cache_usage().size <= 3500


def test_clearing_spares_other_files(directory):
    load_kernels([new_source()])
    (directory / "notes.txt").touch()
    assert (cache_usage().directory, cache_usage().kernels) == (directory, 1)
    clear_cache()
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("helper", ["working", "dying", "other CPU"])
def test_helpers_compile_kernels_and_nothing_rests_on_them(helper, monkeypatch):
    sources = [new_source() for _ in range(3)]
    other_cpu = "x86-64" if host_cpu().name == "generic" else "generic"
    monkeypatch.setattr(compile_pool, "_KERNELS_FOR_EACH", 1)
    monkeypatch.setattr(compile_pool, "_KERNELS_WHILE_IMPORTING", 1)
    if helper != "working":
        monkeypatch.setenv(*{"dying": ("PYTHONHOME", "/nowhere"), "other CPU": ("NUMBA_CPU_NAME", other_cpu)}[helper])
    feeding, feed, delivered, take = threading.Event(), compile_pool.Backlog.feed, [], loader._compile
    monkeypatch.setattr(compile_pool.Backlog, "feed", lambda *arguments: (feed(*arguments), feeding.set()))
    monkeypatch.setattr(loader, "_compile", lambda s, code: (feeding.wait(), delivered.append(code), take(s, code)))
    for source, address in zip(sources, load_kernels(sources, cores=2), strict=True):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.byref(result := ctypes.c_int64()))
        assert source.endswith(f" {result.value})")
    assert (sum(map(bool, delivered)) >= 2) == (helper == "working")
