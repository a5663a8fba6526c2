"""conv's gradients and transposed conv run as convs. The interpreter runs them through unfold and fold."""

import numpy as np
import pytest

import pirkit as pk
from passes.layout import Layouts
from pirkit.backend.preparation import lowered_copy
from pirkit.backend.rewriting.patches import patches_as_convs
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal


def with_gradients(layer, **options):
    def function(x, w):
        y = layer(x, w, **options)
        return y, *pk.grad(y, [x, w], y)

    return function


@pytest.mark.parametrize(
    ("layer", "x", "w", "options"),
    [
        (pk.conv2d, (2, 5, 9, 8), (6, 5, 3, 3), {"padding": 1}),
        (pk.conv2d, (1, 5, 10, 9), (6, 5, 3, 4), {"stride": (2, 3), "padding": (1, 2), "dilation": (1, 2)}),
        (pk.conv2d, (3, 18, 20, 19), (18, 1, 3, 2), {"groups": 18, "padding": 1}),
        (pk.conv2d, (2, 12, 9, 8), (9, 4, 3, 3), {"groups": 3, "padding": 1, "stride": 2}),
        (pk.conv2d, (2, 6, 9, 8), (2, 3, 3, 3), {"groups": 2}),
        (pk.conv1d, (2, 5, 26), (5, 1, 11), {"groups": 5, "stride": 2, "dilation": 2}),
        (pk.conv2d_transpose, (2, 6, 4, 5), (6, 5, 4, 6), {"stride": 2, "padding": 1, "output_padding": (0, 1)}),
        (pk.conv1d_transpose, (1, 6, 7), (6, 5, 3), {"stride": 4}),
    ],
)
def test_a_layer_and_its_gradients(layer, x, w, options):
    prog, feed = built(with_gradients(layer, **options), normal(*x), normal(*w))
    assert_compiles_right(prog, feed)
    assert "fold" not in {op.name for kernel in kernels_of(prog) for op in kernel.ops}


def test_symbolic_sizes_and_an_empty_batch():
    arrays, shapes = (normal(2, 5, 9, 8), normal(6, 5, 3, 3)), [("n", 5, "h", "w"), (6, 5, 3, 3)]
    prog, feed = built(with_gradients(pk.conv2d, stride=(2, 1), padding=1), *arrays, shapes=shapes)
    for shape in [(2, 5, 9, 8), (1, 5, 4, 1), (0, 5, 6, 6)]:
        assert_compiles_right(prog, feed | {"x0": normal(*shape)})
    assert not any(op.name in ("unfold", "fold") for kernel in kernels_of(prog) for op in kernel.ops)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_image_that_is_all_padding(stride):
    shapes = [(2, 5, "h"), (6, 5, 2)]
    prog, feed = built(
        with_gradients(pk.conv1d, stride=stride, padding=1), normal(2, 5, 7), normal(6, 5, 2), shapes=shapes
    )
    for length in (7, 1, 0):
        assert_compiles_right(prog, feed | {"x0": normal(2, 5, length)})


def test_an_infinite_input_reaches_only_its_own_outputs():
    x = normal(1, 3, 5, 5)
    x[0, 1, 2, 2] = np.inf
    prog, feed = built(lambda x, w: pk.conv2d_transpose(x, w, stride=2), x, normal(3, 5, 3, 3))
    y = pk.compile(prog)(feed)["y0"]
    assert np.isinf(y[:, :, 4:7, 4:7]).all() and np.isfinite(y).sum() == y.size - 5 * 9


@pytest.mark.parametrize(
    ("layer", "x", "w", "options", "dtype"),
    [
        (pk.conv2d_transpose, (2, 3, 5, 4), (3, 5, 4, 4), {"stride": 2, "padding": 1}, "float32"),
        (pk.conv1d_transpose, (1, 4, 6), (4, 3, 3), {"stride": 3, "output_padding": 2, "groups": 2}, "float64"),
        (pk.conv2d, (1, 16, 4, 13), (17, 16, 3, 3), {"padding": 1}, "float32"),
        (pk.conv2d, (1, 18, 4, 9), (18, 1, 3, 3), {"padding": 1, "groups": 18}, "float16"),
        (pk.conv1d, (1, 18, 14), (18, 2, 4), {"padding": 2, "groups": 9}, "float32"),
    ],
)
def test_a_weight_that_is_not_finite_reaches_only_its_own_outputs(layer, x, w, options, dtype):
    def adjoint(x, w):
        y = layer(x, w, **options)
        return y if "transpose" in layer.__name__ else pk.grad(y, [x], pk.constant(with_zeros(y.shape)))

    def with_zeros(shape):
        """Those of either sign do make NaN."""
        array = normal(*shape, dtype=dtype)
        return array * (np.abs(array) > 0.2)

    w = normal(*w, dtype=dtype)
    w.flat[[0, w.size // 2 + 1, -1]] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        assert_compiles_right(*built(adjoint, with_zeros(x), w), tolerance=2e-3 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry(seed):
    """The rewrite gives primitives, so the interpreter can run them."""
    rng = np.random.default_rng(seed)
    rank, groups, batch, inputs, outputs = (
        int(rng.choice(each)) for each in ([1, 2, 2, 3], [1, 1, 3], [1, 2], [1, 2], [1, 5])
    )
    window, stride, dilation, padding = (
        rng.integers(low, high, rank) for low, high in ((1, 5), (1, 4), (1, 3), (0, 3))
    )
    is_transposed, spare = rng.random() < 0.5, rng.integers(0, 5, rank)
    space = spare + 1 + (2 * padding if is_transposed else (window - 1) * dilation)
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "padding": padding.tolist(), "groups": groups}
    options |= {"output_padding": (spare % stride).tolist()} if is_transposed else {}
    x = normal(batch, groups * inputs, *space, dtype="float64")
    w = normal(*((groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)), *window, dtype="float64")
    shapes = [[f"size{axis}" if axis != 1 and rng.random() < 0.25 else n for axis, n in enumerate(x.shape)], w.shape]
    layer = getattr(pk, f"conv{rank}d" + "_transpose" * is_transposed)
    prog, feed = built(with_gradients(layer, **options), x, w, shapes=shapes)
    rewritten = lowered_copy(prog)
    patches_as_convs(rewritten.entry, Layouts())
    assert "fold" not in rewritten.op_counts() or stride.prod() > 16
    for found, wanted in zip(*(pk.interpret(each, feed).values() for each in (rewritten, prog)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-9, strict=True)
