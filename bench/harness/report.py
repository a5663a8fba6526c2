"""Results as a line on the terminal, a Markdown table, a chart and JSON."""

from __future__ import annotations

import dataclasses
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.harness.case import OURS
from bench.harness.results import Result
from pirkit.formats.atomic import replacing

_HEADINGS = ("case", OURS, "best peer", "ratio (spread)", "must reach", "share of limit", "other peers")
_MEAN_MUST_REACH = {
    "Small composites": 1.3,
    "Large composites": 1.3,
    "Large composites with symbolic sizes": 1.3,
    "Single ops": 1.1,
    "Models": 1.25,
    "Layers in training": 1.3,
    "Invented ops": 1.5,
}
"""In the other groups the ratios are of unlike things, and have no mean."""
_LEGEND = (
    "A ratio is the best peer's time or memory over pirkit's, so above 1 pirkit is ahead. It is the median of the "
    "rounds, with the least and the greatest in brackets. The limit is the measured peak FMA rate, or the measured "
    "bandwidth over as many bytes as the case's inputs and outputs."
)


def line(result: Result) -> str:
    name, ours, peer, ratio, must_reach, share, others = _cells(result)
    failures = "".join(f"\n    FAILED {who}: {why}" for who, why in result.failures.items())
    return f"{name:<46} {ours:>9}  {peer:<22} {ratio:<20} {must_reach:<14} {share:<11} {others}{failures}"


def summaries(results: Sequence[Result]) -> list[str]:
    return [f"{group}: {summary}" for group, members in _grouped(results).items() if (summary := _summary(members))]


def write_json(results: Sequence[Result], setting: Mapping[str, str], path: Path) -> None:
    cases = [dataclasses.asdict(r) | {"ratio": r.ratio, "share_of_limit": r.share_of_limit} for r in results]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"setting": setting, "cases": cases}, indent=1) + "\n")


def read_results(path: Path) -> list[Result]:
    saved = json.loads(path.read_text())
    names = [field.name for field in dataclasses.fields(Result)]
    return [Result(**{name: case[name] for name in names}) for case in saved["cases"]]


def write_docs(results: Sequence[Result], setting: Mapping[str, str], page: Path, section: str) -> None:
    chart = page.with_name(f"{section}.svg")
    _draw_chart([result for result in results if result.ratios], chart)
    write_section(page, section, _markdown(results, setting, chart.name))


def write_section(page: Path, section: str, markdown: str) -> None:
    """Replace what stands between `<!-- section -->` and `<!-- /section -->`, adding both if need be."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    text = page.read_text("utf-8") if page.exists() else "# Performance\n"
    if start not in text or end not in text:
        text += f"\n{start}\n{end}\n"
    block = f"{start}\n{markdown}\n{end}"
    with replacing(page) as draft:
        draft.write_text(re.sub(f"{start}.*?{end}", lambda _: block, text, flags=re.DOTALL), "utf-8")


def _markdown(results: Sequence[Result], setting: Mapping[str, str], chart: str) -> str:
    lines = [*(f"- {what}: {value}" for what, value in setting.items()), "", _LEGEND, ""]
    lines.append(f"![pirkit's ratio to the best peer in each case]({chart})")
    for group, members in _grouped(results).items():
        rows = [_HEADINGS, ["---"] * len(_HEADINGS), *map(_cells, members)]
        lines += ["", f"### {group}", "", *(f"| {' | '.join(row)} |" for row in rows)]
        lines += ["", f"Ratios: {summary}."] if (summary := _summary(members)) else []
    return "\n".join(lines)


def _grouped(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {result.group: [other for other in results if other.group == result.group] for result in results}


def _summary(results: Sequence[Result]) -> str:
    ratios = [result.ratio for result in results if result.ratio]
    if len(ratios) < 2 or results[0].group not in _MEAN_MUST_REACH:
        return ""
    mean, target = statistics.geometric_mean(ratios), _MEAN_MUST_REACH[results[0].group]
    verdict = f" (must reach {target}×{', missed' if mean < target else ''})"
    return f"geometric mean {mean:.2f}×{verdict}, least {min(ratios):.2f}×, of {len(ratios)} cases"


def _cells(result: Result) -> list[str]:
    ratio, share = result.ratio, result.share_of_limit
    peers = [f"{peer} {_figure(result, peer)}" for peer in result.peers]
    failed = [f"{who} failed" for who in result.failures if who != OURS]
    missed = ratio and result.must_reach and ratio < result.must_reach
    return [
        result.name,
        _figure(result, OURS) if OURS in result.samples else "failed",
        peers[0] if peers else "",
        f"{ratio:.2f}× ({min(result.ratios):.2f}–{max(result.ratios):.2f})" if ratio else "",
        f"{result.must_reach:.3g}×{', missed' if missed else ''}" if result.must_reach else "",
        f"{share:.0%} {result.limited_by}" if share else "",
        ", ".join(peers[1:] + failed),
    ]


def _figure(result: Result, library: str) -> str:
    value = result.median(library)
    if result.unit == "bytes":
        return f"{value / 1e6:.0f} MB"
    scale, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.9995e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}"


def _draw_chart(results: Sequence[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        ratio = statistics.median(result.ratios)
        axes.barh(row, ratio - 1, left=1, color="#2b7bba" if ratio >= 1 else "#d9822b")
        axes.plot([min(result.ratios), max(result.ratios)], [row, row], color="black", linewidth=0.8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}×")
    axes.set_xlabel("the best peer's time or memory over pirkit's")
    axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
    axes.set_ylim(len(results) - 0.3, -0.7)
    axes.grid(axis="x", alpha=0.3)
    # Text stays text, and neither a date nor random ids change the file from run to run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pirkit"}), replacing(path) as draft:
        figure.savefig(draft, metadata={"Date": None})
