"""Many StableHLO files compiled as one module, since IREE takes longer to start than to compile a small one."""

import importlib.util
import os
import tempfile
from pathlib import Path

from pirkit.check.mlir.iree import Iree
from pirkit.check.session import RunError


def path_with_iree():
    """PATH, with IREE's programs themselves first. Their launchers take longer to start than a small file to run."""
    (package,) = importlib.util.find_spec("iree").submodule_search_locations
    return os.pathsep.join([f"{package}/_runtime_libs", f"{package}/compiler/_mlir_libs", os.environ["PATH"]])


def _function(job, name):
    lines = job.path.read_text().splitlines(keepends=True)
    return "".join(lines[1:-2]) + lines[-2].replace('sym_name = "main"', f'sym_name = "{name}"', 1)


def iree_in_one_module(jobs):
    """The results of each job, or its RunError. A module that does not compile is halved until the culprit is alone."""
    if not jobs:
        return []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "all.mlir")
        path.write_text("".join(_function(job, f"job{number}") for number, job in enumerate(jobs)))
        try:
            iree = Iree(path, jobs[0].signature, Path(folder))
        except RunError as error:
            half = len(jobs) // 2
            return iree_in_one_module(jobs[:half]) + iree_in_one_module(jobs[half:]) if half else [error]
        results = []
        for number, job in enumerate(jobs):
            iree.signature, iree.function = job.signature, f"job{number}"
            try:
                results.append(iree.run(job.arguments))
            except RunError as error:
                results.append(error)
        return results
