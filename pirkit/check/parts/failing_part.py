"""The smallest part of a model that is known to go wrong, and writing it out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pir.dtypes import Array
from pir.errors import ArgumentError
from pirkit.check.parts.graph import Cut, Graph
from pirkit.formats.npz_file import write_arrays


class Specimen(NamedTuple):
    """A cut with the arrays at its edge."""

    graph: Graph
    cut: Cut
    fed: Mapping[str, Array]
    known: Mapping[str, Array]
    """The outputs, and the inputs that are not fed."""


@dataclass(frozen=True)
class FailingPart:
    other: Specimen
    source: Specimen | None = None
    """What it replaced. None where the part itself is right, and a backend runs it wrongly."""

    def save(self, path: Path) -> list[Path]:
        """Write the part, its inputs and the source's part, and give the files."""
        if path.suffix.lower() != self.other.graph.suffix:
            raise ArgumentError(f"cannot write the failing part to {path}: it must end in {self.other.graph.suffix}")
        files = [path, path.with_suffix(".npz")]
        graph, cut, fed, known = self.other
        graph.save(cut, fed, known, path)
        write_arrays(fed, files[1])
        if self.source:
            graph, cut, fed, known = self.source
            files.append(path.with_suffix(f".source{graph.suffix}"))
            graph.save(cut, fed, known, files[2])
        return files


def files_beside(path: Path) -> list[Path]:
    """All that `save` may write."""
    return [path, *(path.with_suffix(suffix) for suffix in (".npz", ".source.onnx", ".source.pir"))]
