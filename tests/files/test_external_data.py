"""A model's two files stay a pair, whatever happens around a save."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import pirkit as pk
from pirkit.cli import main
from pirkit.formats import onnx_writing
from pirkit.formats.onnx_import import weight_files

SIZE = 20_000


def save(number, path, external_data=True):
    """Both the graph and the weights tell which save this was."""
    with pk.Program() as prog:
        prog.output(f"y{number}", -prog.parameter("w", np.full(SIZE, -number, np.float32)))
    pk.save(prog, path, external_data=external_data)


def number_in(outputs):
    ((name, values),) = outputs.items()
    np.testing.assert_array_equal(values, np.full(SIZE, int(name[1:]), np.float32), strict=True)
    return int(name[1:])


def loaded(path):
    return number_in(pk.interpret(pk.load(path), {}))


def loaded_by_both(path):
    session = onnxruntime.InferenceSession(path)
    assert number_in({session.get_outputs()[0].name: session.run(None, {})[0]}) == loaded(path)
    return loaded(path)


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


def test_the_option_chooses(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    for option, expected in [(None, [".onnx"]), (True, [".data", ".onnx"]), (False, [".onnx"])]:
        save(1, path, option)
        assert (suffixes(tmp_path), loaded_by_both(path)) == (expected, 1)
    with pytest.raises(pk.PirError, match="external_data must be True or False"):
        save(2, path, "m.data")
    monkeypatch.setattr(onnx_writing, "LARGEST_MESSAGE", 5000)
    with pytest.raises(pk.PirError, match="at most 2 GB.*allow external data"):
        save(2, path, False)
    assert loaded(path) == 1


def test_the_flag_chooses(tmp_path):
    save(1, tmp_path / "m.onnx", False)
    assert main(["lower", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.onnx"), "--external-data"]) == 0
    assert (suffixes(tmp_path), loaded_by_both(tmp_path / "m.onnx")) == ([".data", ".onnx"], 1)
    assert main(["lower", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.pir"), "--external-data"]) == 1


def test_equal_saves_give_equal_files_even_with_the_longest_name(tmp_path):
    path, contents = tmp_path / ("n" * 250 + ".onnx"), []
    for _ in range(2):
        save(1, path)
        contents.append({each.name: each.read_bytes() for each in tmp_path.iterdir()})
    assert contents[0] == contents[1]
    assert loaded_by_both(path) == 1


def test_a_save_through_a_link(tmp_path):
    (tmp_path / "store").mkdir()
    real, link = tmp_path / "store" / "v1.onnx", tmp_path / "latest.onnx"
    link.symlink_to("store/v1.onnx")
    save(1, real)
    assert loaded(link) == 1
    for number in (2, 3):
        save(number, link)
        assert (loaded_by_both(real), loaded_by_both(link)) == (number, number)
        assert (suffixes(real.parent), suffixes(tmp_path)) == ([".data", ".onnx"], ["", ".data", ".onnx"])
    save(4, link, False)
    assert (suffixes(real.parent), suffixes(tmp_path), link.is_symlink()) == ([".onnx"], ["", ".onnx"], True)


@pytest.mark.parametrize(("was_external", "private"), [(True, "*"), (False, "*"), (True, "*.data")])
def test_private_weights_stay_private(tmp_path, was_external, private):
    save(1, tmp_path / "m.onnx", was_external)
    for path in tmp_path.glob(private):
        path.chmod(0o600)
    save(2, tmp_path / "m.onnx")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(private)} == {0o600}


@pytest.mark.parametrize("external_data", [True, False])
def test_saves_and_loads_at_once_give_whole_models(tmp_path, external_data):
    def save_then_load(number):
        save(number % 5, tmp_path / "m.onnx", external_data)
        return loaded(tmp_path / "m.onnx")

    with ThreadPoolExecutor(4) as pool:  # a lock on a file is between threads what it is between processes
        assert set(pool.map(save_then_load, range(40))) <= set(range(5))
    loaded_by_both(tmp_path / "m.onnx")
    assert suffixes(tmp_path) == [".data"] * external_data + [".onnx"]


@pytest.mark.parametrize("external_data", [True, False])
def test_a_save_between_reading_the_graph_and_the_weights(tmp_path, monkeypatch, external_data):
    parse = weight_files.parse_model

    def parse_and_be_replaced(*arguments):
        monkeypatch.undo()
        model = parse(*arguments)
        save(2, tmp_path / "m.onnx", external_data)
        return model

    save(1, tmp_path / "m.onnx", external_data)
    monkeypatch.setattr(weight_files, "parse_model", parse_and_be_replaced)
    assert loaded(tmp_path / "m.onnx") in (1, 2)


@pytest.mark.parametrize("keep", [shutil.copy, os.rename])
def test_a_copy_keeps_its_own_weights(tmp_path, keep):
    path, best = tmp_path / "m.onnx", tmp_path / "best.onnx"
    save(1, path)
    keep(path, best)
    save(2, path), save(3, path)
    assert (loaded_by_both(best), loaded_by_both(path)) == (1, 3)
    away = best.read_bytes()
    best.unlink()
    save(4, path)
    assert suffixes(tmp_path) == [".data", ".onnx"]
    best.write_bytes(away)
    with pytest.raises(pk.PirError, match="no such file"):
        pk.load(best)
    with pytest.raises(Exception, match="External data"):
        onnxruntime.InferenceSession(best)


def test_another_writers_data_goes_only_with_its_model(tmp_path):
    path = tmp_path / "m.onnx"
    save(1, path, False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.onnx.data")
    (tmp_path / "m.onnx.training.data").write_text("the user's")
    save(2, path, False)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "m.onnx.training.data"]


KILLED_SAVES = """
import os, signal, sys
from pathlib import Path
import numpy as np
import pirkit as pk
import pirkit.formats.onnx_export

def replace(*paths, rename=os.replace):
    for step in (lambda: rename(*paths), lambda: None):
        if next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        step()

os.replace, steps = replace, iter(range(4))
with pk.Program() as prog:
    prog.output("y2", prog.parameter("w", np.full(int(sys.argv[2]), 2, np.float32)))
for last in range(4):  # before and after each of the two renames
    if os.fork() == 0:
        pk.save(prog, Path(sys.argv[1], str(last), "m.onnx"), external_data=True)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    folders = [tmp_path / str(step) for step in range(4)]
    for folder in folders:
        folder.mkdir()
        save(1, folder / "m.onnx")
    done = subprocess.run([sys.executable, "-c", KILLED_SAVES, tmp_path, str(SIZE)], capture_output=True, text=True)
    assert done.stdout.split() == [str(-signal.SIGKILL)] * 4, done.stderr
    assert [loaded_by_both(folder / "m.onnx") for folder in folders] == [1, 1, 1, 2]
    for folder in folders:
        assert len(suffixes(folder)) > 2
        save(3, folder / "m.onnx", False)
        assert suffixes(folder) == [".onnx"]


def test_a_failed_save_leaves_the_old_pair(tmp_path, monkeypatch):
    def fail(path):
        raise KeyboardInterrupt

    save(1, tmp_path / "m.onnx")
    monkeypatch.setattr(onnx_writing, "replacing", fail)
    for number in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            save(number, tmp_path / "m.onnx")
        assert (suffixes(tmp_path), loaded(tmp_path / "m.onnx")) == ([".data", ".onnx"], 1)


def in_hub_cache(cache, model_blob, data_blob):
    """As huggingface_hub lays it out: a snapshot links to the repository's blobs, which may link to shared ones."""
    repository = cache / "models--someone--net"
    snapshot = repository / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    save(1, snapshot / "m.onnx")
    for file, blob in zip(sorted(snapshot.iterdir()), (cache / model_blob, cache / data_blob), strict=True):
        own = repository / "blobs" / blob.name
        for folder in (own.parent, blob.parent):
            folder.mkdir(parents=True, exist_ok=True)
        file.rename(blob)
        if own != blob:
            own.symlink_to(os.path.relpath(blob, own.parent))
        file.symlink_to(os.path.relpath(own, snapshot))
    return snapshot / "m.onnx"


@pytest.mark.parametrize("model_blob", ["blobs/1a/1a00", "models--someone--net/blobs/1a00"])
@pytest.mark.parametrize("data_blob", ["blobs/2b/2b00", "models--someone--net/blobs/2b00"])
def test_the_hugging_face_cache(tmp_path, model_blob, data_blob):
    assert loaded(in_hub_cache(tmp_path, model_blob, data_blob)) == 1


@pytest.mark.parametrize("data_blob", ["token", "blobs/token", "../blobs/2b/2b00", "other/blobs/2b00"])
def test_a_link_may_not_lead_out_of_the_caches_blobs(tmp_path, data_blob):
    with pytest.raises(pk.PirError, match="outside the model's folder"):
        pk.load(in_hub_cache(tmp_path / "hub", "blobs/1a/1a00", data_blob))


def test_a_model_in_the_cache_cannot_name_the_blob_beside_its_own(tmp_path):
    path = in_hub_cache(tmp_path, "blobs/1a/1a00", "blobs/2b/2b00")
    (link,) = path.parent.glob("*.data")
    link.resolve().rename(path.resolve().with_name(link.name))
    link.unlink()
    with pytest.raises(pk.PirError, match="no such file"):
        pk.load(path)
