"""The state that runs only read, and what preludes compute from it, kept until that state is assigned."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping, Sequence

from pir import Value
from pir.dtypes import Array
from pir.errors import ShapeError
from pir.state import State
from pirkit.backend.rewriting.fixed import Prelude
from pirkit.backend.runtime.memory import Slab, Workspace
from pirkit.backend.runtime.runner import Runner, Values
from pirkit.system import trim_heap

_LEAST_FREED_BYTES, _MOST_FREED_BYTES = 1 << 20, 1 << 23  # between which the heap is given back


class Weights:
    """`declared` has the program's parameters and buffers, of which its runs change those in `updated`."""

    def __init__(
        self, state: State, declared: Mapping[str, Value], updated: Container[str], preludes: Mapping[Prelude, Runner]
    ) -> None:
        self._state = state
        self.runners = preludes
        sources = {source for prelude in preludes for source in prelude.sources}
        self._names = {value: name for name, value in declared.items() if value.users or value in sources}
        self._read_as_they_are = {value for value, name in self._names.items() if value.users and name not in updated}
        self.current: tuple[int, Values] = (-1, {})
        """A version of the state, and the arrays for runs at that version."""

    def refreshed(self, threads: int) -> Values:
        """The arrays for the state as it is now. Only what depends on a changed entry is computed again."""
        state = self._state
        with state.lock:
            version, arrays = self.current[0], dict(self.current[1])
            changed = {value: name for value, name in self._names.items() if state.has_changed(name, since=version)}
            for value, name in changed.items():
                self._check_type(value, name)
                if value in self._read_as_they_are:
                    arrays[value] = state.share(name)
            stale = [each for each in self.runners if version < 0 or not changed.keys().isdisjoint(each.sources)]
            for group in self._by_slab(stale):
                arrays |= self._products(group, threads)
            self.current = state.version, arrays
        return arrays

    def _by_slab(self, stale: Sequence[Prelude]) -> list[list[Prelude]]:
        """Any product keeps its whole slab alive, so weights share one only when all are packed anew.

        Packing comes last, since the others may read what it lets go of.
        """
        packing = [each for each in stale if each.inverse]
        if len(packing) < sum(1 for each in self.runners if each.inverse):
            return [[each] for each in stale]
        return [*([each] for each in stale if not each.inverse), packing]

    def _check_type(self, value: Value, name: str) -> None:
        if (array := self._state.peek(name)).shape != value.shape or array.dtype != value.dtype:
            raise ShapeError(f"{name!r} was {value.type} when the program was compiled; compile it again")

    def _products(self, preludes: Sequence[Prelude], threads: int) -> Values:
        """Each weight is let go of as soon as it is packed, so the two forms of a model never exist together."""
        slab = Workspace(threads, Slab(size for prelude in preludes for size in prelude.product_bytes))
        products: Values = {}
        freed = 0
        for prelude in preludes:
            names = [self._names[source] for source in prelude.sources]
            sources = [self._state.share(name) for name in names]
            results = self.runners[prelude].run(dict(zip(prelude.block.arguments, sources, strict=True)), {}, slab)
            products.update(zip(prelude.products, results, strict=True))
            if prelude.inverse:
                self._state.let_go(names[0], _Packed(sources[0], results[0], prelude.inverse))
                freed += sources.pop().nbytes
            if freed > _MOST_FREED_BYTES or (freed > _LEAST_FREED_BYTES and prelude is preludes[-1]):
                trim_heap()
                freed = 0
        return products


class _Packed:
    """The Remainder of a weight that the state has let go of. While others hold the original, no copy is made."""

    needs_other_ranks = False

    def __init__(self, original: Array, packed: Array, inverse: Callable[[Array], Array]) -> None:
        self._original, self._packed, self._inverse = weakref.ref(original), packed, inverse

    def whole(self, name: str, held: Array | None) -> Array:
        original = self._original()
        return self._inverse(self._packed) if original is None else original
