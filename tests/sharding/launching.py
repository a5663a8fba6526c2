"""Starting ranks with the real mpiexec, on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600


def mpiexec(ranks, *arguments):
    """Run `python arguments` on that many ranks. A job that hangs is ended, and fails the test."""
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert launcher, "the test extra installs mpiexec"
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'examples'}"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=PATIENCE_SECONDS)
        finally:
            job.terminate()  # unlike a kill, this lets mpiexec end its ranks
    return job.returncode, output
