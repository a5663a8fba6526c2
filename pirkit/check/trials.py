"""Looking for a difference: the sizes and values to try, within a budget of work."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pir import PirError, dims, dtypes
from pir.dims import Sizes, SymDim
from pir.dtypes import Array
from pir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from pir.feed import bind_sizes, input_arrays
from pir.types import TensorType
from pirkit.check.branches import Branches
from pirkit.check.coverage import Coverage, Rows
from pirkit.check.feeds import TAME_STYLES, TAMENESS, Feeder
from pirkit.check.hints import Hints, Origin
from pirkit.check.judge import feed_for
from pirkit.check.model import Model
from pirkit.check.noise import Arrays
from pirkit.check.report import Doubt, Trial
from pirkit.check.request import Request
from pirkit.check.session import RunError
from pirkit.check.sizes import SizeChooser
from pirkit.check.values import HARD_STYLES
from pirkit.formats.dynamic_dims import sizes_by_symbol

# Work is counted in elements computed, not in seconds, so that every machine runs the same trials.
_BUDGET = 500_000_000
_EDGE_WORK = 250_000_000
"""For a trial at one of the model's own bounds."""
_LONG_WORK = 3_000_000
_LARGEST_VALUE = 1 << 23
_LEAST_TRIALS = 6
_LONG_SIZES = (4099, 1031, 263, 131, 67, 37, 19)
_ENOUGH_ELEMENTS = 24
_MOST_DIMS, _MOST_SIZE_THRESHOLDS, _MOST_BRANCH_TRIES, _MOST_TABLE_TRIALS = 6, 4, 200, 8
_FEW_WEIGHTS = 1 << 25
_TOO_COSTLY, _REFUSED = "they would cost too much", "the source fails on them"


class Run(NamedTuple):
    trial: Trial
    expected: Arrays
    sizes: Sizes
    work: int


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
        self.chooser = SizeChooser(self._hints, self._types, self._fixed)
        self._feeder = Feeder(self._types, self._hints, request.ranges)
        self._feeder.is_blind = prog is None
        self._feeder.thresholds = list(self._hints.thresholds | self._other_hints.thresholds)
        self._size_thresholds = list(self._other_hints.size_thresholds | self._hints.size_thresholds)
        self._tameness = self._spent = 0
        self._minds_signs = False
        self._tried: list[Sizes] = []
        self._failure: PirError | None = None

    def __iter__(self) -> Iterator[Run]:
        if self._request.inputs:
            yield from [self._given(number, feed) for number, feed in enumerate(self._request.inputs, 1)]
            return
        self._feeder.tables = self._coverage.tables = dict(self._tables())
        first = self._first()
        yield first
        base = first.sizes
        if not self._types:
            return
        roomy = self._roomy(base)
        yield from self._tamer(first)
        for label, candidates, style in _interleaved(list(self._of_sizes(base)), list(self._of_values(roomy))):
            yield from self._attempt(label, candidates, style)
        yield from self._of_branches(base)
        yield from self._of_tables(base)

    def doubts(self) -> list[Doubt]:
        if self._request.inputs:
            return []
        points = {name for name, (low, high) in self._request.ranges.items() if low == high}
        settled: set[Origin] = {*self._fixed, *points}
        advice = "give inputs that do with --input, or steer there with --range or --shape"
        missed = (name for branches in self._branches for name in branches.missed(settled))
        return [Doubt("branch", f"no trial reached {name}; {advice}") for name in missed]

    def _given(self, number: int, given: Mapping[str, Array]) -> Run:
        if twice := [name for name in given if name in self._source.constants]:
            raise ArgumentError(f"{twice[0]!r} is given by both --input and --constants; leave it out of one")
        types = self._source.inputs | {name: x for name, x in self._source.optional_inputs.items() if name in given}
        arrays = input_arrays(types, given)
        sizes = bind_sizes(types, [array.shape for array in arrays])
        _with_fixed_sizes(sizes, types, self._other.inputs)  # or a wrong input would look like a wrong model
        label = "the given inputs" if len(self._request.inputs) == 1 else f"the given inputs #{number}"
        feed = dict(zip(types, arrays, strict=True))
        try:
            expected = self._source.run(feed)
        except RunError as error:
            if self._tried or not self._source.leave_onnxruntime(error):
                raise
            expected = self._source.run(feed)
        return self._record(Trial(label, feed), expected, sizes)

    def _first(self) -> Run:
        """Find sizes and integers that the source accepts."""
        for sizes in self.chooser.starts():
            for self._tameness in TAMENESS:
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

    def _of_values(self, sizes: Sizes) -> Iterator[tuple[str, Sequence[Sizes], str]]:
        counts = [dims.evaluate(self._types[name].size, sizes) for name in self._feeder.varied()]
        rounds = min(math.ceil(_ENOUGH_ELEMENTS / max(max(counts, default=_ENOUGH_ELEMENTS), 1)), 4)
        is_cheap = self._work(sizes) < _LONG_WORK
        styles = [*HARD_STYLES, "ordinary"] * (rounds if is_cheap else 1) if counts else ["thresholds"]
        styles += [f"{style} unsigned" for style in HARD_STYLES[:6] if self._minds_signs]
        styles += ["assorted"] * (4 if len(counts) > 1 else 0)
        styles += ["ordinary", "whole"] * (4 if self._is_steered() and is_cheap else 0)
        return ((f"{style} values" if counts else "scattered values", [sizes], style) for style in styles)

    def _of_sizes(self, base: Sizes) -> Iterator[tuple[str, Sequence[Sizes], str]]:
        chooser, free = self.chooser, self.chooser.free
        if not free:
            return
        # The source's runtime, not pirkit, is the judge of whether it takes these.
        yield "sizes of 1", [base | dict.fromkeys(free, 1), *self._each_at(base, free, 1)], "ordinary"
        for symbol in free[:_MOST_DIMS]:
            if edge := self._at_bound(base, symbol):
                yield f"the largest {symbol}", edge, "ordinary"
        for symbol in free[:_MOST_DIMS]:
            if long := self._long(base, symbol):
                yield f"a long {symbol}", long, "ordinary"
        if len(free) > 1:
            yield "equal sizes", [base | dict.fromkeys(free, size) for size in (4, 8, 32)], "ordinary"
            yield "other sizes", [base | dict(zip(free, [base[x] for x in free][::-1], strict=True))], "ordinary"
        if len(free) > 1:
            middling = (chooser.distinct(least) for least in (29, 11))
            yield (
                "middling sizes",
                [x for x in middling if self._work(x) < self._long_work(base)],
                "ordinary",
            )
        yield "even sizes", self._each_at(base, free, *range(6, 6 + 2 * len(free), 2)), "ordinary"
        for symbol in free[:_MOST_DIMS]:
            if len(free) > 1:
                yield f"{symbol} = 1", [base | {symbol: 1}, *self._each_at(base, [symbol], 1)], "ordinary"
            holders = [name for name, each in self._types.items() if symbol in each.symbols]
            if self._hints.only_joined.issuperset(holders) and (empty := chooser.with_size(base, symbol, 0)):
                yield f"{symbol} = 0", [empty], "ordinary"
            for threshold in self._size_thresholds[:_MOST_SIZE_THRESHOLDS]:
                for size in (threshold, threshold + 1) if threshold < _LARGEST_VALUE else ():
                    if (sizes := chooser.with_size(base, symbol, size)) and self._work(sizes) < 4 * self._long_work(
                        base
                    ):
                        yield f"{symbol} = {size}", [sizes], "ordinary"

    def _of_branches(self, base: Sizes) -> Iterator[Run]:
        rng, free = self._feeder.rng, self.chooser.free
        marks = [1, 2, 3, 4, 5, 7, 8, 16, 33, *(x + step for x in self._size_thresholds for step in (-1, 0, 1))]
        for _ in range(_MOST_BRANCH_TRIES):
            if all(branches.is_complete for branches in self._branches) or self._spent > _BUDGET:
                return
            sizes = base
            for symbol in free:
                sizes = (rng.random() < 0.5 and self.chooser.with_size(sizes, symbol, int(rng.choice(marks)))) or sizes
            if not self._is_affordable(sizes, _EDGE_WORK):
                continue
            self._spent += self._work(sizes)
            feed = self._feeder.feed(sizes, "assorted", self._tameness)
            if rng.random() < 0.5:  # what decides a branch is often a sum or an extreme of a whole input
                feed = {name: np.full_like(x, x.flat[0]) if x.size else x for name, x in feed.items()}
            if any(self._newly_taken(feed)) and (run := self._run_on(Trial("another branch", feed, True), sizes)):
                yield run

    def _of_tables(self, base: Sizes) -> Iterator[Run]:
        for name, rows in self._coverage.tables.items():
            low, high = self._feeder.row_range(name, rows.tried.size)
            symbols = [symbol for symbol in self.chooser.free if symbol in self._types[name].symbols]
            candidates = [base, *(sizes for symbol in symbols for sizes in self._long(base, symbol, 20 * _LONG_WORK))]
            sizes = max(candidates, key=lambda sizes: dims.evaluate(self._types[name].size, sizes))
            for _ in range(max(_MOST_TABLE_TRIALS, min(16 * _LONG_WORK // self._work(sizes), 256))):
                left = int(rows.open[low : high + 1].sum())
                if not left or self._spent + self._work(sizes) > _BUDGET:
                    break
                yield from self._attempt(f"more rows for {name}", [sizes, base], "ordinary")
                if rows.open[low : high + 1].sum() == left:
                    break

    def _tables(self) -> Iterator[tuple[str, Rows]]:
        """A large table is compared with its twin directly, and the trials go to the rows that differ."""
        for name, weights in self._hints.tables.items():
            extents = self._hints.indexed.get(name, set())
            if name not in self._types or not extents or not all(isinstance(extent, int) for extent in extents):
                continue
            count = min(map(int, extents))
            alike = np.ones(count, bool)
            for weight in dict.fromkeys(weights):
                table = self._source.program().state[weight]
                twins = [_rows_alike(table, twin) for twin in self._other.weights_like(table)]
                best = max(twins, key=np.sum, default=np.zeros(0, bool))
                alike &= best[:count] if len(best) >= count else False
            low, high = self._feeder.row_range(name, count)
            if low <= high:
                yield name, Rows(np.zeros(count, bool), alike & (count > _LONG_SIZES[2]))

    def _roomy(self, base: Sizes) -> Sizes:
        """Sizes at which the inputs hold enough values of a style."""
        for sizes in (base, *map(self.chooser.distinct, (5, 11, 29) if self.chooser.free else ())):
            if self._work(sizes) > max(_LONG_WORK, 2 * self._work(base)) or not self.chooser.fits(sizes):
                break
            base = sizes
            if any(dims.evaluate(each.size, sizes) >= _ENOUGH_ELEMENTS for each in self._types.values()):
                break
        return base

    def _each_at(self, sizes: Sizes, symbols: Sequence[SymDim], *wanted: int) -> list[Sizes]:
        for position, symbol in enumerate(symbols):
            sizes = self.chooser.near(sizes, symbol, wanted[position % len(wanted)]) or sizes
        return [sizes]

    def _long_work(self, base: Sizes) -> int:
        """Models are given more the more that they need, so that their long axes are long too."""
        work = self._work(base)
        return max(_LONG_WORK, min(32 * work, _EDGE_WORK // 4), 4 * work)

    def _long(self, base: Sizes, symbol: SymDim, work: int = _LONG_WORK) -> list[Sizes]:
        """The longest first. The shortest is tried even if it costs more."""
        work = max(work, self._long_work(base))
        ladder = (self.chooser.near(base, symbol, base[symbol] - 2 + size) for size in _LONG_SIZES)
        candidates = [sizes for sizes in ladder if sizes]
        return [sizes for sizes in candidates if self._is_affordable(sizes, work)] or candidates[-1:]

    def _at_bound(self, base: Sizes, symbol: SymDim) -> list[Sizes]:
        """Where a requirement ends, or a table of positions."""
        tables = [extent for extent in self._hints.indexed.get(symbol, ()) if isinstance(extent, int)]
        least = base
        for each in self.chooser.free:
            is_apart = each is not symbol and base[each] != base[symbol]
            least = (is_apart and self.chooser.with_size(least, each, 1)) or least
        ends = [bound] if (bound := self.chooser.bound(least, symbol)) else []
        if tables and min(tables) <= min(ends, default=min(tables)):
            ends = [size for size in range(min(tables), min(tables) - 4, -1) if size > base[symbol]]
        return [sizes for end in ends if (sizes := self.chooser.with_size(least, symbol, end))]

    def _attempt(self, label: str, candidates: Sequence[Sizes], style: str) -> Iterator[Run]:
        """The first of these sizes that the source takes."""
        for sizes in candidates:
            if style == "ordinary" and sizes in self._tried and not label.endswith("values") and "rows" not in label:
                return
            is_needed = len(self._coverage.trials) < _LEAST_TRIALS
            most = max(min(_EDGE_WORK, _BUDGET - self._spent), 2 * self._work(self._tried[0]) * is_needed)
            if not self._is_affordable(sizes, most):
                self._coverage.skipped[label] = _TOO_COSTLY
                return
            for tameness in dict.fromkeys(max(self._tameness, least) for least in (0, 1, 3)):
                if run := self._run(label, sizes, style, tameness):
                    yield run
                    return
        if label.endswith("values"):  # a size that the source refuses is no gap
            self._coverage.skipped[label] = _REFUSED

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
        self._spent += (work := self._work(sizes))
        self._coverage.add(trial.label, trial.feed, {str(symbol): size for symbol, size in sizes.items()})
        for branches, taken in zip(self._branches, self._newly_taken(trial.feed), strict=True):
            branches.reached |= taken
            self._coverage.branches |= branches.as_data()
        return Run(trial, expected, sizes, work)

    def _newly_taken(self, feed: Mapping[str, Array]) -> list[set]:
        try:
            feeds = feed, feed_for(self._other, self._source, feed)
        except DTypeError:
            return [set() for _ in self._branches]
        return [branches.newly_taken(each) for branches, each in zip(self._branches, feeds, strict=False)]

    def _work(self, sizes: Sizes) -> int:
        try:
            elements = sum(dims.evaluate(each.size, sizes) for each in self._types.values())
        except ShapeError:  # given inputs bind the file's names for its dims, not pirkit's
            elements = 0
        if self._feeder.is_blind:
            return 100 * elements + self._source.weight_count * (1 + max(sizes.values(), default=0)) // 16 + 1
        return self._hints.work(sizes)[0] + elements + 1

    def _is_affordable(self, sizes: Sizes, work: int) -> bool:
        largest = max(_LARGEST_VALUE, 2 * self._hints.work(self._tried[0])[1])
        return self._work(sizes) <= work and self._hints.work(sizes)[1] <= largest


def _hints_of(other: Model, request: Request) -> Hints:
    """A fault may hide behind its own threshold or branch. A large model is read for that only if it has an If."""
    has_branches = other.file is not None and any(node.op_type == "If" for node in other.file.nodes())
    is_light = other.file is None or (other.weight_count < _FEW_WEIGHTS and not request.inputs)
    return Hints(other.readable_program() if is_light or (has_branches and not other.is_written_by_pirkit) else None)


def _interleaved(a: list, b: list) -> list:
    """So that a budget which runs out has seen some of each."""
    return [item for pair in zip(a, b, strict=False) for item in pair] + a[len(b) :] + b[len(a) :]


def _nans(outputs: Arrays) -> int:
    return sum(int(np.count_nonzero(x != x)) for x in outputs.values() if x.dtype in dtypes.FLOATS)


def _rows_alike(a: Array, b: Array) -> Array:
    step = max(1, (1 << 20) * len(a) // max(a.size, 1))
    blocks = (a[start : start + step] == b[start : start + step] for start in range(0, len(a), step))
    return np.concatenate([np.zeros(0, bool), *(block.reshape(len(block), -1).all(1) for block in blocks)])


def _with_fixed_sizes(given: Sizes, inputs: Mapping[str, TensorType], others: Mapping[str, TensorType]) -> Sizes:
    """The sizes that the user gave, and those that the second model has fixed. Raises if they conflict."""
    shapes = ((inputs[name].shape, others[name].shape) for name in inputs if name in others)
    pairs = (pair for both in shapes for pair in zip(*both, strict=False))
    fixed = {dim: size for dim, size in pairs if isinstance(dim, SymDim) and dim.name and isinstance(size, int)}
    for symbol, size in given.items():
        if fixed.get(symbol, size) != size:
            raise ArgumentError(f"{symbol.name} cannot be {size}: the second model has fixed it at {fixed[symbol]}")
    return fixed | given
