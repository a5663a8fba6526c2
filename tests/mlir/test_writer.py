"""What the writer writes, as MLIR's own parser reads it."""

import tracemalloc

import numpy as np
import pytest
from iree.compiler import ir

import pirkit as pk
from pir import dtypes
from pirkit.formats.mlir.writer import ModuleWriter

NASTY = ['a"}, b = {', "line\nbreak", "back\\slash", "größe 高", "\x00\x7f", "// %0 ^bb0"]


@pytest.fixture
def parsed(tmp_path):
    """Gives `main` of a program's file."""
    modules = []

    def parse(prog, **options):
        pk.save(prog, tmp_path / "model.mlir", target="stablehlo", **options)
        modules.append(ir.Module.parse((tmp_path / "model.mlir").read_text("ascii")))
        (main,) = modules[-1].body.operations
        return main.operation

    with ir.Context():
        yield parse


def names(main, edge):
    return [each["pirkit.name"].value for each in main.attributes[edge]]


def weights(dtype):
    """Any bits at all: few of them, many, all alike, none, and ones that are not in C's order."""
    bits = np.random.default_rng(0).integers(0, 2 if dtype == dtypes.BOOL else 256, 64 * dtype.itemsize, np.uint8)
    x = bits.view(dtype)
    ends = np.array([dtypes.lowest(dtype), dtypes.highest(dtype), -0.0], object).astype(dtype)
    return [x[0, ...], ends, x[:6].reshape(2, 3), x.reshape(4, 2, 8), np.full((3, 9), x[1]), x[:0], x.reshape(8, 8).T]


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL, key=str), ids=str)
def test_weights_read_back_bit_for_bit(dtype, parsed):
    arrays = weights(dtype)
    with pk.Program() as prog:
        for number, array in enumerate(arrays):
            prog.output(f"y{number}", prog.parameter(f"w{number}", array))
    *_, returned = parsed(prog).regions[0].blocks[0].operations
    for value, array in zip(returned.operands, arrays, strict=True):
        found = value.owner.attributes["value"]
        raw = np.ascontiguousarray(array).view(bool if dtype == dtypes.BOOL else f"u{dtype.itemsize}")
        wanted = ir.DenseElementsAttr.get(raw, type=found.type.element_type, shape=list(array.shape))
        assert found == wanted, array


def test_names_stay_text(parsed):
    with pk.Program() as prog:
        for name in NASTY:
            y = -prog.input(name, [2], "float32")
            y.value.op.location = y.value.op.location._replace(source=name)
            prog.output(name + "y", y)
    main = parsed(prog)
    assert names(main, "arg_attrs") == NASTY and names(main, "res_attrs") == [name + "y" for name in NASTY]
    assert [op.operation.name for op in main.regions[0].blocks[0]] == ["stablehlo.negate"] * 6 + ["func.return"]


def test_state_and_the_key_follow_the_inputs(parsed):
    with pk.Program() as prog:
        count, scale = prog.buffer("count", 0), prog.parameter("scale", np.float32(2))
        b, a = prog.input("b", [2], "float32"), prog.input("random_key", [2], "float32")
        count += 1
        prog.output("z", pk.dropout(a, 0.5) * scale)
        prog.output("count.next", b)
    before = str(prog)
    main = parsed(prog)
    assert names(main, "arg_attrs") == ["b", "random_key", "count", "random_key_"]
    assert names(main, "res_attrs") == ["z", "count.next", "count.next_"]
    assert str(prog) == before


def test_a_weight_is_not_copied(tmp_path):
    with pk.Program() as prog:
        weight = np.random.default_rng(0).random((2048, 4096), np.float32)
        prog.output("y", prog.input("x", [1, 2048], "float32") @ prog.parameter("w", weight))
    pk.save(prog, tmp_path / "first.mlir", target="stablehlo")  # which imports what it needs
    tracemalloc.start()
    pk.save(prog, tmp_path / "model.mlir", target="stablehlo")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 3 and (tmp_path / "model.mlir").stat().st_size > 2 * weight.nbytes


def test_a_failure_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with pk.Program() as prog:
        prog.output("y", -prog.input("x", [2], "float32"))
    (path := tmp_path / "model.mlir").write_text("old")
    monkeypatch.setattr(ModuleWriter, "_attributes", full_disk)
    with pytest.raises(pk.PirError, match="No space"):
        pk.save(prog, path, target="stablehlo")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "stablehlo.*none was given"),
        ({"target": "stablehl"}, "did you mean"),
        ({"target": ["Add"]}, "got \\['Add'\\]"),
        ({"target": "stablehlo", "opset": 17}, "no option 'opset'"),
        ({"target": "stablehlo", "freeze": "yes"}, "True or False"),
        ({"target": "stablehlo", "shape": {"m": 2}}, "'m'"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pk.Program() as prog:
        prog.output("y", -prog.input("x", ["n"], "float32"))
    with pytest.raises(pk.PirError, match=message):
        pk.save(prog, tmp_path / "model.mlir", **options)
    assert not list(tmp_path.iterdir())
