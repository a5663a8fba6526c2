"""Choosing sizes for a model's dynamic dims: small, distinct, and such that its requirements hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pir import Block, Operation, PirError, Program, dims
from pir.dims import Dim, Sizes, SymDim
from pir.errors import ShapeError
from pir.ir import RuleBody
from pir.primitive import requirements
from pir.requirement import Requirement
from pir.types import TensorType
from pirkit.formats.dynamic_dims import dynamic_dims

_LARGEST = 4096
_SMALL = 64
_LEAST_SIZES = (2, 8, 32)
"""Where the sizes start, at each try: a model may need more than it declares."""


def _primitives(block: Block, seen: set[RuleBody]) -> Iterator[Operation]:
    """The primitives that a block stands for, but for those of branches, which may never run."""
    for op in block:
        if op.body is None:
            yield op
            for region in op.regions if op.name in ("while", "scan") else ():
                yield from _primitives(region, seen)
        elif op.body not in seen:
            seen.add(op.body)
            yield from _primitives(op.body.block, seen)


def sizes_to_try(prog: Program | None, inputs: Mapping[str, TensorType], fixed: Sizes) -> Iterator[Sizes]:
    """A size for every dynamic dim of the inputs: small ones first, then larger ones if any is free."""
    free = [symbol for symbol in dynamic_dims(inputs.values()).values() if symbol not in fixed]
    for least in _LEAST_SIZES if free else _LEAST_SIZES[:1]:
        yield _chosen_sizes(prog, free, fixed, least)


def _chosen_sizes(prog: Program | None, free: Sequence[SymDim], fixed: Sizes, least: int) -> Sizes:
    """Distinct sizes tell axes apart that a wrong lowering might confuse; 1 would hide a wrong broadcast."""
    unused = (size for size in _primes(least) if size not in fixed.values())
    sizes = {**fixed, **dict(zip(free, unused, strict=False))}
    ops = list(_primitives(prog.entry, set())) if prog else []
    needed = [
        each for each in dict.fromkeys(r for op in ops for r in requirements(op)) if _symbols(each) <= sizes.keys()
    ]
    sizes = _repaired(sizes, free, needed, [], _LARGEST)
    for requirement in needed:
        try:
            requirement.check(sizes)
        except PirError as error:
            raise ShapeError(f"found no sizes that fit the model; give some with --shape or --input. {error}") from None
    # An empty tensor proves nothing, and an image that has shrunk to one pixel proves little.
    extents = {size for op in ops for result in op.results for size in result.shape if isinstance(size, SymDim)}
    known = [size for size in sorted(extents, key=str) if size.symbols <= sizes.keys()]
    wishes = [Requirement(size, ">=", least_size, "") for least_size in (1, 2) for size in known]
    return _repaired(sizes, free, wishes, needed, _SMALL)


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % divisor for divisor in range(2, n)))


def _symbols(requirement: Requirement) -> frozenset[SymDim]:
    return dims.symbols(requirement.left) | dims.symbols(requirement.right)


def _holds(margins: Iterable[Dim], sizes: Sizes) -> bool:
    return all(dims.evaluate(margin, sizes) >= 0 for margin in margins)


def _repaired(
    sizes: Sizes, free: Sequence[SymDim], wanted: Sequence[Requirement], kept: Sequence[Requirement], largest: int
) -> Sizes:
    """Mend one broken requirement after another, by the smallest change of one size that breaks no earlier one."""
    met = [margin for requirement in kept for margin in requirement.margins]
    for requirement in wanted:
        margins = requirement.margins
        if not _holds(margins, sizes):
            involved = [symbol for symbol in free if symbol in _symbols(requirement)]
            mended = (
                each for each in _changes(sizes, involved, free, largest) if _holds(margins, each) and _holds(met, each)
            )
            if (better := next(mended, None)) is None:
                continue
            sizes = better
        met += margins
    return sizes


def _changes(sizes: Sizes, symbols: Sequence[SymDim], free: Sequence[SymDim], largest: int) -> Iterator[Sizes]:
    """Small and distinct sizes first. Symbols that have come to be equal may have to move together."""
    groups = [[symbol] for symbol in symbols]
    groups += [[other for other in free if sizes[other] == sizes[symbol]] for symbol in symbols]
    taken = set(sizes.values())
    near = [n for n in range(2, _SMALL) if n not in taken]
    for size in (*near, *sorted(taken), 1, *range(_SMALL, largest + 1)):
        for group in dict.fromkeys(map(tuple, groups)):
            yield sizes | dict.fromkeys(group, size)
    for pair in itertools.combinations(symbols, 2) if largest > _SMALL else ():
        for values in itertools.product(range(2, _SMALL), repeat=2):
            yield sizes | dict(zip(pair, values, strict=True))
