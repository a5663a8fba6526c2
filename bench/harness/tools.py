"""Tools that turn one ONNX file into another: each runs in its own process, and its file is checked."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness.processes import ROOT, compile_bytecode
from bench.harness.rounds import difference
from pirkit.formats.onnx_nodes import all_nodes
from pirkit.formats.onnx_parsing import parse_model

Commands = Mapping[str, Callable[[Path, Path], Sequence[str | Path]]]
"""For each tool, Python's arguments for a source and an output."""

_TOLERANCE = 1e-4
_PATIENCE_SECONDS = 15
"""A model starts no round that would take its rounds past this, if it is as long as the last."""


@dataclass
class Outcome:
    """What one tool made of one model."""

    seconds: list[float] = field(default_factory=list)
    ops: Counter[str] = field(default_factory=Counter)
    failure: str = ""


class Row(NamedTuple):
    model: str
    ops: Counter[str]
    outcomes: Mapping[str, Outcome]


def measure(model: str, source: Path, feed: Mapping[str, np.ndarray], rounds: int, commands: Commands) -> Row:
    expected = _outputs(source, feed)  # which also brings the file into the page cache
    compile_bytecode()
    outcomes = {tool: Outcome() for tool in commands}
    with tempfile.TemporaryDirectory(prefix="pirkit-bench-") as folder:
        files, start = {tool: Path(folder, f"{tool}.onnx") for tool in commands}, time.perf_counter()
        for done in range(1, rounds + 1):
            for tool in sorted(commands, reverse=done % 2 == 0):
                if not outcomes[tool].failure:
                    _take_turn(commands[tool](source, files[tool]), files[tool], outcomes[tool])
            if (time.perf_counter() - start) * (done + 1) / done > _PATIENCE_SECONDS:
                break
        for tool, outcome in outcomes.items():
            if not outcome.failure:
                outcome.ops, outcome.failure = _op_counts(files[tool]), _fault(files[tool], feed, expected)
    return Row(model, _op_counts(source), outcomes)


def _take_turn(arguments: Sequence[str | Path], output: Path, outcome: Outcome) -> None:
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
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
        return f"onnxruntime cannot run its file: {str(error).splitlines()[0].replace(str(path), path.name)}"
    return "" if share <= _TOLERANCE else f"its outputs differ from the source's by {share:.1e}, over {_TOLERANCE:.0e}"


def _op_counts(path: Path) -> Counter[str]:
    with path.open("rb") as file:
        return Counter(node.op_type for node in all_nodes(parse_model(file, path.name)))


def failures(rows: Sequence[Row]) -> list[str]:
    """Lines to put below a table."""
    found = [
        f"- {tool} fails on {row.model}: {outcome.failure}"
        for row in rows
        for tool, outcome in row.outcomes.items()
        if outcome.failure
    ]
    return [""] * bool(found) + found


def setting(*packages: str) -> str:
    from bench.harness.machine import cpu_name  # loads numba

    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"- Machine: {cpu_name()}, {len(os.sched_getaffinity(0))} cores\n- Versions: {versions}"
