"""Finding the first nodes of a model that the user's backend runs wrongly, by running ever smaller parts on it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pir import PirError
from pirkit.check.differences import Difference
from pirkit.check.judge import failure, feed_for, judge_outputs
from pirkit.check.model import Backend, Model
from pirkit.check.noise import Arrays
from pirkit.check.parts.failing_part import FailingPart, Specimen
from pirkit.check.parts.graph import Cut
from pirkit.check.parts.pairing import graph_of
from pirkit.check.report import Divergence, Trial

BackendFor = Callable[[Path], Backend]

_SMALL = 64


class _Failure(NamedTuple):
    specimen: Specimen
    wrong: Difference


class Bisection:
    """A stretch of nodes is fed the right values, and judged against the same stretch in the oracle.

    So an error of the backend is neither blamed on a later node nor hidden by one. Nodes that fail only together, as
    where the backend fuses them, stay together.
    """

    def __init__(self, model: Model, backend_for: BackendFor, feed: Arrays, tolerance: float | None) -> None:
        model.check_none_is_empty(feed)
        self._graph = graph = graph_of(model, "the model")
        self._backend_for, self._tolerance, self._name = backend_for, tolerance, model.name
        self._feed = model.whole_feed(feed)
        self._varying = graph.varying(self._feed)
        self._needed = graph.cut(graph.outputs, self._feed.__contains__).nodes
        used = ((name, at) for at in self._needed for name in (*graph.nodes[at].reads, *graph.nodes[at].measures))
        self._last_read = dict(used) | dict.fromkeys(graph.outputs, len(graph.nodes))
        self._no_tensors: set[str] = set()
        self._failures: dict[Cut, _Failure | None] = {}
        self._files = itertools.count()
        self.oracle = ""

    def first_fault(self) -> tuple[Divergence, FailingPart] | None:
        """None if the backend runs the model as the oracle does."""
        start, end = 0, len(self._needed)
        while end - start > 1:
            middle = (start + end) // 2
            if self._stretch(start, middle):
                end = middle
            elif self._stretch(middle, end):
                start = middle
            elif not self._stretch(start, end):
                return None
            else:
                start, end = self._trimmed(start, middle, end)
                break
        if (found := self._stretch(start, end)) is None:
            return None
        found = self._pruned(found)
        cut, nodes = found.specimen.cut, self._graph.nodes
        label = nodes[cut.nodes[-1]].label
        if len(cut.nodes) > 1:
            label += f", with the {len(cut.nodes) - 1} before it from {nodes[cut.nodes[0]].label}"
        return Divergence(label, self._graph.rules(cut), found.wrong, in_backend=True), FailingPart(found.specimen)

    def _trimmed(self, start: int, middle: int, end: int) -> tuple[int, int]:
        """A stretch that fails, though neither of its halves does, without what it needs not at either end."""
        end = _first(range(middle + 1, end), lambda at: self._stretch(start, at), end)
        return _first(range(middle - 1, start, -1), lambda at: self._stretch(at, end), start), end

    def _stretch(self, start: int, end: int) -> _Failure | None:
        places = self._needed[start:end]
        written = (name for at in places for name in self._graph.nodes[at].writes)
        outputs = [name for name in written if self._last_read.get(name, -1) > places[-1]]
        return self._tried(outputs, set(places))

    def _pruned(self, found: _Failure) -> _Failure:
        """Without the nodes that merely lie between those that fail together."""
        cut = found.specimen.cut
        for outputs in ([name] for name in cut.outputs if len(cut.outputs) > 1):
            if smaller := self._tried(outputs, set(cut.nodes)):
                found = smaller
                break
        for place in found.specimen.cut.nodes[:-1] if len(found.specimen.cut.nodes) <= _SMALL else ():
            cut = found.specimen.cut
            if self._graph.nodes[place].writes[0] not in cut.outputs:
                found = self._tried(cut.outputs, set(cut.nodes) - {place}) or found
        return found

    def _tried(self, outputs: Sequence[str], places: set[int]) -> _Failure | None:
        def is_input(name: str) -> bool:
            is_earlier = name in self._graph.writers and self._graph.writers[name] not in places
            return name in self._feed or (is_earlier and name not in self._no_tensors)

        while True:  # a sequence cannot be passed, so the cut goes round each that it meets
            cut = self._graph.cut([name for name in outputs if name not in self._no_tensors], is_input)
            if cut in self._failures or not cut.outputs:
                return self._failures.get(cut)
            known = self._values((*cut.inputs, *cut.outputs))
            if self._no_tensors.isdisjoint(known):
                self._failures[cut] = self._judged(cut, known)
                return self._failures[cut]

    def _values(self, names: Sequence[str]) -> Arrays:
        """As the oracle computes them from the model's inputs."""
        cut = self._graph.cut([name for name in names if name not in self._feed], self._feed.__contains__)
        fed = {name: self._feed[name] for name in cut.inputs}
        model = self._graph.model(cut, {name: name for name in (*fed, *cut.outputs)}, fed, {}, self._name)
        values, self.oracle = {**self._feed, **model.run(fed)}, model.runner
        self._no_tensors.update(name for name in names if f"the layout of {name}" in values)
        return {name: values[name] for name in names}

    def _judged(self, cut: Cut, known: Arrays) -> _Failure | None:
        fed = {x: known[x] for x in cut.inputs if x in self._varying or known[x].size > _SMALL}
        with TemporaryDirectory(prefix="pirkit-") as folder:
            path = Path(folder, f"part-{next(self._files)}{self._graph.suffix}")  # a backend may cache by name
            self._graph.save(cut, fed, known, path)
            oracle, backend = Model(path), Model(path, backend=self._backend_for(path))
            if oracle.draws_freely:  # the backend's numbers are its own
                return None
            trial, expected = Trial("its inputs", fed, is_hard=self._tolerance is None), oracle.run(fed)
            try:
                given = backend.run(feed_for(backend, oracle, fed))
                finding = judge_outputs(oracle, backend, trial, expected, given, self._tolerance)
            except PirError as error:
                finding = failure(expected, error)
        wrong = next((output for output in finding.outputs if not output.ok), None)
        return _Failure(Specimen(self._graph, cut, fed, known), wrong) if wrong else None


def _first(places: range, fails: Callable[[int], object], otherwise: int) -> int:
    """The first place that fails, if all after it do."""
    index = bisect.bisect_left(places, True, key=lambda at: bool(fails(at)))
    return places[index] if index < len(places) else otherwise
