import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import pirkit as pk
from pir import dtypes
from pirkit.formats.pir_file import InFile

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def round_trip(tmp_path):
    def saved_and_loaded(prog):
        pk.save(prog, tmp_path / "model.pir")
        return pk.load(tmp_path / "model.pir")

    return saved_and_loaded


def random_bits(shape, dtype):
    """Every bit pattern is likely, NaNs with payloads among them."""
    rng = np.random.default_rng(0)
    size = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(2 if dtype == dtypes.BOOL else 256, size=size, dtype=np.uint8).view(dtype).reshape(shape)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", sorted(dtypes.BY_NAME))
def test_state_and_constants_keep_every_bit(round_trip, dtype):
    arrays = {str(shape): random_bits(shape, dtypes.BY_NAME[dtype]) for shape in [(), (0,), (3, 0, 2), (5,), (9, 11)]}
    with pk.Program() as prog:
        for name, array in arrays.items():
            prog.buffer(name, array)
        prog.output("constant", pk.constant(arrays["(9, 11)"].T))
    loaded = round_trip(prog)
    assert str(loaded) == str(prog)
    for name, array in arrays.items():
        assert_same_bits(loaded.state[name], array)
    assert_same_bits(pk.interpret(loaded, {})["constant"], arrays["(9, 11)"].T)


def test_unused_state_keeps_its_role_order_and_trainability(round_trip):
    with pk.Program() as prog:
        prog.parameter("z", np.ones(2, "int8"), trainable=False)
        prog.parameter("a", np.ones(2, "float64"))
        prog.buffer("m", np.ones(2, "float32"))
    pk.prune(prog)
    loaded = round_trip(prog)
    assert (list(loaded.parameters), list(loaded.buffers), loaded.frozen) == (["z", "a"], ["m"], {"z"})


def test_an_empty_program(round_trip):
    assert pk.interpret(round_trip(pk.Program()), {}) == {}


def test_any_name_is_kept_apart(round_trip):
    names = ["__metadata__", "pir.constant.0", 'pir.state."__metadata__"', "a\nb", "\ud800", "../x", "重み", '"', " "]
    with pk.Program() as prog:
        total = sum(prog.parameter(name, np.float32(i)) for i, name in enumerate(names))
        prog.output("y", total + np.arange(100, dtype="float32"))
    loaded = round_trip(prog)
    assert {name: int(array) for name, array in loaded.state.items()} == {name: i for i, name in enumerate(names)}
    assert pk.interpret(loaded, {})["y"].tolist() == list(range(36, 136))


def test_training_resumes_where_it_stopped(round_trip):
    with pk.Program(seed=-(2**70)) as prog:
        total = prog.buffer("total", np.zeros(200, "float32"))
        total += pk.dropout(pk.ones([200], "float32"))
        prog.output("total", total)
    for _ in range(3):
        pk.interpret(prog, {})
    loaded = round_trip(prog)
    assert loaded.seed == prog.seed
    for _ in range(2):
        assert_same_bits(pk.interpret(loaded, {})["total"], pk.interpret(prog, {})["total"])


def test_a_loaded_program_is_independent_of_its_file(round_trip, tmp_path):
    with pk.Program() as prog:
        prog.parameter("w", np.arange(5000.0))
    loaded = round_trip(prog)
    (tmp_path / "model.pir").write_bytes(b"")
    assert_same_bits(round_trip(loaded).state["w"], np.arange(5000.0))


def test_saving_twice_gives_the_same_bytes(tmp_path):
    prog = pk.load(DATA / "format-1.pir")
    pk.save(prog, tmp_path / "a.pir")
    pk.save(pk.load(tmp_path / "a.pir"), tmp_path / "b.pir")
    assert (tmp_path / "a.pir").read_bytes() == (tmp_path / "b.pir").read_bytes()


def test_other_safetensors_tools_see_the_weights_by_name(round_trip, tmp_path):
    with pk.Program() as prog:
        prog.parameter("layer.0/weight", np.eye(3, dtype="float32"))
    round_trip(prog)
    with safe_open(tmp_path / "model.pir", "numpy") as file:
        assert_same_bits(file.get_tensor("layer.0/weight"), np.eye(3, dtype="float32"))
        assert file.metadata()["program"] == str(prog)
        assert file.metadata()["format_version"] == "1"


def test_a_file_opens_in_a_light_process_that_lacks_its_rules(tmp_path):
    cube = pk.register_composite("cube_for_a_file", override=True)(lambda x: x * x * x)
    with pk.Program() as prog:
        prog.output("y", cube(prog.input("x", ["n"], "int32")))
    pk.save(prog, tmp_path / "cube.pir")
    script = """
import json, sys
import pirkit as pk
prog = pk.load(sys.argv[1])
kept = list(prog.op_counts())
pk.to_prim(prog)
heavy = {"numba", "llvmlite", "onnx", "torch", "scipy", "networkx", "rich", "mpi4py"} & set(sys.modules)
print(json.dumps([kept, pk.interpret(prog, {"x": [2, -3]})["y"].tolist(), sorted(heavy)]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "cube.pir"])
    assert json.loads(printed) == [["cube_for_a_file"], [8, -27], []]


def test_format_1_still_opens_and_means_the_same(run):
    """The file was saved after one run. Never write it again: later versions must read it as it is."""
    prog = pk.load(DATA / "format-1.pir")
    assert (list(prog.parameters), prog.frozen, prog.seed) == (["w", "unused"], {"unused"}, 7)
    assert prog.state["unused"].dtype == dtypes.BFLOAT16
    assert prog.state["unused"].tolist() == [1.5, -2]

    x = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)
    outputs = run(prog, {"x": x})
    h = np.maximum(x @ (np.arange(12).reshape(4, 3) / 8 - 0.5), 0) ** 2
    np.testing.assert_allclose(outputs["softmax"], np.exp(h) / np.exp(h).sum(-1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(outputs["positive"], x[x > 0])
    np.testing.assert_allclose(outputs["branch"], -x)
    np.testing.assert_allclose(outputs["running"], np.cumsum(x, 0))
    assert outputs["doubled"] == 128
    assert outputs["table"].tolist() == [i * i + 1 for i in range(100)]
    assert "".join(map(str, outputs["mask"].astype(int))) == "01101111111010110010110110110011"
    assert prog.state["runs"] == 2


@pytest.mark.parametrize(
    "index",
    [
        *((slice(*rows),) for rows in [(0, 700), (255, 513), (699, 900), (3, 3)]),
        *(np.s_[:, :], np.s_[:, 1:2], np.s_[:, :, 100:301], np.s_[5:300, :, 7:9]),
    ],
)
def test_a_slice_can_be_read_alone(tmp_path, index):
    array = random_bits((700, 4, 512), dtypes.BFLOAT16)
    with pk.Program() as prog:
        prog.parameter("w", array)
    pk.save(prog, tmp_path / "model.pir")
    assert_same_bits(InFile(tmp_path / "model.pir").part("w", index), array[index])


def test_a_slice_checks_its_own_blocks_and_reads_no_others(tmp_path):
    path = tmp_path / "model.pir"
    with pk.Program() as prog:
        prog.parameter("w", np.ones((600, 1024), "float32"))
    pk.save(prog, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert InFile(path).part("w", [slice(0, 512)]).all()
    with pytest.raises(pk.PirError, match="'w' does not match its checksum"):
        InFile(path).part("w", [slice(511, 513)])


def test_format_2_still_opens_and_means_the_same(run, tmp_path):
    """Never write the file again."""
    prog = pk.load(DATA / "format-2.pir")
    assert prog.state["codes"].dtype.name == "int4"
    outputs = run(prog, {"x": np.float32([0.3, -500])})
    assert outputs["w"].tolist() == [[-4, -0.5, 3.5]]
    assert outputs["table"].tolist() == [number % 16 for number in range(80)]
    assert (outputs["y"].dtype.name, outputs["y"].tolist()) == ("float8_e4m3fn", [0.3125, -448])
    source = InFile(DATA / "format-2.pir")
    source.program()
    assert_same_bits(source.part("codes", [slice(None), slice(1, 3)]), prog.state["codes"][:, 1:])
    pk.save(prog, tmp_path / "again.pir")
    with safe_open(tmp_path / "again.pir", "numpy") as file:
        assert file.metadata()["format_version"] == "2"
