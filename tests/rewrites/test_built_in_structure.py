"""Each built-in rewrite that is no elementwise formula gives what its op gives, at every size and in every dtype."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

import pirkit as pk
from pir import dtypes
from pir.ops import conv, gather_axes, pad_constant, scatter_axes, slice_axes
from pir.ops.stretching import stretched_to
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from prim_rules.rewrites.catalogue import BUILT_IN
from prim_rules.rewrites.ranks import OF_EACH_ELEMENT
from tests.ir.programs import program_of
from tests.rewrites.built_in import rewritten
from tests.rewrites.elementwise import OPS, ways_of

SIZES = [{"n": 3, "m": 5}, {"n": 1, "m": 1}, {"n": 0, "m": 5}, {"n": 3, "m": 0}]
OTHER_DTYPES = ["float16", "bool", "int8", "uint8", "uint32", "int64", "uint64"]


class Typed(NamedTuple):
    """An operand whose dtype is not the one under test. Its numbers are in range(low, high)."""

    shape: list
    dtype: str = "int64"
    low: int = 0
    high: int = 2


def primitive(name, **attributes):
    return lambda *operands: emit(name, *operands, **attributes)


def convolved(*geometry):
    return lambda x, weight: conv(x, weight, *geometry)


def updated(starts, steps):
    return primitive("update_slice", starts=starts, steps=steps)


def scattered(combine, axes, batch=0):
    return lambda x, *indices: scatter_axes(
        x, gather_axes(x, indices, axes, batch), indices, axes, batch, combine=combine
    )


def scattered_rows(combine):
    return lambda x, rows, index: scatter_axes(x, rows, [index], [0], combine=combine)


def of_view(view):
    return lambda x: view(x).reshape([-1 if x.size != 0 else 0, 2])


def scanned(reverse):
    return lambda xs, start: list(pk.scan(lambda carry, x: (pk.maximum(carry, x), carry), start, xs, reverse=reverse))


def gathers(function):
    return [
        (function([0]), [4, "n"], Typed(["m"], low=-4, high=4)),
        (function([1]), ["n", 4, 2], Typed(["m", 2], low=-4, high=4)),
        (function([1]), [2, "m", "n"], Typed([], low=-1, high=1)),
        (function([0, 2]), [3, "n", 2], Typed(["m"], low=-3, high=3), Typed(["m"], low=-2)),
        (function([2], 1), ["n", 2, 4], Typed(["n", "m"], low=-4, high=4)),
    ]


_FIVE = [2, "n", 1, "m", 2]
_REDUCED = [
    (["n", "m"], (1,)),
    (["n", "m"], (0, 1)),
    (_FIVE, (1, 3)),
    ([2, "n", 2, "m", 2, 2], (0, 2, 4)),
    (["m"], (0,)),
]
_ALONG = [(["n", "m"], 1), (_FIVE, 1), (["m"], 0)]
_WINDOWS = {"axes": (1, 2), "strides": (2, 1), "dilations": (1, 2)}
# For each op, functions that end in it, and their operands. Each also runs on its primitive's own samples.
CASES = {
    "add": [
        (pk.add, ["n", 1, 2, 1, "m", 1], [2, 1, 3, 1, 2]),
        (pk.add, _FIVE, ["m", 1]),
        (pk.add, [], []),
        (pk.add, ["n"], []),
    ],
    "select": [(pk.where, Typed(["n", 1], "bool"), ["m"], [2, 1, 1])],
    "cast": [
        (primitive("cast", dtype=dtypes.FLOAT64), ["n", "m"]),
        (primitive("cast", dtype=dtypes.as_dtype("int2")), Typed(["n", "m"], "float32", -9, 9)),
        (primitive("cast", dtype=dtypes.FLOAT16), Typed(["n", "m"], "int4", -8, 8)),
    ],
    "dequantize_linear": [
        (pk.dequantize_linear, Typed(["n", 2], "int4", -8, 8), Typed([2], "float32", 1, 4), Typed([2], "int4", -8, 8))
    ],
    "bitcast": [(primitive("bitcast", dtype=np.dtype("int8")), Typed(["n", "m"], "uint8", 100, 256))],
    "pow": [(primitive("pow"), Typed(["n", "m"], kind, 0, 6), Typed(["n", "m"], kind, 0, 9)) for kind in ("i2", "u2")],
    "reshape": [
        (lambda x: x.reshape([1, 1, *x.shape]), ["n", "m"]),
        (lambda x: x.reshape([x.shape[0], 2, x.shape[1], 3, 2]), ["n", "m", 6, 2]),
        (of_view(lambda x: x.transpose([5, 3, 1, 4, 0, 2])), [2, 3, 2, 2, 3, 2]),
        (of_view(lambda x: pk.broadcast_to(x, [2, 3, 2, 2, 3, 2])), [2, 1, 2, 1, 3, 1]),
        (lambda x: pk.broadcast_to(x, [2, *x.shape]).reshape([2 * x.size]), ["n", "m", 1, 2, 2]),
        (lambda x: pk.broadcast_to(x, [2, 3]).reshape([6]), []),
        (lambda x: x.transpose([2, 3, 4, 0, 1]).reshape([x.size]), _FIVE),
    ],
    "nonzero": [(pk.nonzero, Typed(["n", 2, "m"], "bool")), (pk.nonzero, Typed(["n"], "bool"))],
    "transpose": [
        (primitive("transpose", axes=(1, 0)), ["n", "m"]),
        (primitive("transpose", axes=(5, 3, 1, 4, 0, 2)), [2, "n", 2, "m", 3, 2]),
        (primitive("transpose", axes=(1, 0, 2)), [1, "n", 1]),
    ],
    "broadcast": [
        (lambda x, like: pk.broadcast_to(x, like.shape), shape, like)
        for shape, like in [(["n", 1], [2, "n", "m"]), ([], ["n"]), ([1, 2, 1, "m", 1], [2, "n", 2, 3, "m", 2])]
    ],
    "stretch": [(lambda x, like: stretched_to(x, like.shape), ["n", 2], ["m", 2])],
    "iota": [(lambda x: emit("iota", size=x.shape[0]), ["n"])],
    "slice": [
        (lambda x: x[1:, :2], ["n", "m"]),
        (lambda x: x[:, ::-2, :, 1::2], _FIVE),
        (lambda x: slice_axes(x, [1, 0], [0, x.shape[1]]), [4, "n"]),
        (lambda x: x[1:3], [4, "n"]),
    ],
    "update_slice": [
        (updated((1, 0, 2), (1, 1, 1)), [6, "m", 4], ["n", "m", 2]),
        (updated((5, 0), (-2, 1)), [6, "m"], ["n", "m"]),
        (updated((0, 0), (1, 1)), ["n", "m"], ["n", "m"]),
    ],
    "pad": [
        (lambda x: pad_constant(x, [1, 0], [2, 3], 1), ["n", "m"]),
        (lambda x: pad_constant(x, [-1, 2], [2, -2], 1), ["n", "m"]),
        (lambda x: pad_constant(x, [0, 1, 0, 0, -1], [0, x.shape[3], 0, 0, 1]), _FIVE),
        (lambda x: pad_constant(x, [1], [0]), ["n"]),
        (lambda x: pad_constant(x, [0, 1], [0, 0]), [1, "n"]),
    ],
    "concat": [
        (primitive("concat", axis=0), ["n", "m"], [2, "m"], ["m", "m"]),
        (primitive("concat", axis=1), _FIVE, _FIVE),
        (primitive("concat", axis=0), ["n", 1], ["m", 1]),
        (primitive("concat", axis=2), [2, "n", "m"], [2, "n", 1]),
    ],
    "gather": [
        *gathers(lambda axes, batch=0: lambda x, *indices: gather_axes(x, indices, axes, batch)),
        (lambda x: gather_axes(x, [pk.constant(-1)], [1]), ["n", "m"]),
        (lambda x: gather_axes(x, [pk.full([x.shape[1], 2], 1)], [0]), ["n", "m"]),
        (lambda x, index: gather_axes(x, [index], [0]), [4], Typed(["n", "m"])),
        (lambda x, index: gather_axes(x, [index], [0]), ["n", 2], Typed([0])),
    ],
    "scatter": [
        *gathers(lambda axes, batch=0: scattered("add", axes, batch)),
        *(
            (scattered_rows(combine), [4, "n"], ["m", "n"], Typed(["m"], low=-4, high=4))
            for combine in ("set", "add", "mul", "maximum", "minimum")
        ),
    ],
    "unfold": [
        (primitive("unfold", window=(3, 2), **_WINDOWS), ["n", 6, "m"]),
        (primitive("unfold", window=(1, 1), **_WINDOWS), [2, "n", "m", 2]),
    ],
    "fold": [
        (primitive("fold", sizes=(6, 5), **_WINDOWS), ["n", 2, 3, "m", 3, 2]),
        (
            lambda x: emit("fold", x, axes=(0,), sizes=(2 * x.shape[0] + 1,), strides=(2,), dilations=(1,)),
            ["n", "m", 3],
        ),
    ],
    **{
        name: [(primitive(name, axes=axes), shape) for shape, axes in _REDUCED]
        for name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
    },
    "cumsum": [(primitive("cumsum", axis=axis, reverse=axis == 0), shape) for shape, axis in _ALONG],
    "argsort": [(primitive("argsort", axis=axis, descending=axis == 0), shape) for shape, axis in _ALONG],
    "matmul": [
        (primitive("matmul"), ["n", "m"], ["m", 2]),
        (primitive("matmul"), [2, "n", 2, 3], [3, "m"]),
        (primitive("matmul"), ["n", 2, 1, 2, "m"], ["n", 2, 1, "m", 3]),
        (primitive("matmul"), [1, "n", "m"], [1, "m", 2]),
        (lambda x, y, a: (x - a) @ y, [2, "n", "m"], ["m", 2], ["n", 1]),
        (lambda x, y, b: x @ (y - b), [2, "n", "m"], ["m", 2], [2]),
    ],
    "conv": [
        (convolved([2], [(1, 2)], [1]), ["n", 2, "m"], [3, 2, 3]),
        (convolved([1], [(3, 2)], [3], 2), ["n", 4, "m"], [2, 2, 2]),
        (convolved([1, 2], [(2, 2), (4, 5)], [2, 2], 3), [2, 3, "n", "m"], [3, 1, 2, 5]),
        (convolved([1, 1], [(0, 0), (0, 0)], [1, 1]), [1, "n", 6, 2], ["m", "n", 5, 1]),
        (convolved([2, 1, 1], [(1, 1), (0, 1), (0, 0)], [2, 1, 1], 2), ["n", 2, "m", 2, 3], [4, 1, 2, 2, 2]),
    ],
    **{name: [(getattr(pk, name), shape) for shape in (_FIVE, ["n", 3])] for name in OF_EACH_ELEMENT},
    "gelu": [(pk.gelu, _FIVE), (lambda x: pk.gelu(x, approximate=True), ["n", 3])],
    "clip": [(lambda x: pk.clip(x, -1, 2), shape) for shape in (_FIVE, [])],
    "layer_norm": [
        (lambda x, w, b: pk.layer_norm(x, [2, 3], w, b), ["n", 2, 2, 3], [2, 3], [2, 3]),
        (lambda x: pk.layer_norm(x, 3), ["n", 3]),
    ],
    "rms_norm": [(lambda x, w: pk.rms_norm(x, [2, 3], w), ["n", 2, 2, 3], [2, 3])],
    "conv1d_transpose": [
        (lambda x, w, b: pk.conv1d_transpose(x, w, b, 2, [1, 0], 1, 2, 2), ["n", 4, "m"], [4, 3, 2], [6]),
        (pk.conv1d_transpose, [1, 2, "m"], [2, 3, 3]),
    ],
    "mean": [(lambda x, axes=axes: pk.mean(x, axes, len(axes) == 1), shape) for shape, axes in _REDUCED],
    "conv1d": [
        (lambda x, w, b: pk.conv1d(x, w, b, 2, [1, 2], 2, 2), ["n", 4, "m"], [2, 2, 2], [2]),
        (lambda x, w: pk.conv1d(x, w, stride=2, padding="SAME"), ["n", 2, "m"], [3, 2, 4]),
        (pk.conv1d, [1, 2, "m"], [3, 2, 1]),
    ],
    **{
        pool.op_name: [(lambda x, pool=pool, size=size: pool(x, size), ["n", 2, 4, 6]) for size in (1, [2, 3], 3)]
        for pool in (pk.adaptive_avg_pool2d, pk.adaptive_max_pool2d)
    },
    **{
        pool.op_name: [
            (lambda x, pool=pool: pool(x, 2), ["n", 2, "m"]),
            (lambda x, pool=pool: pool(x, 3, 2, 1, ceil_mode=True), ["n", 2, 6]),
            (lambda x, pool=pool: pool(x, 2, 1, "SAME", dilation=1), ["n", 2, "m"]),
            (lambda x, pool=pool: pool(x, 2, 1, dilation=2), ["n", 2, "m"]),
        ]
        for pool in (pk.max_pool1d, pk.avg_pool1d)
    },
    **{
        op.op_name: [(lambda x, op=op, axis=axis: op(x, axis), shape) for shape, axis in [*_ALONG, ([], -1)]]
        for op in (pk.softmax, pk.log_softmax, pk.hardmax)
    },
    "cond": [(lambda x, y, p: pk.cond(p, lambda: pk.maximum(x, y), lambda: y), ["n", 2], ["n", 2], Typed([], "bool"))],
    "while": [
        (lambda x: pk.while_loop(lambda y: y.sum() < 4, lambda y: (y + y,), (x,), max_iterations=3)[0], [3]),
        (lambda x: pk.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y[::-1]), (pk.constant(0), x))[1], ["n"]),
    ],
    "scan": [(scanned(reverse), ["n", "m"], ["m"]) for reverse in (False, True)],
}


def _array(rng, operand, sizes, dtype, has_extremes):
    """Small whole numbers, whose sums are exact in any order."""
    if not isinstance(operand, Typed):
        operand = Typed(operand, dtype, -3 * (np.dtype(dtype).kind in "if"), 2 if dtype == "bool" else 4)
    array = rng.integers(operand.low, operand.high, [sizes.get(size, size) for size in operand.shape])
    array = np.asarray(array).astype(operand.dtype)
    if has_extremes and operand.dtype == dtype:
        ends = [dtypes.lowest(array.dtype), dtypes.highest(array.dtype), *[np.nan] * (array.dtype.kind == "f")]
        array = np.where(rng.random(array.shape) < 0.1, rng.choice(np.array(ends, dtype), array.shape), array)
    return array


def _runs(function, operands, dtype, all_sizes, is_dynamic=False, has_extremes=False):
    """The program, and its feeds with their results, less those at which the op itself fails."""
    rng, runs = np.random.default_rng(0), []
    feeds = [[_array(rng, each, sizes, dtype, has_extremes) for each in operands] for sizes in all_sizes]
    shapes = [getattr(each, "shape", each) for each in operands] if is_dynamic else None
    try:
        prog, names = program_of(function, *feeds[0], shapes=shapes)
    except pk.PirError:
        return None, []
    for feed in (dict(zip(names, arrays, strict=True)) for arrays in feeds):
        with contextlib.suppress(pk.PirError):
            runs.append((feed, pk.interpret(prog, feed)))
    return prog, runs


def programs(name):
    """Each with its runs, and whether its data holds NaN, infinities or the ends of the integers."""
    samples = PRIMITIVE_TABLE[name].samples if name in PRIMITIVE_TABLE else None
    is_elementwise = bool(samples and PRIMITIVE_TABLE[name].scalar)
    for operands, attributes in samples(np.random.default_rng(0)) if samples else ():
        if not is_elementwise or operands[0].dtype.name in ("float32", "int8", "uint8", "int64", "uint64", "bool"):
            shaped = [x.reshape(3, 1, 7, 1, 1, 1) for x in operands] if is_elementwise else operands
            prog, feed = program_of(primitive(name, **attributes), *shaped)
            yield prog, [(feed, pk.interpret(prog, feed))], False
    for function, *operands in CASES.get(name, ()):
        prog, runs = _runs(function, operands, "float32", SIZES, is_dynamic=True)
        assert runs and name in prog.op_counts(), operands
        yield prog, runs, False
        yield *_runs(function, operands, "float32", SIZES[:1], has_extremes=True), True
        for sizes in SIZES:
            yield *_runs(function, operands, "float32", [sizes]), False
        for dtype in OTHER_DTYPES:
            yield *_runs(function, operands, dtype, SIZES, is_dynamic=True, has_extremes=dtype != "int64"), True
            yield *_runs(function, operands, dtype, SIZES[:1]), False


def assert_same(found, expected, way):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype in dtypes.FLOATS:
        tolerance = 5e-3 if way.name == "float16" or expected.dtype in dtypes.HALVES else 1e-6
        np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, tolerance)
    elif way.name == "int32" and expected.dtype == np.int64:  # where the extreme of nothing is that of int32
        np.testing.assert_array_equal(found, np.clip(expected, -(2**31), 2**31 - 1))
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_each_rewrite_takes_a_case_and_changes_no_result(name):
    ways, used = [way for way in BUILT_IN[name] if name not in OPS or way not in ways_of(name)], set()
    for prog, runs, has_extremes in programs(name):
        if not runs or all(op.name != name for op in prog.entry):
            continue
        for way in ways:
            is_first = any(x.dtype == np.float32 for x in prog.inputs.values()) or way not in used
            if (has_extremes and way.bound) or (way.name.startswith("rank") and not is_first):
                continue  # an approximation promises nothing there, and a change of rank does not look at the dtype
            try:
                after = rewritten(prog, way)
                for feed, expected in runs if after else ():
                    used.add(way)
                    for output, found in pk.interpret(after, feed).items():
                        assert_same(found, expected[output], way)
            except (AssertionError, pk.PirError) as error:
                error.add_note(f"{name} by {way.name}, in {prog}")
                raise
    assert [way.name for way in ways if way not in used] == []
