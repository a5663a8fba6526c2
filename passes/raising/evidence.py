"""What a spelling needs to know of an operand, shown from the ops that make it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from passes.raising.canonical import NUMBER, VIEWS
from passes.raising.dependence import axis_map
from passes.raising.evaluation import Evaluation
from passes.raising.sites import Site
from passes.raising.terms import Term, cone, symbols_of
from pir import PirError, Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import Array

_LONGEST_PROOF = 200
_PROBED_SIZES = (1, 2, 5, 9)


def is_filled_with(site: Site, x: Tensor, number: float) -> bool:
    term = site.term_of(x)
    views = [term]
    while views[-1].name in VIEWS or views[-1].name == "cast":
        views.append(views[-1].operands[0])
    site.computed.update(views)
    return bool((data := views[-1].data) and (data() == number).all())


def has_equal_pairs(site: Site, x: Tensor, interleaved: bool) -> bool:
    """Whether the two halves of the last axis are equal; or, if `interleaved`, each element and its neighbour."""
    pending = [(site.term_of(x), x.ndim - 1)]
    for term, axis in itertools.islice(pending, _LONGEST_PROOF):
        site.computed.add(term)
        shape, pairs = term.type.shape, (-1, 2) if interleaved else (2, -1)
        if shape[axis] == 1 or site.canonical[term].kind == NUMBER:
            continue
        if term.data:
            rows = np.moveaxis(np.broadcast_to(term.data(), list(map(int, shape))), axis, -1)
            first, second = np.moveaxis(rows.reshape(*rows.shape[:-1], *pairs), pairs.index(2) - 2, 0)
            if not np.array_equal(first, second):
                return False
        elif term.name == "concat" and term.attributes["axis"] == axis:
            is_twice = len(term.operands) == 2 and term.operands[0] is term.operands[1]
            if not is_twice or (interleaved and shape[axis] != 2):
                return False
        elif term.name == "broadcast":
            if (own := axis - len(shape) + term.operands[0].type.ndim) >= 0:
                pending.append((term.operands[0], own))
        elif sources := list(_axes_behind(term, axis)):
            pending += sources
        elif term.name == "reshape" and axis == len(shape) - 1:
            long = [(place, size) for place, size in enumerate(term.operands[0].type.shape) if size != 1][-2:]
            if len(long) < 2 or long[pairs.index(2)][1] != 2 or long[0][1] * long[1][1] != shape[-1]:
                return False
            pending.append((term.operands[0], long[pairs.index(2)][0]))
        else:
            return False
    return len(pending) <= _LONGEST_PROOF


def _axes_behind(term: Term, axis: int) -> Iterator[tuple[Term, int]]:
    """The operands' axes that run together with this one of the result."""
    mapping = axis_map(term) if term.op else None
    if mapping and (label := mapping.result[axis]) is not None:
        for operand, labels in zip(term.operands, mapping.operands, strict=False):
            yield from [(operand, labels.index(label))] if label in labels else ()


def _contents(site: Site, mask: Tensor, queries: Dim, keys: Dim) -> list[Array] | None:
    """A mask that depends on sizes alone, at several of those.

    Small sizes speak for large ones only if no number in it could be the width of a window.
    """
    root, seen = site.term_of(mask), set[Term]()

    def operands(term: Term) -> tuple[Term, ...]:
        seen.add(term)
        return term.operands if len(seen) < _LONGEST_PROOF else ()

    terms = cone([root], operands)
    if len(seen) >= _LONGEST_PROOF or any(term.op is None and term.data is None for term in terms):
        return None
    symbols = sorted(symbols_of(terms) | dims.symbols(queries) | dims.symbols(keys), key=str)
    if len(symbols) > 3 or (symbols and not all(map(_has_no_width, terms))):
        return None
    found = []
    for numbers in itertools.product(_PROBED_SIZES, repeat=len(symbols)):
        sizes = dict(zip(symbols, numbers, strict=True))
        try:
            content = Evaluation([], (), sizes).run(terms, {})
            found.append(
                np.broadcast_to(content, (*content.shape[:-2], *(dims.evaluate(n, sizes) for n in (queries, keys))))
            )
        except (PirError, ValueError):
            return None
    site.computed.update(terms)
    return found


def _has_no_width(term: Term) -> bool:
    sizes = [*term.type.shape[-2:], *([term.attributes["dim"]] if term.name == "dim_value" else ())]
    are_plain = all(size in (0, 1) or (not isinstance(size, int) and size.name is not None) for size in sizes)
    if term.data:
        numbers = np.abs(term.data().astype(np.float64))
        return numbers.size == 1 and bool(numbers <= 1 or (numbers >= 1e9 and term.type.dtype in dtypes.FLOATS))
    return are_plain


def is_causal_mask(site: Site, mask: Tensor, queries: Dim, keys: Dim, hiding: float, hides: bool = False) -> bool:
    """Whether it shows each query the keys up to its own position. A number up to `hiding` hides a key."""
    before = set(site.computed)
    for content in (contents := _contents(site, mask, queries, keys)) or ():
        causal = np.tri(*content.shape[-2:], dtype=np.bool_)
        is_bool = content.dtype == dtypes.BOOL
        if not ((content != hides) == causal if is_bool else np.where(causal, content == 0, content <= hiding)).all():
            site.computed = before
            return False
    return contents is not None


def sees_some_key(site: Site, flags: Tensor, hides: bool, queries: Dim, keys: Dim) -> bool:
    before = set(site.computed)
    contents = _contents(site, flags, queries, keys)
    if contents is not None and all((content != hides).any(-1).all() for content in contents):
        return True
    site.computed = before
    return False
