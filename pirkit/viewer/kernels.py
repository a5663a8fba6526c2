"""The page with a program's ops, their primitives and the fused kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pir import Operation, Program
from pir.text.listing import readable, rows_of, types_text
from pirkit.backend.inspection import Lineage, Step
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.loops.printer import kernel_text
from pirkit.viewer.page import filled_page, op_item


def kernels_page(prog: Program, title: str) -> str:
    return filled_page("kernels.js", ("Primitives", "Fused kernels"), page_data(prog, title))


def page_data(prog: Program, title: str) -> dict[str, Any]:
    """The three columns. An item refers to those of the columns on its left by their places."""
    lineage = Lineage(prog)
    sources, primitives = list(rows_of(prog)), list(rows_of(lineage.lowered))
    places = {row.op: place for rows in (sources, primitives) for place, row in enumerate(rows)}
    texts: dict[str, int] = {}
    steps = [_step_item(step, places, texts) for step in lineage.steps]
    steps += [_step_item(step, places, texts) | {"kind": "setup"} for step in lineage.setup]
    return {
        "title": readable(title),
        "inputs": [f"{readable(name)}: {types_text([value])}" for name, value in prog.inputs.items()],
        "outputs": [f"{readable(name)}: {types_text([value])}" for name, value in prog.outputs.items()],
        "sources": [op_item(row) for row in sources],
        "primitives": [op_item(row) | {"source": places[lineage.source_of[row.op]]} for row in primitives],
        "steps": steps,
        "texts": list(texts),
    }


def _step_item(step: Step, places: Mapping[Operation, int], texts: dict[str, int]) -> dict[str, Any]:
    """Many kernels have equal texts, so `texts` numbers them."""
    counts = Counter(op.name for op in step.sources)
    item = {
        "name": step.name,
        "kind": "host",
        "summary": readable(", ".join(name if count == 1 else f"{name} ×{count}" for name, count in counts.items())),
        "types": types_text(step.results),
        "primitives": [places[op] for op in step.primitives],
        "sources": [places[op] for op in step.sources],
    }
    if not isinstance(step.work, Kernel):
        return item
    loops, code = (texts.setdefault(text, len(texts)) for text in (kernel_text(step.work), step.code))
    return item | {"kind": "kernel", "loops": loops, "code": code}
