"""Quantised models as they are published, narrow weights beside float32 ones, and few rows times an input."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import normal, onnx_model, onnxruntime_call, openvino_call, pirkit_call, torch_call
from bench.models.decoding import LIBRARIES, Decoding
from tests import pretrained

_GROUP = "Quantised models"
_ROUNDED = {"norm": "root mean square", "tolerance": 0.2}
"""Where activations are rounded to 8 bits, a last bit can flip a code, and that flips more in each later layer.

On int8 MiniLM onnxruntime differs from itself by 0.1 when its optimisations are turned off.
"""

_LAYERS, _WIDTH, _BLOCK = 32, 2048, 32  # as many weights as SmolLM2 has
_FOR_INT4 = {library: LIBRARIES[library] for library in ("pirkit", "onnxruntime")}  # OpenVINO cannot load it


def _model(name: str, must_reach: float, file: Callable[[], Path], feed: Callable[[], Any], **calls: Any) -> Case:
    calls = calls or {"pirkit": LIBRARIES["pirkit"], "onnxruntime": onnxruntime_call, "openvino": openvino_call}
    setups = {library: lambda call=call: call(file(), feed()) for library, call in calls.items()}
    return Case(name, _GROUP, setups, must_reach, fetch=file, digest=lambda outputs: list(outputs)[:1], **_ROUNDED)


def _random_bytes(shape: list[int], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def _scaled(levels: Any, scale: Any) -> Any:
    return (levels.reshape(_WIDTH, -1, _BLOCK) * scale).reshape(_WIDTH, _WIDTH).T


def _scales(seed: int) -> np.ndarray:
    return normal([_WIDTH, _WIDTH // _BLOCK, 1], seed) * np.float32(_WIDTH**-0.5)


def _halves(dtype: Any, seed: int) -> tuple[Callable[..., Any], list[np.ndarray]]:
    return (lambda w: w.astype("float32").T), [(normal([_WIDTH, _WIDTH], seed) * _WIDTH**-0.5).astype(dtype)]


def _three_bits(seed: int) -> tuple[Callable[..., Any], list[np.ndarray]]:
    import pirkit as pk

    @pk.register_composite("three_bits", override=True)
    def decode(packed: Any, scale: Any) -> Any:
        """Eight codes in each three bytes."""
        low, middle, high = (packed.reshape(_WIDTH, -1, 3)[..., n : n + 1].astype("int32") for n in range(3))
        codes = (low | middle << 8 | high << 16) >> pk.constant(np.arange(0, 24, 3, dtype="int32")) & 7
        return _scaled((codes.astype("float32") - 3.5) / 2, scale)

    return decode, [_random_bytes([_WIDTH, _WIDTH * 3 // 8], seed), _scales(seed)]


def _codebook(seed: int) -> tuple[Callable[..., Any], list[np.ndarray]]:
    import pirkit as pk

    @pk.register_composite("sixteen_levels", override=True)
    def decode(packed: Any, levels: Any, scale: Any) -> Any:
        return _scaled(pk.take(levels, pk.stack([packed & 15, packed >> 4], -1), 0), scale)

    return decode, [_random_bytes([_WIDTH, _WIDTH // 2], seed), normal([16], seed), _scales(seed)]


def _one_token(layer: Callable[[int], tuple[Callable[..., Any], list[np.ndarray]]], is_decoded: bool) -> Call:
    import pirkit as pk

    def decoded(decode: Callable[..., Any], arrays: list[np.ndarray]) -> np.ndarray:
        with pk.Program() as prog:
            prog.output("w", decode(*map(pk.constant, arrays)))
        return pk.interpret(prog, {})["w"]

    layers = [layer(seed) for seed in range(_LAYERS)]
    if is_decoded:
        layers = [(lambda w: w, [decoded(*each)]) for each in layers]
    with pk.Program() as prog:
        x = prog.input("x", ["tokens", _WIDTH], "float32")
        for number, (decode, arrays) in enumerate(layers):
            x = pk.tanh(x @ decode(*(prog.parameter(f"w{number}.{n}", array) for n, array in enumerate(arrays))))
        prog.output("y", x)
    return pirkit_call(prog, {"x": normal([1, _WIDTH], 0)})


def _narrow(name: str, must_reach: float, layer: Callable[[int], Any]) -> Case:
    setups = {"pirkit": lambda: _one_token(layer, False), "float32": lambda: _one_token(layer, True)}
    return Case(f"one token by 134 million weights in {name}", "Narrow weights", setups, must_reach)


def _few_rows(is_transposed: bool) -> Case:
    def feed() -> dict[str, np.ndarray]:
        return {"x": normal([6, 2000], 0), "w": normal([2000, 2000], 1)}

    def product(x: Any, w: Any) -> list[Any]:
        return [x @ (w.T if is_transposed else w)]

    def pirkit() -> Call:
        import pirkit as pk

        with pk.Program() as prog:
            prog.output("y", *product(*(prog.input(name, x.shape, x.dtype) for name, x in feed().items())))
        return pirkit_call(prog, feed())

    def in_onnx(call: Callable[..., Call]) -> Call:
        return call(onnx_model(feed(), f"y = Gemm <transB = {is_transposed:d}> (x, w)"), feed())

    setups = {
        "pirkit": pirkit,
        "onnxruntime": lambda: in_onnx(onnxruntime_call),
        "openvino": lambda: in_onnx(openvino_call),
        "eager": lambda: torch_call(product, list(feed().values())),
    }
    return Case(f"6×2000 times an input of 2000×2000{', transposed' * is_transposed}", "Few rows", setups, 1.0)


_int4, _image = functools.partial(pretrained.smollm2, "int4"), functools.partial(pretrained.image_feed, 1, 224)
_INT4 = Decoding(_int4, pretrained.smollm2_feed, _FOR_INT4)

CASES = [
    _model("int8 MiniLM, 1×128", 1.1, pretrained.int8_minilm, lambda: pretrained.token_feed(1, 128)),
    _model("int8 MiniLM, 8×128", 1.1, pretrained.int8_minilm, lambda: pretrained.token_feed(8, 128)),
    _model("QDQ ResNet-50", 0.9, pretrained.int8_resnet50, _image),
    _model("QDQ MobileNetV2 (random weights)", 0.9, pretrained.int8_mobilenet_v2, _image),
    _INT4.case("int4 SmolLM2", _GROUP, 200, 1.3, **_ROUNDED),
    _INT4.case("int4 SmolLM2", _GROUP, 2000, 1.3, **_ROUNDED),
    _model("int4 SmolLM2, a prompt of 100", 1.3, _int4, lambda: pretrained.smollm2_feed(0, 100), **_FOR_INT4),
    _narrow("float16", 1.7, functools.partial(_halves, np.float16)),
    _narrow("bfloat16", 1.7, functools.partial(_halves, ml_dtypes.bfloat16)),
    _narrow("a user's 3 bits", 2.5, _three_bits),
    _narrow("a user's codebook", 2.5, _codebook),
    _few_rows(is_transposed=False),
    _few_rows(is_transposed=True),
]
