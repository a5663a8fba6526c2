import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def tools_on_path(monkeypatch):
    """The test extra installs IREE's programs beside Python, and the environment need not be active."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
