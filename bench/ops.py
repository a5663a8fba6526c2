"""Single ops at the sizes that real models use. Each peer runs its own op for the job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import (
    inductor,
    normal,
    onnx_model,
    onnxruntime_call,
    openvino_call,
    pirkit_call,
    torch_call,
)

Draw = Callable[[int], np.ndarray]
"""Makes an array from a seed."""

_VOCABULARY = 50257


@dataclass(frozen=True)
class Op:
    """A function takes its library's namespace, then the inputs, then the weights."""

    name: str
    inputs: Mapping[str, Draw]
    pirkit: Callable[..., Any]
    torch: Callable[..., Any] | None
    onnx: str | None
    """Nodes that give `y`, and `z` if there is a second result."""
    weights: Mapping[str, Draw] = field(default_factory=dict)
    results: Sequence[str] = ("float32",)
    without: Sequence[str] = ()
    """The peers that are left out."""

    @property
    def feed(self) -> dict[str, np.ndarray]:
        return {name: draw(seed) for seed, (name, draw) in enumerate(self.inputs.items())}

    @property
    def state(self) -> dict[str, np.ndarray]:
        return {name: draw(seed) for seed, (name, draw) in enumerate(self.weights.items(), len(self.inputs))}

    def program(self) -> Any:
        import pirkit as pk

        with pk.Program() as prog:
            operands = [prog.input(name, array.shape, array.dtype) for name, array in self.feed.items()]
            operands += [prog.parameter(name, array) for name, array in self.state.items()]
            for position, result in enumerate(_listed(self.pirkit(pk, *operands))):
                prog.output(f"y{position}", result)
        return prog

    def model(self) -> bytes:
        import onnx

        assert self.onnx
        model = onnx.load_from_string(onnx_model(self.feed, self.onnx))
        model.opset_import[0].version = 20  # the last in which every peer has all these ops
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in self.state.items())
        del model.graph.output[:]
        for name, dtype in zip("yz", self.results, strict=False):
            element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            model.graph.output.append(onnx.helper.make_tensor_value_info(name, element_type, None))
        return model.SerializeToString()

    def _in_torch(self, compiled: bool) -> Call:
        import torch

        formula, weights = self.torch, [torch.from_numpy(array) for array in self.state.values()]
        assert formula

        def function(*inputs: Any) -> Sequence[Any]:
            return _listed(formula(torch, *inputs, *weights))

        return torch_call(inductor(function, freezing=True) if compiled else function, list(self.feed.values()))

    def case(self) -> Case:
        setups = {"pirkit": lambda: pirkit_call(self.program(), self.feed)}
        if self.torch:
            setups |= {"eager": lambda: self._in_torch(False), "inductor": lambda: self._in_torch(True)}
        if self.onnx:
            setups |= {"onnxruntime": lambda: onnxruntime_call(self.model(), self.feed)}
            setups |= {"openvino": lambda: openvino_call(self.model(), self.feed)}
        return Case(self.name, "Single ops", {k: v for k, v in setups.items() if k not in self.without}, must_reach=0.7)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]


def _real(*shape: int, scale: float = 1) -> Draw:
    return functools.partial(normal, shape) if scale == 1 else lambda seed: normal(shape, seed) * np.float32(scale)


def _uniform(low: float, high: float, *shape: int) -> Draw:
    return lambda seed: np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def _ids(count: int, *shape: int) -> Draw:
    return lambda seed: np.random.default_rng(seed).integers(count, size=shape)


def _size(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def _ints(name: str, *values: int) -> str:
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> () "


def _scalar(name: str, value: int) -> str:
    return f"{name} = Constant <value = int64 {{{value}}}> () "


def _top(count: int, *shape: int) -> Op:
    def top(library: Any, x: Any) -> Any:
        return library.topk(x, count)

    nodes = _ints("k", count) + "y, z = TopK (x, k)"
    return Op(f"top {count} of {_size(shape)}", {"x": _real(*shape)}, top, top, nodes, results=("float32", "int64"))


def _argmax(axis: int, *shape: int) -> Op:
    def argmax(library: Any, x: Any) -> Any:
        return library.argmax(x, axis)

    nodes = f"y = ArgMax <axis = {axis}, keepdims = 0> (x)"
    return Op(f"argmax, axis {axis} of {_size(shape)}", {"x": _real(*shape)}, argmax, argmax, nodes, results=["int64"])


def _pool(kind: str, window: int, stride: int, padding: int, *shape: int) -> Op:
    node = "MaxPool <" if kind == "max" else "AveragePool <count_include_pad = 1, "
    options = {} if kind == "max" else {"exclusive": False}
    return Op(
        f"{window}×{window} {kind} pool, stride {stride}, {_size(shape)}",
        {"x": _real(*shape)},
        lambda pk, x: getattr(pk, f"{kind}_pool2d")(x, window, stride, padding, **options),
        lambda torch, x: getattr(torch.nn.functional, f"{kind}_pool2d")(x, window, stride, padding),
        f"y = {node}kernel_shape = {[window] * 2}, strides = {[stride] * 2}, pads = {[padding] * 4}> (x)",
    )


def _cumsum(axis: int, *shape: int) -> Op:
    def cumsum(library: Any, x: Any) -> Any:
        return library.cumsum(x, axis)

    nodes = _scalar("axis", axis) + "y = CumSum (x, axis)"
    return Op(f"cumsum, axis {axis} of {_size(shape)}", {"x": _real(*shape)}, cumsum, cumsum, nodes)


def _grid_sample(shape: Sequence[int], *places: int) -> Op:
    return Op(
        f"grid_sample, {_size(shape)} at {_size(places)}",
        {"x": _real(*shape), "grid": _uniform(-1, 1, shape[0], *places, 2)},
        lambda pk, x, grid: pk.grid_sample(x, grid, align_corners=False),
        lambda torch, x, grid: torch.nn.functional.grid_sample(x, grid, align_corners=False),
        "y = GridSample (x, grid)",
    )


def _upsample(mode: str, attributes: str, *shape: int) -> Op:
    return Op(
        f"{mode} upsampling, {_size(shape)}",
        {"x": _real(*shape)},
        lambda pk, x: pk.interpolate(x, scale_factor=2, mode=mode),
        lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=2, mode=mode),
        f"scales = Constant <value = float[4] {{1, 1, 2, 2}}> () y = Resize <{attributes}> (x, , scales)",
    )


def _conv(kind: str, shape: Sequence[int], weight: Sequence[int], stride: int, padding: int, groups: int = 1) -> Op:
    rank, is_transposed = len(shape) - 2, kind == "transposed"
    ours = f"conv{rank}d_transpose" if is_transposed else f"conv{rank}d"
    theirs, node = (f"conv_transpose{rank}d", "ConvTranspose") if is_transposed else (ours, "Conv")
    options = {"stride": stride, "padding": padding, "groups": groups}
    return Op(
        f"{kind} conv, window {_size(weight[2:])}, stride {stride}, {_size(shape)}",
        {"x": _real(*shape)},
        lambda pk, x, w: getattr(pk, ours)(x, w, **options),
        lambda torch, x, w: getattr(torch, theirs)(x, w, **options),
        f"y = {node} <strides = {[stride] * rank}, pads = {[padding] * 2 * rank}, group = {groups}> (x, w)",
        {"w": _real(*weight, scale=0.1)},
    )


def _conv_gradients(kind: str, shape: Sequence[int], filters: int, stride: int, groups: int = 1) -> Op:
    """Of a 3×3 conv, for its input and its weight."""
    batch, channels, *plane = shape
    geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], groups, [True, True, False]
    return Op(
        f"gradients of a {kind} conv, stride {stride}, {_size(shape)}",
        {
            "g": _real(batch, filters, *(size // stride for size in plane)),
            "x": _real(*shape),
            "w": _real(filters, channels // groups, 3, 3),
        },
        lambda pk, g, x, w: pk.grad(pk.conv2d(x, w, None, stride, 1, 1, groups), [x, w], g),
        lambda torch, g, x, w: torch.ops.aten.convolution_backward(g, x, w, None, *geometry)[:2],
        None,
    )


def _stft(length: int, step: int, samples: int) -> Op:
    def ours(pk: Any, x: Any, window: Any) -> Any:
        from prim_rules.signal import stft

        return stft(x, step, length, window)

    def theirs(torch: Any, x: Any, window: Any) -> Any:
        spectra = torch.stft(x[..., 0], length, step, window=window, center=False, return_complex=True)
        return torch.view_as_real(spectra).transpose(1, 2)

    return Op(
        f"STFT of {samples} samples, window {length}",
        {"x": _real(1, samples, 1)},
        ours,
        theirs,
        _scalar("step", step) + "y = STFT (x, step, window)",
        {"window": lambda seed: np.hanning(length).astype(np.float32)},
        without=["inductor", "openvino"],  # one has no complex numbers, and the other takes seconds
    )


def _recurrent(kind: str, gates: Sequence[int], steps: int, size: int) -> Op:
    """`gates` gives ONNX's order in terms of PyTorch's."""

    def theirs(torch: Any, x: Any, w: Any, r: Any) -> Any:
        start = x.new_zeros(1, 1, size)
        state = (start, start) if kind == "LSTM" else start
        return getattr(torch, kind.lower())(x, state, [w, r], False, 1, 0.0, False, False, False)[0]

    rows = [gate * size + row for gate in gates for row in range(size)]
    reset = ", linear_before_reset = 1" * (kind == "GRU")
    return Op(
        f"{kind}, {steps} steps of {size}",
        {"x": _real(steps, 1, size)},
        lambda pk, x, w, r: getattr(pk, kind.lower())(x, None, w, r, time_major=True)[0],
        theirs,
        f"""rows = Constant <value = int64[1, {len(rows)}] {{{", ".join(map(str, rows))}}}> () {_ints("one", 1)}
        ws = Gather (w, rows) rs = Gather (r, rows)
        all = {kind} <hidden_size = {size}{reset}> (x, ws, rs) y = Squeeze (all, one)""",
        dict.fromkeys("wr", _real(len(rows), size, scale=0.05)),
        without=["inductor"],  # it leaves them to eager
    )


def _boxes(seed: int) -> np.ndarray:
    corners, sides = _uniform(0, 600, 1, 8400, 2)(seed), _uniform(20, 120, 1, 8400, 2)(seed + 2)
    return np.concatenate([corners, corners + sides], -1)


def _suppressed(pk: Any, boxes: Any, scores: Any) -> Any:
    from prim_rules.detection import non_max_suppression

    return non_max_suppression(boxes, scores, 100, 0.5, 0.75)


_NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'

OPS = [
    _top(40, 8, _VOCABULARY),
    _top(300, 1, 24000),
    _top(8, 2048, 64),
    Op(
        f"sort, 8×{_VOCABULARY}",
        {"x": _real(8, _VOCABULARY)},
        lambda pk, x: pk.sort(x, descending=True),
        lambda torch, x: torch.sort(x, descending=True)[0],
        _ints("k", _VOCABULARY) + "y, z = TopK (x, k)",
    ),
    _argmax(1, 1, 21, 512, 512),
    _argmax(1, 128, 30522),
    _pool("max", 5, 1, 2, 1, 256, 20, 20),
    _pool("max", 3, 2, 1, 1, 64, 112, 112),
    _pool("max", 2, 2, 0, 1, 64, 224, 224),
    _pool("avg", 3, 1, 1, 1, 288, 35, 35),
    Op(
        "global average pool, 8×2048×7×7",
        {"x": _real(8, 2048, 7, 7)},
        lambda pk, x: pk.adaptive_avg_pool2d(x, 1),
        lambda torch, x: torch.nn.functional.adaptive_avg_pool2d(x, 1),
        "y = GlobalAveragePool (x)",
    ),
    _cumsum(1, 8, _VOCABULARY),
    _cumsum(0, 2048, 512),
    Op(
        "cumprod, 4096×192",
        {"x": _uniform(0.9, 1, 4096, 192)},
        lambda pk, x: pk.cumprod(x, 1),
        lambda torch, x: torch.cumprod(x, 1),
        None,
    ),
    _grid_sample((8, 32, 80, 80), 300, 4),
    _grid_sample((1, 64, 128, 128), 128, 128),
    _grid_sample((1, 3, 512, 512), 512, 512),
    _upsample("bilinear", 'mode = "linear"', 1, 128, 64, 64),
    _upsample("nearest", _NEAREST, 1, 256, 40, 40),
    Op(
        "embedding, 8×512 of 30522×768",
        {"ids": _ids(30522, 8, 512)},
        lambda pk, ids, table: pk.embedding(ids, table),
        lambda torch, ids, table: torch.embedding(table, ids),
        "y = Gather (table, ids)",
        {"table": _real(30522, 768)},
    ),
    Op(
        "index_add, 20000 rows into 2708×64",
        {"x": _real(2708, 64), "index": _ids(2708, 20000), "rows": _real(20000, 64)},
        lambda pk, x, index, rows: pk.index_add(x, index, 0, rows),
        lambda torch, x, index, rows: x.index_add(0, index, rows),
        _ints("one", 1) + 'column = Unsqueeze (index, one) y = ScatterND <reduction = "add"> (x, column, rows)',
        without=["onnxruntime"],  # on several threads it loses some of the updates to one row
    ),
    Op(
        "pixel shuffle, 1×256×64×64",
        {"x": _real(1, 256, 64, 64)},
        lambda pk, x: pk.pixel_shuffle(x, 2),
        lambda torch, x: torch.pixel_shuffle(x, 2),
        'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)',
    ),
    Op(
        "reflection padding, 1×128×64×64",
        {"x": _real(1, 128, 64, 64)},
        lambda pk, x: pk.pad(x, [1] * 4, "reflect"),
        lambda torch, x: torch.nn.functional.pad(x, [1] * 4, "reflect"),
        _ints("pads", *[0, 0, 1, 1] * 2) + 'y = Pad <mode = "reflect"> (x, pads)',
    ),
    Op(
        "instance norm, 1×128×64×64",
        {"x": _real(1, 128, 64, 64)},
        lambda pk, x, w, b: pk.instance_norm(x, weight=w, bias=b),
        lambda torch, x, w, b: torch.nn.functional.instance_norm(x, weight=w, bias=b),
        "y = InstanceNormalization (x, w, b)",
        dict.fromkeys("wb", _real(128)),
    ),
    _conv("transposed", (1, 256, 32, 32), (256, 128, 4, 4), 2, 1),
    _conv("transposed", (1, 128, 64, 64), (128, 64, 2, 2), 2, 0),
    _conv("transposed", (1, 256, 800), (256, 128, 16), 8, 4),
    _conv("depthwise", (1, 96, 56, 56), (96, 1, 7, 7), 1, 3, groups=96),
    # Inductor's process aborts on this conv.
    replace(_conv("32-group", (1, 256, 28, 28), (256, 8, 3, 3), 1, 1, groups=32), without=["inductor"]),
    _conv_gradients("dense", (8, 64, 56, 56), 64, 1),
    _conv_gradients("dense", (8, 128, 28, 28), 256, 2),
    _conv_gradients("depthwise", (8, 144, 56, 56), 144, 1, groups=144),
    Op(
        "4000 products of 7×20×7",
        {"a": _real(4000, 7, 20), "b": _real(4000, 20, 7)},
        lambda pk, a, b: a @ b,
        lambda torch, a, b: a @ b,
        "y = MatMul (a, b)",
    ),
    _stft(400, 160, 480000),
    _stft(1024, 256, 220500),
    _recurrent("LSTM", (0, 3, 1, 2), 200, 256),
    _recurrent("GRU", (1, 0, 2), 200, 256),
    Op(
        "non-maximum suppression, 8400 boxes",
        {"boxes": _boxes, "scores": _uniform(0, 1, 1, 1, 8400)},
        _suppressed,
        None,
        _ints("limit", 100)
        + """overlap = Constant <value = float[1] {0.5}> () least = Constant <value = float[1] {0.75}> ()
        y = NonMaxSuppression (boxes, scores, limit, overlap, least)""",
        results=["int64"],
    ),
]

CASES = [op.case() for op in OPS]
