"""Running programs in TOSA's reference model. A program with many outputs costs no more than one with a single one."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pirkit as pk
from pirkit.check.mlir.tosa import TosaReference
from pirkit.formats.mlir.export import write_mlir


class Run(NamedTuple):
    outputs: dict
    op_counts: dict
    """By TOSA's names, without their prefix."""
    text: str


def in_reference_model(prog, feed, **options):
    """It passes the validator first."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlir")
        report = write_mlir(prog, path, target="tosa", **options)
        arguments, results = report.signature
        found = TosaReference(path, report.signature, Path(folder)).run(
            [np.asarray(feed[name]).astype(each.dtype) for name, each in arguments]
        )
        text = path.read_text() if path.stat().st_size < 2**20 else ""
    counts = report.op_counts.copy()
    counts.update({name.removeprefix("tosa."): counts.pop(name) for name in list(counts)})
    return Run(dict(zip((name for name, _ in results), found, strict=True)), counts, text)


def program_of(cases):
    """`cases` maps names to a function and its arrays. Each gives an output of its name."""
    feed = {}
    with pk.Program() as prog:
        for name, (function, *arrays) in cases.items():
            own = {f"{name}.{place}": np.asarray(array) for place, array in enumerate(arrays)}
            prog.output(name, function(*(prog.input(key, x.shape, x.dtype) for key, x in own.items())))
            feed |= own
    return prog, feed


def assert_as_interpreted(cases, rtol=2e-6, atol=0.0, **options):
    """NaN and inf must be in place, and integers the same."""
    prog, feed = program_of(cases)
    run, faults = in_reference_model(prog, feed, **options), []
    with np.errstate(all="ignore"):
        expected = pk.interpret(prog, feed)
    for name, truth in expected.items():
        try:
            assert run.outputs[name].shape == truth.shape
            if truth.dtype.kind == "f":
                np.testing.assert_allclose(run.outputs[name], truth, rtol, atol)
            else:
                np.testing.assert_array_equal(run.outputs[name], truth)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)
    return run


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
