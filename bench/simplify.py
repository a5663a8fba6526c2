"""`pirkit simplify` beside onnxslim: the nodes that each leaves, and the time of its whole process."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness import report
from bench.harness.case import OURS
from bench.harness.rounds import difference
from pirkit.formats.onnx_nodes import all_nodes
from pirkit.formats.onnx_parsing import parse_model
from tests import pretrained

PEER = "onnxslim"

_ROOT = Path(__file__).parents[1]
_MODELS = {
    "minilm": "MiniLM",
    "int8_minilm": "int8 MiniLM",
    "distilgpt2": "distilgpt2",
    "resnet50": "ResNet-50",
    "whisper": "Whisper-tiny",
    "unet": "U-Net",
}
"""By their names in tests/pretrained.py."""
_COMMANDS = {
    OURS: lambda source, output: ["-m", "pirkit", "simplify", source, "-o", output],
    PEER: lambda source, output: ["-m", "onnxslim", source, output],
}
_TOLERANCE = 1e-4
_PATIENCE_SECONDS = 15
"""A model starts no round that would take its rounds past this, if it is as long as the last."""
_HEADINGS = (
    "model",
    "nodes",
    f"after {OURS}",
    f"after {PEER}",
    f"{OURS}'s time",
    f"{PEER}'s time",
    "ratio of times",
    "rounds",
)


@dataclass
class Outcome:
    """What one tool made of one model."""

    seconds: list[float] = field(default_factory=list)
    nodes: int = 0
    failure: str = ""


class Row(NamedTuple):
    model: str
    nodes: int
    outcomes: Mapping[str, Outcome]


def measure(model: str, source: Path, feed: Mapping[str, np.ndarray], rounds: int) -> Row:
    expected = _outputs(source, feed)  # which also brings the file into the page cache
    outcomes = {tool: Outcome() for tool in _COMMANDS}
    with tempfile.TemporaryDirectory(prefix="pirkit-bench-") as folder:
        files, start = {tool: Path(folder, f"{tool}.onnx") for tool in _COMMANDS}, time.perf_counter()
        for done in range(1, rounds + 1):
            for tool in sorted(_COMMANDS, reverse=done % 2 == 0):
                if not outcomes[tool].failure:
                    _take_turn(tool, source, files[tool], outcomes[tool])
            if (time.perf_counter() - start) * (done + 1) / done > _PATIENCE_SECONDS:
                break
        for tool, outcome in outcomes.items():
            if not outcome.failure:
                outcome.nodes, outcome.failure = _node_count(files[tool]), _fault(files[tool], feed, expected)
    return Row(model, _node_count(source), outcomes)


def _take_turn(tool: str, source: Path, output: Path, outcome: Outcome) -> None:
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *_COMMANDS[tool](source, output)], cwd=_ROOT, capture_output=True, text=True)
    outcome.seconds.append(time.perf_counter() - start)
    if done.returncode or not output.exists():
        outcome.failure = f"it ended with status {done.returncode}: {done.stderr.strip().rpartition(os.linesep)[2]}"


def _outputs(path: Path, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Of the graph as it is written: onnxruntime's own rewrites are off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feed)


def _fault(path: Path, feed: Mapping[str, np.ndarray], expected: Sequence[np.ndarray]) -> str:
    try:
        share = difference(_outputs(path, feed), expected)
    except Exception as error:  # onnxruntime's errors have no base of their own
        return f"onnxruntime cannot run its file: {str(error).splitlines()[0]}"
    return "" if share <= _TOLERANCE else f"its outputs differ from the source's by {share:.1e}, over {_TOLERANCE:.0e}"


def _node_count(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in all_nodes(parse_model(file, path.name)))


def table(rows: Sequence[Row]) -> str:
    cells = [_HEADINGS, ["---", *["---:"] * (len(_HEADINGS) - 1)], *map(_cells, rows)]
    failures = [
        f"- {tool} fails on {row.model}: {outcome.failure}"
        for row in rows
        for tool, outcome in row.outcomes.items()
        if outcome.failure
    ]
    return "\n".join([*(f"| {' | '.join(each)} |" for each in cells), *[""] * bool(failures), *failures])


def _cells(row: Row) -> list[str]:
    ours, theirs = both = row.outcomes[OURS], row.outcomes[PEER]
    counts = [f"{each.nodes or ''}{' (fails)' * bool(each.failure)}".strip() for each in both]
    times = [f"{statistics.median(each.seconds):.2f} s" if each.nodes else "" for each in both]
    ratio = ""
    if not ours.failure and not theirs.failure:
        ratios = [peer / own for peer, own in zip(theirs.seconds, ours.seconds, strict=True)]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
    return [row.model, str(row.nodes), *counts, *times, ratio, str(max(len(each.seconds) for each in both))]


def _section(rows: Sequence[Row]) -> str:
    from bench.harness.machine import cpu_name  # loads numba

    versions = ", ".join(f"{package} {version(package)}" for package in (OURS, PEER, "onnxruntime"))
    return (
        "## Simplifying ONNX models\n\n"
        "`pirkit simplify` beside onnxslim, from [`python -m bench.simplify`](benchmarks.md#simplifying). A time is "
        "that of the whole\nprocess, and a ratio is onnxslim's time over pirkit's, with the least and the greatest in "
        f"brackets.\n\n- Machine: {cpu_name()}, {len(os.sched_getaffinity(0))} cores\n"
        f"- Versions: {versions}\n\n{table(rows)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.simplify", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=_MODELS, default=list(_MODELS), help="only these models")
    add("--rounds", type=int, default=5, help="the most turns that each tool gets (default: 5)")
    add("--write-docs", action="store_true", help="write the table into its section of docs/performance.md")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.write_docs and set(arguments.models) != set(_MODELS):
        parser.error("--write-docs needs all the models, or the table would lose rows")
    rows = []
    for name in arguments.models:
        print(f"measuring {_MODELS[name]}", file=sys.stderr)
        rows.append(measure(_MODELS[name], getattr(pretrained, name)(), pretrained.FEEDS[name](), arguments.rounds))
    print(section := _section(rows))
    if arguments.write_docs:
        report.write_section(_ROOT / "docs" / "performance.md", "bench-simplify", section)
    return int(any(outcome.failure for row in rows for outcome in row.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
