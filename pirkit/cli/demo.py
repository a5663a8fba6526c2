"""Build a small transformer block, lower, prune, run and check it; then fit it to a limited target."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

import pirkit as pk
from pir.dtypes import Array
from pirkit.cli._progress import working
from pirkit.cli._running import compile_and_run

_WIDTH, _HIDDEN = 64, 256
_DROP = 0.1
_TOLERANCE = 1e-4
_TARGET_OPS = [
    "add",
    "mul",
    "div",
    "sqrt",
    "tanh",
    "matmul",
    "softmax",
    "reduce_sum",
    "reshape",
    "transpose",
    "broadcast",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes none."""


def run(arguments: argparse.Namespace) -> int:
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(["query", "key", "value"], (_WIDTH, _WIDTH))
    shapes |= {"up": (_WIDTH, _HIDDEN), "down": (_HIDDEN, _WIDTH), "classifier": (_WIDTH, 2)}
    weights = {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}

    prog = _transformer_block(weights, ["batch", "sequence"], training=True)
    _print_ops(f"1. Built a transformer block for x: {prog.inputs['x'].type}", prog)
    report = pk.to_prim(prog)
    _print_ops(f"2. to_prim lowered {report.lowered.total()} composites to primitives", prog)
    pk.prune(prog, outputs=["pooled", "kept"])
    _print_ops("3. prune removed the classifier's ops, since its output is not wanted", prog)

    print("4. Compiled it to fused kernels and ran it:")
    x = rng.standard_normal((4, 32, _WIDTH), np.float32)
    outputs = compile_and_run(prog, {"x": x})
    error = np.abs(outputs["pooled"] - _reference(x.astype(np.float64), weights, outputs["kept"])).max()
    agrees = error <= _TOLERANCE
    print(f"   dropout kept {outputs['kept'].mean():.1%} of its elements, at p = {_DROP}")
    print(f"   max error against the float64 NumPy reference: {error:.1e} ({'ok' if agrees else 'TOO LARGE'})")
    print()

    fits = _lower_to_target(_transformer_block(weights, [1, 8], training=False))
    return 0 if agrees and fits else 1


def _lower_to_target(source: pk.Program) -> bool:
    target = pk.Target(_TARGET_OPS, dtypes=["float32"], max_rank=3, static_shapes=True)
    prog = source.clone()
    pk.legalize(prog, target)
    step = f"5. Lowered it, for inference, to an NPU with {len(_TARGET_OPS)} kinds of op and static shapes"
    _print_ops(step, prog)

    print("6. Looked for an input on which the lowered block differs from its source:")
    with working("checking"):
        report = pk.compare(source, prog)
    print(textwrap.indent(str(report), "   "))
    return report.ok


def _transformer_block(weights: Mapping[str, Array], sizes: Sequence[int | str], training: bool) -> pk.Program:
    with pk.Program(seed=0) as prog:
        x = prog.input("x", [*sizes, _WIDTH], "float32")
        w = {name: prog.parameter(name, array) for name, array in weights.items()}
        scores = (x @ w["query"]) @ pk.swapaxes(x @ w["key"], 1, 2) / _WIDTH**0.5
        attended = pk.softmax(scores) @ (x @ w["value"])
        if training:
            attended, kept = pk.dropout(attended, _DROP, return_mask=True)
            prog.output("kept", kept)
        h = pk.layer_norm(x + attended, [_WIDTH])
        h = pk.layer_norm(h + pk.gelu(h @ w["up"], approximate=True) @ w["down"], [_WIDTH])
        pooled = pk.mean(h, axis=1)
        prog.output("pooled", pooled)
        prog.output("classes", pk.softmax(pooled @ w["classifier"]))
    return prog


def _reference(x: Array, w: Mapping[str, Array], kept: Array) -> Array:
    """The same block without pirkit, given dropout's mask."""

    def normalised(h: Array) -> Array:
        return (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)

    shares = np.exp((x @ w["query"]) @ (x @ w["key"]).swapaxes(1, 2) / _WIDTH**0.5)
    attended = (shares / shares.sum(-1, keepdims=True)) @ (x @ w["value"])
    h = normalised(x + attended * kept / (1 - _DROP))
    up = h @ w["up"]
    activated = up * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
    return normalised(h + activated @ w["down"]).mean(axis=1)


def _print_ops(step: str, prog: pk.Program) -> None:
    counts = prog.op_counts()
    print(f"{step}: {counts.total()} ops")
    for kind, primitive in (("composites", False), ("primitives", True)):
        listed = ", ".join(f"{name}={n}" for name, n in counts.most_common() if (name in pk.PRIMITIVES) == primitive)
        print(textwrap.fill(listed or "none", 80, initial_indent=f"   {kind}: ", subsequent_indent=" " * 15))
    print()
