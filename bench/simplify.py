"""`pirkit simplify` beside onnxslim: the nodes that each leaves, and the time of its whole process."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Sequence

from bench.harness import report
from bench.harness.case import OURS
from bench.harness.processes import ROOT
from bench.harness.tools import Row, failures, measure, setting
from tests import pretrained

PEER = "onnxslim"

_MODELS = {
    "minilm": "MiniLM",
    "int8_minilm": "int8 MiniLM",
    "distilgpt2": "distilgpt2",
    "resnet50": "ResNet-50",
    "whisper": "Whisper-tiny",
    "unet": "U-Net",
}
"""By their names in tests/pretrained.py."""
COMMANDS = {
    OURS: lambda source, output: ["-m", "pirkit", "simplify", source, "-o", output],
    PEER: lambda source, output: ["-m", "onnxslim", source, output],
}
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


def table(rows: Sequence[Row]) -> str:
    cells = [_HEADINGS, ["---", *["---:"] * (len(_HEADINGS) - 1)], *map(_cells, rows)]
    return "\n".join([*(f"| {' | '.join(each)} |" for each in cells), *failures(rows)])


def _cells(row: Row) -> list[str]:
    ours, theirs = both = row.outcomes[OURS], row.outcomes[PEER]
    counts = [f"{each.ops.total() or ''}{' (fails)' * bool(each.failure)}".strip() for each in both]
    times = [f"{statistics.median(each.seconds):.2f} s" if each.ops else "" for each in both]
    ratio = ""
    if not ours.failure and not theirs.failure:
        ratios = [peer / own for peer, own in zip(theirs.seconds, ours.seconds, strict=True)]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
    return [row.model, str(row.ops.total()), *counts, *times, ratio, str(max(len(each.seconds) for each in both))]


def _section(rows: Sequence[Row]) -> str:
    return (
        "## Simplifying ONNX models\n\n"
        "`pirkit simplify` beside onnxslim, from [`python -m bench.simplify`](benchmarks.md#simplifying). A time is "
        "that of the whole\nprocess, and a ratio is onnxslim's time over pirkit's, with the least and the greatest in "
        f"brackets.\n\n{setting(OURS, PEER, 'onnxruntime')}\n\n{table(rows)}"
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
        rows.append(
            measure(_MODELS[name], getattr(pretrained, name)(), pretrained.FEEDS[name](), arguments.rounds, COMMANDS)
        )
    print(section := _section(rows))
    if arguments.write_docs:
        report.write_section(ROOT / "docs" / "performance.md", "bench-simplify", section)
    return int(any(outcome.failure for row in rows for outcome in row.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
