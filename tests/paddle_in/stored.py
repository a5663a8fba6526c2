"""The models that Paddle exported, and comparing a program with the outputs that it computed for them."""

from pathlib import Path

import numpy as np

MODELS = Path(__file__).parents[1] / "data" / "paddle"
ARCHIVE = MODELS / "cases.zip"


def runs(folder):
    """Each run that `export.export` stored, as (feed, outputs)."""
    with np.load(folder / "io.npz") as stored:
        for run in sorted({name.rpartition("_")[2] for name in stored}):
            arrays = {name.rpartition("_")[0]: stored[name] for name in stored if name.endswith(f"_{run}")}
            yield {n: x for n, x in arrays.items() if n[0] == "x"}, [y for n, y in arrays.items() if n[0] == "y"]


def assert_same(results, expected):
    for (name, y), wanted in zip(results.items(), expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(y, wanted, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(y, wanted, err_msg=name, strict=True)
