"""Generated kernels against the interpreter and NumPy."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import pirkit as pk
from pir.ops import pad_constant
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from pirkit.backend import executable
from pirkit.backend.loops.ir import Transposition
from pirkit.backend.native import host_cpu
from pirkit.backend.runtime import segment
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal


@pytest.mark.parametrize("name", [name for name, primitive in PRIMITIVE_TABLE.items() if primitive.samples])
def test_every_primitive_compiles(name):
    primitive = PRIMITIVE_TABLE[name]
    samples = list(primitive.samples(np.random.default_rng(0)))
    # The native tests cover each function in each dtype; here two dtypes show that the row's formula is right.
    for sample in [samples[0], samples[-1]] if primitive.scalar and len(samples) > 5 else samples:
        prog, feed = built(lambda *xs, sample=sample: emit(name, *xs, **sample.attributes), *sample.operands)
        assert_compiles_right(prog, feed, 1e-2 if sample.operands and sample.operands[0].itemsize == 2 else 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x[:1, :1].reshape((1, 1, 6)),
        lambda x: (x.transpose((1, 0, 2)) * 2).reshape((3, 4, 6)).transpose((0, 2, 1)) + 1,
        lambda x: x[:1, :1, ::-1] + 1,
    ],
)
def test_sizes_that_only_a_run_shows_to_agree(function):
    assert_compiles_right(*built(function, normal(2, 6, 6), shapes=[("n", "t", 6)]))


def test_matmul_at_every_edge_of_a_tile():
    prog, _ = built(pk.matmul, normal(1, 1), normal(1, 1), shapes=[("m", "k"), ("k", "n")])
    run = pk.compile(prog)
    sizes = [(m, 5, 17) for m in range(26)] + [(7, k, 3) for k in (0, 1, 3, 4, 383, 384, 385, 1000)]
    for m, k, n in [*sizes, *((5, 9, n) for n in (0, 1, 15, 16, 64, 65, 129)), (301, 70, 263), (1, 800, 263)]:
        x, y = normal(m, k), normal(k, n)
        np.testing.assert_allclose(run({"x0": x, "x1": y})["y0"], x.astype("float64") @ y, atol=2e-4)


@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "int64", "uint32"])
def test_matmul_in_other_dtypes(dtype):
    x, y = (np.abs(normal(*shape) * 9).astype(dtype) for shape in [(2, 9, 21), (2, 21, 35)])
    assert_compiles_right(*built(pk.matmul, x, y), 1e-3 if dtype == "float16" else 1e-12)


@pytest.mark.parametrize(
    ("channels", "filters", "window", "options"),
    [
        (3, 20, 7, {"stride": 2, "padding": 3}),
        (150, 9, 3, {"padding": 1}),
        (8, 70, 1, {"stride": 2}),
        (6, 9, 3, {"groups": 3, "dilation": 2}),
        (19, 19, 3, {"groups": 19, "padding": 1, "stride": 2}),
        (35, 70, 5, {"groups": 35, "padding": 3, "stride": (1, 2), "dilation": (2, 1)}),
        (4, 8, 3, {"groups": 4}),
        (3, 18, 3, {"groups": 3}),
        (5, 5, 8, {"groups": 5, "padding": 5, "stride": (2, 1), "dilation": (1, 2)}),
    ],
)
def test_conv_with_what_follows_it(channels, filters, window, options):
    def block(x, w, bias):
        y = pk.relu(pk.conv2d(x, w, bias, **options))
        return pk.max_pool2d(y, 2, padding=1), pk.concatenate([y, -y], 1).mean((2, 3))

    arrays = normal(2, channels, 9, 11), normal(filters, channels // options.get("groups", 1), window, window)
    shapes = [("batch", channels, "height", "width"), arrays[1].shape, (filters,)]
    assert_compiles_right(*built(block, *arrays, normal(filters), shapes=shapes))


@pytest.mark.parametrize("shape", [(2**25,), (2**13, 2**12)])
def test_a_long_sum_loses_nothing(shape):
    prog, feed = built(pk.sum, np.ones(shape, "float32"))
    assert pk.compile(prog)(feed)["y0"] == 2**25


def _busy(x, w):
    h = pk.layer_norm(pk.dropout(x @ w, 0.1), w.shape[1:])
    return pk.softmax(h, 0), abs(h).sum(), h.mean(0), pk.softmax(h @ h.T) @ h, pk.cumsum(h, 0)


def test_results_do_not_depend_on_the_thread_count():
    prog, feed = built(_busy, normal(523, 400), normal(400, 301))
    first, *others = (pk.compile(prog.clone(), threads=threads)(feed) for threads in (1, 2, 5))
    for other in others:
        for name in first:
            np.testing.assert_array_equal(other[name], first[name])
    assert_compiles_right(prog, feed, 1e-4)


_ON_ANOTHER_CPU = """
from pirkit.backend.native import host_cpu
from tests.backend.programs import assert_compiles_right, built, normal
from tests.backend.test_kernels import _busy
assert_compiles_right(*built(_busy, normal(37, 21), normal(21, 83)), 1e-4)
print(host_cpu().vector_bytes)
"""


@pytest.mark.parametrize(("cpu", "vector_bytes"), [("haswell", 32), ("generic", 16)])
def test_code_for_narrower_cpus(cpu, vector_bytes):
    if host_cpu().vector_bytes < vector_bytes:
        pytest.skip(f"this machine cannot run code for {cpu}")
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run([sys.executable, "-c", _ON_ANOTHER_CPU], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == str(vector_bytes), done.stderr


def test_code_for_the_widest_vectors(monkeypatch):
    """LLVM splits vectors that are wider than the registers, so AVX-512's tiles and lanes run anywhere."""
    wide = replace(host_cpu(), vector_bytes=64, vector_registers=32)
    for module in (executable, segment):
        monkeypatch.setattr(module, "host_cpu", lambda: wide)
    for columns in (24, 128):
        assert_compiles_right(*built(_busy, normal(37, 21), normal(21, columns)), 1e-4)


def test_a_padded_transpose_runs_in_tiles():
    def padded(x):
        return pad_constant(x.transpose((0, 2, 1)), [1, 70, -2], [2, 3, 5], 7)

    prog, _ = built(padded, normal(1), shapes=[[2, "columns", "rows"]])
    (kernel,) = kernels_of(prog)
    assert isinstance(kernel.stages[0], Transposition)
    run = pk.compile(prog)
    for columns, rows in [(2, 1), (11, 9), (66, 58), (150, 131)]:
        x = normal(2, columns, rows)
        wanted = np.pad(x.transpose(0, 2, 1)[..., 2:], [(1, 2), (70, 3), (0, 5)], constant_values=7)
        np.testing.assert_array_equal(run({"x0": x})["y0"], wanted)


def test_transposes_at_every_edge_of_a_tile():
    prog, _ = built(lambda x: pk.swapaxes(x, 0, 2) + 1, normal(1, 3, 1), shapes=[("rows", 3, "columns")])
    run = pk.compile(prog)
    for rows, columns in itertools.product([0, 1, 7, 8, 9, 64, 67, 75, 300], repeat=2):
        x = normal(rows, 3, columns)
        np.testing.assert_array_equal(run({"x0": x})["y0"], x.T + 1)


def test_a_product_whose_block_ends_inside_a_tile():
    def attention(q, k, v, bias):
        return pk.softmax(q @ k + bias.transpose((0, 2, 1))) @ v

    arrays = normal(8, 127, 64), normal(8, 64, 2), normal(8, 2, 64), normal(8, 2, 127)
    assert_compiles_right(*built(attention, *arrays))


@pytest.mark.parametrize("length", [40, "length"])
def test_grouped_causal_attention_stores_no_scores(length):
    arrays = normal(2, 6, 40, 8), normal(2, 2, 40, 8), normal(2, 2, 40, 8) + 1
    shapes = [(*array.shape[:2], length, 8) for array in arrays]
    prog, feed = built(lambda *qkv: pk.attention(*qkv, is_causal=True), *arrays, shapes=shapes)
    assert_compiles_right(prog, feed)
    assert any(sum(op.name == "panel_product" for op in kernel.ops) == 2 for kernel in kernels_of(prog))


@pytest.mark.parametrize(("rows", "columns"), [(3200, 1021), ("rows", 1024)])
def test_a_result_that_is_written_past_the_cache(rows, columns):
    prog, feed = built(lambda x: pk.rms_norm(x, [columns]), normal(3200, columns), shapes=[(rows, columns)])
    run, x = pk.compile(prog, threads=2), feed["x0"].astype("float64")
    assert "stream(" in run.source()
    np.testing.assert_allclose(run(feed)["y0"], x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_layers_that_differ_in_a_number_share_their_kernel(dtype):
    x, sources = normal(40, dtype=dtype), set()
    for number in (0.3, -7.25, 3e-5, 1024):
        prog, feed = built(lambda x, number=number: (x * number, x / 8), x)
        run = pk.compile(prog)
        np.testing.assert_equal(run(feed), pk.interpret(prog, feed))
        sources.add("".join(line for line in run.source().splitlines() if not line.startswith("#")))
    assert len(sources) == 1
