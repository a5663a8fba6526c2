import json
import shlex

import pytest

from passes import rewriting
from pirkit.cli import main


@pytest.fixture
def pirkit(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, asserts its status, and gives what it printed."""

    def command(line, status=0):
        ended = main(shlex.split(line))
        printed = capsys.readouterr()
        assert ended == status, printed.out + printed.err
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    yield command
    rewriting.REGISTERED.clear()
