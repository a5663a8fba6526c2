import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pirkit as pk
from pirkit.formats.atomic import replacing

SAVE_PAST_A_SIZE_LIMIT = """
import resource, signal, sys
import numpy as np
import pirkit as pk
with pk.Program() as prog:
    prog.parameter("w", np.ones(1 << 20, "float32"))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
try:
    pk.save(prog, sys.argv[1])
except pk.PirError as error:
    print(error)
"""


def save_past_a_size_limit(path, handler):
    """The system stops the write a quarter of the way in: by an error, as a full disk does, or by a kill."""
    path.write_bytes(b"old")
    return subprocess.run([sys.executable, "-c", SAVE_PAST_A_SIZE_LIMIT, path, handler], capture_output=True, text=True)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    done = save_past_a_size_limit(tmp_path / "model.pir", "SIG_IGN")
    assert f"cannot write {tmp_path / 'model.pir'}" in done.stdout
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_kill_leaves_the_old_file(tmp_path):
    assert save_past_a_size_limit(tmp_path / "model.pir", "SIG_DFL").returncode == -signal.SIGXFSZ
    assert (tmp_path / "model.pir").read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2
    pk.save(pk.Program(), tmp_path / "model.pir")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pir"]


def test_an_interrupt_removes_the_draft(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_links_and_permissions_are_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    with replacing(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o640)


def test_a_new_file_has_the_usual_permissions_even_with_the_longest_name(tmp_path):
    (tmp_path / "usual").touch()
    path = tmp_path / ("n" * 251 + ".pir")
    pk.save(pk.Program(), path)
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with replacing(tmp_path / "pipe") as draft:
        draft.write_text("data")
    assert os.read(reader, 10) == b"data"
    assert (tmp_path / "pipe").is_fifo()
    os.close(reader)


def test_readers_see_one_whole_file_while_writers_race(tmp_path):
    def save_then_load(number):
        with pk.Program(seed=number) as prog:
            prog.parameter("w", np.full(50_000 + number, number))
        pk.save(prog, tmp_path / "model.pir")
        loaded = pk.load(tmp_path / "model.pir")
        return (loaded.state["w"] == loaded.seed).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_then_load, range(24)))
    assert [path.name for path in tmp_path.iterdir()] == ["model.pir"]
