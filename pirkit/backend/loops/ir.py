"""Kernels, their stages and statements, and the expressions in those.

A kernel runs one *unit* of work for each point of its `outer` axes and each block of its `blocked` axes. Units are
independent. A unit runs the stages in order, and they pass values on through temporaries of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from pir import Operation, Value, dims
from pir.dims import Dim
from pir.dtypes import BOOL, INT64, DType
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.loops.forms import Decoded, Factored, Form, InPlace, Winograd
from pirkit.backend.loops.index import Axis, Index

BLOCK_SIZES = (dims.symbol("$block0"), dims.symbol("$block1"))
"""The block size of each blocked axis. It is chosen when the sizes are known, and changes no result."""

_ORDERING_COST = 400  # of one element, which takes no vectors


@dataclass(eq=False)
class Temporary:
    dtype: DType
    size: Dim


Buffer: TypeAlias = Value | Temporary


@dataclass(eq=False)
class Literal:
    dtype: DType
    value: Any


@dataclass(eq=False)
class Number:
    """An index as a value."""

    index: Index
    dtype: DType = INT64


@dataclass(eq=False)
class AtLeastZero:
    index: Index
    dtype: DType = BOOL


@dataclass(eq=False)
class Load:
    """An element of a buffer; where `guard` is false, nothing is read. `repeats` are loops that rewrite it."""

    buffer: Buffer
    index: Index
    guard: Expression | None = None
    repeats: tuple[Axis, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(eq=False)
class Apply:
    """An elementwise primitive."""

    primitive: str
    operands: tuple[Expression, ...]
    dtype: DType


@dataclass(eq=False)
class Checked:
    """A position that comes from data. Out of range, it ends the run. As a statement, it is only the check."""

    position: Expression
    extent: Dim
    wrap: bool
    guard: Expression | None
    dtype: DType = INT64
    digit_of: Axis | None = None
    """If it is one of the quotients and remainders that together stand for an axis: that axis."""


Expression: TypeAlias = Literal | Number | AtLeastZero | Load | Apply | Checked


@dataclass(eq=False)
class Store:
    buffer: Buffer
    index: Index
    value: Expression


@dataclass(eq=False)
class Reduce(Store):
    """Combine `value` over the stage's reduced loops, and store the total."""

    combine: str


@dataclass(eq=False)
class Accumulate(Store):
    """Combine `value` over the stage's reduced loops, and store the total so far in each iteration."""

    combine: str


@dataclass(eq=False)
class Select(Store):
    """Of `length` keys from `value` on, store the positions of the `count` least, in order. It uses the keys up."""

    DIGITS: ClassVar[int] = 256

    value: Load
    length: Dim
    count: Dim

    def __post_init__(self) -> None:
        self.room = Temporary(INT64, self.DIGITS + 3 * self.length)  # counts, two lists of positions and one of keys


Statement: TypeAlias = Store | Checked


@dataclass(eq=False)
class Stage:
    """A nest of loops, outermost first, of which the last `reduced` are those that a `Reduce` combines over.

    One loop runs in vectors, with the last `inside` loops inside it. Its iterations are independent, unless the stage
    is `sequential`.
    """

    loops: list[Axis]
    statements: list[Statement]
    reduced: int = 0
    sequential: bool = False
    inside: int = 0
    variables: Sequence[Load] = ()
    """Loads of what the last iteration of the first loop stored. These may stay in registers meanwhile."""

    @property
    def vectorised(self) -> Axis:
        return self.loops[-1 - self.inside]


@dataclass(eq=False)
class Product:
    """A stage that multiplies the block's rows of a matrix by its columns of another, in one of the forms.

    A row of the left matrix is `depth` elements from each of `tap_count` places: `left` plus each of `taps`. A word
    of bytes counts as one element. Each index in `right` has axes of its own, which span all that is read.
    """

    SPARE_ROWS: ClassVar[int] = 3
    """It works in tiles, so it may write this many rows past the block's last, and to the end of a panel."""

    rows: Axis
    columns: Axis
    left: Load
    right: list[Load]
    depth: Dim
    form: Form
    all_rows: Dim
    """That meet one right matrix."""
    stride: Dim = 0
    """Of a right matrix that is read in place: between its rows, or between its columns if it is transposed.

    For a diagonal one, between the pixels of the left.
    """
    taps: Value | None = None
    tap_count: Dim = 1
    span: list[Expression] = field(default_factory=list)
    """If the product gives scores under a mask: the first column that the row needs, and the one after its last."""
    is_depth_spanned: bool = False
    """Whether the left matrix is scores, of which only the kernel's span has been computed."""
    has_holes: bool = False
    """Whether each -0.0 on the left is padding that adds nothing, even where its weight is inf or NaN."""
    result: Temporary = field(init=False)
    row_stride: Dim = field(init=False)

    @property
    def room(self) -> Dim:
        """The elements in which the routine prepares a panel."""
        if isinstance(self.form, Decoded):
            return self.depth * self.tap_count * self.form.width
        if isinstance(self.form, Factored):
            return 2 * self.form.longest * self.form.width
        if isinstance(self.form, Winograd):
            return 6 * (Winograd.TILES + self.SPARE_ROWS) * (self.form.width + self.depth * self.tap_count + 16)
        return 2 * InPlace.CHUNK * self.form.width if isinstance(self.form, InPlace) else 0


@dataclass(eq=False)
class Transposition:
    """A stage that copies the block's part of a buffer, which is stored column by column, into rows.

    The source's guard may cut rows or columns off the block, as a pad does.
    """

    rows: Axis
    columns: Axis
    source: Load
    result: Temporary


@dataclass(eq=False)
class Kernel:
    outer: list[Axis]
    blocked: list[Axis]
    stages: list[Stage | Product | Transposition]
    reads: list[Value]
    writes: list[Value]
    ops: list[Operation]
    """The primitives that it computes."""
    copies: Value | None = None
    """If all that it does is copy a value for the next kernel to overwrite in part: that value."""
    spanned: list[Axis] = field(default_factory=list)
    """Axes along scores. They run only over the span of the first stage, a Product, for all rows of the block."""


def operands_of(expression: Expression) -> list[Expression]:
    match expression:
        case Apply():
            return list(expression.operands)
        case Checked():
            return [operand for operand in (expression.position, expression.guard) if operand]
        case Load():
            return data_in(expression.index) + ([expression.guard] if expression.guard else [])
        case Number() | AtLeastZero():
            return data_in(expression.index)
    return []


def data_in(index: Index) -> list[Expression]:
    return [variable for variable in index.terms if isinstance(variable, Checked | Load)]


def margins_of(guard: Expression | None) -> list[Index]:
    """What must not be negative for the guard to hold."""
    if isinstance(guard, Apply) and guard.primitive == "and":
        return [margin for operand in guard.operands for margin in margins_of(operand)]
    return [guard.index] if isinstance(guard, AtLeastZero) else []


def expressions_in(statements: list[Statement]) -> list[Expression]:
    """Each expression once, after its operands."""
    return with_operands(
        root for s in statements for root in ([s.value, *data_in(s.index)] if isinstance(s, Store) else [s])
    )


def with_operands(roots: Iterable[Expression]) -> list[Expression]:
    ordered: dict[Expression, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [] if pending[-1] in ordered else [e for e in operands_of(pending[-1]) if e not in ordered]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def divisions_of(axis: Axis, expressions: Sequence[Expression]) -> list[Apply]:
    """The remainders that are the axis's last digit, and the quotients that go with them."""
    by_divisor: dict[Index, list[Apply]] = {}
    for each in with_operands(e for e in expressions if isinstance(e, Checked) and e.digit_of is axis):
        match each:
            case Apply(operands=(Number(), Number(divisor))):
                by_divisor.setdefault(divisor, []).append(each)
    return next(iter(by_divisor.values()), [])


def accesses_in(statements: list[Statement]) -> list[Load | Store]:
    """What each iteration reads and writes."""
    loads = [expression for expression in expressions_in(statements) if isinstance(expression, Load)]
    return [*loads, *(statement for statement in statements if type(statement) is Store)]


def cost_of(stage: Stage) -> Dim:
    """Roughly the instructions that one iteration takes."""
    applied = (expression for expression in expressions_in(stage.statements) if isinstance(expression, Apply))
    cost = sum(PRIMITIVE_TABLE[each.primitive].cost for each in applied) + 4 * (1 + len(accesses_in(stage.statements)))
    return cost + sum(_ORDERING_COST * each.count for each in stage.statements if isinstance(each, Select))


SHUFFLED_STRIDES = (-1, 2, 3, 4)
"""At these, elements lie close enough to be read as whole vectors and then picked out."""


def is_scattered(index: Index, axis: Axis) -> bool:
    """Whether the elements that `index` names along `axis` are neither one nor adjacent."""
    return index.stride(axis) not in (0, 1) or is_looked_up(index, axis)


def is_looked_up(index: Index, axis: Axis) -> bool:
    """Whether the data in `index` changes along `axis`."""
    indexed = (e for e in with_operands(data_in(index)) if isinstance(e, Load | Number | AtLeastZero))
    return any(axis in expression.index.terms for expression in indexed)


MANY_WEIGHTS = 6


def shared_loads(statements: list[Statement], rows: Axis, lanes: Axis) -> list[Load]:
    """The vectors that are the same for all rows, as a stencil's weights are."""
    loads = (each for each in expressions_in(statements) if isinstance(each, Load) and not data_in(each.index))
    return [load for load in loads if load.index.stride(lanes) == 1 and rows not in load.index.terms]
