"""The numerical check of a raise: both sides are run on the same random operands.

The normal forms have shown that the ops and numbers agree. This shows that the axes and views do.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from passes.raising.canonical import Canonical
from passes.raising.dependence import labels_of
from passes.raising.evaluation import SMALL_SIZES, Evaluation
from passes.raising.sites import Site
from passes.raising.terms import Term, cone, fingerprint, symbols_of
from pir import PirError, dtypes
from pir.dims import SymDim
from pir.dtypes import Array

_MOST_ELEMENTS = 1 << 27
_FAR = (1 << 24) + 1
_TOLERANCES = {2: 3e-2, 4: 2e-4, 8: 1e-9}
"""By the bytes of the narrowest float, over the largest result. A wrong axis is off by about 1."""
_STYLES: Sequence[Callable[[Array], Array]] = (lambda x: x, lambda x: 0.5 + 0.45 * np.tanh(x), lambda x: 1.1 + abs(x))
"""What is made of normal numbers. The later ones are for a function whose domain is narrow."""
_FAILURES = (PirError, ValueError, IndexError)


class Confirmer:
    def __init__(self) -> None:
        self._known: dict[Hashable, bool] = {}

    def confirm(self, site: Site, new: Term, is_respelt: bool) -> list[Term] | None:
        """If they agree, the constants that were read to show it. An operand that `new` does not read is computed."""
        after = cone([new], lambda term: () if site.is_operand(term) else term.operands)
        drawn = {term: None for term in after if site.is_operand(term)}
        before = cone([site.root], lambda term: () if term in drawn else term.operands)
        terms = list(dict.fromkeys([*before, *after]))
        drawn |= {term: None for term in terms if term.op is None and term.data is None}
        constants = [term for term in terms if term.data and term not in drawn]
        tables = [x for x in constants if x.type.size != 1 and not x.op]  # a fingerprint lacks their numbers
        key = fingerprint(terms), terms.index(new), is_respelt, *tables
        if key not in self._known:
            self._known[key] = _Comparison(before, after, list(drawn), site.canonical, is_respelt).holds()
        return constants if self._known[key] else None


@dataclass
class _Comparison:
    before: Sequence[Term]
    after: Sequence[Term]
    drawn: Sequence[Term]
    canonical: Canonical
    is_respelt: bool
    """Whether the sides are two formulas, which agree only in their values."""

    def holds(self) -> bool:
        terms, verdicts = [*self.before, *self.after], []
        for group in _sizes_to_try(terms):
            trials = (self._verdict(Evaluation(terms, self.drawn, sizes)) for sizes in group)
            verdicts.append(next((verdict for verdict in trials if verdict is not None), None))
        return bool(verdicts[0]) and False not in verdicts

    def _verdict(self, evaluation: Evaluation) -> bool | None:
        """None if the site does not run at these sizes, or gives no number."""
        try:
            counts = [math.prod(evaluation.shape(term)) for term in (*self.drawn, *self.before)]
        except _FAILURES:
            return None
        if not counts[-1] or max(counts) > _MOST_ELEMENTS:
            return None
        verdict = self._values_agree(evaluation, {})
        if not verdict or self.is_respelt:
            return verdict
        return self._agree_far_apart(evaluation) and all(self._depend_alike(evaluation, x) for x in self.drawn)

    def _values_agree(self, evaluation: Evaluation, given: dict[Term, Array]) -> bool | None:
        floats = [x.type.dtype for x in (*self.before, *self.after) if x.type.dtype in dtypes.FLOATS]
        tolerance = _TOLERANCES[min((dtype.itemsize for dtype in floats), default=8)]
        rng, verdict = np.random.default_rng(0), None
        for style in _STYLES:
            try:
                arrays = given | {x: _drawn(rng, evaluation.shape(x), x.type.dtype, style) for x in self.drawn}
                expected = evaluation.run(self.before, arrays).astype(np.float64)
            except _FAILURES:
                return None
            try:
                actual = evaluation.run(self.after, arrays).astype(np.float64)
            except _FAILURES:
                return False
            finite = np.isfinite(expected)
            bound = tolerance * np.abs(expected[finite]).max(initial=0)
            if actual.shape != expected.shape or not (np.abs(actual[finite] - expected[finite]) <= bound).all():
                return False
            if finite.all():
                return True
            verdict = True if finite.any() else verdict
        return verdict

    def _agree_far_apart(self, evaluation: Evaluation) -> bool:
        """A short axis never reaches the hundredth diagonal, so positions are spread beyond any such number."""
        iotas = [term for term in (*self.before, *self.after) if term.name == "iota" and term not in self.drawn]
        if not iotas:
            return True
        with np.errstate(all="ignore"):
            spread = {x: evaluation.primitive(x, []) * np.array(_FAR).astype(x.type.dtype) for x in iotas}
        return self._values_agree(evaluation, spread) is not False

    def _depend_alike(self, evaluation: Evaluation, operand: Term) -> bool:
        old, new = (
            labels_of(evaluation, self.canonical, [x for x in terms if x is operand or x not in self.drawn], operand)
            for terms in (self.before, self.after)
        )
        return np.array_equal(old, new)


def _sizes_to_try(terms: Sequence[Term]) -> Iterator[list[dict[SymDim, int]]]:
    """Groups of sizes. Of each, the first at which the site runs is used."""
    symbols = sorted(symbols_of(terms), key=str)
    fixed = sorted({size for term in terms for size in term.type.shape if isinstance(size, int) and size > 1})
    equal = dict.fromkeys((4, 12, 32, *fixed, 96, 384)) if symbols else ()  # an exporter may have fixed one size
    unequal = dict(zip(symbols, itertools.cycle(SMALL_SIZES), strict=False))
    yield [unequal, *(dict.fromkeys(symbols, size) for size in equal)]
    for symbol in symbols if any(term.name == "stretch" for term in terms) else ():
        yield [dict.fromkeys(symbols, 4) | {symbol: 1}]


def _drawn(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: dtypes.DType, style: Callable[[Array], Array]
) -> Array:
    if dtype not in dtypes.FLOATS:
        return rng.integers(0, 2, shape).astype(dtype)  # 0 and 1 index any table
    noise = rng.standard_normal(shape, np.float32)
    for axis, size in enumerate(shape):  # or the means along all long axes would be alike
        noise += rng.standard_normal([size, *[1] * (len(shape) - 1 - axis)], np.float32)
    return np.asarray(style(noise / math.sqrt(1 + len(shape)))).astype(dtype)
