"""A whole program as an MLIR file: it is legalised for a dialect, and written."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from passes.legalize.legalization import Legalization, Options
from passes.legalize.report import LegalizeReport
from passes.rewriting import own_rewrites
from pir import Program, Value
from pir.collector import collector_paused
from pir.errors import ArgumentError, did_you_mean
from pir.rewrite import Transaction
from pir.types import TensorType
from pirkit.formats.atomic import replacing
from pirkit.formats.dynamic_dims import with_fixed_sizes
from pirkit.formats.exporting import NEXT, RANDOM_KEY, check_options
from pirkit.formats.mlir.dialect import Dialect
from pirkit.formats.mlir.writer import ModuleWriter

DIALECTS = {
    "stablehlo": "pirkit.formats.mlir.stablehlo:StableHlo",
    "tosa": "pirkit.formats.mlir.tosa:Tosa",
}
"""For each `--target`, where its Dialect is."""

_OPTIONS = ("target", "shape", "allow_approximate", "freeze")


class Signature(NamedTuple):
    """The arguments and results of `main`, in their order, and in the file's dtypes."""

    arguments: list[tuple[str, TensorType]]
    results: list[tuple[str, TensorType]]


@dataclass
class MlirReport(LegalizeReport):
    signature: Signature = field(default_factory=lambda: Signature([], []))
    notes: list[str] = field(default_factory=list)


def dialect_named(name: object) -> Dialect:
    if not isinstance(name, str) or name not in DIALECTS:
        given = "none was given" if name is None else f"got {name!r}{did_you_mean(str(name), DIALECTS)}"
        raise ArgumentError(f"the target of an .mlir file is {' or '.join(DIALECTS)}, but {given}")
    module, _, kind = DIALECTS[name].partition(":")
    dialect: Dialect = getattr(importlib.import_module(module), kind)()
    return dialect


def write_mlir(
    prog: Program,
    path: Path,
    *,
    target: object = None,
    shape: Mapping[str, int] | None = None,
    allow_approximate: bool = False,
    freeze: bool = False,
    **unknown: object,
) -> MlirReport:
    """Write `prog`, which is left as it is, in the dialect `target`. docs/mlir.md describes the options."""
    check_options("MLIR", _OPTIONS, unknown, shape, allow_approximate=allow_approximate, freeze=freeze)
    export = Export(prog, dialect_named(target), Options(own_rewrites(()), allow_approximate, freeze=freeze), shape)
    export.write(path)
    return export.report


def closed_copy(prog: Program, shape: Mapping[str, int] | None) -> Program:
    """With these sizes fixed, and no weight that a run may be fed: `main` has no optional arguments."""
    copy = with_fixed_sizes(prog, shape or {})
    copy.feedable.clear()
    return copy


class Export:
    """A copy of a program in a dialect's ops and dtypes."""

    def __init__(self, prog: Program, dialect: Dialect, options: Options, shape: Mapping[str, int] | None) -> None:
        self.dialect, self.prog = dialect, closed_copy(prog, shape)
        defaults = prog.feedable.difference(prog.updates)
        with collector_paused():
            report = Legalization(self.prog, dialect, dialect.own_options(options), Transaction()).in_place()
        self.report = MlirReport(**vars(report), notes=dialect.notes(self.prog))
        if defaults:
            self.report.notes.append(f"MLIR has no optional inputs, so {len(defaults)} have their defaults built in")
        self._arguments, self._results = self._edges()
        self.report.signature = Signature(
            *([(name, x.type) for name, x in each] for each in (self._arguments, self._results))
        )

    def write(self, path: Path) -> None:
        prog = self.prog
        declared = {**prog.parameters, **prog.buffers}
        updates = prog.updates
        weights = {x: prog.state[name] for name, x in declared.items() if x.users and name not in updates}
        with replacing(path) as draft, draft.open("w", encoding="ascii", newline="\n") as file, collector_paused():
            writer = ModuleWriter(self.dialect, file.write, weights)
            writer.module(prog.entry, self._arguments, self._results)
        self.report.op_counts = writer.op_counts

    def _edges(self) -> tuple[list[tuple[str, Value]], list[tuple[str, Value]]]:
        """The model's inputs, the state that a run updates, and the key; its outputs, and that state's next value."""
        prog, notes = self.prog, self.report.notes
        declared, updates = {**prog.parameters, **prog.buffers}, prog.updates
        state = [name for name in declared if name in updates]
        taken = {*prog.inputs, *prog.outputs, *declared}

        def free_name(name: str) -> str:
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        arguments = [*prog.inputs.items(), *((name, declared[name]) for name in state)]
        results = [*prog.outputs.items(), *((free_name(name + NEXT), updates[name]) for name in state)]
        if state:
            notes.append(
                f"each updated parameter or buffer is an argument after the inputs, and comes back as NAME{NEXT}; "
                "its first value is in the source model"
            )
        if (key := prog.random.argument) and key.users:
            arguments.append((free_name(RANDOM_KEY), key))
            notes.append(f"each run must be given a new {arguments[-1][0]}, the last argument")
        return arguments, results
