"""Arrays as users pass them."""

import array

import numpy as np
import pytest

import pirkit as pk

X = np.arange(6, dtype="float32").reshape(2, 3)


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def mapped(x, path):
    np.save(path, x)
    return np.load(path, mmap_mode="r")


def torch_tensor(x):
    return pytest.importorskip("torch").tensor(x)


FORMS = {
    "Fortran order": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "big-endian and narrower": lambda x: np.asfortranarray(x.astype(">i2")),
    "a field of records": lambda x: np.rec.fromarrays([x.astype("u1"), x])["f1"],
    "masked nowhere": lambda x: np.ma.array(x, mask=False),
    "lists": np.ndarray.tolist,
    "ints in tuples": lambda x: tuple(map(tuple, x.astype(int).tolist())),
    "a list of rows": list,
    "buffers": lambda x: [array.array("f", row) for row in x],
    "memoryview": memoryview,
    "DLPack": lambda x: OnlyDLPack(np.asfortranarray(x)),
    "PyTorch, transposed": lambda x: torch_tensor(x.T.copy()).T,
    "PyTorch, a weight": lambda x: torch_tensor(x).requires_grad_(),
    "PyTorch, bfloat16": lambda x: torch_tensor(x).bfloat16(),
}


def written_and_scaled():
    with pk.Program() as prog:
        x = prog.input("x", ["n", 3], "float32")
        x[0, 0] = 7
        prog.output("y", x * prog.parameter("w", X))
    return prog


@pytest.mark.parametrize("form", FORMS)
def test_any_form_serves_as_an_input_and_as_state(form, run):
    prog, given = written_and_scaled(), FORMS[form](X + 1)
    prog.state["w"] = given
    expected = np.float32([[7, 4, 9], [16, 25, 36]])
    np.testing.assert_array_equal(run(prog, {"x": given})["y"], expected, strict=True)
    prog.state["w"] = given  # the write to x must not have reached it
    assert prog.state["w"][0, 0] == 1


def test_a_mapped_file_and_a_broadcast_row(run, tmp_path):
    for given in (mapped(np.ones_like(X), tmp_path / "x.npy"), np.broadcast_to(np.float32(1), X.shape)):
        np.testing.assert_array_equal(run(written_and_scaled(), {"x": given})["y"], X)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("float32", np.array([0.1])),
        ("float32", [np.array([0.1]), np.array([0.2])]),
        ("float32", [2**24 + 1]),
        ("float32", [1e40]),
        ("float32", np.array([1j])),
        ("float32", np.ma.array([1, 2], "float32", mask=[False, True])),
        ("float32", [None]),
        ("float32", ["1"]),
        ("float32", [[1], [1, 2]]),
        ("float64", np.array([2**53 + 1])),
        ("int32", np.array([2**40])),
        ("int32", [1.5]),
        ("int64", [float("nan")]),
        ("int64", [2**53 + 1, 1.0]),
        ("int64", [2**63]),
        ("uint8", [-1]),
        ("bool", [2]),
    ],
    ids=lambda item: " ".join(str(item).split()),
)
def test_what_would_lose_information_is_refused_by_name(dtype, given, run):
    with pk.Program() as prog:
        prog.output("y", prog.input("pixels", ["n"], dtype))
    with pytest.raises(pk.PirError, match="input 'pixels' must be"):
        run(prog, {"pixels": given})
