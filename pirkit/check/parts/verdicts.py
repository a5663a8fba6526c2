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


def check_nodes(source: Model, other: Model, request: Request, report: Comparison, lowering: Lowering | None) -> None:
    """Name the node at which the models differ, or settle what noise and chance left open.

    Only in a lowering is a node that differs a fault by itself, where the outputs have not shown it.
    """
    if report.trial is None:
        return
    nodes = NodeByNode(source, other, request, report.trial.feed)
    try:
        if report.verdict != "differ":
            _search(nodes, request, report, lowering)
        elif fault := next(nodes.faults(report.trial, with_hard_values=False), None):
            report.divergence, report.failing_part = fault.divergence, fault.part
        else:
            report.notes.append("each node agrees by itself on these inputs")
    except PirError as error:
        report.notes.append(f"the nodes could not be checked by themselves: {' '.join(str(error).split())}")
    report.notes += [f"at {_listed(list(labels))}: {note}" for note, labels in nodes.notes.items()]


def _search(nodes: NodeByNode, request: Request, report: Comparison, lowering: Lowering | None) -> None:
    is_clean, count = True, 0
    for count, trial in enumerate(_trials(report, nodes), 1):
        for fault in nodes.faults(trial, with_hard_values=count == 1):
            is_meant = lowering is None or request.tolerance is not None or _is_approximated(fault, lowering)
            if not is_meant and (fault.is_reached or not _is_confined(fault, nodes, request)):
                report.divergence, report.failing_part, report.trial = fault.divergence, fault.part, trial
                return
            if not is_meant:
                nodes.notes["it differs on hard values, outside those that you gave"][fault.divergence.source] = None
            is_clean &= lowering is not None and not fault.is_reached
    pairing = nodes.pairing
    checked = {position for pair in pairing.pairs for position in pair.source.nodes}
    report.nodes = NodeCoverage(len(checked), count, nodes.hard_kinds)
    is_covered = pairing.varying.intersection(pairing.source.outputs) <= pairing.shared.keys()
    if is_clean and is_covered and not nodes.doubts and any(each.kind in _OF_THE_WHOLE for each in report.doubts):
        report.doubts = [doubt for doubt in report.doubts if doubt.kind not in _OF_THE_WHOLE]
        report.notes.append("the outputs alone could not tell, so the verdict is that of the nodes, each by itself")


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


def _trials(report: Comparison, nodes: NodeByNode) -> Iterator[Trial]:
    """The one that the report is about, then the others in their order, so far as the budget goes."""
    first = report.trial
    assert first
    yield first
    work, done = nodes.work, 1
    for trial in report.trials:
        growth = max(1, _elements(trial) / _elements(first))
        expected = nodes.overhead + (work - nodes.overhead) * growth
        is_needed = done < _LEAST_TRIALS and growth < 2
        if (
            trial is not first
            and trial.feed.keys() == first.feed.keys()
            and (is_needed or nodes.work + expected < _BUDGET)
        ):
            done += 1
            yield trial


def _elements(trial: Trial) -> int:
    return sum(array.size for array in trial.feed.values()) + 1


def _is_confined(fault: Fault, nodes: NodeByNode, request: Request) -> bool:
    """A user who gives inputs or ranges has said what the domain is, and hard values may lie outside it."""
    return bool(request.inputs or nodes.pairing.source.varying(request.ranges).intersection(fault.part.other.fed))


def _is_approximated(fault: Fault, lowering: Lowering) -> bool:
    return any(source.partition(" > ")[0] in fault.source_nodes for source in lowering.approximated)


def _listed(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(labels[:_MOST_NAMED]) + more
