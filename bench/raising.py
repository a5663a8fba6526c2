"""What raising finds in published models, beside onnxscript's rewriter and onnxruntime's transformer optimiser."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bench.harness import report
from bench.harness.case import OURS
from bench.harness.processes import ROOT
from bench.harness.tools import Commands, Row, failures, measure, setting
from tests import pretrained


class Model(NamedTuple):
    title: str
    family: str
    """onnxruntime's optimiser has patterns for each family, and needs to be told the sizes."""
    heads: int
    width: int


_MODELS = {
    "minilm": Model("MiniLM", "bert", 12, 384),
    "distilgpt2": Model("distilgpt2", "gpt2", 12, 768),
    "t5": Model("T5-small", "t5", 8, 512),
    "vit": Model("ViT-base", "vit", 12, 768),
    "smollm": Model("SmolLM2-135M", "gpt2", 9, 576),
}
_KINDS = {
    "norms": ("LayerNormalization", "RMSNormalization"),
    "activations": ("Gelu", "Swish", "Relu"),
    "attentions": ("Attention",),
    "rotary embeddings": ("RotaryEmbedding",),
}
"""By the ends of their op types, so that a peer's SkipLayerNormalization or BiasGelu counts."""
_BY_ONNXSCRIPT = """
import sys, onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
onnx_ir.save(optimize_for_ort(onnx_ir.load(sys.argv[1]))[0], sys.argv[2])
"""
_BY_ONNXRUNTIME = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
source, output, family, heads, width = sys.argv[1:]
optimize_model(source, family, int(heads), int(width), opt_level=0).save_model_to_file(output)
"""
_LAYERS = (6, 60)


def _commands(model: Model) -> Commands:
    target = ROOT / "examples" / "transformer_target.txt"
    return {
        OURS: lambda source, output: ["-m", "pirkit", "lower", source, "-o", output, "--target", target],
        "onnxscript": lambda source, output: ["-c", _BY_ONNXSCRIPT, source, output],
        "onnxruntime": lambda source, output: ["-c", _BY_ONNXRUNTIME, source, output, *map(str, model[1:])],
    }


def table(rows: Sequence[Row]) -> str:
    def counted(ops: Counter[str]) -> list[str]:
        found = (sum(count for name, count in ops.items() if name.endswith(ends)) for ends in _KINDS.values())
        return [*map(str, found), str(ops.total())] if ops else [""] * (len(_KINDS) + 1)

    cells = [["model", "file", *_KINDS, "nodes", "time"], ["---", "---", *["---:"] * (len(_KINDS) + 2)]]
    for row in rows:
        cells.append([row.model, "the source", *counted(row.ops), ""])
        for tool, outcome in row.outcomes.items():
            name = tool + " (fails)" * bool(outcome.failure)
            cells.append(["", name, *counted(outcome.ops), f"{statistics.median(outcome.seconds):.1f} s"])
    return "\n".join([*(f"| {' | '.join(each)} |" for each in cells), *failures(rows)])


def _seconds_to_raise(layers: int) -> float:
    """Of MiniLM, or else of that many layers like its own, lowered."""
    import numpy as np

    import pirkit as pk

    def dense(x: pk.Tensor, width: int) -> pk.Tensor:
        name = str(len(prog.parameters))
        weight = prog.parameter(f"w{name}", np.zeros((x.shape[-1], width), "float32"))
        return pk.linear(x, weight, prog.parameter(f"b{name}", np.zeros(width, "float32")))

    with pk.Program() if layers else pk.load(pretrained.minilm()) as prog:
        if layers:
            x, mask = prog.input("x", ["n", "t", 96], "float32"), prog.input("mask", ["n", 1, 1, "t"], "float32")
            for _ in range(layers):
                q, k, v = (pk.swapaxes(dense(x, 96).reshape([*x.shape[:2], 12, 8]), 1, 2) for _ in range(3))
                y = pk.softmax(q @ pk.swapaxes(k, 2, 3) / 8**0.5 + mask) @ v
                x = pk.layer_norm(x + dense(pk.swapaxes(y, 1, 2).reshape(x.shape), 96), 96)
                x = pk.layer_norm(x + dense(pk.gelu(dense(x, 384)), 96), 96)
            prog.output("y", x)
    if layers:
        pk.to_prim(prog)
    start = time.perf_counter()
    raised = pk.to_composite(prog).raised
    assert raised["attention"] == raised["gelu"] == (layers or 6), raised
    return time.perf_counter() - start


def _times(rounds: int) -> str:
    def turn(layers: int) -> float:
        command = [sys.executable, "-m", "bench.raising", "--time", str(layers)]
        return float(subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout)

    turns = [[turn(layers) for layers in (0, *_LAYERS)] for _ in range(rounds)]
    minilm, few, many = map(statistics.median, zip(*turns, strict=True))
    return (
        f"In a new process, `pk.to_composite` with no names takes {minilm:.2f} s on MiniLM. On {_LAYERS[0]} lowered "
        f"layers like MiniLM's it takes {few:.2f} s,\nand on {_LAYERS[1]} it takes {many:.2f} s."
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.raising", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=_MODELS, default=list(_MODELS), help="only these models")
    add("--rounds", type=int, default=3, help="the most turns that each tool gets (default: 3)")
    add("--write-docs", action="store_true", help="write the table into its section of docs/performance.md")
    add("--time", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time is not None:
        print(_seconds_to_raise(arguments.time))
        return 0
    if arguments.rounds < 1 or (arguments.write_docs and set(arguments.models) != set(_MODELS)):
        parser.error("--rounds must be at least 1, and --write-docs needs all the models")
    rows = []
    for name in arguments.models:
        print(f"measuring {(model := _MODELS[name]).title}", file=sys.stderr)
        source, feed = getattr(pretrained, name)(), pretrained.FEEDS[name]()
        rows.append(measure(model.title, source, feed, arguments.rounds, _commands(model)))
    section = (
        "## Raising\n\nThe large ops in each tool's file, from [`python -m bench.raising`](benchmarks.md#raising). "
        f"A time is that of the whole process.\n\n{setting(OURS, 'onnxscript', 'onnxruntime', 'transformers')}\n\n"
        f"{table(rows)}\n\n{_times(arguments.rounds)}"
    )
    print(section)
    if arguments.write_docs:
        report.write_section(ROOT / "docs" / "performance.md", "bench-raising", section)
    return int(any(row.outcomes[OURS].failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
