"""What a kernel knows of a product, and what a form's routine is called with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pirkit.backend.codegen.products import tiles


class Routine(NamedTuple):
    """Another kernel, which this one calls."""

    source: str


class Block(NamedTuple):
    """A unit's part of a product, as expressions of the kernel language."""

    row_starts: Any
    rows: Any
    taps: Any
    tap_count: Any
    depth: Any
    result: Any
    row_stride: Any
    columns: Any
    first_row: Any
    first_column: Any
    all_rows: Any
    """Of the whole product. A routine chooses its way by this, so that no block size changes the order of a sum."""
    room: Any
    """The address of `Product.room`."""
    stride: Any
    destination: Any
    """Where the epilogue will store the block, if that is one run of memory, or else 0."""

    def tiles(self, panels: Any, line: Any, panel_bytes: Any, **changes: Any) -> tiles.Arguments:
        shared = {name: word for name, word in self._asdict().items() if name in tiles.Arguments._fields}
        return tiles.Arguments(**shared, panels=panels, line=line, panel_bytes=panel_bytes)._replace(**changes)


WORDS = Block(*Block._fields)
"""Within a routine whose first words are a Block."""


class Call(NamedTuple):
    """A word may be another Routine, whose address it then is."""

    routine: Routine
    words: Sequence[Any]


def call_lines(routine: Any, space: Any, words: Sequence[Any]) -> list[str]:
    """`space` is the address of enough words."""
    return [
        *(f"set_word({space}, {place}, {word})" for place, word in enumerate(words)),
        f"call_kernel({routine}, {space}, 0, 0, 0)",
    ]
