"""Programs as StableHLO, run in IREE and held against the interpreter."""

import tempfile
from pathlib import Path

import numpy as np

import pirkit as pk
from pirkit.formats.mlir.export import write_mlir
from tests.mlir.batches import iree_in_one_module
from tests.mlir.sweep import Job
from tests.onnx_out.exporting import assert_same


def traced(function, *operands):
    """A program of `function`, and its feed. An operand is an array, or a pair of a symbolic shape and an array."""
    pairs = [each if isinstance(each, tuple) else (np.shape(each), each) for each in operands]
    with pk.Program() as prog:
        results = function(*(prog.input(f"x{i}", shape, x.dtype) for i, (shape, x) in enumerate(pairs)))
        for i, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            prog.output(f"y{i}", result)
    return prog, {f"x{i}": np.asarray(x) for i, (_, x) in enumerate(pairs)}


def op_counts(prog, **options):
    with tempfile.TemporaryDirectory() as folder:
        return write_mlir(prog, Path(folder, "model.mlir"), target="stablehlo", **options).op_counts


def assert_match(cases, tolerance=None):
    """`cases` maps labels to a program and a feed. They are compiled together."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for number, (prog, feed) in enumerate(cases.values()):
            signature = write_mlir(prog, path := Path(folder, f"{number}.mlir"), target="stablehlo").signature
            given = {**prog.state, "random_key": prog.state.random_key(), **feed}
            jobs.append(Job(path, signature, [np.asarray(given[name]) for name, _ in signature.arguments]))
        results = iree_in_one_module(jobs)
    for (label, (prog, feed)), job, arrays in zip(cases.items(), jobs, results, strict=True):
        assert isinstance(arrays, list), f"{label}: {arrays}"
        prog = prog.clone()
        expected = pk.interpret(prog, feed) | {f"{name}.next": prog.state[name] for name in prog.updates}
        given = {name: array for (name, _), array in zip(job.signature.results, arrays, strict=True)}
        assert given.keys() == expected.keys(), label
        try:
            assert_same({name: given[name] for name in expected}, expected, tolerance)
        except AssertionError as error:
            error.add_note(f"in the case {label}")
            raise
