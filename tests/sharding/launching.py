"""Starting ranks with the real mpiexec, on this machine."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600
# By default, Open MPI refuses a container's root user and more ranks than cores. MPICH ignores these.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@functools.cache
def bytecode_folder():
    return tempfile.TemporaryDirectory(prefix="pirkit-bytecode-")


def mpiexec(ranks, *arguments, inside=()):
    """Run `python arguments` on that many ranks. A job that hangs is ended, and fails the test.

    `inside` is a command that runs mpiexec somewhere else.
    """
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert launcher, "the test extra installs mpiexec"
    command = [*inside, launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    environment = OPEN_MPI | os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'examples'}"}
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # or every rank would compile all that it imports
        environment["PYTHONPYCACHEPREFIX"] = bytecode_folder().name
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=PATIENCE_SECONDS)
        finally:
            job.terminate()  # unlike a kill, this lets mpiexec end its ranks
    return job.returncode, output
