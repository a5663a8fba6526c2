"""How long lowering takes: to_prim on a long chain of composites, and the whole of a `pirkit lower` process."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.harness.case import Call, Case
from bench.harness.libraries import onnxruntime_call
from bench.harness.processes import scratch_folder
from tests import pretrained

_GROUP = "Lowering"
_SHAPE = [4, 16]
_CHAIN = ("softmax", "gelu", "layer_norm", "silu")
_TARGET = """Add Cast Concat Constant Div Equal Erf Exp Expand Gather Less MatMul Max Mul Neg Not Pow Range ReduceMax
ReduceSum Reshape Shape Slice Sqrt Sub Transpose Unsqueeze Where"""
_ROUND_TRIP = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"


def _chain(ops: Any, x: Any, length: int) -> Any:
    for name in _CHAIN * (length // len(_CHAIN)):
        x = ops.layer_norm(x, _SHAPE[-1:]) if name == "layer_norm" else getattr(ops, name)(x)
    return x


def _to_prim(length: int, programs: int = 1) -> Call:
    import pirkit as pk

    progs = [pk.Program() for _ in range(programs)]
    for prog in progs:
        with prog:
            prog.output("y", _chain(pk, prog.input("x", _SHAPE, "float32"), length))

    def call() -> Iterable[str]:
        for prog in progs:
            pk.to_prim(prog)
        return (op.name for prog in progs for op in prog.walk())

    return call


def _paddle_decompose(length: int) -> Call:
    import paddle
    from paddle.decomposition import decompose

    paddle.enable_static()
    prog = paddle.static.Program()
    with paddle.static.program_guard(prog):
        y = _chain(paddle.nn.functional, paddle.static.data("x", _SHAPE, "float32"), length)
    paddle.base.core._set_prim_all_enabled(True)

    def call() -> Iterable[str]:
        decompose(prog, [y])
        return (op.name().removeprefix("pd_op.") for op in prog.global_block().ops)

    return call


def _composites_left(op_names: Iterable[str]) -> list[int]:
    return [sum(name in _CHAIN for name in op_names)]


def _writing_process(*arguments: object) -> Call:
    """Python, run with these arguments and then the path of the model that it is to write."""
    output = scratch_folder() / "out.onnx"

    def call() -> Path:
        subprocess.run([sys.executable, *map(str, arguments), output], check=True)
        return output

    return call


def _pirkit_lower() -> Call:
    target = scratch_folder() / "ops.txt"
    target.write_text(_TARGET)
    return _writing_process("-m", "pirkit", "lower", pretrained.minilm(), "--target", target, "-o")


CASES = [
    Case(
        "to_prim, 10,000 composites",
        _GROUP,
        {"pirkit": lambda: _to_prim(10_000), "paddle": lambda: _paddle_decompose(10_000)},
        must_reach=25,
        measure="first time",
        digest=_composites_left,
    ),
    Case(
        "to_prim, 10,000 composites at once or in ten parts",
        _GROUP,
        {"pirkit": lambda: _to_prim(10_000), "10 × 1,000": lambda: _to_prim(1_000, programs=10)},
        must_reach=10 / 12,  # ten times the ops may take twelve times as long
        measure="first time",
        digest=_composites_left,
    ),
    Case(
        "pirkit lower on MiniLM, the whole process",
        _GROUP,
        {"pirkit": _pirkit_lower, "onnx load + save": lambda: _writing_process("-c", _ROUND_TRIP, pretrained.minilm())},
        must_reach=0.5,
        measure="first time",
        fetch=pretrained.minilm,
        digest=lambda path: onnxruntime_call(path, pretrained.token_feed(2, 9))(),
    ),
]
