"""What becomes one kernel, and what the plan holds in memory."""

import numpy as np
import pytest

import pirkit as pk
from pirkit.backend.native import compiled_count
from tests.backend.programs import assert_compiles_right, built, kernel_count, kernels_of, normal


def _users_norm(x):
    gated = x * pk.tanh(x)
    return gated / pk.sqrt((gated * gated).mean(-1)[:, None] + 1e-5)


@pytest.mark.parametrize("rows", [6, "rows"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: pk.softmax(x),
        lambda x, w: pk.softmax(x, 0),
        lambda x, w: pk.layer_norm(x, [40], w, w),
        lambda x, w: pk.layer_norm(pk.dropout(x, 0.1) + x, [40], w, w),
        lambda x, w: pk.gelu(x + w),
        lambda x, w: _users_norm(x),
        lambda x, w: pk.grad(pk.softmax(x), [x], x + w),
        lambda x, w: pk.exp(x.reshape(-1, 4, 10).transpose((1, 0, 2))[:, :, ::2]),
    ],
)
def test_one_kernel(function, rows):
    prog, feed = built(function, normal(6, 40), normal(40), shapes=[(rows, 40), (40,)])
    assert pk.compile(prog).source().count("def kernel(") == kernel_count(prog) == 1
    assert_compiles_right(prog, feed)


def test_weights_are_packed_once_and_a_product_takes_its_epilogue():
    with pk.Program() as prog:
        x = prog.input("x", ["batch", "length", 24], "float32")
        w, bias = prog.parameter("w", normal(24, 24)), prog.parameter("bias", normal(24))
        prog.output("y", pk.gelu(x @ w.T + bias) + x)
    assert kernel_count(prog) == 1
    assert_compiles_right(prog, {"x": normal(2, 5, 24)})


def test_conv_batch_norm_and_relu_are_one_kernel_between_the_changes_of_layout():
    with pk.Program() as prog:
        y = prog.input("x", ["batch", 8, "height", "width"], "float32")
        for layer in range(5):
            w, *statistics = (
                prog.parameter(f"{layer}.{place}", np.abs(normal(*shape)))
                for place, shape in enumerate([(8, 8, 1, 1), *[(8,)] * 4])
            )
            y = pk.relu(pk.batch_norm(pk.conv2d(y, w), *statistics)) + y
        prog.output("y", y)
    assert kernel_count(prog) == 5 + 2
    assert_compiles_right(prog, {"x": normal(2, 8, 3, 5)})


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_never_stores_its_scores(batch, causal):
    def attention(q, k, v):
        scores = q @ pk.swapaxes(k, -1, -2) * 0.25
        places = pk.arange(q.shape[-2])
        return pk.softmax(pk.where(places[:, None] >= places, scores, -np.inf) if causal else scores) @ v

    arrays = [normal(*batch, 50, 16) * scale for scale in (1, 2, 3)]
    prog, feed = built(attention, *arrays, shapes=[(*batch, "length", 16)] * 3)
    assert_compiles_right(prog, feed)
    run = pk.compile(prog)
    short, long = (run.peak_bytes(dict.fromkeys(feed, np.empty((*batch, n, 16), "float32"))) for n in (2048, 20480))
    assert long <= 11 * short


def test_new_sizes_compile_no_kernel():
    def layer(x, w):
        return pk.layer_norm(pk.softmax(x @ w), [33]).mean(1)

    prog, feed = built(layer, normal(2, 3, 8), normal(8, 33), shapes=[("batch", "length", 8), (8, 33)])
    run = pk.compile(prog)
    run(feed)
    before = compiled_count()
    for batch, length in [(1, 1), (0, 4), (7, 129), (300, 64)]:
        feed["x0"] = normal(batch, length, 8)
        np.testing.assert_allclose(run(feed)["y0"], pk.interpret(prog, feed)["y0"], atol=1e-4)
    assert compiled_count() == before


def test_buffers_are_reused():
    def chain(x, depth):
        for _ in range(depth):
            x = pk.softmax(pk.softmax(x, 0), 1)
        return x

    peaks = []
    for depth in (2, 20):
        prog, feed = built(lambda x, depth=depth: chain(x, depth), normal(256, 256))
        peaks.append(pk.compile(prog).peak_bytes(feed))
    assert peaks[0] == peaks[1]


def test_a_long_chain_of_ops_compiles():
    def chain(x):
        for _ in range(1500):
            x = pk.minimum(x + 1, 1000)
        return x

    assert_compiles_right(*built(chain, normal(5)))


def test_a_loop_packs_an_unchanging_matrix_once():
    def recurrence(h, steps, w):
        return pk.scan(lambda h, step: (pk.tanh(h @ w.T + step), None), h, steps)[0]

    prog, feed = built(recurrence, normal(3, 20), normal(4, 3, 20), normal(20, 20))
    assert_compiles_right(prog, feed)
    packing, step = kernels_of(prog)
    assert packing.ops[0].block is not step.ops[0].block


def test_layers_that_share_a_causal_mask_do_not_store_it():
    def layers(x):
        for _ in range(12):
            x = pk.attention(x, x, x, is_causal=True)
        return x

    prog, _ = built(layers, normal(1, 2, 1, 16), shapes=[(1, 2, "length", 16)])
    run = pk.compile(prog, threads=1)
    short, long = (run.peak_bytes({"x0": normal(1, 2, length, 16)}) for length in (2048, 16384))
    assert long <= 9 * short


def _copies(prog):
    """The kernels that only move elements into a concat or a pad."""
    moves = {"concat", "pad", "reshape", "barrier"}
    return [kernel for kernel in kernels_of(prog) if kernel.reads and {op.name for op in kernel.ops} <= moves]


@pytest.mark.parametrize("shape", [(3, 5, 24), ("batch", "length", 24)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_products_write_straight_into_a_concat(shape, axis):
    with pk.Program() as prog:
        x = prog.input("x", shape, "float32")
        a, b = (x @ prog.parameter(name, normal(24, 40) + number) for number, name in enumerate("ab"))
        prog.output("y", pk.concat([pk.relu(a), b], axis))
        prog.output("b", b)
    assert kernel_count(prog) == 2
    assert_compiles_right(prog, {"x": normal(3, 5, 24)})


@pytest.mark.parametrize("shape", [(1, 8, 13, 11), (3, 8, 13, 1), ("batch", 8, "height", "width")])
def test_a_conv_writes_straight_into_the_padding_of_the_next(shape):
    with pk.Program() as prog:
        y = prog.input("x", shape, "float32")
        for layer, (channels, window) in enumerate([(8, 1), (20, 3), (20, 5)]):
            w = prog.parameter(f"w{layer}", normal(20, channels, window, window))
            y = pk.tanh(pk.conv2d(y, w / 8, padding=window // 2))
        prog.output("y", y)
    assert not _copies(prog)
    assert_compiles_right(prog, {"x": normal(*(shape if isinstance(shape[0], int) else (2, 8, 17, 9)))})


def test_a_product_that_is_twice_in_a_concat_and_is_read_back():
    def twice(x, w):
        y = x @ w
        joined = pk.concat([y, y * 2], 0)
        return joined + 1, pk.concat([joined[:30] + y, y], 1)

    assert_compiles_right(*built(twice, normal(30, 16), normal(16, 32)))


def test_a_lone_row_is_read_anew_after_its_temporary_is_overwritten():
    def steps(x, exp=pk.exp):
        for _ in range(3):
            x = exp((x - (x * x[0]).mean()) / 4)
        return x

    prog, feed = built(steps, normal(100))
    assert kernel_count(prog) == 1
    np.testing.assert_allclose(pk.compile(prog)(feed)["y0"], steps(feed["x0"].astype("float64"), np.exp), rtol=1e-5)


def test_a_piece_whose_source_is_cut_otherwise_than_its_window():
    prog, feed = built(lambda x, y: pk.concat([x.T.reshape(4, 3), y], 1), normal(4, 3), normal(4, 2))
    assert_compiles_right(prog, feed)
