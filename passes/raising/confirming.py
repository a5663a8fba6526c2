"""The numerical check of a raise: both sides are run on the same random operands.

The normal forms have shown that the ops and numbers agree. This shows that the axes and views do.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np

from passes.raising.canonical import GRADIENT_MARKS, VIEWS
from passes.raising.terms import Term, cone, fingerprint
from pir import PirError, dims, dtypes
from pir.dims import SymDim
from pir.dtypes import Array
from pir.interpreter import evaluate_primitive
from pir.primitive import PRIMITIVE_TABLE

_SMALL_SIZES = (3, 5, 6, 7, 2, 4)
_LARGEST_KEPT = 8
_MOST_ELEMENTS = 1 << 27
_TOLERANCES = {2: 3e-2, 4: 2e-4, 8: 1e-9}
"""By the bytes of the narrowest float, over the largest result. A wrong axis is off by about 1."""


class Evaluation:
    """Terms at sizes of its own choice. A long axis that no op rearranges is made short."""

    def __init__(self, terms: Sequence[Term], leaves: Collection[Term], sizes: Mapping[SymDim, int]) -> None:
        self._leaves, self._sizes = leaves, dict(sizes)
        pinned = {size for term in terms if term not in leaves for size in _rearranged(term)}
        long = {size for term in terms for size in term.type.shape if isinstance(size, int) and size > _LARGEST_KEPT}
        self._short = dict(zip(sorted(long - pinned), itertools.cycle(_SMALL_SIZES[::-1]), strict=False))

    def shape(self, term: Term) -> tuple[int, ...]:
        return tuple(
            self._short.get(n, n) if isinstance(n, int) else dims.evaluate(n, self._sizes) for n in term.type.shape
        )

    def run(self, terms: Sequence[Term], arrays: dict[Term, Array]) -> Array:
        """Add what `arrays` lacks, and give the last."""
        with np.errstate(all="ignore"):
            for term in terms:
                if term not in arrays:
                    arrays[term] = self._result(term, [arrays[x] for x in term.operands])
        return arrays[terms[-1]]

    def _result(self, term: Term, operands: Sequence[Array]) -> Array:
        shape = self.shape(term)
        if term.data:
            return np.broadcast_to(_cropped(term.data(), shape), shape)
        if term.name == "reshape":
            return operands[0].reshape(shape)
        if term.name in ("broadcast", "stretch", "assert_range", *GRADIENT_MARKS):
            return np.broadcast_to(operands[0], shape)
        assert term.op is not None
        result = _cropped(evaluate_primitive(term.op, operands, self._sizes)[0], shape)
        if term.name == "reduce_sum" and result.dtype in dtypes.FLOATS:  # so that a mean stays one
            lengths = (term.operands[0].type.shape[axis] for axis in term.attributes["axes"])
            result = result * math.prod(n / self._short[n] for n in lengths if isinstance(n, int) and n in self._short)
        return np.asarray(result, term.type.dtype)


def _cropped(array: Array, shape: Sequence[int]) -> Array:
    return np.asarray(array[tuple(map(slice, shape[len(shape) - array.ndim :]))])


def _rearranged(term: Term) -> list[object]:
    """The sizes that the op's meaning depends on."""
    shapes = [term.type.shape, *(x.type.shape for x in term.operands)]
    if term.name in ("reshape", "slice", "concat"):
        if term.name != "reshape":
            return [size for sizes in zip(*shapes, strict=True) if len(set(sizes)) > 1 for size in sizes]
        return [size for shape in shapes for size in shape if shapes[0].count(size) != shapes[1].count(size)]
    is_uniform = term.name in VIEWS or term.name.startswith("reduce_") or term.name in ("matmul", "iota", "custom_vjp")
    if is_uniform or term.data or PRIMITIVE_TABLE[term.name].scalar:
        return []
    return [size for shape in shapes for size in shape]


def _sizes_to_try(terms: Sequence[Term]) -> Iterator[list[dict[SymDim, int]]]:
    """Groups of sizes. Of each, the first at which the site runs is used."""
    mentioned = (term.op.mentioned_symbols() for term in terms if term.op)
    symbols = sorted(set[SymDim]().union(*(term.type.symbols for term in terms), *mentioned), key=str)
    fixed = sorted({size for term in terms for size in term.type.shape if isinstance(size, int) and size > 1})
    equal = dict.fromkeys((4, 12, 32, *fixed, 96, 384)) if symbols else ()  # an exporter may have fixed one size
    unequal = dict(zip(symbols, itertools.cycle(_SMALL_SIZES), strict=False))
    yield [unequal, *(dict.fromkeys(symbols, size) for size in equal)]
    for symbol in symbols if any(term.name == "stretch" for term in terms) else ():
        yield [dict.fromkeys(symbols, 4) | {symbol: 1}]


class Confirmer:
    def __init__(self) -> None:
        self._known: dict[Hashable, bool] = {}

    def confirm(self, old: Term, new: Term, is_operand: Callable[[Term], bool]) -> list[Term] | None:
        """If they agree, the constants that were read to show it. An operand that `new` does not read is computed."""
        after = cone([new], lambda term: () if is_operand(term) else term.operands)
        drawn = {term: None for term in after if is_operand(term)}
        before = cone([old], lambda term: () if term in drawn else term.operands)
        drawn |= {term: None for term in (*before, *after) if term.op is None and term.data is None}
        terms = list(dict.fromkeys([*before, *after]))
        constants = [term for term in terms if term.data and term not in drawn]
        key = fingerprint(terms), terms.index(new), *(term for term in constants if term.type.size != 1 and not term.op)
        if key not in self._known:
            self._known[key] = _agree(before, after, list(drawn))
        return constants if self._known[key] else None


def _agree(before: Sequence[Term], after: Sequence[Term], drawn: Sequence[Term]) -> bool:
    terms, verdicts = [*before, *after], []
    for group in _sizes_to_try(terms):
        trials = (_trial(Evaluation(terms, drawn, sizes), before, after, drawn) for sizes in group)
        verdicts.append(next((verdict for verdict in trials if verdict is not None), None))
    return bool(verdicts[0]) and False not in verdicts


def _trial(evaluation: Evaluation, before: Sequence[Term], after: Sequence[Term], drawn: Sequence[Term]) -> bool | None:
    """None if the site does not run at these sizes, or gives no number."""
    width = min((x.type.dtype.itemsize for x in (*before, *after) if x.type.dtype in dtypes.FLOATS), default=8)
    rng, verdict = np.random.default_rng(0), None
    for style in _STYLES:
        try:
            counts = [math.prod(evaluation.shape(term)) for term in (*drawn, *before)]
            if not counts[-1] or max(counts) > _MOST_ELEMENTS:
                return None
            arrays = {term: _drawn(rng, evaluation.shape(term), term.type.dtype, style) for term in drawn}
            expected = evaluation.run(before, arrays).astype(np.float64)
        except (PirError, ValueError, IndexError):
            return None
        try:
            given = evaluation.run(after, arrays).astype(np.float64)
        except (PirError, ValueError, IndexError):
            return False
        finite = np.isfinite(expected)
        bound = _TOLERANCES[width] * np.abs(expected[finite]).max(initial=0)
        if given.shape != expected.shape or not (np.abs(given[finite] - expected[finite]) <= bound).all():
            return False
        if finite.all():
            return True
        verdict = verdict or bool(finite.any()) or None
    return verdict


_STYLES: Sequence[Callable[[Array], Array]] = (lambda x: x, lambda x: 0.5 + 0.45 * np.tanh(x), lambda x: 1.1 + abs(x))
"""The later ones are for a function whose domain is narrow."""


def _drawn(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: dtypes.DType, style: Callable[[Array], Array]
) -> Array:
    if dtype not in dtypes.FLOATS:
        return rng.integers(0, 2, shape).astype(dtype)  # 0 and 1 index any table
    noise = rng.standard_normal(shape, np.float32)
    for axis, size in enumerate(shape):  # or the means along all long axes would be alike
        noise += rng.standard_normal([size, *[1] * (len(shape) - 1 - axis)], np.float32)
    return np.asarray(style(noise / math.sqrt(1 + len(shape)))).astype(dtype)
