"""What the parts add to the report on the whole models."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pir import PirError
from pir.tensor_names import numbered_values
from pirkit.check.judge import feed_for
from pirkit.check.model import Model
from pirkit.check.parts.bisection import BackendFor, Bisection
from pirkit.check.parts.node_by_node import Fault, NodeByNode
from pirkit.check.report import Comparison, NodeCoverage, Trial
from pirkit.check.request import Request

_BUDGET = 40_000_000
"""In elements computed, so that every machine runs the same trials."""
_LEAST_TRIALS = 2
_OF_THE_WHOLE = ("noise", "random", "oracle")
_MOST_NAMED = 3


class Lowering(NamedTuple):
    """Says that the other model was made from the source, so a tensor that both name is the same."""

    approximated: Collection[str] = ()
    """The source's nodes that were meant to change."""
    numbers: Mapping[str, int] | None = None
    """For a .pir file, which holds no inner names: the number of each of the source's tensors in its text."""

    def restore_names(self, other: Model) -> None:
        if self.numbers:
            values = numbered_values(program := other.program())
            program.tensor_names = {name: values[number] for name, number in self.numbers.items()}


def shares_inner_names(source: Model, other: Model) -> bool:
    if other.file is None:
        return bool(other.program().tensor_names)
    if source.file is None:
        return other.is_written_by_pirkit
    graph = source.file.model.graph
    inner = {name for node in graph.node for name in node.output} - {"", *(output.name for output in graph.output)}
    return any(name in inner for node in other.file.model.graph.node for name in node.output)


class NodeCheck:
    """Only in a lowering is a node that differs a fault by itself, where the outputs have not shown it."""

    def __init__(self, source: Model, other: Model, request: Request, lowering: Lowering | None) -> None:
        self._models, self._request, self._lowering = (source, other), request, lowering
        self._nodes: NodeByNode | None = None
        self._done: list[tuple[Trial, list[Fault]]] = []
        self._first_work = 0

    @property
    def has_run(self) -> bool:
        return bool(self._done)

    def all_agree(self, trial: Trial, outputs: Collection[str]) -> bool:
        """Whether every node agrees on the values that it gets in this trial, and they make up these outputs."""
        try:
            is_clean = not any(fault.is_reached for fault in self._faults(trial))
        except PirError:
            return False
        assert self._nodes
        return is_clean and self._is_conclusive() and self._nodes.pairing.shared.keys() >= set(outputs)

    def add_to(self, report: Comparison) -> None:
        """Name the node at which the models differ, find one that the outputs hide, or decide what they left open."""
        if report.trial is None:
            return
        try:
            if report.verdict == "differ":
                self._locate(report, report.trial)
            else:
                self._search(report, report.trial)
        except PirError as error:
            report.notes.append(f"the nodes could not be checked by themselves: {' '.join(str(error).split())}")
        notes = self._nodes.notes if self._nodes else {}
        report.notes += [f"at {_listed(list(labels))}: {note}" for note, labels in notes.items()]

    def _locate(self, report: Comparison, trial: Trial) -> None:
        if fault := next((fault for fault in self._faults(trial, locates=True) if fault.is_reached), None):
            report.divergence, report.failing_part = report.divergence or fault.divergence, fault.part
        else:
            report.notes.append("each node agrees by itself on these inputs")

    def _search(self, report: Comparison, first: Trial) -> None:
        is_clean = True
        for trial in self._trials(report, first):
            for fault in self._faults(trial):
                if self._is_binding(fault):
                    report.divergence, report.failing_part, report.trial = fault.divergence, fault.part, trial
                    return
                is_clean &= self._lowering is not None and not fault.is_reached
                if self._is_unexcused(fault):
                    report.notes.append(
                        f"{fault.divergence.source} differs on hard values, outside those that you gave"
                    )
        assert self._nodes
        checked = {position for pair in self._nodes.pairing.pairs for position in pair.source.nodes}
        report.nodes = NodeCoverage(len(checked), len(self._done), self._nodes.hard_kinds)
        if is_clean and self._is_conclusive() and any(doubt.kind in _OF_THE_WHOLE for doubt in report.doubts):
            report.doubts = [doubt for doubt in report.doubts if doubt.kind not in _OF_THE_WHOLE]
            report.notes.append("the outputs alone could not tell, so the verdict is that of the nodes, each by itself")

    def _faults(self, trial: Trial, locates: bool = False) -> list[Fault]:
        """As far as the first that decides. The first trial of all has hard values too."""
        if (found := next((faults for each, faults in self._done if each is trial), None)) is not None:
            return found
        if self._nodes is None or self._nodes.fed != trial.feed.keys():  # a feed may have optional inputs
            self._nodes = NodeByNode(*self._models, self._request, trial.feed)
        found = []
        for fault in self._nodes.faults(trial, with_hard_values=not self._done and not locates):
            found.append(fault)
            if fault.is_reached and (locates or self._lowering is None or self._is_binding(fault)):
                break
        self._done.append((trial, found))
        self._first_work = self._first_work or self._nodes.work
        return found

    def _trials(self, report: Comparison, first: Trial) -> Iterator[Trial]:
        """Those that have been run, then the others in their order, so far as the budget goes."""
        yield from [trial for trial, _ in self._done] or [first]
        assert self._nodes
        for trial in (each for each in report.trials if each.feed.keys() >= {*self._models[0].omissible_inputs}):
            growth = max(1, _elements(trial) / _elements(self._done[0][0]))
            expected = self._nodes.overhead + (self._first_work - self._nodes.overhead) * growth
            is_needed = len(self._done) < _LEAST_TRIALS and growth < 2
            if all(trial is not each for each, _ in self._done) and (
                is_needed or self._nodes.work + expected < _BUDGET
            ):
                yield trial

    def _is_conclusive(self) -> bool:
        assert self._nodes
        pairing = self._nodes.pairing
        return not self._nodes.doubts and pairing.shared.keys() >= pairing.varying.intersection(pairing.source.outputs)

    def _is_unexcused(self, fault: Fault) -> bool:
        """A tolerance is about the outputs, and so is what an approximation may cost."""
        if self._lowering is None or self._request.tolerance is not None:
            return False
        return not any(source.partition(" > ")[0] in fault.source_nodes for source in self._lowering.approximated)

    def _is_binding(self, fault: Fault) -> bool:
        """A user who gives inputs or ranges has said what the domain is, and hard values may lie outside it."""
        assert self._nodes
        confined = self._nodes.pairing.source.varying(self._request.ranges) if self._request.ranges else set()
        is_confined = self._request.inputs or confined.intersection(fault.part.other.fed)
        return self._is_unexcused(fault) and (fault.is_reached or not is_confined)


def check_backend(source: Model, other: Model, backend_for: BackendFor, request: Request, report: Comparison) -> bool:
    """Find the first part of the model that the user's backend runs wrongly. Says whether there is one."""
    assert report.trial
    try:
        bisection = Bisection(other, backend_for, feed_for(other, source, report.trial.feed), request.tolerance)
        found = bisection.first_fault()
    except PirError as error:
        report.notes.append(f"the node could not be found: {' '.join(str(error).split())}")
        return True
    if found:
        report.divergence, report.failing_part = found
    else:
        report.notes.append(
            f"the backend runs {other.name} as {bisection.oracle} does, so the models themselves differ"
        )
    return found is not None


def _elements(trial: Trial) -> int:
    return sum(array.size for array in trial.feed.values()) + 1


def _listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(labels[:_MOST_NAMED]) + more
