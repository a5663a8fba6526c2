import os
import sys
from pathlib import Path

import pytest

from pirkit.check.mlir.tosa import TosaReference


@pytest.fixture(autouse=True)
def tosa_tools(monkeypatch):
    """`make test` installs them in an environment inside this one."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(sys.prefix, 'tosa', 'bin')}")
    if missing := TosaReference.missing():
        pytest.skip(f"{missing[0]} is not installed")
