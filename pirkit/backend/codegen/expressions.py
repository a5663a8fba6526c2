"""Expressions, indices and memory accesses of the loop IR in the kernel language."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pir import dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.codegen.writer import Code, Writer
from pirkit.backend.loops.index import Axis, Index
from pirkit.backend.loops.ir import (
    SHUFFLED_STRIDES,
    Apply,
    AtLeastZero,
    Buffer,
    Checked,
    Expression,
    Literal,
    Load,
    Number,
    Store,
    Temporary,
    data_in,
    is_looked_up,
    with_operands,
)

UNIT_DEPTH = 1
"""Memory is read inside the loop over units, which does not run at all for an empty tensor."""


class Lanes(NamedTuple):
    """The loop that runs `width` iterations at once. In its last round, `live` masks those that are past the end."""

    axis: Axis | None = None
    width: int = 1
    live: Code | None = None
    repeats: Dim = 1
    """How often the loops inside it run."""


class Address(NamedTuple):
    """An index in its parts: that of lane 0, the step from lane to lane, and what data adds to each lane."""

    first: Code
    stride: Code | None
    scattered: Code | None

    @property
    def is_vector(self) -> bool:
        return bool(self.stride or self.scattered)

    @property
    def is_contiguous(self) -> bool:
        return self.stride == _ONE and not self.scattered


_ONE = Code("1")
CACHE_LINE = 64
_MANY_REPEATS = 8
_COMPARISONS = ("eq", "ne", "lt", "le")
_INT32 = dtypes.as_dtype("int32")
_FOLDED = (0, 1, -1, 2, 0.5, -0.5)  # LLVM has cheaper instructions for these, such as a root for a power


def dtype_name(dtype: DType) -> str:
    return "bool_" if dtype == dtypes.BOOL else dtypes.NAMES[dtype]


def literal_text(dtype: DType, value: Any) -> str:
    is_real = dtypes.widened(dtype) in dtypes.FLOATS
    number = float(value) if is_real else bool(value) if dtype == dtypes.BOOL else int(value)
    return f"const({dtype_name(dtype)}, {number!r})"


class ExpressionEmitter:
    """Sizes and strides are arguments, but for strides of 1, so that one kernel serves every shape."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.lanes = Lanes()
        self._loaded: list[str] = []

    def forget_loads(self) -> None:
        """Between stages, since one may overwrite what an earlier one has read."""
        while self._loaded:
            self.writer.forget(self._loaded.pop())

    def value(self, expression: Expression) -> Code:
        return self.writer.recall(expression) or self.writer.remember(expression, self._new_value(expression))

    def evaluate(self, expressions: Sequence[Expression]) -> None:
        """In order, but for a gather that may read just after the one before it: the two are read together."""
        axis = self.lanes.axis
        loads = [e for e in expressions if axis and isinstance(e, Load) and is_looked_up(e.index, axis)]
        partners = {first: second for first, second in itertools.pairwise(loads) if _may_be_neighbours(first, second)}
        for expression in expressions:
            if isinstance(expression, Load) and expression in partners and not self.writer.recall(expression):
                self._read_together(expression, partners[expression])
            self.value(expression)

    def _read_together(self, *loads: Load) -> None:
        addresses, dtype = [self.address(load.index) for load in loads], loads[0].dtype
        if any(not each.scattered or self._is_shared(each.scattered, self.lanes.live, dtype) for each in addresses):
            return
        first, second = map(self._each_lane, addresses)
        operands = f"{dtype_name(dtype)}, {self.pointer(loads[0].buffer)}, {first}, {second}"
        pair = self.writer.let("pair", f"gather_pairs({operands}{_optional(self.lanes.live)})", first, second)
        for load, half in zip(loads, ("low_half", "high_half"), strict=True):
            self.writer.remember(load, self.writer.let("v", f"{half}({pair})", pair))

    def all_lanes(self, code: Code) -> Code:
        if code.is_vector or self.lanes.width == 1:
            return code
        return self.writer.let("v", f"splat({code}, {self.lanes.width})", code, is_vector=True)

    def pointer(self, buffer: Buffer) -> Code:
        if not isinstance(buffer, Temporary):
            return self.writer.argument("buffer", buffer, buffer)
        return self.writer.let("temp", f"scratch + {self.writer.argument('at', buffer, buffer)}")

    def literal(self, dtype: DType, value: Any) -> Code:
        """Numbers in which otherwise equal kernels differ are arguments: most floats, and the seeds of random draws."""
        if dtype == dtypes.UINT64 or (dtype in dtypes.FLOATS and math.isfinite(value) and value not in _FOLDED):
            word = int(np.array(value, dtype).view(f"i{dtype.itemsize}"))
            bits = f"const(int{8 * dtype.itemsize}, {self.writer.argument('n', word, (dtype, word))})"
            return self.writer.let("c", f"bitcast({bits}, {dtype_name(dtype)})")
        return self.writer.let("c", literal_text(dtype, value))

    def store(self, statement: Store, value: Code, past_cache: Dim = 0) -> None:
        """`past_cache` is 1 at the sizes at which the buffer is streamed."""
        pointer, address = self.pointer(statement.buffer), self.address(statement.index)
        mask = _optional(self.lanes.live)
        fills_lines = address.is_contiguous and self.lanes.width * statement.buffer.dtype.itemsize >= CACHE_LINE
        if past_cache != 0 and fills_lines and not mask:
            self.writer.line(f"stream({pointer}, {address.first}, {self.all_lanes(value)}, {self.flag(past_cache)})")
        elif address.is_contiguous or not address.is_vector:
            self.writer.line(f"store({pointer}, {address.first}, {self.all_lanes(value)}{mask})")
        elif (
            not address.scattered
            and self.lanes.axis
            and (stride := statement.index.stride(self.lanes.axis)) in SHUFFLED_STRIDES
        ):
            self.writer.line(f"store_shuffled({pointer}, {address.first}, {self.all_lanes(value)}, {stride}{mask})")
        else:
            self.writer.line(f"scatter({pointer}, {self._each_lane(address)}, {value}{mask})")

    def flag(self, condition: Dim) -> Code:
        return self.writer.argument("flag", condition, ("flag", condition))

    def prefetch(self, buffer: Buffer, index: Index) -> None:
        pointer, size = self.pointer(buffer), buffer.dtype.itemsize
        start = self.address(index).first
        for line in range(0, self.lanes.width * size, CACHE_LINE):
            self.writer.line(f"prefetch({pointer}, {start} * {size} + {line})")

    def address(self, index: Index) -> Address:
        """Summed from the outermost loop in, so that each loop adds only its own term."""
        stride = scattered = None
        terms = []
        for variable, size in index.terms.items():
            code = self._variable(variable)
            factor = _ONE if size == 1 else self.writer.argument("stride", size, (variable, size))
            term = code._replace(text=code.text if size == 1 else f"{code} * {factor}")
            if code.is_vector:
                text = f"{scattered} + {term}" if scattered else term.text
                scattered = self.writer.let("places", text, term, scattered)
            else:
                terms.append(term)
                stride = factor if variable is self.lanes.axis else stride
        first = None if index.offset == 0 else self.writer.argument("offset", index.offset, index)
        for term in sorted(terms, key=lambda term: term.depth):
            if first is None and term.text.isidentifier():
                first = term
            else:
                first = self.writer.let("o", f"{first} + {term}" if first else term.text, first, term)
        return Address(first or Code("0"), stride, scattered)

    def _variable(self, variable: Any) -> Code:
        if isinstance(variable, Checked | Load):
            code = self.value(variable)
            return code if code.is_vector else self.writer.let("o", f"integer({code})", code)
        known = self.writer.recall(variable)
        assert known, "an index is used outside its loop"
        return known

    def _each_lane(self, address: Address) -> Code:
        parts = [address.first, address.scattered]
        if address.stride:
            parts.append(self.writer.let("steps", f"lane_ids({self.lanes.width}) * {address.stride}", is_vector=True))
        return self.writer.let("places", " + ".join(str(part) for part in parts if part), *parts)

    def _new_value(self, expression: Expression) -> Code:
        match expression:
            case Literal():
                return self.literal(expression.dtype, expression.value)
            case Apply("div", (x, Literal(dtype, divisor))) if _has_exact_inverse(dtype, divisor):
                return self.apply("mul", [self.value(x), self.literal(dtype, 1 / divisor)], dtype)
            case Apply():
                operands = [self.value(operand) for operand in expression.operands]
                if expression.primitive in _COMPARISONS:
                    operands = self._narrowed(expression.operands, operands)
                return self.apply(expression.primitive, operands, expression.dtype)
            case Number():
                return self._number(self.address(expression.index))
            case AtLeastZero():
                return self._at_least_zero(expression.index)
            case Checked():
                return self.value(expression.position) if expression.digit_of else self._checked(expression)
        return self._load(expression)

    def apply(self, primitive: str, operands: list[Code], dtype: DType) -> Code:
        formula = PRIMITIVE_TABLE[primitive].scalar
        assert formula is not None
        return self.writer.let("v", formula.format(*operands, dtype=dtype_name(dtype)), *operands)

    def _narrowed(self, sides: Sequence[Expression], codes: list[Code]) -> list[Code]:
        """Operands that compare the same in 32 bits, if one counts the lanes and the other is the same for all."""
        for side, (counter, bound) in enumerate(zip(sides, codes[::-1], strict=True)):
            if isinstance(counter, Number) and not bound.is_vector and self.address(counter.index).is_contiguous:
                first = self.address(counter.index).first
                text = f"lane_excess({first}, {bound}, {self.lanes.width})"
                pair = [self.writer.let("v", text, first, bound, is_vector=True), self.literal(_INT32, 0)]
                return pair[::-1] if side else pair
        return codes

    def _number(self, address: Address) -> Code:
        if address.is_vector:
            return self._each_lane(address)
        return self.writer.let("v", f"const(int64, {address.first})", address.first)

    def _at_least_zero(self, index: Index) -> Code:
        address = self.address(index)
        stride = index.stride(self.lanes.axis) if self.lanes.axis else 0
        if stride in (1, -1) and not address.scattered:  # a run of lanes: no need for 64-bit comparisons
            run = f"~first_lanes(-{address.first}" if stride == 1 else f"first_lanes({address.first} + 1"
            return self.writer.let("inside", f"{run}, {self.lanes.width})", address.first, is_vector=True)
        number = self._number(address)
        return self.writer.let("inside", f"{number} >= 0", number)

    def _checked(self, check: Checked) -> Code:
        position = self.value(check.position)
        extent = self.writer.argument("size", check.extent, ("checked", check.extent))
        mask = self._mask(check.guard, position.is_vector)
        text = f"checked_index(args, {position}, {extent}, {check.wrap}{_optional(mask)})"
        depth = max(UNIT_DEPTH, mask.depth if mask else 0)
        return self.writer.let("index", text, position, depth=depth)

    def _load(self, load: Load) -> Code:
        pointer, address = self.pointer(load.buffer), self.address(load.index)
        dtype, mask = dtype_name(load.dtype), self._mask(load.guard, address.is_vector)
        if address.is_contiguous or not address.is_vector:
            count = self.lanes.width if address.is_vector else 1
            text = f"load({dtype}, {count}, {pointer}, {address.first}{_optional(mask)})"
        elif not address.scattered and self.lanes.axis and load.index.stride(self.lanes.axis) in SHUFFLED_STRIDES:
            stride = load.index.stride(self.lanes.axis)
            text = f"load_shuffled({dtype}, {self.lanes.width}, {pointer}, {address.first}, {stride}{_optional(mask)})"
        elif address.scattered and not address.stride and self._is_shared(address.scattered, mask, load.dtype):
            text = f"gather_near({dtype}, {pointer}, {address.first}, {self._spread(address.scattered, mask)})"
        elif mask or address.scattered:
            text = f"gather({dtype}, {pointer}, {self._each_lane(address)}{_optional(mask)})"
        else:
            text = f"load_strided({dtype}, {self.lanes.width}, {pointer}, {address.first}, {address.stride})"
        needed = (mask, address.first, address.scattered, *map(self._variable, load.repeats))
        depth = max(UNIT_DEPTH, *(code.depth for code in needed if code))
        self._loaded.append(text)
        return self.writer.let("v", text, depth=depth, is_vector=address.is_vector)

    def _is_shared(self, places: Code, mask: Code | None, dtype: DType) -> bool:
        """Whether a loop inside the vector's reads at the same places again and again."""
        is_often = not isinstance(self.lanes.repeats, int) or self.lanes.repeats >= _MANY_REPEATS
        outside = self._variable(self.lanes.axis).depth
        return is_often and max(places.depth, mask.depth if mask else 0) <= outside and dtype.itemsize == 4

    def _spread(self, places: Code, mask: Code | None) -> str:
        """The operands of `gather_near` that describe the places."""
        let, width = self.writer.let, self.lanes.width
        live = self.all_lanes(mask) if mask else let("mask", f"first_lanes({width}, {width})", is_vector=True)
        least = let("least", f"reduce_min(select({live}, {places}, {dtypes.highest(dtypes.INT64)}))", live, places)
        picks = let("picks", f"select({live}, {places} - {least}, 0)", least)
        reach = let("reach", f"reduce_max({picks})", picks)
        window = let("window", f"first_lanes({reach} + 1, {width}) & reduce_max({live})", picks)
        return f"{least}, {picks}, {let('picks', f'cast({picks}, int32)', picks)}, {reach}, {window}, {live}"

    def _mask(self, guard: Expression | None, for_vector: bool) -> Code | None:
        inside, live = self.value(guard) if guard else None, self.lanes.live
        if inside and live and (for_vector or inside.is_vector):
            return self.writer.let("mask", f"{inside} & {live}", inside, live)
        return inside or (live if for_vector else None)


def _may_be_neighbours(first: Load, second: Load) -> bool:
    """Whether only data tells their places apart, and the second's does not depend on the first."""
    if first.buffer is not second.buffer or first.dtype.itemsize != 4 or first.guard or second.guard:
        return False
    apart, data = first.index - second.index, [*data_in(first.index), *data_in(second.index)]
    if apart.offset != 0 or not apart.terms.keys() <= set(data) or 1 not in apart.terms.values():
        return False
    return not (first.repeats or second.repeats) and first not in with_operands([second])


def _has_exact_inverse(dtype: DType, number: float) -> bool:
    return dtype not in dtypes.HALVES and abs(math.frexp(number)[0]) == 0.5 and 2**-126 <= abs(number) <= 2**126


def _optional(mask: Code | None) -> str:
    return f", {mask}" if mask else ""
