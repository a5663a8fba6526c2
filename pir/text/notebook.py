"""A program as HTML for a notebook. It has no script and sets no colours but greys, so it suits any theme."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

from pir.text.listing import Row, readable, rows_of, types_text

if TYPE_CHECKING:
    from pir.program import Program

_MOST_ROWS = 300
_MOST_OPEN_ROWS = 30
_CELL = "text-align:left;padding:2px 14px 2px 4px;font-family:monospace;white-space:pre-wrap;overflow-wrap:anywhere"
_FAINT = "opacity:.65"
_CHIP = "display:inline-block;margin:2px;padding:0 8px;border-radius:9px;background:#8882"


def program_html(program: Program) -> str:
    counts = program.op_counts()
    chips = "".join(
        f'<span style="{_CHIP}">{escape(readable(name))} <b>{count}</b></span>'
        for name, count in counts.most_common(_MOST_ROWS)
    )
    ends = _ends(program, "input", "output", "update")
    state = _ends(program, "parameter", "buffer")
    sections = [
        _section("inputs and outputs", ends, len(ends)),
        _section("parameters and buffers", state, len(state)),
        _section("ops", map(_op_cells, rows_of(program)), counts.total()),
    ]
    # Without these classes, a notebook would typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><div><b>Program</b> {chips}</div>{"".join(sections)}</div>'


def _ends(program: Program, *roles: str) -> list[Sequence[str]]:
    tables = {role: getattr(program, f"{role}s") for role in roles}
    return [(role, readable(name), types_text([value])) for role in roles for name, value in tables[role].items()]


def _op_cells(row: Row) -> Sequence[str]:
    call = f"{'│ ' * row.depth}{row.name}({row.operands})"
    return row.results, call, row.types, row.attributes, row.location


def _section(title: str, rows: Iterable[Sequence[str]], count: int) -> str:
    if not count:
        return ""
    body = "".join(f"<tr>{''.join(_cells(row))}</tr>" for row in itertools.islice(rows, _MOST_ROWS))
    rest = f"<p>and {count - _MOST_ROWS:,} more; print the program to see all</p>" if count > _MOST_ROWS else ""
    return (
        f"<details{' open' * (count <= _MOST_OPEN_ROWS)}><summary>{title} ({count:,})</summary>"
        f'<div style="max-height:32em;overflow:auto"><table>{body}</table>{rest}</div></details>'
    )


def _cells(row: Sequence[str]) -> Iterator[str]:
    for place, text in enumerate(row):
        yield f'<td style="{_CELL};{"" if place in (1, 2) else _FAINT}">{escape(text)}</td>'
