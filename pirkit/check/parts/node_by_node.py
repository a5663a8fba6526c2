"""Checking each node of the source against what replaced it, so that errors neither hide nor compound."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pir import PirError, dtypes
from pir.dtypes import Array
from pir.errors import UnsupportedError
from pirkit.check.arbitration import in_reference_evaluator, is_off_note
from pirkit.check.draws import judge_distribution
from pirkit.check.judge import failure, feed_for, judge_outputs
from pirkit.check.model import Model
from pirkit.check.noise import Arrays
from pirkit.check.parts.failing_part import FailingPart, Specimen
from pirkit.check.parts.hard_values import hard_trials
from pirkit.check.parts.pair_models import PairModelMaker, PairModels
from pirkit.check.parts.pairing import Pair, Pairing, graph_of
from pirkit.check.report import Divergence, Doubt, Finding, Trial
from pirkit.check.request import Request
from pirkit.check.session import RunError

_PAIR_WORK = 20_000
"""What it costs to set a pair up, in elements computed."""


class Fault(NamedTuple):
    divergence: Divergence
    part: FailingPart
    source_nodes: list[str]
    is_reached: bool
    """Whether the node gets these values in the source, and they are not hard ones."""


class NodeByNode:
    """Every part is fed the source's values, so an error in one never reaches the next."""

    def __init__(self, source: Model, other: Model, request: Request, fed: Collection[str]) -> None:
        self._source, self._other, self._request = source, other, request
        graphs = graph_of(source, "the source"), graph_of(other, "the other model")
        self.fed = set(fed)
        self.pairing = Pairing(*graphs, fed, source.constants if source.file else ())
        self._maker = PairModelMaker(self.pairing, (source.name, other.name))
        self._maker.other_dtypes = {x: each.dtype for x, each in other.inputs.items() if x not in other.string_inputs}
        self._closed = {pair: self.pairing.closed(pair) for pair in self.pairing.pairs}
        last_readers = {x: pair for pair, closed in self._closed.items() for x in (closed or pair).inputs + pair.inputs}
        self._dead_after: defaultdict[Pair, list[str]] = defaultdict(list)
        for name, pair in last_readers.items():
            self._dead_after[pair].append(name)
        self._read = last_readers.keys()
        self._hardened: set[Hashable] = set()
        self._drawn: set[Pair] = set()
        self.overhead = _PAIR_WORK * len(self.pairing.pairs)
        """The work of a trial that does not grow with its sizes."""
        self.work = 0
        self.hard_kinds = 0
        """How many different pairs have had hard values."""
        self.notes: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """Each with the nodes that it is about."""
        self.doubts: list[Doubt] = []

    def faults(self, trial: Trial, with_hard_values: bool) -> Iterator[Fault]:
        """In the source's order. Raises if a part of the source cannot be run."""
        self._source.check_none_is_empty(trial.feed)
        self._source.release()
        self._other.release()
        values = self._source.whole_feed(trial.feed)
        for pair in self.pairing.pairs:
            models = self._maker.make(pair, values)
            expected = _run_on_its_own_values(models.source.model, models.feed)
            self.work += _PAIR_WORK + sum(array.size for array in expected.values())
            own = Trial(trial.label, models.feed, trial.is_hard or self._request.tolerance is not None)
            finding = self._judged(pair, models, own, expected, is_reached=True)
            if not finding.ok:
                yield self._fault(pair, models, own, values, expected, finding, is_reached=True)
            elif with_hard_values and (closed := self._closed[pair]):
                yield from self._hard_faults(closed, models if closed == pair else None, values, expected)
            values |= {name: expected[models.names[name]] for name in pair.source.outputs if name in self._read}
            for name in self._dead_after[pair]:
                del values[name]

    def _hard_faults(self, pair: Pair, models: PairModels | None, values: Arrays, outputs: Arrays) -> Iterator[Fault]:
        models = models or self._maker.make(pair, values)
        kinds = models.source.kind, models.other.kind
        if kinds[0] == kinds[1] or kinds in self._hardened or self._is_random(pair):
            return
        is_new = True
        for trial in hard_trials(self.pairing, pair, models, outputs):
            self._hardened.add(kinds)
            self.hard_kinds, is_new = self.hard_kinds + is_new, False
            try:
                expected = models.source.model.run(trial.feed)
            except PirError:
                continue
            if not (finding := self._judged(pair, models, trial, expected, is_reached=False)).ok:
                yield self._fault(pair, models, trial, values, expected, finding, is_reached=False)
                return

    def _judged(self, pair: Pair, models: PairModels, trial: Trial, expected: Arrays, is_reached: bool) -> Finding:
        source, other, request = models.source.model, models.other.model, self._request
        try:
            given = other.run(feed_for(other, source, trial.feed))
        except UnsupportedError:
            raise
        except PirError as error:
            return failure(expected, error)
        self._maker.other_dtypes |= {name: given[models.names[name]].dtype for name in pair.source.outputs}
        if not is_reached:
            given = {name: _where_defined(expected[name], array) for name, array in given.items()}
        are_equal = all(x.dtype == given[name].dtype and np.array_equal(x, given[name]) for name, x in expected.items())
        if are_equal and not self._is_random(pair):
            return Finding([])
        # The seed gives pirkit one stream, unless the node was kept, and so draws as the source's does.
        if source.draws_freely and _is_seeded(source) and not (other.draws_freely and other.file and _is_seeded(other)):
            source = Model(source.program(), name=source.name)
            expected = source.run(trial.feed)
        if source.is_random and (source.draws_freely or other.draws_freely):
            finding = self._by_distribution(pair, source, other, trial)
        else:
            finding = judge_outputs(source, other, trial, expected, given, request.tolerance, request.narrowed)
        for note in finding.notes:
            self.notes[note.replace(trial.label, "some values")][pair.label] = None
        if is_reached:
            self.doubts += [Doubt(kind, f"at {pair.label}, {reason}") for kind, reason in finding.doubts]
        return finding

    def _by_distribution(self, pair: Pair, source: Model, other: Model, trial: Trial) -> Finding:
        if pair in self._drawn:
            return Finding([])
        finding = judge_distribution(source, other, trial, self._request.tolerance)
        if any(output.compared for output in finding.outputs):
            self._drawn.add(pair)
        finding.notes = ["a random op was judged by its distribution"]
        if not finding.ok and source.in_onnxruntime:
            with suppress(RunError):  # onnxruntime's Bernoulli gives 1 with a chance of 1 - p
                if judge_distribution(in_reference_evaluator(source), other, trial).ok:
                    return Finding([], [*finding.notes, is_off_note(source)])
        return finding

    def _is_random(self, pair: Pair) -> bool:
        return any(self.pairing.source.nodes[position].is_random for position in pair.source.nodes)

    def _fault(
        self,
        pair: Pair,
        models: PairModels,
        trial: Trial,
        values: Arrays,
        expected: Arrays,
        finding: Finding,
        is_reached: bool,
    ) -> Fault:
        source, other = self.pairing.source, self.pairing.other
        wrong = next(output for output in finding.outputs if not output.ok)
        name = next(name for name in pair.source.outputs if models.names[name] == wrong.name)
        fed = {x: trial.feed[models.names[x]] for x in pair.inputs if models.names[x] in trial.feed}
        known = {x: values[x] for x in pair.inputs} | {x: expected[models.names[x]] for x in pair.source.outputs}
        narrowed = ({x: self._maker.as_in_other(x, array) for x, array in each.items()} for each in (fed, known))
        part = FailingPart(Specimen(other, pair.other, *narrowed), Specimen(source, pair.source, fed, known))
        rules = other.rules(pair.other) or source.rules(pair.source)
        on = None if is_reached else trial.label
        divergence = Divergence(pair.label, rules, replace(wrong, name=name), on)
        return Fault(divergence, part, [source.nodes[position].label for position in pair.source.nodes], is_reached)


def _run_on_its_own_values(source: Model, feed: Arrays) -> Arrays:
    try:
        return source.run(feed)
    except RunError as error:
        if not source.leave_onnxruntime(error):
            raise
        return source.run(feed)


def _is_seeded(model: Model) -> bool:
    return bool(model.file and any(each.name == "seed" for node in model.file.nodes() for each in node.attribute))


def _where_defined(expected: Array, given: Array) -> Array:
    """A hard value may lie outside an op's domain or range, where nothing is asked of what replaced it."""
    if expected.dtype not in dtypes.FLOATS or given.dtype not in dtypes.FLOATS or expected.shape != given.shape:
        return given
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(expected), given, expected.astype(given.dtype))
