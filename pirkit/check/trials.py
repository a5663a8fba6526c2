"""Looking for a difference: the sizes and values to try, within a budget of work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pir import PirError, dims
from pir.dims import Sizes, SymDim
from pir.dtypes import BOOL, FLOATS, Array
from pir.errors import ArgumentError, DTypeError, UnsupportedError
from pir.feed import bind_sizes, input_arrays
from pir.types import TensorType
from pirkit.check.branches import Branch, Branches
from pirkit.check.coverage import Coverage
from pirkit.check.encoded_inputs import vocabulary
from pirkit.check.feeds import FEW_ROWS, TAME_STYLES, TAMENESS, Feeder
from pirkit.check.hints import Hints, Origin
from pirkit.check.judge import feed_for
from pirkit.check.model import Model
from pirkit.check.noise import Arrays
from pirkit.check.report import Doubt, Trial
from pirkit.check.request import Request
from pirkit.check.session import RunError
from pirkit.check.size_plan import CHEAP_WORK, ENOUGH_ELEMENTS, MOST_WORK, SizePlan
from pirkit.check.tables import tables_of
from pirkit.check.values import HARD_STYLES
from pirkit.formats.dynamic_dims import sizes_by_symbol
from pirkit.formats.exporting import NEXT

_BUDGET = 2 * MOST_WORK
_LEAST_TRIALS = 6
_MOST_BRANCH_TRIES, _MOST_MODES, _STEPS = 200, 4, 3
_FEW_WEIGHTS, _FEW_DEFAULTS = 1 << 25, 8
_TOO_COSTLY, _REFUSED = "they would cost too much", "the source fails on them"


_Plan = tuple[str, Sequence[Sizes], str]
"""A trial's name, the sizes to try for it, and its style of values."""


class Run(NamedTuple):
    trial: Trial
    expected: Arrays
    sizes: Sizes
    work: int
    takes_a_new_branch: bool


class Trials:
    """Iterating gives each trial with the source's outputs. The first is a small and ordinary one."""

    def __init__(self, source: Model, other: Model, request: Request, coverage: Coverage) -> None:
        self._source, self._other, self._request, self._coverage = source, other, request, coverage
        prog = source.readable_program()
        read = {name: value.type for name, value in prog.inputs.items()} if prog else {}
        self._types = {name: read.get(name, each) for name, each in source.inputs.items()}
        self._hints, self._other_hints = Hints(prog), _hints_of(other, request)
        self._branches = [Branches(source, self._hints)]
        if not (other.file and other.is_written_by_pirkit):  # whose conditionals are the source's, or guards
            self._branches.append(Branches(other, self._other_hints, f" in {other.name}"))
        self._fixed = _with_fixed_sizes(sizes_by_symbol(request.shape, self._types.values()), self._types, other.inputs)
        thresholds = list(self._other_hints.size_thresholds | self._hints.size_thresholds)
        self._plan = SizePlan(self._types, self._hints, self._fixed, thresholds, 0 if prog else source.weight_count + 1)
        self.chooser = self._plan.chooser
        self._feeder = Feeder(self._types, self._hints, request.ranges)
        self._feeder.is_blind = prog is None
        self._feeder.thresholds = list(self._hints.thresholds | self._other_hints.thresholds)
        if ranged := [name for name in source.string_inputs if name in request.ranges]:
            raise ArgumentError(f"a range is given for {ranged[0]!r}, which takes strings")
        if source.string_inputs:
            words = vocabulary(each.file for each in (source, other) if each.file)
            self._feeder.words = dict.fromkeys(source.string_inputs, words)
        self._tameness = self._spent = 0
        self._minds_signs = False
        self._modes: list[Arrays] = []
        """Values of the switches, such as `use_cache`, each of which leads along another path."""
        self._tried: list[Sizes] = []
        self._failure: PirError | None = None

    def __iter__(self) -> Iterator[Run]:
        if self._request.inputs:
            yield from [self._given(number, feed) for number, feed in enumerate(self._request.inputs, 1)]
            return
        if unranked := self._source.unranked_inputs:
            raise UnsupportedError(
                f"the input {unranked[0]!r} has no declared rank; give it with --rank, or inputs with --input"
            )
        for name, rows in tables_of(self._source, self._other, self._hints):
            low, high = self._feeder.row_range(name, rows.tried.size)
            self._coverage.tables |= {name: rows} if low <= high else {}
        self._feeder.tables = self._coverage.tables
        first = self._first()
        self._plan.base = first.sizes
        yield first
        yield from self._of_defaults(first)
        if not self._types:
            return
        yield from self._of_empty_optionals(first)
        yield from self._tamer(first)
        yield from self._of_branches()
        of_sizes = [(label, candidates, "") for label, candidates in self._plan.variations()]
        for label, candidates, style in _interleaved(of_sizes, list(self._of_values(self._plan.roomy()))):
            yield from self._attempt(label, candidates, style)
        yield from self._of_tables()
        yield from self._of_non_finite()

    def notes(self) -> list[str]:
        asked = sizes_by_symbol(self._request.shape, self._types.values())
        fixed = ", ".join(f"{symbol} = {size}" for symbol, size in self._fixed.items() if symbol not in asked)
        is_limited = fixed and not self._request.inputs
        notes = [f"{self._other.name} takes only {fixed}, so no other size was tried"] if is_limited else []
        return notes + [f"{self._source.name} fails on padding, so all masks were full"] * self._feeder.fills_masks

    def doubts(self) -> list[Doubt]:
        if self._request.inputs:
            return []
        points = {name for name, (low, high) in self._request.ranges.items() if low == high}
        pinned: set[Origin] = {*self._fixed, *points}
        advice = "give inputs that do with --input, or steer there with --range or --shape"
        missed = (name for branches in self._branches for name in branches.missed(pinned))
        return [Doubt("branch", f"no trial reached {name}; {advice}") for name in missed]

    def _given(self, number: int, given: Mapping[str, Array]) -> Run:
        if twice := [name for name in given if name in self._source.constants]:
            raise ArgumentError(f"{twice[0]!r} is given by both --input and --constants; leave it out of one")
        types = self._source.inputs | {name: x for name, x in self._source.optional_inputs.items() if name in given}
        for name in self._source.unranked_inputs:
            types[name] = types[name].with_shape(np.shape(given.get(name, ())))
        types = {name: each for name, each in types.items() if name in given or name not in self._omissible()}
        is_alone = len(self._request.inputs) == 1
        label = "the given inputs" if is_alone else f"the given inputs #{number}"
        try:
            texts = {name: np.asarray(given[name], str) for name in self._source.string_inputs if name in given}
            arrays = input_arrays(types, {**given, **{name: np.zeros(x.shape, int) for name, x in texts.items()}})
            sizes = bind_sizes(types, [array.shape for array in arrays])
            _with_fixed_sizes(sizes, types, self._other.inputs)  # or a wrong input would look like a wrong model
        except PirError as error:
            error.args = error.args if is_alone else (f"in {label}: {error.args[0]}", *error.args[1:])
            raise
        feed = dict(zip(types, arrays, strict=True)) | texts
        try:
            expected = self._source.run(feed)
        except RunError as error:
            if self._tried or not self._source.leave_onnxruntime(error):
                raise
            expected = self._source.run(feed)
        return self._record(Trial(label, feed), expected, sizes)

    def _first(self) -> Run:
        """Find sizes and integers that the source accepts."""
        masks = self._feeder.masks()
        fillings = (False, True) if masks else (False,)
        for sizes in itertools.chain(self.chooser.starts(), self.chooser.starts_by_sums(masks)):
            for self._tameness, self._feeder.fills_masks in itertools.product(TAMENESS, fillings):
                for style in TAME_STYLES * (8 if self._is_steered() and self._tameness < 3 else 1):
                    if run := self._run("ordinary values", sizes, style, self._tameness):
                        return run
        if self._failure and self._source.leave_onnxruntime(self._failure):
            return self._first()
        raise RunError(f"found no inputs on which {self._source.name} runs; give some with --input. {self._failure}")

    def _is_steered(self) -> bool:
        return any(name in self._hints.steering and name not in self._hints.tables for name in self._types)

    def _tamer(self, first: Run) -> Iterator[Run]:
        """If the source makes NaN of negative numbers, hard ones would show nothing else."""
        for style in TAME_STYLES[1:] if self._feeder.varied() else ():
            if style == "unit" or _nans(first.expected):
                for run in self._attempt(f"{style} values", [first.sizes], style):
                    self._minds_signs |= _nans(run.expected) < _nans(first.expected)
                    yield run

    def _of_values(self, sizes: Sizes) -> Iterator[_Plan]:
        counts = [dims.evaluate(self._types[name].size, sizes) for name in self._feeder.varied()]
        rounds = min(math.ceil(ENOUGH_ELEMENTS / max(max(counts, default=ENOUGH_ELEMENTS), 1)), 4)
        is_cheap = self._plan.work(sizes) < CHEAP_WORK
        names = {} if counts else self._feeder.other_styles()
        styles = [*HARD_STYLES, "ordinary"] * (rounds if is_cheap else 1) if counts else list(names)
        styles += [f"{style} unsigned" for style in HARD_STYLES[:6] if self._minds_signs]
        styles += ["assorted"] * (4 if len(counts) > 1 else 0)
        styles += ["ordinary", "whole", "thresholds"] * (3 if self._is_steered() and is_cheap else 0)
        return (
            (f"{style} values" if counts else names.get(style, "scattered values"), [sizes], style) for style in styles
        )

    def _of_defaults(self, first: Run) -> Iterator[Run]:
        """Later steps of a model that updates its state, and other values for inputs that have a default."""
        shared = [name for name in self._source.optional_inputs if name in self._other.optional_inputs]
        run: Run | None = first
        for step in range(2, 2 + _STEPS):
            assert run
            state = {name: run.expected[name + NEXT] for name in shared if name + NEXT in run.expected}
            feed = self._feeder.feed(first.sizes, "ordinary", self._tameness) | state if state else {}
            if not feed or not (run := self._run_on(Trial(f"step {step}", feed), first.sizes)):
                break
            yield run
        feedable = [name for name in shared if self._source.may_be_fed(name) and self._other.may_be_fed(name)]
        defaults = {name: self._source.default(name) for name in feedable if len(feedable) <= _FEW_DEFAULTS}
        changed = {name: np.asarray(x * 0.75 + 0.125, x.dtype) for name, x in defaults.items() if x.dtype in FLOATS}
        if changed and (run := self._run_on(Trial("other defaults", {**first.trial.feed, **changed}), first.sizes)):
            yield run

    def _omissible(self) -> list[str]:
        others = self._other
        return [x for x in self._source.omissible_inputs if x in others.omissible_inputs or x not in others.inputs]

    def _of_empty_optionals(self, first: Run) -> Iterator[Run]:
        """Each by itself, then all."""
        names = self._omissible()
        for empty in [[name] for name in names] + [names] * (len(names) > 1):
            feed = {name: x for name, x in first.trial.feed.items() if name not in empty}
            if run := self._run_on(Trial(f"no {' or '.join(empty)}", feed), first.sizes):
                yield run

    def _of_branches(self) -> Iterator[Run]:
        rng, free = self._feeder.rng, self.chooser.free
        marks = [1, 2, 3, 4, 5, 7, 8, 16, 33, *(x + step for x in self._plan.thresholds for step in (-1, 0, 1))]
        for _ in range(_MOST_BRANCH_TRIES):
            if all(branches.is_complete for branches in self._branches) or self._spent > _BUDGET // 3:
                return
            sizes = self._plan.base
            for symbol in free:
                sizes = (rng.random() < 0.5 and self.chooser.with_size(sizes, symbol, int(rng.choice(marks)))) or sizes
            if not self._plan.is_affordable(sizes, MOST_WORK):
                continue
            self._spent += self._plan.work(sizes)
            feed = self._feeder.feed(sizes, "assorted", self._tameness)
            if rng.random() < 0.5:  # what decides a branch is often a sum or an extreme of a whole input
                feed = {name: np.full_like(x, x.flat[0]) if x.size else x for name, x in feed.items()}
            if any(self._newly_taken(feed)) and (run := self._run_on(Trial("another branch", feed, True), sizes)):
                yield run

    def _of_tables(self) -> Iterator[Run]:
        plan = self._plan
        for name, rows in self._coverage.tables.items():
            low, high = self._feeder.row_range(name, rows.tried.size)
            symbols = [symbol for symbol in self.chooser.free if symbol in self._types[name].symbols]
            candidates = [plan.base, *(sizes for symbol in symbols for sizes in plan.long(symbol, 20 * CHEAP_WORK))]
            sizes = max(candidates, key=lambda sizes: dims.evaluate(self._types[name].size, sizes))
            is_thorough, left = high - low < FEW_ROWS and plan.work(plan.base) < CHEAP_WORK, -1
            for _ in range(max(8, min(16 * CHEAP_WORK // plan.work(sizes), FEW_ROWS))):
                before, left = left, int((~rows.tried if is_thorough else rows.open)[low : high + 1].sum())
                if left in (0, before) or self._spent + plan.work(sizes) > _BUDGET:
                    break
                yield from self._attempt(f"more rows for {name}", [sizes, plan.base], "ordinary")

    def _of_non_finite(self) -> Iterator[Run]:
        sizes = self._plan.roomy()
        for share in (0.5, 1, 0.1) if self._hints.non_finite else ():
            feed = self._feeder.feed(sizes, "ordinary", self._tameness)
            changed = self._feeder.non_finite(feed, share)
            if changed and (run := self._run_on(Trial("values that are not finite", feed | changed, True), sizes)):
                yield run

    def _attempt(self, label: str, candidates: Sequence[Sizes], style: str) -> Iterator[Run]:
        """The first of these sizes that the source takes. With no style, only new sizes are worth a trial."""
        for sizes in candidates:
            if not style and sizes in self._tried:
                return
            is_needed = len(self._tried) < _LEAST_TRIALS
            most = max(min(MOST_WORK, _BUDGET - self._spent), 2 * self._plan.work(self._plan.base) * is_needed)
            if not self._plan.is_affordable(sizes, most):
                self._coverage.skipped[label] = _TOO_COSTLY
                return
            for tameness in dict.fromkeys(max(self._tameness, least) for least in (0, 1, 3)):
                if run := self._run(label, sizes, style or "ordinary", tameness):
                    yield run
                    yield from self._in_other_modes(run)
                    return
        if style:  # a size that the source refuses is no gap
            self._coverage.skipped[label] = _REFUSED

    def _in_other_modes(self, run: Run) -> Iterator[Run]:
        """A fault may need both a branch and a long axis, or a large value."""
        for mode in self._modes[:_MOST_MODES]:
            is_new = any((run.trial.feed[name] != x).any() for name, x in mode.items())
            trial = run.trial._replace(feed={**run.trial.feed, **mode})
            if is_new and self._spent + run.work <= _BUDGET and (again := self._run_on(trial, run.sizes)):
                yield again

    def _note_mode(self, feed: Mapping[str, Array]) -> None:
        deciding = {
            x for hints in (self._hints, self._other_hints) for each in hints.branchings.values() for x in each.origins
        }
        switches = [name for name, each in self._types.items() if each.size == 1 and each.dtype not in FLOATS]
        flags = [name for name in switches if feed[name].dtype == BOOL and name not in self._request.ranges]
        mode = {name: feed[name] for name in switches if name in deciding or name in flags}
        for each in (mode, mode | {name: np.asarray(~feed[name]) for name in flags}):
            if not any(all((known[name] == x).all() for name, x in each.items()) for known in self._modes):
                self._modes.append(each)

    def _run(self, label: str, sizes: Sizes, style: str, tameness: int) -> Run | None:
        feed = self._feeder.feed(sizes, style, tameness)
        return self._run_on(Trial(label, feed, is_hard=style not in TAME_STYLES), sizes)

    def _run_on(self, trial: Trial, sizes: Sizes) -> Run | None:
        try:
            if self._tried:
                feed_for(self._other, self._source, trial.feed)  # a narrowed model cannot take every integer
            expected = self._source.run(trial.feed)
        except UnsupportedError:
            raise
        except PirError as error:
            self._failure = self._failure or error
            return None
        return self._record(trial, expected, sizes)

    def _record(self, trial: Trial, expected: Arrays, sizes: Sizes) -> Run:
        self._tried.append(sizes)
        self._spent += (work := self._plan.work(sizes))
        self._coverage.add(trial.label, trial.feed, {str(symbol): size for symbol, size in sizes.items()})
        newly_taken = self._newly_taken(trial.feed)
        for branches, taken in zip(self._branches, newly_taken, strict=True):
            branches.reached |= taken
            self._coverage.branches |= branches.as_data()
        if any(newly_taken) or not self._modes:
            self._note_mode(trial.feed)
        return Run(trial, expected, sizes, work, any(newly_taken))

    def _newly_taken(self, feed: Mapping[str, Array]) -> list[set[Branch]]:
        try:
            feeds = feed, feed_for(self._other, self._source, feed)
        except DTypeError:
            return [set() for _ in self._branches]
        return [branches.newly_taken(each) for branches, each in zip(self._branches, feeds, strict=False)]


def _hints_of(other: Model, request: Request) -> Hints:
    """A fault may hide behind its own threshold or branch. A large model is read for that only if it has an If."""
    has_branches = other.file is not None and any(node.op_type == "If" for node in other.file.nodes())
    is_light = other.file is None or (other.weight_count < _FEW_WEIGHTS and not request.inputs)
    return Hints(other.readable_program() if is_light or (has_branches and not other.is_written_by_pirkit) else None)


def _interleaved(a: list[_Plan], b: list[_Plan]) -> list[_Plan]:
    """So that a budget which runs out has seen some of each."""
    return [item for pair in zip(a, b, strict=False) for item in pair] + a[len(b) :] + b[len(a) :]


def _nans(outputs: Arrays) -> int:
    return sum(int(np.count_nonzero(x != x)) for x in outputs.values() if x.dtype in FLOATS)


def _with_fixed_sizes(given: Sizes, inputs: Mapping[str, TensorType], others: Mapping[str, TensorType]) -> Sizes:
    """The sizes that the user gave, and those that the second model has fixed. Raises if they conflict."""
    shapes = ((inputs[name].shape, others[name].shape) for name in inputs if name in others)
    pairs = (pair for both in shapes for pair in zip(*both, strict=False))
    fixed = {dim: size for dim, size in pairs if isinstance(dim, SymDim) and dim.name and isinstance(size, int)}
    for symbol, size in given.items():
        if fixed.get(symbol, size) != size:
            raise ArgumentError(f"{symbol.name} cannot be {size}: the second model has fixed it at {fixed[symbol]}")
    return fixed | given
