"""The search for a weight's decoder. Weights that are computed in the same way share it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from pir import Value, dims, dtypes
from pirkit.backend.codegen.products.tiles import panel_width
from pirkit.backend.fusion.tracing import MustStore
from pirkit.backend.loops.forms import Decoded, Row
from pirkit.backend.loops.index import Axis, NotAffine, Position, SplitNeeded
from pirkit.backend.native import Cpu
from pirkit.backend.rewriting.decoding.ranges import stored_dtype
from pirkit.backend.rewriting.decoding.steps import Source, Steps
from pirkit.backend.rewriting.decoding.tracing import MOST_UNROLLED, Nest, RowTracer, UnrollNeeded

_LEAST_WEIGHTS = 1 << 14  # fewer stay in the cache however wide they are
_MOST_OPS = 200
_MOST_STEPS = 4096
_MOST_BYTES_A_WEIGHT = 2.5
_SMALL_CONSTANT = 4096
_PERIODS = (8, 1, *range(2, 8 * MOST_UNROLLED + 1))


class Decoder(NamedTuple):
    form: Decoded
    sources: list[Source]
    unproven: list[tuple[Value, int, bool]]
    """The indices that must be checked beforehand, each with its extent and whether it wraps."""


class Decoders:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._found: dict[Hashable, tuple[list[Value], Decoder | None]] = {}

    def of(self, weight: Value) -> Decoder | None:
        """For a float32 matrix of static sizes. None if it would not take clearly less memory than its packed form."""
        if not is_narrow(weight):
            return None
        values = list(_behind(weight))
        if (key := _structure(values)) not in self._found:
            self._found[key] = values, self._searched(weight)
        model, decoder = self._found[key]
        own = dict(zip(model, values, strict=True))
        return decoder and Decoder(
            decoder.form,
            [source._replace(leaf=own[source.leaf]) for source in decoder.sources],
            [(own[index], *rest) for index, *rest in decoder.unproven],  # type: ignore[misc]
        )

    def _searched(self, weight: Value) -> Decoder | None:
        """What cannot be traced is cut out, and computed once: first only what is small, such as the scales."""
        depth, columns = map(int, weight.shape)
        for largest_cut in (0.25, 1, 2):
            for period in (period for period in _PERIODS if depth % period == 0):
                rows = Axis(period)
                nest = Nest([Axis(depth // period), rows], Axis(columns), unrolled={rows})
                decoder = self._in_nest(weight, nest, largest_cut * depth * columns)
                if decoder and not decoder.sources:  # such as ones or an identity, which is best computed once
                    return None
                if decoder and _packed_bytes(decoder, nest) <= _MOST_BYTES_A_WEIGHT * depth * columns:
                    return decoder
        return None

    def _in_nest(self, weight: Value, nest: Nest, largest_cut: float) -> Decoder | None:
        cuts: set[Value] = set()
        while nest.phases <= MOST_UNROLLED and nest.copies <= 8 * MOST_UNROLLED:
            try:
                return self._traced(weight, nest, cuts)
            except SplitNeeded as needed:
                nest.split(needed)
            except UnrollNeeded as needed:
                nest.unrolled.add(needed.axis)
            except MustStore as failure:
                if (cut := _narrow_value_from(failure.value, weight, largest_cut)) is None or cut in cuts:
                    return None
                cuts.add(cut)
            except NotAffine:
                if (cut := _last_codes(weight, largest_cut)) is None or cut in cuts:
                    return None
                cuts.add(cut)
        return None

    def _traced(self, weight: Value, nest: Nest, cuts: set[Value]) -> Decoder:
        tracer = RowTracer(nest, cuts)
        steps, phases = Steps(nest, tracer.indices, self._cpu.vector_bytes // 4 * self._cpu.permutes), []
        for phase in range(nest.phases):
            rows = []
            for row in nest.rows():
                expression = tracer.element(weight, Position.joined([row, nest.column(phase)]))
                rows.append(Row(steps.number(expression), steps.place(row.flat)))
                if len(steps.steps) > _MOST_STEPS:
                    raise NotAffine
            phases.append(tuple(rows))
        width = panel_width(dtypes.FLOAT32, max(int(nest.columns.extent), 17), self._cpu)
        sizes = [_bytes(s.leaf, width) // s.extent if s.kind == "rows" else 0 for s in steps.sources]
        loops = tuple(int(axis.extent) for axis in nest.loops)
        form = Decoded(width, loops, tuple(steps.steps), tuple(phases), (*sizes, *[0] * len(steps.unproven)))
        return Decoder(form, steps.sources, list(steps.unproven))


def is_narrow(weight: Value) -> bool:
    """Whether it is large, and is computed from clearly fewer bytes than it has."""
    values = list(itertools.islice(_behind(weight), _MOST_OPS))
    stored = sum(_bytes(value) for value in values if value.op is None or value.op.name == "constant")
    size = int(weight.type.size)
    return size >= _LEAST_WEIGHTS and len(values) < _MOST_OPS and stored <= _MOST_BYTES_A_WEIGHT * size


def _narrow_value_from(value: Value, weight: Value, most_bytes: float) -> Value | None:
    """The first value, on the one way from `value` to the weight, that is small enough to keep."""
    while _bytes(value) > most_bytes:
        if value is weight or value.user_count != 1 or len(value.users[0].results) != 1:
            return None
        value = value.users[0].result
    return value if value in set(_behind(weight)) else None


def _last_codes(weight: Value, most_bytes: float) -> Value | None:
    """The computed value nearest to the weight that has an element for each of its own, and is small enough to keep."""
    computed = (value for value in _behind(weight) if value.op and value.op.name not in ("constant", "broadcast"))
    return next((x for x in computed if x.type.size == weight.type.size and _bytes(x) <= most_bytes), None)


def _packed_bytes(decoder: Decoder, nest: Nest) -> int:
    return sum(decoder.form.panel_bytes) * int(dims.ceil_divide(nest.columns.extent, decoder.form.width))


def _behind(value: Value) -> Iterator[Value]:
    """The value and all that it is computed from."""
    seen, pending = {value}, [value]
    while pending:
        yield (value := pending.pop())
        fresh = [operand for operand in dict.fromkeys(value.op.operands if value.op else ()) if operand not in seen]
        seen.update(fresh)
        pending += fresh


def _structure(values: list[Value]) -> Hashable:
    numbers = {value: number for number, value in enumerate(values)}

    def described(value: Value) -> Hashable:
        if value.op is None:
            return value.type
        if value.op.name == "constant":
            array = value.op.attributes["value"]
            return value.type, array.tobytes() if array.size <= _SMALL_CONSTANT else value
        return value.type, value.op.name, repr(value.op.attributes), *map(numbers.get, value.op.operands)

    return tuple(map(described, values))


def _bytes(value: Value, repeats: int = 1) -> int:
    dtype = stored_dtype(value)
    bits = dtypes.bits(dtype) if dtype in dtypes.NARROW_INTEGERS else 8 * dtype.itemsize
    return int(value.type.size) * repeats * bits // 8
