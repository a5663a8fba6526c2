"""Choosing sizes for a model's dynamic dims, such that its requirements hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pir import dims
from pir.dims import Dim, Sizes, SymDim
from pir.requirement import Requirement
from pir.types import TensorType
from pirkit.check.hints import Hints
from pirkit.formats.dynamic_dims import dynamic_dims

_LARGEST = 4096
_SMALL = 64
_MOST_SUMS = 10
_UNBOUNDED = 1 << 24
_LEAST_SIZES = (2, 8, 32)
"""Where the sizes start, at each try: a model may need more than it declares."""


class SizeChooser:
    def __init__(self, hints: Hints, inputs: Mapping[str, TensorType], fixed: Sizes) -> None:
        self.free = [symbol for symbol in dynamic_dims(inputs.values()).values() if symbol not in fixed]
        self._fixed, known = fixed, {*self.free, *fixed}
        self._needed = [each for each in hints.requirements if _symbols(each) <= known]
        # An empty tensor proves nothing, and an image that has shrunk to one pixel proves little.
        extents = [size for size in sorted(hints.extents, key=str) if size.symbols <= known]
        self._wishes = [Requirement(size, ">=", least, "") for least in (1, 2) for size in extents]

    def starts(self) -> Iterator[Sizes]:
        """Small sizes first, then larger ones if any is free."""
        return (self.distinct(least) for least in (_LEAST_SIZES if self.free else _LEAST_SIZES[:1]))

    def starts_by_sums(self, masks: Iterable[TensorType]) -> Iterator[Sizes]:
        """Sizes at which a mask is as long as two other dims together, as a cache and the new tokens are.

        A model that gathers from its mask does not state that. The sum at which the caller stops stays required.
        """
        for shape in dict.fromkeys(mask.shape for mask in masks if mask.shape and mask.shape[-1] in self.free):
            others = [symbol for symbol in (*self.free, *self._fixed) if symbol not in shape]
            for a, b in itertools.islice(itertools.combinations(others, 2), _MOST_SUMS):
                self._needed.append(Requirement(shape[-1], "==", a + b, ""))
                yield self.distinct(_LEAST_SIZES[0])
                self._needed.pop()

    def distinct(self, least: int) -> Sizes:
        """Distinct sizes tell axes apart that a wrong lowering might confuse; 1 would hide a wrong broadcast."""
        unused = (size for size in _primes(least) if size not in self._fixed.values())
        sizes = {**self._fixed, **dict(zip(self.free, unused, strict=False))}
        # Where a size may be 1 or equal to another, being equal shows more.
        equal = [x._replace(relation="==") for x in self._needed if x.relation == "broadcasts"]
        sizes = _repaired(sizes, self.free, equal, [], _SMALL)
        sizes = _repaired(sizes, self.free, self._needed, [], _LARGEST)
        kept = [each for each in equal + self._needed if _holds(each.margins, sizes)]
        return _repaired(sizes, self.free, self._wishes, kept, _SMALL)

    def fits(self, sizes: Sizes) -> bool:
        return all(_holds(each.margins, sizes) for each in self._needed)

    def breaks_an_assumption(self, sizes: Sizes) -> bool:
        return any(each.assumed and not _holds(each.margins, sizes) for each in self._needed)

    def with_size(self, sizes: Sizes, symbol: SymDim, size: int) -> Sizes | None:
        """`sizes` with this one changed, and with it those that must follow it."""
        changed, others = sizes | {symbol: size}, [each for each in self.free if each is not symbol]
        followers = {each: size for each in others if sizes[each] == sizes[symbol]}
        for candidate in (changed, changed | followers):
            if self.fits(candidate):
                return candidate
        repaired = _repaired(changed, others, self._needed, [], _SMALL, near=size)
        return repaired if self.fits(repaired) else None

    def near(self, sizes: Sizes, symbol: SymDim, size: int) -> Sizes | None:
        """`with_size`, for this size or one a little larger, such as the next multiple of a stride."""
        candidates = (size, *(dims.ceil_divide(size, step) * step for step in (2, 8, 32, 24, 60, 56)))
        return next(filter(None, (self.with_size(sizes, symbol, int(each)) for each in candidates)), None)

    def bound(self, sizes: Sizes, symbol: SymDim) -> int | None:
        """The largest size that the requirements allow, while the others stay."""
        low, high = sizes[symbol], _UNBOUNDED
        margins = [margin for each in self._needed if symbol in _symbols(each) for margin in each.margins]
        far = [high, high + 1, 16 * 720720]
        limits = [x for x in margins if not any(_holds([x], sizes | {symbol: size}) for size in far)]
        if not limits or not _holds(limits, sizes):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if _holds(limits, sizes | {symbol: middle}) else (low, middle)
        return low if low > sizes[symbol] else None


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % divisor for divisor in range(2, n)))


def _symbols(requirement: Requirement) -> frozenset[SymDim]:
    return dims.symbols(requirement.left) | dims.symbols(requirement.right)


def _holds(margins: Iterable[Dim], sizes: Sizes) -> bool:
    return all(dims.evaluate(margin, sizes) >= 0 for margin in margins)


def _repaired(
    sizes: Sizes,
    free: Sequence[SymDim],
    wanted: Sequence[Requirement],
    kept: Sequence[Requirement],
    largest: int,
    near: int = 0,
) -> Sizes:
    """Mend one broken requirement after another, by the smallest change of one size that breaks no earlier one."""
    met = [margin for requirement in kept for margin in requirement.margins]
    for requirement in wanted:
        margins = requirement.margins
        if not _holds(margins, sizes):
            involved = [symbol for symbol in free if symbol in _symbols(requirement)]
            changes = _changes(sizes, involved, free, largest, near)
            if (better := next((x for x in changes if _holds(margins, x) and _holds(met, x)), None)) is None:
                continue
            sizes = better
        met += margins
    return sizes


def _changes(
    sizes: Sizes, symbols: Sequence[SymDim], free: Sequence[SymDim], largest: int, near: int
) -> Iterator[Sizes]:
    """Small and distinct sizes first. Symbols that have come to be equal may have to move together."""
    groups = [[symbol] for symbol in symbols]
    groups += [[other for other in free if sizes[other] == sizes[symbol]] for symbol in symbols]
    taken = set(sizes.values())
    small = [n for n in range(2, _SMALL) if n not in taken]
    around = range(max(near - _SMALL, _SMALL), near + _SMALL)
    for size in (*small, *sorted(taken - {0}), 1, *around, *range(_SMALL, largest + 1)):
        for group in dict.fromkeys(map(tuple, groups)):
            yield sizes | dict.fromkeys(group, size)
    for pair in itertools.combinations(symbols, 2) if largest > _SMALL else ():
        for values in itertools.product(range(2, _SMALL), repeat=2):
            yield sizes | dict(zip(pair, values, strict=True))
