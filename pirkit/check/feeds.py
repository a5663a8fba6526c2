"""Generating inputs that a model accepts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pir import Program, dims, dtypes
from pir.dims import Sizes
from pir.dtypes import Array, DType
from pir.errors import ArgumentError, did_you_mean
from pir.types import TensorType
from pirkit.check.coverage import Rows
from pirkit.check.hints import Hints
from pirkit.check.sizes import SizeChooser
from pirkit.check.values import (
    HARD_STYLES,
    narrow_values,
    numbers_of,
    padding_mask,
    real_values,
    whole_values,
    with_non_finite,
    within,
)

NUMERALS = 2
"""So many of the first words suit a model that casts its strings to numbers."""
TAME_STYLES = ("ordinary", "unit", "positive")
TAMENESS = range(5)
"""For a model that fails: its integers as they come, then small, then zeros and ones, then ones, then zeros."""

FEW_ROWS = 256

_TAME_INTEGERS = {1: (1, 5), 2: (0, 2), 3: (1, 2), 4: (0, 1)}
_LONGEST_LOOP = 256
_MOST_ELEMENTS = 1 << 31


def candidate_feeds(prog: Program, fixed: Sizes) -> Iterator[dict[str, Array]]:
    """An ordinary feed, then ever tamer and larger ones, for a model that fails on it."""
    hints, types = Hints(prog), {name: value.type for name, value in prog.inputs.items()}
    feeder = Feeder(types, hints, {})
    for sizes in SizeChooser(hints, types, fixed).starts():
        for tameness in TAMENESS:
            yield feeder.feed(sizes, TAME_STYLES[tameness % 3], tameness)


class Feeder:
    def __init__(
        self, types: Mapping[str, TensorType], hints: Hints, ranges: Mapping[str, tuple[float, float]]
    ) -> None:
        self._types, self._hints = types, hints
        self._ranges = {name: _range_of(name, pair, types) for name, pair in ranges.items()}
        self.rng = np.random.default_rng(0)
        self.thresholds: Sequence[float] = list(hints.thresholds)
        self.tables: Mapping[str, Rows] = {}
        self.words: Mapping[str, Array] = {}
        """For each input of strings."""
        self.is_blind = False
        """Whether nothing is known of the model, so that any integer may be an index or a size."""
        self.fills_masks = False
        """For a model that takes no padding."""

    def masks(self) -> list[TensorType]:
        return [each for name, each in self._types.items() if self._is_mask(name)]

    def varied(self) -> list[str]:
        """The inputs whose values follow the style."""
        tame = {*self._hints.indexed, *self._hints.steering}
        return [x for x in self._types if x in self._ranges or not (x in tame or self._is_mask(x))]

    def other_styles(self) -> dict[str, str]:
        """The styles that matter to the inputs that are not varied, each with its trial's name."""
        is_free = [name for name in self._types if name not in self._ranges]
        styles = {"thresholds": "scattered values"}
        if any(map(self._is_mask, is_free)):
            styles |= {"large": "full masks", "tiny": "masks that keep one place"}
        if any(name in self._hints.indexed for name in self._types):
            styles |= {"flat": "repeated indices", "ordinary": "other indices"}
        if any(map(self._may_count_from_the_end, is_free)):
            styles |= {"negative": "negative indices"}
        return styles

    def non_finite(self, feed: Mapping[str, Array], share: float) -> dict[str, Array]:
        """New values for the inputs that the model tests for NaN or inf, and so expects to have them."""
        tested = {name: x for name, x in self._hints.non_finite.items() if name not in self._ranges}
        return {
            name: with_non_finite(self.rng, x, list(tested[name]), share) for name, x in feed.items() if name in tested
        }

    def feed(self, sizes: Sizes, style: str, tameness: int = 0) -> dict[str, Array]:
        """The style "assorted" gives each input one of its own. One such as "large unsigned" leaves out the signs."""
        feed, (style, _, unsigned) = {}, style.partition(" ")
        for name, each in self._types.items():
            shape = [max(dims.evaluate(dim, sizes), 0) for dim in each.shape]
            if math.prod(shape) > _MOST_ELEMENTS:
                raise ArgumentError(f"the input {name!r}, {each}, is too large to generate at these sizes")
            own = str(self.rng.choice([*HARD_STYLES, *TAME_STYLES])) if style == "assorted" else style
            feed[name] = np.asarray(self._array(name, shape, each.dtype, sizes, own, tameness))
            if unsigned and each.dtype in dtypes.FLOATS and name not in self._ranges:
                feed[name] = np.asarray(np.abs(feed[name]))
        return feed

    def _array(self, name: str, shape: list[int], dtype: DType, sizes: Sizes, style: str, tameness: int) -> Array:
        if name in self.words:
            words = self.words[name][: NUMERALS if tameness else None]
            return np.asarray(self.rng.choice(words, shape), str)
        if dtype in dtypes.NARROW:
            return narrow_values(self.rng, shape, dtype, *self._ranges.get(name, ()))
        rng, is_real = self.rng, dtype in dtypes.FLOATS
        styled = real_values if is_real else whole_values
        if name in self._ranges and name not in self.tables:
            x = styled(rng, style, shape, dtype, self.thresholds)
            return within(rng, x, *self._ranges[name], is_ordinary=style in TAME_STYLES)
        if self._is_mask(name) and name not in self._ranges:
            if not shape or self._types[name].shape[-1] == 1:
                return whole_values(rng, style, shape, dtypes.BOOL).astype(dtype)
            if self.fills_masks:
                return np.ones(shape, dtype)
            return padding_mask(rng, shape, "ordinary" if tameness else style).astype(dtype)
        if dtype == dtypes.BOOL:
            return whole_values(rng, style, shape, dtype)
        if is_real:
            if name in self._hints.steering:
                return np.asarray(rng.uniform(0.4, 1.5, shape)).astype(dtype)
            return real_values(rng, style, shape, dtype, self.thresholds)
        x = self._integers(name, shape, dtype, sizes, style, tameness)
        if style == "flat" and name in self._hints.indexed and x.size and not tameness:
            return np.full_like(x, x.flat[0])
        if style == "negative" and self._may_count_from_the_end(name) and not tameness:
            return np.asarray(np.maximum(x - np.int64(self._extent(name, sizes) or 0), dtypes.lowest(dtype)), dtype)
        return x

    def _is_mask(self, name: str) -> bool:
        """Its name is all that tells a padding mask from other numbers. A bool needs no such care."""
        each = self._types[name]
        may_be_flags = each.dtype in dtypes.FLOATS and each.ndim <= 2 and name not in self._hints.addends
        return "mask" in name.lower() and (each.dtype in dtypes.INTEGERS or may_be_flags)

    def _may_count_from_the_end(self, name: str) -> bool:
        """A large table is a vocabulary, and no token is negative."""
        is_token = name in self.tables and self.tables[name].tried.size > FEW_ROWS
        is_signed = self._types[name].dtype in dtypes.SIGNED
        return name in self._hints.wrapping and is_signed and not is_token and name not in self._ranges

    def _extent(self, name: str, sizes: Sizes) -> int | None:
        """The shortest axis that the input indexes."""
        extents = (dims.substitute(extent, sizes) for extent in self._hints.indexed.get(name, ()))
        return min((extent for extent in extents if isinstance(extent, int)), default=None)

    def _integers(self, name: str, shape: list[int], dtype: DType, sizes: Sizes, style: str, tameness: int) -> Array:
        limit = self._extent(name, sizes)
        if name in self.tables and (not tameness or name in self._ranges):
            return self._rows(name, shape, style).astype(dtype)
        if limit is not None and tameness < 2:
            count = min(limit, dtypes.highest(dtype) + 1) // (1 + 3 * tameness)
            return np.asarray(self.rng.integers(0, max(count, 1), shape)).astype(dtype)
        if tameness:
            return np.asarray(self.rng.integers(*_TAME_INTEGERS[tameness], shape)).astype(dtype)
        if name in self._hints.steering or name in self._hints.indexed or (self.is_blind and dtype.itemsize > 1):
            counts = [int(x) + 1 for x in self.thresholds if 0 < x < _LONGEST_LOOP and x < dtypes.highest(dtype)]
            if counts and style == "thresholds" and math.prod(shape) == 1:
                return np.asarray(self.rng.choice(counts, shape), dtype)
            low = -3 if style == "whole" and dtype in dtypes.SIGNED and name not in self._hints.indexed else 0
            return np.asarray(self.rng.integers(*((2, 6) if style in TAME_STYLES else (low, 8)), shape), dtype)
        x = whole_values(self.rng, style, shape, dtype, self.thresholds)
        return np.where(x == 0, dtype.type(1), x) if name in self._hints.divisors else x

    def row_range(self, name: str, count: int) -> tuple[int, int]:
        """The first and the last row that the input may select."""
        low, high = self._ranges.get(name, (0, count - 1))
        return int(max(low, 0)), int(min(high, count - 1, dtypes.highest(self._types[name].dtype)))

    def _rows(self, name: str, shape: list[int], style: str) -> Array:
        """Those that differ most in the other model come first, then the ends and those that the model singles out."""
        rows, count = self.tables[name], math.prod(shape)
        low, high = self.row_range(name, rows.tried.size)
        marks = [low, high, *(int(x) for x in self.thresholds)]
        special = [x for x in dict.fromkeys(marks) if low <= x <= high and (style in HARD_STYLES or not rows.tried[x])]
        untried = self.rng.permutation(low + np.flatnonzero(~rows.tried[low : high + 1]))
        untried = untried[np.argsort(-rows.distances[untried], kind="stable")]
        first = min(int(rows.open[low : high + 1].sum()), count - count // 4)
        order = untried[:first], special[: count // 2], untried[first:], self.rng.integers(low, high + 1, count)
        chosen = np.concatenate(order)[:count]
        return self.rng.permutation(chosen.astype(np.int64)).reshape(shape)


def _range_of(name: str, pair: tuple[float, float], types: Mapping[str, TensorType]) -> tuple[float, float]:
    if name not in types:
        hint = did_you_mean(name, types) or f"; it has {', '.join(map(repr, types)) or 'none'}"
        raise ArgumentError(f"a range is given for {name!r}, but the model has no such input{hint}")
    (low, high), dtype = pair, types[name].dtype
    if dtype in dtypes.NARROW and not numbers_of(dtype, low, high).size:
        raise ArgumentError(f"the input {name!r} is {dtype}, which has no value from {low} to {high}")
    if dtype in dtypes.FLOATS | dtypes.NARROW:
        return pair
    is_open = dtype.itemsize > 2  # as in 0:inf, where small values should stay the usual ones
    low = low if low == -math.inf and is_open else math.ceil(max(low, dtypes.lowest(dtype)))
    high = high if high == math.inf and is_open else math.floor(min(high, dtypes.highest(dtype)))
    if low > high:
        raise ArgumentError(f"the input {name!r} is {dtype}, which has no value from {pair[0]} to {pair[1]}")
    return low, high
