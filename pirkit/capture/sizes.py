"""Which sizes of a call's arrays a trace keeps symbolic, and which later calls it therefore serves.

Each size starts as a symbol of its own. It is fixed when Python looks at it, and when it is 1, since broadcasting
and `squeeze` treat 1 differently. Sizes that the ops need to be equal become one. The function is traced again after
each such discovery.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pir import Block, Program, dims
from pir.dims import Dim, Shape, SymDim
from pir.ir import RuleBody
from pir.primitive import requirements
from pir.requirement import Requirement
from pirkit.capture.arguments import Input

_MAX_REMEMBERED = 1024

Shapes = tuple[tuple[int, ...], ...]


class Sizes:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.shapes: list[Shape] = []
        self.inferred: dict[SymDim, int] = {}
        """The symbols that no spec asks for, and their sizes in the call that is being traced."""
        self._given = [each.array.shape for each in inputs]
        self._requirements: list[Requirement] = []
        self._never_one: set[SymDim] = set()
        self._accepted: set[Shapes] = set()
        taken = {size for each in inputs if each.spec for size in each.declared_shape}
        for each in inputs:
            sizes = enumerate(each.array.shape)
            inferred = (self._infer(f"{each.name}_{axis}", size, taken) for axis, size in sizes)
            self.shapes.append(each.declared_shape if each.spec else tuple(inferred))

    def _infer(self, name: str, size: int, taken: set[Dim]) -> Dim:
        while dims.symbol(name) in taken:
            name += "_"
        if size == 1:
            return size
        taken.add(dims.symbol(name))
        self.inferred[dims.symbol(name)] = size
        return dims.symbol(name)

    def fix(self, symbols: Iterable[SymDim]) -> bool:
        """Give inferred symbols their present sizes. Says whether there were any."""
        return self.replace({symbol: self.inferred[symbol] for symbol in symbols if symbol in self.inferred})

    def fix_more(self, keep_specs: bool) -> bool:
        """After a trace has failed: fix the inner sizes, or else the leading ones, or else those of the specs."""
        inner = [size for shape in self.shapes for size in shape[1:] if isinstance(size, SymDim)]
        if self.fix(inner) or self.fix(list(self.inferred)):
            return True
        if keep_specs or self.shapes == self._given:
            return False
        self.shapes = list(self._given)
        return True

    def replace(self, replacements: dict[SymDim, Dim]) -> bool:
        """Put ints or other symbols in place of inferred ones. Says whether there were any."""
        self.shapes = [tuple(dims.substitute(size, replacements) for size in shape) for shape in self.shapes]
        for symbol in replacements:
            del self.inferred[symbol]
        return bool(replacements)

    def learn_from(self, program: Program) -> bool:
        """Take in what a trace needs of its sizes. Says whether it must be made again."""
        if not self.inferred:
            return False
        found = [pair for pair in _requirements(program.entry, True, set()) if self._is_inferred(*pair[0].margins)]
        merged: dict[SymDim, Dim] = {}
        for requirement, _ in found:
            if requirement.relation == "==" and self._holds(requirement, self.inferred):
                left, right = (dims.substitute(side, merged) for side in (requirement.left, requirement.right))
                if replacement := self._unifier(left, right):
                    merged = {symbol: dims.substitute(size, replacement) for symbol, size in merged.items()}
                    merged |= replacement
        needed = [requirement for requirement, always in found if always]
        results = (result for op in program.walk() for result in op.results)
        derived = {size for value in results for size in value.shape if isinstance(size, SymDim)}
        derived = {size for size in derived if self._is_inferred(size)}
        doubtful: list[Dim] = [size for size in derived if dims.evaluate(size, self.inferred) == 1]
        doubtful += [m for each in needed if not self._holds(each, self.inferred) for m in each.margins]
        if self.replace(merged) or self.fix({symbol for size in doubtful for symbol in dims.symbols(size)}):
            return True
        self._requirements, self._never_one = needed, derived | set(self.inferred)
        return False

    def _is_inferred(self, *sizes: Dim) -> bool:
        return all(dims.symbols(size) <= self.inferred.keys() for size in sizes)

    def _unifier(self, left: Dim, right: Dim) -> dict[SymDim, Dim]:
        """The replacement of a symbol that makes two sizes the same, if each is a bare symbol or an int."""
        order = list(self.inferred)
        if left == right or not all(isinstance(side, int) or side in order for side in (left, right)):
            return {}
        kept, dropped = sorted((left, right), key=lambda side: -1 if isinstance(side, int) else order.index(side))
        return {dropped: kept} if isinstance(dropped, SymDim) else {}

    @staticmethod
    def _holds(requirement: Requirement, bound: dict[SymDim, int]) -> bool:
        return all(dims.evaluate(margin, bound) >= 0 for margin in requirement.margins)

    def accept(self, shapes: Shapes) -> bool:
        """Whether the trace is right for arrays of these shapes, whose ranks are known to fit."""
        if shapes in self._accepted:
            return True
        bound: dict[SymDim, int] = {}
        places = [pair for both in zip(self.shapes, shapes, strict=True) for pair in zip(*both, strict=False)]
        for declared, size in places:
            if isinstance(declared, SymDim) and declared.name is not None:
                bound.setdefault(declared, size)
        fits = (
            all(dims.substitute(declared, bound) == size for declared, size in places)
            and all(dims.evaluate(size, bound) != 1 for size in self._never_one)
            and all(self._holds(requirement, bound) for requirement in self._requirements)
        )
        if fits and len(self._accepted) < _MAX_REMEMBERED:
            self._accepted.add(shapes)
        return fits


def _requirements(block: Block, always: bool, seen: set[tuple[RuleBody, bool]]) -> Iterator[tuple[Requirement, bool]]:
    """What the block's ops require of sizes, and whether every run reaches the op."""
    for op in block:
        if op.body is None:
            yield from ((requirement, always) for requirement in requirements(op))
            for region in op.regions if op.name != "custom_vjp" else ():
                yield from _requirements(region, False, seen)
        elif (op.body, always) not in seen:
            seen.add((op.body, always))
            yield from _requirements(op.body.block, always, seen)
