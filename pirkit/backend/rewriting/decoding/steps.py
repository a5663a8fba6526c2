"""From the expressions for a weight's rows to a decoder's steps, on integers of 32 bits where those suffice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pir import Value, dtypes
from pir.dtypes import Array, DType
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.loops import ir
from pirkit.backend.loops.forms import Place, Step
from pirkit.backend.loops.index import Axis, Index, NotAffine
from pirkit.backend.rewriting.decoding.ranges import Range, result_range, stored_dtype
from pirkit.backend.rewriting.decoding.tracing import MOST_UNROLLED, Nest, UnrollNeeded

_INT32, _UINT32 = map(dtypes.as_dtype, ("int32", "uint32"))
_WHOLE = dtypes.INTEGERS | dtypes.NARROW_INTEGERS
_BY_POWER_OF_TWO = {"floordiv": "shift_right", "mod": "and"}
_REGISTER = 16  # the entries of a table that the widest register holds


class Source(NamedTuple):
    """What a decoder reads.

    Seen as [outer, extent, inner], it is packed with `extent` last: in "rows" of a panel, or in padded "tables".
    """

    leaf: Value
    kind: Literal["scalars", "rows", "tables"] = "scalars"
    extent: int = 1
    inner: int = 1
    repeats: int = 1
    """How many neighbouring columns share an element of a row."""


def table_length(entries: int) -> int:
    return max(_REGISTER, 1 << (entries - 1).bit_length())


class Steps:
    """An integer step has the dtype int32 or uint32 if its range allows, whatever the expression's own.

    A float that depends on one code alone is looked up, if the codes are no more than the `lanes` of a register.
    """

    def __init__(self, nest: Nest, indices: Mapping[ir.Checked, Value], lanes: int) -> None:
        self._nest, self._indices, self._lanes = nest, indices, lanes
        self._functions: dict[int, tuple[int, Array]] = {}
        """For some steps, one whose low bits decide their value, and that value for each."""
        self.steps: list[Step] = []
        self.sources: list[Source] = []
        self.unproven: dict[tuple[Value, int, bool], None] = {}
        """The indices that may be out of range, each with its extent and whether it wraps."""
        self._numbers: dict[Any, int] = {}
        self._ranges: dict[int, Range] = {}
        self._by_column: set[int] = set()

    def number(self, expression: ir.Expression) -> int:
        if expression not in self._numbers:
            self._numbers[expression] = self._narrowed(self._translated(expression))
        return self._numbers[expression]

    def place(self, index: Index) -> Place:
        loops, offset, by_loop, by_step = self._nest.loops, int(index.offset), [], []
        for variable, stride in index.terms.items():
            if variable in loops:
                by_loop.append((loops.index(variable), int(stride)))
            elif isinstance(variable, Axis) or (step := self.number(variable)) in self._by_column:
                raise NotAffine
            elif (known := self._literal_of(step)) is not None:
                offset += known * int(stride)
            else:
                by_step.append((step, int(stride)))
        return Place(offset, tuple(sorted(by_loop)), tuple(by_step))

    def _translated(self, expression: ir.Expression) -> int:
        match expression:
            case ir.Literal():
                return self._literal(expression.dtype, expression.value)
            case ir.Number():
                place = self._place_in_constant(expression.index)
                bounds = expression.index.bounds()
                if place == Place(place.offset):
                    return self._literal(dtypes.INT64, place.offset)
                return self._add(Step("place", dtypes.INT64, place=place), bounds and Range(*map(int, bounds)))
            case ir.Checked():
                return self._checked(expression)
            case ir.Load():
                return self._load(expression)
            case ir.Apply():
                return self._apply(expression.primitive, expression.dtype, *map(self._operand, expression.operands))
        raise NotAffine

    def _operand(self, expression: ir.Expression) -> tuple[int, DType]:
        return self.number(expression), expression.dtype

    def _apply(self, primitive: str, dtype: DType, *typed: tuple[int, DType]) -> int:
        varying = [step for step, _ in typed if self._literal_of(step) is None]
        if not varying:
            arrays = [np.array(self._literal_of(step), own) for step, own in typed]
            return self._literal(dtype, _evaluated(primitive, dtype, arrays).item())
        if len(varying) > 1 or varying[0] not in self._functions:
            return self._computed(primitive, dtype, typed)
        code, entries = self._functions[varying[0]]
        arrays = [
            entries.astype(own) if step in varying else np.full(entries.shape, self._literal_of(step), own)
            for step, own in typed
        ]
        entries = _evaluated(primitive, dtype, arrays)
        step = self._table(code, entries) if dtype == dtypes.FLOAT32 else self._computed(primitive, dtype, typed)
        self._functions[step] = code, entries
        return step

    def _table(self, code: int, entries: Array) -> int:
        return self._add(Step("table", entries.dtype, (self._cast(code, _INT32),), tuple(entries.tolist())))

    def _computed(self, primitive: str, dtype: DType, typed: Sequence[tuple[int, DType]]) -> int:
        operands, own = [step for step, _ in typed], typed[-1][1]
        known = [self._literal_of(step) for step in operands]
        if own in dtypes.INTEGERS and primitive in _BY_POWER_OF_TWO and (by := known[1] or 0) > 0 == by & by - 1:
            operands[1] = self._literal(own, by - 1 if primitive == "mod" else by.bit_length() - 1)
            primitive = _BY_POWER_OF_TWO[primitive]
        exact = None
        if own in _WHOLE and dtype in _WHOLE:
            exact = result_range(primitive, [self._ranges.get(step, Range(0, 1)) for step in operands])
            exact = exact if exact and Range.of(dtype).holds(exact) else None
        if primitive == "cast":
            return operands[0] if exact else self._add(Step("cast", dtype, tuple(operands)))
        whole = [step for step in operands if step in self._ranges]
        is_comparison = dtype == dtypes.BOOL and whole
        narrow = _narrowest([*map(self._ranges.__getitem__, whole), *filter(None, [exact])])
        computed = narrow if narrow and (exact or is_comparison) else own
        operands = [self._cast(step, computed) if step in whole else step for step in operands]
        step = self._add(Step(primitive, computed if exact else dtype, tuple(operands)), exact)
        if exact and exact.low >= 0 and step in self._by_column and step not in self._functions:
            size = 1 << max(1, exact.high.bit_length())
            if size <= self._lanes:
                is_mask = primitive == "and" and known[1] == size - 1  # which a lookup applies by itself
                self._functions[step] = operands[0] if is_mask else step, np.arange(size)
        return step

    def _checked(self, check: ir.Checked) -> int:
        step, extent = self.number(check.position), int(check.extent)
        if not Range(-extent if check.wrap else 0, extent - 1).holds(self._ranges[step]):
            self.unproven[self._indices[check], extent, check.wrap] = None
        if check.wrap and self._ranges[step].low < 0:
            step = self._apply("mod", dtypes.INT64, (step, dtypes.INT64), self._typed(extent))
        return step

    def _load(self, load: ir.Load) -> int:
        leaf, index, columns = load.buffer, load.index, self._nest.columns
        assert isinstance(leaf, Value)
        array = leaf.op.attributes["value"].reshape(-1) if leaf.op and leaf.op.name == "constant" else None
        for variable in index.terms:
            if repeats := 1 if variable is columns else self._nest.repeats(variable):
                source, place = self._packed(leaf, "rows", index, variable)
                if source.extent * repeats != columns.extent:
                    raise NotAffine
                return self._row(stored_dtype(leaf), self._source(source._replace(repeats=repeats)), place)
        for variable in index.terms:
            if isinstance(variable, ir.Checked) and self.number(variable) in self._by_column:
                return self._lookup(leaf, array, index, variable)
        place = self.place(index) if array is None else self._place_in_constant(index)
        if array is not None and place == Place(place.offset) and 0 <= place.offset < array.size:
            return self._literal(leaf.dtype, array[place.offset].item())
        return self._add(Step("scalar", leaf.dtype, (), self._source(Source(leaf)), place), _range_of(array))

    def _row(self, dtype: DType, source: int, place: Place) -> int:
        if dtype not in dtypes.NARROW_INTEGERS:
            step = self._add(Step("row", dtype, (), source, place))
            self._by_column.add(step)
            return step
        step = self._add(Step("runs", _INT32, (), (source, dtypes.bits(dtype)), place))
        self._by_column.add(step)
        low, high = Range.of(dtype)
        for primitive, number in (("and", high - low), ("xor", -low), ("add", low)):
            step = self._apply(primitive, _INT32, (step, _INT32), self._typed(number, _INT32))
        return step

    def _lookup(self, leaf: Value, array: Array | None, index: Index, check: ir.Checked) -> int:
        code, size = self._cast(self.number(check), _INT32), int(check.extent)
        source, place = self._packed(leaf, "tables", index, check)
        values = _range_of(array)
        if leaf.dtype.itemsize > 4 and not (values and Range.of(_INT32).holds(values)):
            raise NotAffine
        if array is not None and place == Place(place.offset) and size == 256:
            entries = array.reshape(-1, size, source.inner)[
                place.offset // source.inner, :, place.offset % source.inner
            ]
            if field := _field_that_decides(entries):
                shift, count = field
                entries = entries[: count << shift : 1 << shift]
                bits = self._apply("shift_right", _INT32, (code, _INT32), self._typed(shift, _INT32))
                if np.array_equal(entries, np.arange(count)):
                    bits = self._apply("and", _INT32, (bits, _INT32), self._typed(count - 1, _INT32))
                    return self._apply("cast", leaf.dtype, (bits, _INT32))
                if leaf.dtype == dtypes.FLOAT32:
                    return self._table(bits, entries)
        length = table_length(size)
        scaled = [tuple((variable, stride * length) for variable, stride in terms) for terms in place[1:]]
        detail = self._source(source), 1 << (size - 1).bit_length()
        wide = table_dtype(leaf.dtype)
        step = self._add(Step("lookup", wide, (code,), detail, Place(place.offset * length, *scaled)), values)
        return self._apply("cast", leaf.dtype, (step, wide)) if wide != leaf.dtype else step

    def _packed(self, leaf: Value, kind: Any, index: Index, along: Any) -> tuple[Source, Place]:
        """The source that has `along` last, and where in it the rest of the index leads."""
        extent, inner = int(along.extent), int(index.stride(along))
        if inner <= 0 or leaf.type.size % (extent * inner):
            raise NotAffine
        outer, within = (index - Index({along: inner})).divide(extent * inner)
        if not within.lies_within(inner):
            raise NotAffine
        return Source(leaf, kind, extent, inner), self.place(outer * inner + within)

    def _place_in_constant(self, index: Index) -> Place:
        """Short loops are unrolled, so that shifts and masks become literals."""
        for axis in self._nest.loops:
            if axis in index.terms and axis.extent * self._nest.copies <= 2 * MOST_UNROLLED:
                raise UnrollNeeded(axis)
        return self.place(index)

    def _source(self, source: Source) -> int:
        if source not in self.sources:
            self.sources.append(source)
        return self.sources.index(source)

    def _narrowed(self, step: int) -> int:
        narrow = _narrowest([self._ranges[step]]) if step in self._ranges else None
        narrowed = self._cast(step, narrow) if narrow else step
        if step in self._functions:
            self._functions.setdefault(narrowed, self._functions[step])
        return narrowed

    def _cast(self, step: int, dtype: DType) -> int:
        """It may wrap, as for a lookup by the low bits of a word."""
        if self.steps[step].dtype == dtype:
            return step
        if (known := self._literal_of(step)) is not None:
            return self._literal(dtype, known)
        exact = self._ranges[step]
        return self._add(Step("cast", dtype, (step,)), exact if Range.of(dtype).holds(exact) else None)

    def _typed(self, number: int, dtype: DType = dtypes.INT64) -> tuple[int, DType]:
        return self._literal(dtype, number), dtype

    def _literal(self, dtype: DType, number: Any) -> int:
        return self._add(Step("literal", dtype, (), number), Range(number, number) if dtype in _WHOLE else None)

    def _literal_of(self, step: int) -> Any:
        return self.steps[step].detail if self.steps[step].name == "literal" else None

    def _add(self, step: Step, known: Range | None = None) -> int:
        key = step, repr(step.detail)  # 0.0 equals -0.0
        if key not in self._numbers:
            number = self._numbers[key] = len(self.steps)
            self.steps.append(step)
            if step.dtype in _WHOLE:
                self._ranges[number] = known or Range.of(step.dtype)
            if not self._by_column.isdisjoint(step.operands):
                self._by_column.add(number)
        return self._numbers[key]


def table_dtype(dtype: DType) -> DType:
    if dtype.itemsize == 4:
        return dtype
    return _INT32 if dtype in _WHOLE or dtype == dtypes.BOOL else dtypes.FLOAT32


def _evaluated(primitive: str, dtype: DType, arrays: Sequence[Array]) -> Array:
    evaluate = PRIMITIVE_TABLE[primitive].evaluate
    assert evaluate
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(*arrays, **({"dtype": dtype} if primitive in ("cast", "bitcast") else {})))


def _narrowest(ranges: list[Range]) -> DType | None:
    return next((dtype for dtype in (_INT32, _UINT32) if all(map(Range.of(dtype).holds, ranges))), None)


def _range_of(array: Array | None) -> Range | None:
    return Range(int(array.min()), int(array.max())) if array is not None and array.dtype in _WHOLE else None


def _field_that_decides(entries: Array) -> tuple[int, int] | None:
    """The shift and the size of the few bits of a byte on which its entry depends, as in a table that unpacks it."""
    for bits in (1, 2, 4):
        for shift in range(0, 8, bits):
            if entries.tobytes() == entries[np.arange(256) & (2**bits - 1 << shift)].tobytes():
                return shift, 2**bits
    return None
