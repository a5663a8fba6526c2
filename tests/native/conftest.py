import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from pirkit.backend.native import StepTable, load_kernels


def _dtype_name(dtype):
    return "bool_" if dtype == np.bool_ else np.dtype(dtype).name


def _run_kernel(body, *arrays):
    lines = ["def kernel(args, begin, end, scratch):", *(f"    p{i} = word(args, {i})" for i in range(len(arrays)))]
    (kernel,) = load_kernels(["\n".join([*lines, textwrap.indent(textwrap.dedent(body), "    ")])])
    addresses = range(1, len(arrays) + 1)
    return StepTable([(kernel, 0, 0, addresses)], addresses).run(np.ones(len(arrays) + 1, np.int64), arrays, 1, 0, 0)


def _evaluate(expressions, *inputs, lanes=16):
    size = len(inputs[0])
    padded = [np.resize(array, size + -size % lanes) for array in inputs]
    outputs = [np.zeros(len(padded[0]), dtype) for dtype in expressions.values()]
    lines = [f"for i in range(0, word(p0, 0), {lanes}):"]
    lines += [f"    {'abc'[n]} = load({_dtype_name(x.dtype)}, {lanes}, p{n + 1}, i)" for n, x in enumerate(inputs)]
    lines += [f"    store(p{n}, i, splat({text}, {lanes}))" for n, text in enumerate(expressions, len(inputs) + 1)]
    _run_kernel("\n".join(lines), np.array([size]), *padded, *outputs)
    return {text: output[:size] for text, output in zip(expressions, outputs, strict=True)}


@pytest.fixture
def run_kernel():
    """Run `body` once, with the addresses of `arrays` in p0, p1, ...; return its fault."""
    return _run_kernel


@pytest.fixture
def evaluate():
    """Map {expression over a, b, c: result dtype} to {expression: result}, with one kernel for all."""
    return _evaluate


@pytest.fixture
def check():
    """Assert that each expression gives exactly its expected array, signs of zero included."""

    def check(expected, *inputs, lanes=16):
        results = _evaluate({text: array.dtype for text, array in expected.items()}, *inputs, lanes=lanes)
        for text, want in expected.items():
            got = results[text]
            same = got.view(f"u{got.itemsize}") == want.view(f"u{got.itemsize}")
            with np.errstate(invalid="ignore"):
                wrong = np.flatnonzero(~(same | ((got != got) & (want != want))))[:5]
            assert not len(wrong), f"{text} of {[x[wrong] for x in inputs]} is {got[wrong]}, not {want[wrong]}"

    return check


@pytest.fixture
def python():
    """Run a fresh interpreter with extra environment variables, and return what it prints."""

    def python(*arguments, **variables):
        done = subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, **variables},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return python
