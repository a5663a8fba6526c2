"""One self-contained HTML page with a program's ops, their primitives and the fused kernels side by side.

All that comes from the program travels as JSON, and the script shows it only through `textContent`.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from pir import Operation, Program
from pir.text.listing import Row, readable, rows_of, types_text
from pirkit.backend.inspection import Lineage, Step
from pirkit.backend.loops.ir import Kernel
from pirkit.backend.loops.printer import kernel_text


def viewer_page(prog: Program, title: str) -> str:
    script, style = _asset("viewer.js"), _asset("viewer.css")
    # Without "<", no name can end the element that holds the data.
    data = json.dumps(page_data(prog, title), separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'"
    return Template(_asset("viewer.html")).substitute(policy=policy, style=style, data=data, script=script)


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
        "sources": [_op_item(row) for row in sources],
        "primitives": [_op_item(row) | {"source": places[lineage.source_of[row.op]]} for row in primitives],
        "steps": steps,
        "texts": list(texts),
    }


def _op_item(row: Row) -> dict[str, Any]:
    item = row._asdict()
    del item["op"]
    return item | {"rules": readable(" > ".join(row.op.location.rules)), "composite": row.op.body is not None}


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


def _asset(name: str) -> str:
    return resources.files("pirkit.viewer").joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
