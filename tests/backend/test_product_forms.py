"""Each form of product against NumPy in float64 or int64, and that the primitives around a product choose it."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.loops.forms import Bytes, Decoded, Diagonal, InPlace, Packed
from pirkit.backend.loops.ir import Product
from pirkit.backend.native import host_cpu
from prim_rules.block_formats import GGUF_FORMATS, dequantize_gguf
from prim_rules.packing import dequantize_bits, dequantize_codebook, unpack_codes
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal

DEPTH, COLUMNS = 320, 136


def forms_of(prog):
    return [type(stage.form) for kernel in kernels_of(prog) for stage in kernel.stages if isinstance(stage, Product)]


def codes(dtype, *shape, below=None):
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if below is None else (0, below - 1)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def with_weights(function, x_shape, x_dtype, *weights):
    with pk.Program() as prog:
        x = prog.input("x", x_shape, x_dtype)
        prog.output("y", function(x, *(prog.parameter(f"w{n}", weight) for n, weight in enumerate(weights))))
    return prog


def assert_close(actual, expected, tolerance=2e-6):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def fields(words, bits, count):
    shifts = pk.constant(np.arange(0, bits * count, bits).astype(words.dtype))
    return words[..., None] >> shifts & 2**bits - 1


def grouped(levels, scale):
    """levels[columns, depth] times scale[columns, groups], as a matrix to multiply by."""
    columns, groups = scale.shape
    return (
        (levels.astype("float32").reshape(columns, groups, -1) * scale.astype("float32")[..., None])
        .reshape(columns, -1)
        .T
    )


def three_bits_in_two_planes(low, high, scale):
    return grouped((fields(low, 2, 4).reshape(COLUMNS, -1) | fields(high, 1, 8).reshape(COLUMNS, -1) << 2), scale)


def three_bits_across_bytes(packed, scale):
    a, b, c = (packed.reshape(COLUMNS, -1, 3)[..., n].astype("int64") for n in range(3))
    return grouped(fields(a + b * 256 + c * 65536, 3, 8) - 4, scale)


def gptq(words, zeros, scale, group):
    levels = fields(words, 4, 8).transpose([0, 2, 1]).reshape(DEPTH, COLUMNS)
    return (levels - pk.take(zeros, group, 0)).astype("float32") * pk.take(scale, group, 0)


_SCALE = normal(COLUMNS, DEPTH // 32)
_HALF_BYTES = codes("uint8", COLUMNS, DEPTH // 2)
FORMATS = {
    "float16": (lambda w: w.astype("float32"), normal(DEPTH, COLUMNS, dtype="float16")),
    "bfloat16, transposed": (lambda w: w.astype("float32").T, normal(COLUMNS, DEPTH, dtype=ml_dtypes.bfloat16)),
    "float8": (lambda w: w.astype("float32") * 0.3, normal(DEPTH, COLUMNS, dtype=ml_dtypes.float8_e4m3fn)),
    "int8 by column": (pk.dequantize_linear, codes("int8", DEPTH, COLUMNS), normal(COLUMNS), codes("int8", COLUMNS)),
    "int4 in blocks": (
        lambda w, scale: pk.dequantize_linear(w, scale, axis=0, block_size=32),
        (codes("int8", DEPTH, COLUMNS) >> 4).astype(ml_dtypes.int4),
        _SCALE.T.copy(),
    ),
    "uint2": (lambda w: w.astype("float32").T - 1.5, (_HALF_BYTES >> 6).astype(ml_dtypes.uint2)),
    "4 bits with packed zero points": (
        lambda w, scale, zero: dequantize_bits(w, scale, zero, count=DEPTH, bits=4, block_size=64).T,
        _HALF_BYTES,
        normal(COLUMNS, 5),
        codes("uint8", COLUMNS, 3),
    ),
    "nf4": (
        lambda w, scale: dequantize_codebook(w, scale, "nf4", DEPTH * COLUMNS, 32).reshape(COLUMNS, DEPTH).T,
        _HALF_BYTES.ravel(),
        _SCALE.ravel(),
    ),
    "halves side by side": (
        lambda w, scale: grouped(pk.concatenate([w & 15, w >> 4], 1), scale),
        _HALF_BYTES,
        _SCALE.astype("float16"),
    ),
    "ten in a word": (
        lambda w, scale: grouped(fields(w, 3, 10) - 4, scale),
        codes("int32", COLUMNS, DEPTH // 10),
        _SCALE,
    ),
    "a last word that is not full": (
        lambda w, scale: grouped(fields(w, 5, 6).reshape(COLUMNS, -1)[:, :DEPTH] - 16, scale),
        codes("int32", COLUMNS, DEPTH // 6 + 1),
        _SCALE,
    ),
    "two planes": (
        three_bits_in_two_planes,
        codes("uint8", COLUMNS, DEPTH // 4),
        codes("uint8", COLUMNS, DEPTH // 8),
        _SCALE,
    ),
    "across bytes": (three_bits_across_bytes, codes("uint8", COLUMNS, DEPTH * 3 // 8), _SCALE),
    "bit by bit": (
        lambda w, scale: grouped(unpack_codes(w, DEPTH, 8), scale),
        codes("uint8", COLUMNS, DEPTH * 3 // 8),
        _SCALE,
    ),
    "packed along the columns": (
        lambda w, scale: (fields(w, 4, 8).reshape(DEPTH, COLUMNS * 4).astype("float32") - 8) * scale,
        codes("uint32", DEPTH, COLUMNS // 2),
        normal(COLUMNS * 4),
    ),
    "shuffled groups": (
        gptq,
        codes("int32", DEPTH // 8, COLUMNS),
        codes("int32", 5, COLUMNS, below=16),
        normal(5, COLUMNS),
        codes("int32", DEPTH, below=5),
    ),
    **{
        f"codebook of {size}": (
            lambda w, book: pk.take(book, w, 0),
            codes("uint8", DEPTH, COLUMNS, below=size),
            normal(size),
        )
        for size in (5, 16, 40, 256)
    },
    "a codebook for each run of rows": (
        lambda w, books: books[pk.arange(DEPTH // 4), w.astype("int64")].reshape(COLUMNS, DEPTH).T,
        codes("uint8", COLUMNS, DEPTH // 4, below=16),
        normal(DEPTH // 4, 16, 4),
    ),
    "square blocks": (
        lambda w, scale: (w.astype("float32").reshape(2, 68, 5, 64) * scale[:, None, :, None]).reshape(w.shape).T,
        normal(COLUMNS, DEPTH, dtype=ml_dtypes.float8_e4m3fn),
        normal(2, 5),
    ),
    "a field that is always 0": (
        lambda w: (w >> 8).astype("float32") * 0.5 + w.astype("float32"),
        codes("uint8", DEPTH, COLUMNS),
    ),
    "some columns": (lambda w: w[:, 3:-2].astype("float32"), codes("int8", DEPTH, COLUMNS)),
    "rows of zeros": (
        lambda w: pk.stack([w.astype("float32"), pk.zeros(w.shape, "float32")], 1).reshape(DEPTH, COLUMNS),
        codes("int8", DEPTH // 2, COLUMNS),
    ),
    "a word read as unsigned and as signed": (
        lambda w: pk.stack(
            [(w & 15).astype("float32") / 2, (w.astype("int32") >> 28).astype("float32")] * 2, 1
        ).reshape(DEPTH, COLUMNS),
        codes("uint32", DEPTH // 4, COLUMNS),
    ),
    "codebook of vectors": (
        lambda w, book: pk.take(book, w, 0).reshape(COLUMNS, DEPTH).T.astype("float32"),
        codes("int16", COLUMNS, DEPTH // 4) >> 6,
        normal(512, 4, dtype="float16"),
    ),
}


def assert_decodes(decode, *weights):
    matrix = pk.interpret(*built(decode, *weights))["y0"].astype("float64")
    prog = with_weights(lambda x, *w: x @ decode(*w), ["rows", len(matrix)], "float32", *weights)
    assert forms_of(prog) == [Decoded]
    run = pk.compile(prog)
    for rows in (1, 3, 29):
        x = normal(rows, len(matrix))
        assert_close(run({"x": x})["y"], x @ matrix)


@pytest.mark.parametrize("name", FORMATS)
def test_each_width_decodes_weights_in_registers(name):
    assert_decodes(*FORMATS[name])


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "iq4_nl"])
def test_gguf_blocks_are_decoded_in_registers(name):
    elements, size, _ = GGUF_FORMATS[name]
    content = codes("uint8", 64 * 512 // elements * size) & 0xB7  # so that no scale is inf or NaN
    assert_decodes(lambda w: dequantize_gguf(w, name, [64, 512]).T, content)


def test_weights_side_by_side_are_each_decoded():
    def fused(a, b):
        return pk.concatenate([a.astype("float32") * 0.5, b.astype("float32")]).T

    x, a, b = normal(3, DEPTH), codes("int8", COLUMNS, DEPTH), codes("uint8", 70, DEPTH)
    prog = with_weights(lambda x, *w: x @ fused(*w), x.shape, "float32", a, b)
    assert forms_of(prog) == [Decoded] * 2
    assert_close(pk.compile(prog)({"x": x})["y"], x @ np.concatenate([a * 0.5, b]).T)


def test_an_operand_at_the_end_of_a_long_chain():
    def product(x, y):
        for _ in range(400):
            x = (x * 1.001).T
        return x @ y

    assert forms_of(built(product, normal(20, 20), normal(20, 20))[0]) == [Packed]


def test_a_code_past_the_codebook_is_an_error():
    decode, w, book = FORMATS["codebook of 5"]
    prog = with_weights(lambda x, *w: x @ decode(*w), [1, DEPTH], "float32", w, book)
    run, feed = pk.compile(prog), {"x": normal(1, DEPTH)}
    run(feed)
    prog.state["w0"] = np.where(np.arange(COLUMNS) == 77, 5, w).astype("uint8")
    with pytest.raises(IndexError, match="5"):
        run(feed)


@pytest.mark.parametrize("name", ["ten in a word", "int4 in blocks"])
def test_narrow_weights_are_held_once_and_can_be_assigned(name):
    decode, w, scale = FORMATS[name]
    w, scale = (np.concatenate([each] * 8, int(name.startswith("int4"))) for each in (w, scale))
    prog = with_weights(lambda x, *w: x @ decode(*w), [1, DEPTH], "float32", w.copy(), scale.copy())
    run, feed = pk.compile(prog), {"x": normal(1, DEPTH)}
    first = run(feed)["y"]
    assert prog.state.held("w0")[0] is None
    assert sum(array.nbytes for array in run._weights.current[1].values()) < 0.7 * first.size * DEPTH
    np.testing.assert_array_equal(prog.state["w0"], w, strict=True)
    prog.state["w1"] = 2 * scale
    np.testing.assert_array_equal(run(feed)["y"], 2 * first)


@pytest.mark.parametrize(("x_dtype", "w_dtype"), [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_each_width_multiplies_bytes_exactly(x_dtype, w_dtype, has_zero_points):
    w, zeros = codes(w_dtype, 1003, 70), codes(w_dtype, 70) * has_zero_points
    w[:, :2] = np.iinfo(w_dtype).min, np.iinfo(w_dtype).max  # pairs of such products saturate 16 bits
    zero = np.array(3, x_dtype)

    def product(x, w, zeros, zero):
        return (x.astype("int32") - zero.astype("int32")) @ (w.astype("int32") - zeros.astype("int32"))

    prog = with_weights(product, ["rows", 1003], x_dtype, w, zeros, zero)
    assert forms_of(prog) == [Bytes]
    for rows in (1, 5, 31):
        x = codes(x_dtype, rows, 1003)
        x[0] = np.iinfo(x_dtype).max
        np.testing.assert_array_equal(pk.compile(prog)({"x": x})["y"], product(x, w, zeros, zero))


@pytest.mark.parametrize(
    ("channels", "window", "geometry"),
    [
        (3, 5, {"stride": 2, "padding": 2}),
        (8, 1, {}),
        (16, 3, {"groups": 2, "padding": 1, "dilation": 2}),
        (10, 3, {"groups": 10, "padding": 1, "stride": 2}),
    ],
)
def test_each_width_convolves_dequantised_bytes_in_integers(channels, window, geometry):
    def conv(x, w, scales, zeros, zero):
        real = pk.dequantize_linear(x, pk.constant(np.float32(0.1)), zero)
        return pk.conv2d(real, pk.dequantize_linear(w, scales, zeros, axis=0), **geometry)

    x, w = codes("int8", 2, channels, 9, 11), codes("int8", 20, channels // geometry.get("groups", 1), window, window)
    prog = with_weights(conv, x.shape, "int8", w, normal(20), codes("int8", 20), np.array(-7, "int8"))
    assert forms_of(prog) == ([Bytes] if w.shape[1] > 1 else [])
    assert_close(pk.compile(prog)({"x": x})["y"], pk.interpret(prog, {"x": x})["y"])


@pytest.mark.parametrize("window", [1, 3])
def test_each_width_decodes_the_weights_of_a_conv(window):
    x, w = normal(1, 136, 5, 4), codes("int8", 128, 136, window, window)

    def conv(x, w, scales):
        return pk.conv2d(x, pk.dequantize_linear(w, scales, axis=0), padding=1)

    prog = with_weights(conv, x.shape, "float32", w, normal(128))
    assert forms_of(prog) == [Decoded]
    assert_close(pk.compile(prog)({"x": x})["y"], pk.interpret(prog, {"x": x})["y"])


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "window", "options", "width"),
    [
        (19, 1, 2, (2, 5), {"padding": 2}, 21),
        (9, 2, 4, (3, 2), {"stride": 2, "dilation": (2, 1)}, "w"),
        (32, 4, 4, (2, 2), {"padding": 1, "dilation": 2}, 21),
    ],
)
def test_each_width_keeps_narrow_groups_apart_in_a_vector(groups, channels, filters, window, options, width):
    x, w = normal(2, groups * channels, 9, 21), normal(groups * filters, channels, *window)
    x[0, channels, 4, 6], x[1, -1, -1, -1], w[0, 0, 0, 0] = np.inf, np.nan, -np.inf
    prog = with_weights(lambda x, w: pk.conv2d(x, w, groups=groups, **options), [*x.shape[:3], width], x.dtype, w)
    assert forms_of(prog) == [Diagonal if channels == 1 or host_cpu().permutes else Packed]
    with np.errstate(invalid="ignore"):
        assert_compiles_right(prog, {"x": x})


@pytest.mark.parametrize(
    ("layer", "window", "options"),
    [(pk.conv2d, (4, 3), {"padding": 2, "stride": (2, 1), "dilation": (1, 2)}), (pk.conv2d_transpose, (2, 3), {})],
)
def test_each_width_leaves_the_channels_of_a_lone_depthwise_conv_first(layer, window, options):
    w = normal(6, 1, *window) if layer is pk.conv2d else normal(3, 2, *window)
    w.flat[0] = np.inf
    prog = with_weights(lambda x, w: layer(x, w, groups=3, **options), ["n", 3, "h", "w"], w.dtype, w)
    (product,) = (stage for kernel in kernels_of(prog) for stage in kernel.stages if isinstance(stage, Product))
    assert product.form.group == 0
    for shape in [(1, 3, 1, 1), (2, 3, 37, 150), (0, 3, 4, 4)]:
        with np.errstate(invalid="ignore"):
            assert_compiles_right(prog, {"x": normal(*shape)})


def test_scales_along_the_depth_stay_out_of_an_integer_product():
    x, w, scales = codes("uint8", 20, 64), codes("int8", 64, 40), normal(64)
    prog = with_weights(lambda x, w, s: (x.astype("float32") * s) @ w.astype("float32"), x.shape, "uint8", w, scales)
    assert forms_of(prog) == [Packed]
    assert_close(pk.compile(prog)({"x": x})["y"], (x * scales.astype("float64")) @ w)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("hides", "dtype"), [(None, "float32"), (0, "float32"), (1, "float32"), (0, "float16")])
def test_each_width_reads_an_input_in_place(is_transposed, hides, dtype):
    def product(x, y, mask, where=pk.where):
        y = y.astype(x.dtype)
        y = y if hides is None else where(mask[:, :, None] if hides == 0 else mask[:, None], y, 0)
        return x @ (y.transpose([0, 2, 1]) if is_transposed else y)

    lengths = ["columns", "depth"] if is_transposed else ["depth", "columns"]
    shapes = [[2, "rows", "depth"], [2, *lengths], [2, lengths[hides or 0]]]
    prog, _ = built(product, normal(1), normal(1, dtype=dtype), np.ones(1, bool), shapes=shapes)
    assert forms_of(prog) == [InPlace]
    assert len(kernels_of(prog)) == 1
    runs = [pk.compile(prog, threads=threads) for threads in (1, 3)]
    for rows, depth, columns in [(1, 1, 1), (2, 0, 3), (1, 300, 64), (6, 45, 700), (150, 131, 90), (3, 64, 201)]:
        x, y = (
            normal(2, rows, depth),
            normal(2, *((columns, depth) if is_transposed else (depth, columns)), dtype=dtype),
        )
        mask = np.arange(y.shape[1 + (hides or 0)]) % [[200], [7]] != 5
        if hides is not None:
            np.moveaxis(y, 1 + hides, 1)[~mask] = np.nan
        one, three = (run({"x0": x, "x1": y, "x2": mask})["y0"] for run in runs)
        assert_close(one, product(x.astype("float64"), y, mask, np.where))
        np.testing.assert_array_equal(one, three)


def test_repeated_heads_are_not_copied():
    def scores(q, k):
        return q @ pk.broadcast_to(k[:, None], [2, 3, *k.shape[1:]]).reshape(6, -1, 16).transpose([0, 2, 1])

    q, k = normal(6, 1, 16), normal(2, 50, 16)
    prog, feed = built(scores, q, k, shapes=[[6, "new", 16], [2, "keys", 16]])
    assert len(kernels_of(prog)) == 1
    assert_close(pk.compile(prog)(feed)["y0"], q.astype("float64") @ k.repeat(3, 0).transpose(0, 2, 1))


@pytest.mark.parametrize("cpu", ["haswell", "generic"])
def test_narrower_vectors(cpu):
    if cpu == "haswell" and "+avx2" not in host_cpu().features:
        pytest.skip("this CPU lacks AVX2")
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "pytest", "-q", os.path.dirname(__file__), "-k", "each_width"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_tied_embedding_is_held_once(dtype):
    table = normal(200, 96, dtype=dtype)

    def logits(tokens, w):
        return pk.take(w, tokens, 0).astype("float32") @ w.astype("float32").T

    prog = with_weights(logits, ["count"], "int64", table.copy())
    run, tokens = pk.compile(prog), np.array([0, 199, 64, -3])
    assert_close(run({"x": tokens})["y"], table[tokens].astype("float64") @ table.T.astype("float64"))
    assert prog.state.held("w0")[0] is None
    with pytest.raises(IndexError, match="200"):
        run({"x": np.array([200])})
