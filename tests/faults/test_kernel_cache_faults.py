"""Whole processes on a kernel cache that is shared, damaged or closed to them."""

import os
import subprocess
import sys

_RUN = """
import os, sys
import numpy as np
import pirkit as pk
from pirkit.backend.native import compiled_count

def refuse_writes(event, arguments):  # modes do not stop root, which CI may run as
    writes = event in ("os.utime", "os.remove", "os.rename") or (event == "open" and arguments[2] & os.O_ACCMODE)
    if writes and str(arguments[0]).startswith(os.environ["PIRKIT_CACHE_DIR"]):
        raise PermissionError(13, "Permission denied")

if "read-only" in sys.argv:
    sys.addaudithook(refuse_writes)
with pk.Program() as prog:
    x = prog.input("x", ["n", 3], "float32")
    prog.output("y", (x - x.max(1, keepdim=True)).sum(0))
print(pk.compile(prog, threads=1)({"x": np.eye(3, dtype="float32") * 2})["y"].tolist(), compiled_count())
"""


def compiles(folder, *options, processes=1):
    """How many kernels each of some processes that start together compiles. Each must give the right result."""
    command, environment = [sys.executable, "-c", _RUN, *options], os.environ | {"PIRKIT_CACHE_DIR": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    started = [subprocess.Popen(command, env=environment, text=True, **pipes) for _ in range(processes)]
    printed = [process.communicate()[0].rpartition(" ") for process in started]
    assert [result for result, _, _ in printed] == ["[-4.0, -4.0, -4.0]"] * processes
    return [int(count) for _, _, count in printed]


def test_racing_writers_then_damage_that_cannot_be_repaired(tmp_path):
    assert max(compiles(tmp_path, processes=2)) > 1
    entries = sorted((tmp_path / "kernels").iterdir(), key=lambda path: path.stat().st_size)
    assert not [entry for entry in entries if "draft" in entry.name]
    entries[0].write_bytes(another_kernel := entries[1].read_bytes())
    assert compiles(tmp_path, "read-only") == [1]
    assert entries[0].read_bytes() == another_kernel
