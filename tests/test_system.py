"""pirkit where POSIX is missing, and the branches for macOS and Windows against stand-ins for their calls."""

import errno
import importlib.util
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

import pirkit as pk
from pirkit import system
from pirkit.backend.native import check_host
from pirkit.formats import atomic, locks
from pirkit.system import cgroup_quotas, default_threads

WITHOUT_POSIX = """
import json, os, signal, sys, time
import platformdirs  # which has a branch of its own for Windows
for module, names in [
    (os, "fork register_at_fork geteuid getuid chown fchmod sched_yield sched_getaffinity O_NOFOLLOW pread sysconf"),
    (time, "CLOCK_MONOTONIC CLOCK_UPTIME_RAW clock_gettime"),
    (signal, "SIGKILL SIGPIPE SIGALRM setitimer"),
]:
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None)

import pirkit as pk
from pirkit.cli import main

with pk.Program() as prog:
    prog.output("y", pk.softmax(prog.input("x", [2], "float32")))
pk.save(prog, "model.onnx")
statuses = {line: main(line.split()) for line in sys.argv[1:]}
try:
    pk.compile(prog)
except pk.PirError as error:
    print(json.dumps([statuses, pk.interpret(prog, {"x": [3, 3]})["y"].tolist(), str(error)]))
"""


def test_only_kernels_need_posix(tmp_path):
    expected = {
        "lower model.onnx -o lowered.onnx --check": 0,
        "simplify model.onnx -o model.onnx": 0,
        "check model.onnx lowered.onnx": 0,
        "show model.onnx --html model.html": 0,
        "cache": 0,
        "run model.onnx": 1,
        "profile model.onnx": 1,
    }
    command = [sys.executable, "-c", WITHOUT_POSIX, *expected]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    statuses, interpreted, refusal = json.loads(done.stdout.splitlines()[-1])
    assert statuses == expected, done.stderr
    assert interpreted == [0.5, 0.5] and "POSIX" in refusal and "pk.interpret" in refusal
    assert done.stderr.count(refusal) == 2


def test_a_ban_on_generated_code_is_named(monkeypatch):
    def denied():
        raise PermissionError(errno.EPERM, "cannot allocate executable memory")

    monkeypatch.setattr(llvm, "check_jit_execution", denied)
    check_host.cache_clear()
    with pytest.raises(pk.PirError, match="forbids .* pk.interpret"):
        pk.compile(pk.Program())


def test_op_check_says_what_it_leaves_out_without_kernels(monkeypatch):
    monkeypatch.setattr(system, "CLOCK", None)
    check_host.cache_clear()
    with pytest.warns(UserWarning, match="compiled kernels are not checked"):
        pk.op_check(pk.softplus, [[0.5, -1.0]])


def system_of(monkeypatch, platform, **modules):
    """A copy of pirkit.system, as it loads there."""
    spec = importlib.util.find_spec("pirkit.system")
    copy = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        spec.loader.exec_module(copy)
    copy.sys = SimpleNamespace(platform=platform, maxsize=sys.maxsize, byteorder=sys.byteorder)
    return copy


def test_macos(monkeypatch):
    calls = []
    monkeypatch.setattr(time, "CLOCK_UPTIME_RAW", 8, raising=False)
    macos = system_of(monkeypatch, "darwin", fcntl=SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda *c: calls.append(c)))
    macos.flush_to_disk(1000)
    assert calls == [(1000, 51)] and macos.why_no_kernels() is None
    assert (macos.CLOCK, macos.COARSE_CLOCK, macos.IS_MAIN_THREAD) == (8, 8, "pthread_main_np()")


def test_windows_refuses_kernels_and_keeps_backslashes(monkeypatch):
    windows = system_of(monkeypatch, "win32")
    assert "win32" in windows.why_no_kernels()
    assert windows.command_words(r'C:\npu\run "D:\my models" #1') == [r"C:\npu\run", r"D:\my models", "#1"]


def test_windows_waits_for_a_lock_and_moves_only_closed_files(monkeypatch, tmp_path):
    events, opened = [], []

    def locking(descriptor, mode, length):
        events.append(mode)
        if events.count("lock") < 3:
            raise PermissionError(errno.EACCES, "another process holds it")

    def recording_open(*arguments, **options):
        opened.append(open(*arguments, **options))  # noqa: SIM115
        return opened[-1]

    def once_closed(move):
        def checked(path, *rest):
            if any(not file.closed and os.path.samestat(os.fstat(file.fileno()), os.stat(path)) for file in opened):
                raise PermissionError(errno.EACCES, "the file is in use")
            move(path, *rest)

        return checked

    msvcrt = SimpleNamespace(LK_NBLCK="lock", LK_UNLCK="unlock", locking=locking)
    with monkeypatch.context() as patch:
        patch.setattr(locks, "system", system_of(monkeypatch, "win32", fcntl=None, msvcrt=msvcrt))
        patch.setattr(locks, "open", recording_open, raising=False)
        for name in ("replace", "unlink"):
            patch.setattr(os, name, once_closed(getattr(os, name)))
        with locks.holding(tmp_path / "lock"), atomic.replacing(tmp_path / "model") as draft:
            draft.write_text("new")
            events.append("saved")
    assert events == ["lock", "lock", "lock", "saved", "unlock"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model": "new"}


def test_cgroup_quotas(tmp_path):
    files = {
        "cgroup": "0::/outer/inner\n3:cpu,cpuacct:/old\n2:memory:/old\n",
        "outer/inner/cpu.max": "max 100000\n",
        "outer/cpu.max": "250000 100000\n",
        "cpu,cpuacct/old/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/old/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path / "cgroup", tmp_path)) == [3, 1]
    assert list(cgroup_quotas(tmp_path / "absent", tmp_path)) == []
    assert default_threads() >= 1
