import os

import numpy as np
import pytest

import pirkit as pk


@pytest.fixture
def prog():
    with pk.Program() as prog:
        x, scale = prog.input("x", ["n", 2], "float32"), prog.input("scale", ["n", 1], "float32")
        prog.output("y", pk.relu(x) * scale)
    return prog


FEED = {"x": [[1, -2], [3, 4]], "scale": [[2], [10]]}
EXPECTED = [[2, 0], [30, 40]]


@pytest.mark.parametrize("suffix", [".pir", ".PIR", ".onnx"])
def test_the_content_decides_how_a_file_is_read(prog, tmp_path, suffix):
    pk.save(prog, str(tmp_path / f"model{suffix}"))
    misnamed = (tmp_path / f"model{suffix}").rename(tmp_path / "model.txt")
    assert pk.interpret(pk.load(os.fsencode(misnamed)), FEED)["y"].tolist() == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_save_it(prog, tmp_path, encoding):
    text = "\n  \n# é\n" + str(prog).replace("\n", "  \n\n ")
    (tmp_path / "model.txt").write_text(text, encoding, newline="\r\n")
    assert str(pk.load(tmp_path / "model.txt")) == str(prog)


@pytest.mark.parametrize("suffix", [".pir", ".onnx"])
def test_constants_replace_inputs(prog, tmp_path, suffix):
    pk.save(prog, tmp_path / f"model{suffix}")
    bound = pk.load(tmp_path / f"model{suffix}", constants={"scale": np.array(FEED["scale"], "float32")})
    pk.verify(bound)
    assert list(bound.inputs) == ["x"]
    assert pk.interpret(bound, {"x": FEED["x"]})["y"].tolist() == EXPECTED
    with pytest.raises(pk.PirError, match="did you mean 'scale'"):
        pk.load(tmp_path / f"model{suffix}", constants={"scales": 1})


def test_bad_arguments_write_nothing(prog, tmp_path):
    with pytest.raises(pk.PirError, match="must end in .pir, .onnx or .mlir"):
        pk.save(prog, tmp_path / "model.bin")
    with pytest.raises(pk.PirError, match="with target"):
        pk.save(prog, tmp_path / "model.pir", target=["Add"])
    with pytest.raises(pk.PirError, match="a Program and then a path"):
        pk.save(tmp_path / "model.pir", prog)
    with pytest.raises(pk.PirError, match="'w' has no data"):
        pk.save(pk.parse('program {\n parameter "w" %0: float32[2]\n}'), tmp_path / "model.pir")
    with pytest.raises(pk.PirError, match="path of a file"):
        pk.load(prog)
    assert not list(tmp_path.iterdir())


def test_the_systems_refusals_are_both_kinds_of_error(prog, tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot read .*absent.pir") as reading:
        pk.load(tmp_path / "absent.pir")
    with pytest.raises(FileNotFoundError, match="cannot write .*absent/model.pir") as writing:
        pk.save(prog, tmp_path / "absent" / "model.pir")
    with pytest.raises(OSError, match="Is a directory") as folder:
        pk.load(tmp_path)
    assert all(isinstance(caught.value, pk.PirError) for caught in (reading, writing, folder))
