"""Which sizes a comparison tries, and what each costs.

Work is counted in elements computed, not in seconds, so that every machine runs the same trials.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pir import dims
from pir.dims import Sizes, SymDim
from pir.errors import ShapeError
from pir.types import TensorType
from pirkit.check.hints import Hints
from pirkit.check.sizes import SizeChooser

CHEAP_WORK = 3_000_000
MOST_WORK = 250_000_000
"""For one trial, such as that at one of the model's own bounds."""
ENOUGH_ELEMENTS = 24

_LARGEST_VALUE = 1 << 23
_LONG_SIZES = (4099, 1031, 263, 131, 67, 37, 19)
_BLOCK_SIZES = (64, 16)
_MOST_DIMS, _MOST_THRESHOLDS = 6, 4


class SizePlan:
    def __init__(
        self, types: Mapping[str, TensorType], hints: Hints, fixed: Sizes, thresholds: Sequence[int], blind_weights: int
    ) -> None:
        """`blind_weights` counts the weights of a model that there are no hints about."""
        self._types, self._hints, self._blind_weights = types, hints, blind_weights
        self.thresholds = thresholds
        self.chooser = SizeChooser(hints, types, fixed)
        self.base: Sizes = {}
        """The sizes of the first trial, from which the others depart."""

    def work(self, sizes: Sizes) -> int:
        try:
            elements = sum(dims.evaluate(each.size, sizes) for each in self._types.values())
        except ShapeError:  # given inputs bind the file's names for its dims, not pirkit's
            elements = 0
        if self._blind_weights:
            return 100 * elements + self._blind_weights * (1 + max(sizes.values(), default=0)) // 64
        return self._hints.work(sizes)[0] + elements + 1

    def is_affordable(self, sizes: Sizes, work: int) -> bool:
        largest = max(_LARGEST_VALUE, 2 * self._hints.work(self.base)[1])
        return self.work(sizes) <= work and self._hints.work(sizes)[1] <= largest

    def variations(self) -> Iterator[tuple[str, Sequence[Sizes]]]:
        """Each has a name, and sizes to try in turn: the source's runtime, not pirkit, says which it takes."""
        base, free = self.base, self.chooser.free
        if not free:
            return
        yield "sizes of 1", [base | dict.fromkeys(free, 1), self._at(dict.fromkeys(free, 1))]
        yield from ((f"the largest {symbol}", self._at_bound(symbol)) for symbol in free[:_MOST_DIMS])
        yield from ((f"a long {symbol}", self.long(symbol)) for symbol in free[:_MOST_DIMS])
        if len(free) > 1:
            yield "equal sizes", [base | dict.fromkeys(free, size) for size in (4, 8, 32)]
            yield "other sizes", [base | dict(zip(free, [base[symbol] for symbol in free][::-1], strict=True))]
            middling = map(self.chooser.distinct, (29, 11))
            yield "middling sizes", [sizes for sizes in middling if self.work(sizes) < self._long_work()]
        yield "even sizes", [self._at({symbol: 6 + 2 * position for position, symbol in enumerate(free)})]
        blocked = (self._at(dict.fromkeys(free, size)) for size in _BLOCK_SIZES)  # kernels have paths for whole blocks
        yield "sizes that are powers of 2", [sizes for sizes in blocked if self.is_affordable(sizes, self._long_work())]
        for symbol in free[:_MOST_DIMS]:
            yield from self._edges_of(symbol)

    def roomy(self) -> Sizes:
        """Sizes at which the inputs hold enough values of a style."""
        chosen = self.base
        for sizes in (self.base, *map(self.chooser.distinct, (5, 11, 29) if self.chooser.free else ())):
            if self.work(sizes) > max(CHEAP_WORK, 2 * self.work(self.base)) or not self.chooser.fits(sizes):
                break
            chosen = sizes
            if all(x.size == 1 or dims.evaluate(x.size, sizes) >= ENOUGH_ELEMENTS for x in self._dynamic_types()):
                break
        return chosen

    def long(self, symbol: SymDim, work: int = 0) -> list[Sizes]:
        """The longest first. The shortest is tried even if it costs more."""
        ladder = (self.chooser.near(self.base, symbol, self.base[symbol] - 2 + size) for size in _LONG_SIZES)
        candidates = [sizes for sizes in ladder if sizes]
        return [x for x in candidates if self.is_affordable(x, max(work, self._long_work()))] or candidates[-1:]

    def _dynamic_types(self) -> list[TensorType]:
        return [each for each in self._types.values() if not each.symbols.isdisjoint(self.chooser.free)]

    def _edges_of(self, symbol: SymDim) -> Iterator[tuple[str, Sequence[Sizes]]]:
        yield f"{symbol} = 1", [self.base | {symbol: 1}, self._at({symbol: 1})]
        holders = [name for name, each in self._types.items() if symbol in each.symbols]
        sizes = [0] if self._hints.only_joined.issuperset(holders) else []
        sizes += [
            size for x in self.thresholds[:_MOST_THRESHOLDS] for size in (x, x + 1, 2 * x + 1) if x < _LARGEST_VALUE
        ]
        for size in sizes:
            changed = self.chooser.with_size(self.base, symbol, size)
            if changed and self.work(changed) < 4 * self._long_work():
                yield f"{symbol} = {size}", [changed]

    def _at(self, wanted: Sizes) -> Sizes:
        """As near to these as the requirements allow."""
        sizes = self.base
        for symbol, size in wanted.items():
            sizes = self.chooser.near(sizes, symbol, size) or sizes
        return sizes

    def _long_work(self) -> int:
        """A model is given more the more that it needs, so that its long axes are long too."""
        work = self.work(self.base)
        return max(CHEAP_WORK, min(32 * work, MOST_WORK // 4), 4 * work)

    def _at_bound(self, symbol: SymDim) -> list[Sizes]:
        """Where a requirement ends, or a table of positions. The other dims are as small as they can be."""
        least = base = self.base
        for each in self.chooser.free:
            if base[each] != base[symbol]:
                least = self.chooser.with_size(least, each, 1) or least
        ends = [bound] if (bound := self.chooser.bound(least, symbol)) else []
        tables = [extent for extent in self._hints.indexed.get(symbol, ()) if isinstance(extent, int)]
        if tables and min(tables) <= min(ends, default=min(tables)):  # positions may start at 1 or 2, or after a cache
            ends = [size for size in range(min(tables), min(tables) - 4, -1) if size > base[symbol]]
        return [sizes for end in ends if (sizes := self.chooser.with_size(least, symbol, end))]
