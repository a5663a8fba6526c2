"""The cells of a native call: where each one lies, and what it holds at a set of sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pir import Value, dims
from pir.dims import Sizes, SymDim
from pir.dtypes import Array
from pir.types import TensorType
from pirkit.backend.codegen.products.calls import Routine
from pirkit.backend.native import StepTable
from pirkit.backend.runtime.arena import Layout, lay_out
from pirkit.backend.runtime.assembly import Assembly, Guard, Register, Steer
from pirkit.backend.runtime.formulas import formula, numbered, symbols_in
from pirkit.backend.runtime.launch import Launch, LaunchGroup, Words
from pirkit.backend.runtime.memory import RECYCLED_BYTES, Request, bytes_of, kind_of


@dataclass(slots=True)
class Binding:
    """A segment at one set of sizes. The arena starts with each thread's scratch."""

    sizes: tuple[int, ...]
    cells: Array
    layout: Layout
    words: list[Words]
    """For each group of launches, without their cells."""
    scratch_bytes: int
    arena_bytes: int
    small_arrays: list[Request]
    large_arrays: list[Request]
    long_launches: list[Launch]
    closed: Collection[Guard]
    """The regions that cannot run, and have no memory."""
    table: StepTable | None = None
    arena_address: int = 0


class Binder:
    """The first cells are the addresses of the arena's buffers, of the arrays and of the routines."""

    def __init__(
        self,
        assembly: Assembly,
        transient: Sequence[Value],
        arrays: Sequence[Value],
        created: Sequence[Value],
        routines: Sequence[Routine],
        launches: Iterable[Launch],
    ) -> None:
        operands = [each for step in assembly.instructions if isinstance(step, Steer) for each in step.operands]
        numbers = tuple(dict.fromkeys(each for each in operands if isinstance(each, int | SymDim)))
        numbers += () if 0 in numbers else (0,)
        registers = dict.fromkeys(each for each in operands if isinstance(each, Register))
        things = [*transient, *arrays, *routines, *registers, *assembly.guards, *numbers]
        self.cells: dict[Hashable, int] = {thing: cell for cell, thing in enumerate(things)}
        """Those of a launch start at its own."""
        self._guards, self._cell_count = assembly.guards, len(things)
        self._steering = slice(self.cells[assembly.guards[0]], len(things))

        self._owners = [assembly.written[buffer] for buffer in transient]
        events = [(assembly.uses[each][end], end, cell) for cell, each in enumerate(transient) for end in (0, 1)]
        self._events = [(not is_death, cell) for _, is_death, cell in sorted(events)]
        kinds = {size: kind for kind, size in enumerate(dict.fromkeys([0, *map(bytes_of, transient)]))}
        self._kinds = [kinds[bytes_of(buffer)] for buffer in transient]
        alike: defaultdict[TensorType, list[Value]] = defaultdict(list)
        for buffer in created:
            alike[buffer.type].append(buffer)
        self._alike = [(group, kind_of(group[0]), each.dtype) for each, group in alike.items()]
        shapes = tuple((tuple(each.shape), bytes_of(group[0])) for each, group in alike.items())
        needs = tuple(kinds), shapes, (1,) * len(assembly.guards) + numbers
        margins = tuple({m for guard in assembly.guards for each in guard.requirements for m in each.margins})

        by_symbols: defaultdict[frozenset[SymDim], list[Launch]] = defaultdict(list)
        for launch in dict.fromkeys(launches):
            by_symbols[launch.symbols].append(launch)
        self.symbols = numbered(symbols_in((margins, needs)).union(*by_symbols))
        self._margins_at, self._needs_at = formula(margins, self.symbols), formula(needs, self.symbols)
        self._groups: list[tuple[LaunchGroup, frozenset[int], slice]] = []
        for symbols, members in by_symbols.items():
            start = self._cell_count
            for launch in members:
                self.cells[launch] = self._cell_count
                self._cell_count += launch.cell_count
            places = frozenset(self.symbols[symbol] for symbol in symbols)
            self._groups.append((LaunchGroup(members, self.symbols), places, slice(start, self._cell_count)))

    def numbers(self, sizes: Sizes) -> tuple[int, ...]:
        try:
            return tuple(map(sizes.__getitem__, self.symbols))
        except KeyError:
            return tuple(dims.evaluate(symbol, sizes) for symbol in self.symbols)  # it names the one that is missing

    def unmet(self, numbers: tuple[int, ...]) -> list[Guard]:
        """The regions whose requirements do not hold."""
        if min(self._margins_at(numbers), default=0) >= 0:
            return []
        size_of = dims.evaluator(dict(zip(self.symbols, numbers, strict=True)))
        return [g for g in self._guards if any(size_of(m) < 0 for each in g.requirements for m in each.margins)]

    def largest_region(self, binding: Binding) -> Guard | None:
        """Of those that are open, the one with the largest buffer."""
        buffers = [pair for pair in zip(self._kinds, self._owners, strict=True) if pair[1] not in binding.closed]
        owner = max(buffers, key=lambda pair: binding.layout.sizes[pair[0]])[1] if buffers else None
        return owner if owner and owner.op else None

    def bind(self, sizes: tuple[int, ...], threads: int, closed: Collection[Guard], earlier: Binding | None) -> Binding:
        """A decoder meets a new length at every token, and little of an `earlier` binding depends on that."""
        cells = earlier.cells.copy() if earlier else np.zeros(self._cell_count, np.int64)
        changed = {place for place, size in enumerate(sizes) if size != earlier.sizes[place]} if earlier else set()
        all_words, scratch, long_launches = [], 0, []
        for number, (group, places, own_cells) in enumerate(self._groups):
            words = earlier.words[number] if earlier else None
            if words is None or not changed.isdisjoint(places):
                words = group.words(sizes, threads, words)
                cells[own_cells] = words.cells
                words.cells.clear()
            all_words.append(words)
            scratch = max(scratch, words.scratch_bytes)
            long_launches += words.long_launches
        buffer_sizes, arrays, cells[self._steering] = self._needs_at(sizes)
        for guard in closed:
            cells[self.cells[guard]] = 0
        if earlier and earlier.closed == closed and earlier.layout.suits(buffer_sizes):
            layout = earlier.layout
        else:
            kinds = [0 if owner in closed else kind for kind, owner in zip(self._kinds, self._owners, strict=True)]
            layout = lay_out(buffer_sizes, kinds, self._events, earlier.layout if earlier else None)
        small: list[Request] = []
        large: list[Request] = []
        for (buffers, kind, dtype), (shape, size) in zip(self._alike, arrays, strict=True):
            (small if size < RECYCLED_BYTES else large).append((buffers, kind, shape, dtype, size))
        arena_bytes = scratch * threads + layout.size
        binding = Binding(sizes, cells, layout, all_words, scratch, arena_bytes, small, large, long_launches, closed)
        if earlier and earlier.layout is layout and earlier.scratch_bytes == scratch:
            binding.arena_address = earlier.arena_address
        return binding
