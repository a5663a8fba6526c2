"""Walks the registry: a primitive that lacks a part of its definition fails here."""

import numpy as np
import pytest

import pirkit as pk
from pir import dtypes
from pir.primitive import PRIMITIVE_TABLE, axis_map
from pir.primitives.reductions import UFUNCS
from pir.tensor import emit
from pirkit.check.rule_check import Call
from pirkit.check.rule_check.derivatives import check_derivatives
from tests.ir.programs import computed, program_of

COMPUTING = sorted(name for name, primitive in PRIMITIVE_TABLE.items() if not primitive.structural)
WITH_ZERO_GRADIENT = {"stop_gradient", "floor", "round", "floordiv"}


def samples(name):
    return list(PRIMITIVE_TABLE[name].samples(np.random.default_rng(0)))


def emitter(name, attributes):
    return lambda *operands: emit(name, *operands, **attributes)


def test_the_set_is_small_and_public():
    assert set(PRIMITIVE_TABLE) == pk.PRIMITIVES
    assert len(COMPUTING) <= 75
    assert not pk.PRIMITIVES & pk.composites()


@pytest.mark.parametrize("name", COMPUTING)
def test_samples_have_the_inferred_types_and_survive_the_text(name):
    assert samples(name)
    for operands, attributes in samples(name):
        prog, feed = program_of(emitter(name, attributes), *operands)
        result, declared = pk.interpret(prog, feed)["y0"], prog.outputs["y0"]
        assert result.dtype == declared.dtype
        assert all(a == b or not isinstance(a, int) for a, b in zip(declared.shape, result.shape, strict=True))
        np.testing.assert_array_equal(pk.interpret(pk.parse(str(prog)), feed)["y0"], result)


@pytest.mark.parametrize("name", COMPUTING)
def test_the_axis_map_splits_the_op(name):
    """Running the op on each position along a labelled axis, and joining or combining, gives the whole."""
    evaluate = PRIMITIVE_TABLE[name].evaluate
    for operands, attributes in samples(name):
        prog, feed = program_of(emitter(name, attributes), *operands)
        whole, labels = pk.interpret(prog, feed)["y0"], axis_map(prog.outputs["y0"].op)
        assert [len(each) for each in labels.operands] == [x.ndim for x in operands]
        assert len(labels.result) == whole.ndim
        if attributes.keys() & {"shape", "starts"} or not all(x.size for x in operands):
            continue  # the attributes hold the whole's sizes
        pairs = list(zip(operands, labels.operands, strict=True))
        sizes = {label: size for x, own in pairs for label, size in zip(own, x.shape, strict=True) if label is not None}
        for label, size in sizes.items():
            cut = [[x.take([i], own.index(label)) if label in own else x for x, own in pairs] for i in range(size)]
            with np.errstate(all="ignore"):
                parts = [evaluate(*pieces, **attributes) for pieces in cut]
            kept = label in labels.result
            joined = np.concatenate(parts, labels.result.index(label)) if kept else UFUNCS[labels.combine].reduce(parts)
            np.testing.assert_allclose(joined.astype(float), whole.astype(float), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("name", COMPUTING)
def test_the_vjp_matches_finite_differences(name):
    checked = 0
    for operands, attributes in samples(name):
        call = Call(emitter(name, attributes), operands, {})
        if any(x.dtype == np.float64 for x in operands) and call.program().outputs["y0"].dtype in dtypes.FLOATS:
            assert (PRIMITIVE_TABLE[name].vjp is None) == (name in WITH_ZERO_GRADIENT)
            assert not check_derivatives(call, None, 0 if name == "stop_gradient" else 2)
            checked += 1
    assert checked or PRIMITIVE_TABLE[name].vjp is None


def test_primitives_neither_broadcast_nor_promote():
    with pk.Program() as prog:
        x, row, wide = prog.input("x", [2, 3], "f4"), prog.input("row", [3], "f4"), prog.input("wide", [2, 3], "f8")
        with pytest.raises(pk.PirError, match="one shape"):
            emit("add", x, row)
        with pytest.raises(pk.PirError, match="one integer or floating-point dtype"):
            emit("add", x, wide)
    assert not prog.op_counts()


def test_threefry_gives_the_published_answers():
    key, counter, expected = np.array(
        [[0, 2**64 - 1, 0x0370734413198A2E], [0, 2**64 - 1, 0x85A308D3243F6A88],
         [0x99BA4EFE6B200159, 0xBB002BE71CB996FC, 0x483DF7A0C4923A9C]], np.uint64,
    )  # fmt: skip
    np.testing.assert_array_equal(computed(emitter("random_bits", {}), key, counter), expected)
