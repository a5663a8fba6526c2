"""A whole program as an ONNX file."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pir import Program, Value
from pir.collector import collector_paused
from pir.dims import SymDim
from pir.dtypes import Array
from pir.errors import ArgumentError, Location
from pir.tensor_names import inner_names
from pirkit.formats.dynamic_dims import sizes_by_symbol
from pirkit.formats.onnx_export.draws import DRAW_A_KEY, fed_or_fresh_key
from pirkit.formats.onnx_export.files import write_model
from pirkit.formats.onnx_export.foreign import written_ops
from pirkit.formats.onnx_export.gaps import target_error
from pirkit.formats.onnx_export.graph import Node, Term, Wire, as_term, reached
from pirkit.formats.onnx_export.options import check_options, kept_op_types
from pirkit.formats.onnx_export.protos import ModelWriter
from pirkit.formats.onnx_export.target import DEFAULT_OPSET, OpList, Target, checked_opset, first_opset, op_types
from pirkit.formats.onnx_export.translation import Translator

NEXT = ".next"
"""Ends the name of the output that holds the new value of a parameter or buffer."""

_RANDOM_KEY = "random_key"


@dataclass(frozen=True)
class Approximation:
    op: str
    by: str
    bound: str
    sources: list[str]

    def __str__(self) -> str:
        return f"approximated {self.op} by {self.by} in {len(self.sources)} place(s): {self.bound}"


@dataclass(frozen=True)
class ExportReport:
    opset: int
    op_counts: Counter[str]
    approximations: list[Approximation]
    notes: list[str]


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
    metadata: Mapping[str, str] | None = None,
    external_data: bool | None = None,
    **unknown: object,
) -> ExportReport:
    """Write `prog`, which is left as it is, as an ONNX model. docs/targets.md describes the options.

    A composite stays whole if the target has an op that fits it. With `keep` and no target, only those named do.
    """
    check_options(unknown, shape, metadata, narrow=narrow, allow_approximate=allow_approximate)
    if external_data is not None:
        check_options((), None, None, external_data=external_data)
    foreign = [each for op in prog.walk() if op.name == "foreign" for each in written_ops(op)]
    to_keep = {} if keep is None else kept_op_types(keep)
    kept = None if keep is None else frozenset(itertools.chain(*to_keep.values()))
    ops = None if target is None else op_types(target, [op_type for _, op_type, _ in foreign]) | (kept or frozenset())
    pinned = opset if opset is not None else next((version for domain, _, version in foreign if not domain), None)
    goal = Target(ops, checked_opset(DEFAULT_OPSET if pinned is None else pinned), narrow, None if ops else kept)
    sizes = sizes_by_symbol(shape or {}, (value.type for value in prog.inputs.values()))
    with collector_paused():
        export = _Export(prog, goal, sizes, allow_approximate)
        while pinned is None and export.wanted_opset > goal.opset:
            goal = replace(goal, opset=export.wanted_opset)
            export = _Export(prog, goal, sizes, allow_approximate)
        if export.gaps:
            raise target_error(export.gaps, _enough(export, prog, goal, sizes, allow_approximate))
        writer = ModelWriter(export.nodes, export.names, goal.opset, export.source_names)
        model = writer.model(export.graph, metadata or {})
        write_model(model, writer.initializers(export.initializers), Path(path), external_data)
    counts = Counter(node.op_type for node in export.nodes)
    unkept = [_why_unkept(name, each, goal.opset) for name, each in to_keep.items() if counts.keys().isdisjoint(each)]
    return ExportReport(goal.opset, counts, export.approximations(), export.notes + unkept)


def _why_unkept(name: str, whole_as: Iterable[str], opset: int) -> str:
    first = min((later for op_type in whole_as if (later := first_opset(op_type, opset))), default=opset)
    return f"kept no {name}: " + (f"it needs opset {first}" if first > opset else "the model has no op that fits it")


def _enough(
    failed: _Export, prog: Program, goal: Target, sizes: Mapping[SymDim, int], allow_approximate: bool
) -> list[str]:
    """The op types to add, without those that the others make needless, as Cos does Sin."""

    @functools.cache
    def gaps_with(*added: str) -> int:
        richer = replace(goal, ops=frozenset({*(goal.ops or ()), *added}))
        return len(_Export(prog, richer, sizes, allow_approximate, diagnoses=False).gaps)

    needed = sorted({op_type for gap, _ in failed.gaps for op_type in gap.add})
    for op_type in needed[::-1]:
        rest = [other for other in needed if other != op_type]
        if rest and gaps_with(*rest) <= gaps_with(*needed):
            needed = rest
    return needed


class _Export:
    """One try at the graph, for one opset."""

    def __init__(
        self,
        prog: Program,
        target: Target,
        sizes: Mapping[SymDim, int],
        allow_approximate: bool,
        diagnoses: bool = True,
    ) -> None:
        self._translator = translator = Translator(target, sizes, allow_approximate)
        translator.search.diagnoses = diagnoses
        self._target = target
        self.graph = translator.builder.graph
        self.names: dict[Wire, str] = {}
        self.notes: list[str] = []
        self._taken = {*prog.inputs, *prog.outputs, *prog.state}
        arguments = self._arguments(prog)
        self._argument_names = set(self.names.values())
        translator.bind(self.graph.inputs)
        given = dict(arguments)
        if key := prog.random.argument:
            given[key] = fed_or_fresh_key(translator, arguments[key]) or arguments[key]
        terms: dict[Value, Term] = {}
        results = translator.run(prog.entry, [given[argument] for argument in prog.entry.arguments], terms)
        returned = dict(zip(prog.entry.results, results, strict=True))
        for name, value in prog.outputs.items():
            self._add_output(name, returned[value], value)
        for name, value in prog.updates.items():
            self._add_output(self._free_name(name + NEXT), returned[value], value)
        self.source_names = self._keep_names(inner_names(prog), terms)
        if key and given[key] is arguments[key]:
            arguments[key].wire.data = None  # with a default, every run would draw the same numbers
        self.nodes, used = reached(term.wire for term in self.graph.outputs)
        weights = [term.wire for term in arguments.values() if term.wire.data is not None]
        self.initializers = list(dict.fromkeys([*weights, *used]))
        if prog.updates:
            self.notes.append(f"each updated parameter or buffer is an optional input, and comes back as NAME{NEXT}")
        if key:
            self._keep_key_if_used(arguments[key])
        self.gaps = [(node.gap, node.location) for node in self.nodes if node.gap]
        gap_opsets = [max(gap.opset or 0, translator.builder.wanted_opset) for gap, _ in self.gaps]
        self.wanted_opset = max([translator.search.opset_for_whole, *gap_opsets])

    def approximations(self) -> list[Approximation]:
        live: set[Node | None] = set(self.nodes)
        sources: dict[tuple[str, str, str], list[str]] = {}
        for wire, uses in self._translator.search.approximated.items():
            for op, form, location in uses if wire.node in live or wire.node is None else ():
                sources.setdefault((op, form.label, str(form.bound)), []).append(location.source)
        return [Approximation(*what, list(dict.fromkeys(where))) for what, where in sources.items()]

    def _arguments(self, prog: Program) -> dict[Value, Term]:
        arguments = {value: self._argument(name, value, None, is_fed=True) for name, value in prog.inputs.items()}
        outputs, updates = prog.outputs, prog.updates
        state = prog.state.copy()  # so that a weight which is unpacked for the file does not stay with the program
        for name, value in {**prog.parameters, **prog.buffers}.items():
            # ONNX has one namespace, in which an output's name matters more than a weight's.
            stored_as = self._free_name(f"{name}.value") if outputs.get(name, value) is not value else name
            arguments[value] = self._argument(
                stored_as, value, state[name], is_fed=name in updates or name in prog.feedable
            )
        if key := prog.random.argument:
            arguments[key] = self._argument(self._free_name(_RANDOM_KEY), key, DRAW_A_KEY, is_fed=True)
        return arguments

    def _argument(self, name: str, value: Value, data: Array | None, is_fed: bool) -> Term:
        wire = Wire(self._target.stored(value.dtype), data=data, name=name, is_fed=is_fed)
        term = as_term(wire, self._translator.type_of(value))
        self.names[wire] = name
        if is_fed:
            self.graph.inputs.append(term)
        return term

    def _keep_key_if_used(self, key: Term) -> None:
        if not any(key.wire in node.inputs for node in self.nodes):
            self.graph.inputs.remove(key)
            self.initializers = [wire for wire in self.initializers if wire is not key.wire]
        elif key.wire.data is None:
            self.notes.append(f"the target cannot draw random numbers, so each run must be fed a new {key.wire.name}")
        else:
            self.notes.append(f"each run draws new random numbers, unless {key.wire.name} is fed")

    def _add_output(self, name: str, term: Term, value: Value) -> None:
        if term.wire.name == name and term.stored == term.type.shape:
            self.graph.add_output(term)
            return
        if name in self._argument_names:
            raise ArgumentError(f"ONNX cannot give an input and a different output the one name {name!r}; rename one")
        self._translator.builder.location = value.op.location if value.op else Location(f"the output {name}")
        self._translator.finish([term])
        self.names[self.graph.outputs[-1].wire] = name

    def _keep_names(self, names: Mapping[str, Value | None], terms: Mapping[Value, Term]) -> list[str]:
        """Call a wire as the source does if it holds that very tensor. `check` relies on this, so no other may."""
        for name, value in names.items():
            term = terms.get(value) if value and name not in self._taken else None
            if term and term.wire.node and term.stored == term.type.shape:
                self.names.setdefault(term.wire, name)
        return list(names)

    def _free_name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
