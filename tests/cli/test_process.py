"""What only a real process shows: its exit status, signals, pipes and terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import pirkit as pk
from pirkit.cli import main

PIRKIT = [sys.executable, "-m", "pirkit"]
SAMPLE = Path(__file__).parents[1] / "data" / "format-1.pir"


def test_version_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *PIRKIT[1:], "--version"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, f"pirkit {version('pirkit')}\n")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "pirkit.cli" in imported
    assert not imported & {"numba", "llvmlite", "onnx", "torch", "scipy", "networkx", "rich", "mpi4py"}


def test_an_error_has_a_status_and_no_traceback():
    done = subprocess.run([*PIRKIT, "show", "absent.pir"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "pirkit: error: cannot read absent.pir: No such file or directory\n"


def test_usage_errors(capsys):
    assert main([]) == 2
    assert "demo" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["run", "model.pir", "--threads", "0"])
    assert "--threads: must be a whole number from 1 up" in capsys.readouterr().err


def test_a_closed_pipe_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*PIRKIT, "show", SAMPLE, "--summary"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_terminal_shows_progress_and_ctrl_c_ends_an_endless_loop(tmp_path):
    with pk.Program() as prog:
        prog.output("never", pk.while_loop(lambda n: n >= 0, lambda n: [n], [prog.buffer("n", 0)])[0])
    pk.save(prog, tmp_path / "endless.pir")
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*PIRKIT, "run", tmp_path / "endless.pir"],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([screen], [], [], 120)[0], shown
            shown += os.read(screen, 4096)
        return shown

    try:
        read_until(b"compiling and running")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in read_until(b"pirkit: interrupted")
        assert process.wait(120) == 130
    finally:
        process.kill()
        process.wait()
        os.close(screen)
        os.close(terminal)
