"""A whole program as an ONNX file: it is legalised for the target, and written."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from onnx import ModelProto

from passes.legalize.diagnostics import Unsupported
from passes.legalize.legalization import Legalization, Options
from passes.legalize.report import LegalizeReport
from passes.rewriting import own_rewrites
from pir import Operation, Program
from pir.collector import collector_paused
from pir.dtypes import NARROW, Array
from pir.errors import ArgumentError
from pir.rewrite import Transaction
from pir.tensor_names import inner_names
from pirkit.formats.atomic import replacing
from pirkit.formats.dynamic_dims import with_fixed_sizes
from pirkit.formats.exporting import NEXT, RANDOM_KEY
from pirkit.formats.onnx_export.edges import DRAW_A_KEY, KEY_SOURCE
from pirkit.formats.onnx_export.nodes import node_of
from pirkit.formats.onnx_export.options import DEFAULT_OPSET, Goal, check_onnx_options, goal_of
from pirkit.formats.onnx_export.target import OnnxTarget
from pirkit.formats.onnx_export.writer import ModelWriter
from pirkit.formats.onnx_foreign import restore_edges
from pirkit.formats.onnx_functions import LocalFunctions
from pirkit.formats.onnx_limits import Description, OpList
from pirkit.formats.onnx_nodes import PRODUCER, SOURCE, all_nodes
from pirkit.formats.onnx_parsing import data_locations
from pirkit.formats.onnx_schemas import OLDEST_OPSET
from pirkit.formats.onnx_writing import write_model


@dataclass
class ExportReport(LegalizeReport):
    opset: int = 0
    notes: list[str] = field(default_factory=list)


def write_onnx(
    prog: Program,
    path: str | os.PathLike[str],
    *,
    target: OpList | None = None,
    opset: int | None = None,
    keep: Iterable[str] | None = None,
    shape: Mapping[str, int] | None = None,
    narrow: bool = False,
    allow_approximate: bool = False,
    freeze: bool = False,
    fallback: bool = False,
    raising: bool = True,
    limits: Mapping[str, Callable[[Operation], object]] | None = None,
    metadata: Mapping[str, str] | None = None,
    external_data: bool | None = None,
    **unknown: object,
) -> ExportReport:
    """Write `prog`, which is left as it is, as an ONNX model. docs/targets.md describes the options.

    A composite stays whole if the target has an op that fits it. With `keep` and no target, only those named do.
    """
    switches = {"narrow": narrow, "allow_approximate": allow_approximate, "freeze": freeze, "fallback": fallback}
    switches |= {"raising": raising} | ({} if external_data is None else {"external_data": external_data})
    check_onnx_options(unknown, shape, metadata, **switches)
    options = Options(own_rewrites(()), allow_approximate, fallback, freeze, raising)
    export = Export(prog, goal_of(prog, target, opset, keep, narrow, limits, fallback), options, shape)
    write_model(*export.model(metadata or {}), Path(path), external_data)
    return export.report


def write_simplified(
    prog: Program,
    path: Path,
    own_ops: Counter[str],
    opset: int | None,
    metadata: Mapping[str, str],
    external_data: bool | None,
    original: Path | None,
) -> ExportReport:
    """Write an imported model in its own ops and opset, frozen. What those cannot do, any op may.

    If that takes more nodes than it had, as a rebuilt Loop can, the `original` file is copied, if it is all in one.
    """
    ops = frozenset(own_ops).union(op.attributes["source"].op_type for op in prog.walk() if op.name == SOURCE)
    goal = Goal(Description(ops, {}, {}), max(opset or DEFAULT_OPSET, OLDEST_OPSET), is_pinned=False)
    export = Export(prog, goal, Options(own_rewrites(()), fallback=True, freeze=True), None, partitioned=False)
    written, has_grown = export.model(metadata), export.report.op_counts.total() > own_ops.total()
    if original and has_grown and not data_locations(ModelProto.FromString(data := original.read_bytes())):
        with replacing(path) as draft:
            draft.write_bytes(data)
        return ExportReport(own_ops, opset=opset or 0, notes=["the model is unchanged, as no smaller form was found"])
    write_model(*written, path, external_data)
    return replace(export.report, left_out=[])


class Export:
    """A copy of a program in ONNX's ops. Unless the opset is pinned, it rises to have the ops that are needed."""

    def __init__(
        self, prog: Program, goal: Goal, options: Options, shape: Mapping[str, int] | None, partitioned: bool = True
    ) -> None:
        self._goal, self._options = goal, options
        self._fixed = functools.partial(with_fixed_sizes, prog, shape or {})
        with collector_paused():
            gaps = self._rewrite(goal.older) if goal.older and options.fallback else self._rewrite_rising()
            if gaps:
                error, has_raised = self.legalization.error(gaps), bool(self.legalization.report.raised)
                self._options = options._replace(raising=False)  # the target may lack the ops around a raised one
                if (not has_raised or self._rewrite_rising()) and (not goal.older or self._rewrite(goal.older)):
                    raise error
            if partitioned and (divided := self._divided_nodes()):
                self._rewrite(self._target.opset, divided)
            self._draws_key = any(op.location.source == KEY_SOURCE for op in self.prog.entry)
            self.legalization.conclude(partitioned)
        self.report = ExportReport(**vars(self.legalization.report), opset=self._target.opset)

    def _rewrite(self, opset: int, undivided: Container[str] = (), may_rise: bool = False) -> list[Unsupported]:
        self.prog, self._target = self._fixed(), self._goal.target(opset)
        self._names = inner_names(self.prog)
        self._sources = {op.location.source for op in self.prog.walk() if op.name == SOURCE}
        self.legalization = Legalization(self.prog, self._target, self._options, Transaction())
        return self.legalization.rewrite(undivided, lambda: may_rise and bool(self._target.wished - {opset}))

    def _rewrite_rising(self) -> list[Unsupported]:
        opset = self._goal.opset
        while True:
            gaps = self._rewrite(opset, may_rise=not self._goal.is_pinned)
            versions = [gap.illegal.refusal.version or 0 for gap in gaps if gap.illegal.refusal]
            wanted = max([opset, *self._target.wished, *versions, *(self._target.missed if gaps else ())])
            if self._goal.is_pinned or wanted == opset:
                return gaps
            opset = wanted

    def _divided_nodes(self) -> set[str]:
        """The source's nodes that were taken apart, only for a part to be left to the host."""
        on_host = filter(self.legalization.is_on_host, self.prog.entry if self._options.fallback else ())
        return self._sources & {op.location.source for op in on_host if (made := node_of(op)) and not made.is_source}

    def model(self, metadata: Mapping[str, str]) -> tuple[ModelProto, dict[str, Array]]:
        prog, report = self.prog, self.report
        taken = {*prog.inputs, *prog.outputs, *prog.state, *self._names}

        def free_name(name: str) -> str:
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        outputs, updates = prog.outputs, prog.updates
        if clash := next((name for name, x in prog.inputs.items() if outputs.get(name, x) is not x), None):
            raise ArgumentError(f"ONNX cannot give an input and a different output the one name {clash!r}; rename one")
        results = [*outputs.items(), *((free_name(name + NEXT), x) for name, x in updates.items())]
        weights = {  # ONNX has one namespace, in which an output's name matters more than a weight's
            name: (x, free_name(f"{name}.value") if outputs.get(name, x) is not x else name)
            for name, x in {**prog.parameters, **prog.buffers}.items()
        }
        key_name = free_name(RANDOM_KEY)
        inner = [(name, x and x.current()) for name, x in reversed(self._names.items()) if name not in outputs]
        kept = {x: name for name, x in inner if x}
        edge = cast(OnnxTarget, self.legalization.host or self._target)
        plain = Goal(Description(None, {}, {}), report.opset, is_pinned=True)
        local = LocalFunctions(lambda body: Export(body, plain, Options(), None).model({}))
        writer = ModelWriter(self.legalization.progress.target_of, edge, kept, taken, local)
        for name, x in prog.inputs.items():
            writer.add_argument(x, name, None, is_fed=True)
        for name, (x, stored_as) in weights.items():
            is_fed = name in updates or name in prog.feedable
            if is_fed or x.users or not (self._options.freeze or x.dtype in NARROW):  # which the opset may lack
                writer.add_argument(x, stored_as, prog.state[name], is_fed)
        if updates:
            report.notes.append(f"each updated parameter or buffer is an optional input, and comes back as NAME{NEXT}")
        if (key := prog.random.argument) and key.users:
            # With a default and no draw, every run would give the same numbers.
            writer.add_argument(key, key_name, DRAW_A_KEY if self._draws_key else None, is_fed=True)
            report.notes.append(
                f"each run draws new random numbers, unless {key_name} is fed"
                if self._draws_key
                else f"the target cannot draw random numbers, so each run must be fed a new {key_name}"
            )
        with collector_paused():
            model = writer.write(prog.entry, results, metadata)
        restore_edges(model.graph, prog.source_edges)
        report.op_counts = Counter(node.op_type for node in all_nodes(model, PRODUCER))
        report.notes += [*local.notes, *self._goal.unkept(report.op_counts, report.opset)]
        return model, writer.initializers
