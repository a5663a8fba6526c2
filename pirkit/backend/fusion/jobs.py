"""Jobs: the loops that fill a stored value.

A job's iterations form a `Frame` of three parts: before, width and after. Those that differ before or after are
independent; together these two are the job's *rows*.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from pir import Operation, Value, dims
from pir.dims import Dim, Shape
from pir.primitives.reductions import REDUCTIONS
from pirkit.backend.fusion.positions import divided, run_sizes, unfolded_position, window_position
from pirkit.backend.fusion.storage import Storage
from pirkit.backend.fusion.tracing import MustStore, Tracer
from pirkit.backend.loops.forms import PANEL_PRODUCT, Bytes, Decoded, InPlace
from pirkit.backend.loops.index import Axis, Index, NotAffine, Position, exact_quotient
from pirkit.backend.loops.ir import Expression, Literal, Load, Product
from pirkit.backend.rewriting.selection import SELECTION


class Frame(NamedTuple):
    before: Dim
    width: Dim = 1
    after: Dim = 1

    @property
    def rows(self) -> Dim:
        return self.before * self.after

    @staticmethod
    def around(shape: Shape, first: int, last: int) -> Frame:
        return Frame(*map(dims.product, (shape[:first], shape[first : last + 1], shape[last + 1 :])))


class Loops(NamedTuple):
    """The axes that run over the three parts of a frame."""

    before: list[Axis]
    inner: list[Axis]
    after: list[Axis]

    @property
    def position(self) -> Position:
        return Position.over([*self.before, *self.inner, *self.after])


class Element(NamedTuple):
    """What one iteration gives, and where in the target that goes."""

    place: Index
    value: Expression


@dataclass(eq=False)
class Job:
    op: Operation
    frame: Frame
    combine: str | None = None
    """The primitive that joins an element with what its place holds already."""
    storage: Storage = field(init=False)
    """What was stored when the job was placed. It computes the rest itself, however often it is traced again."""

    fuses: ClassVar[bool] = False
    sequential: ClassVar[bool] = False
    """Whether the iterations along the width must run in order."""

    @property
    def target(self) -> Value:
        return self.op.result

    @property
    def sources(self) -> list[Value]:
        return self.storage.sources(self.op)

    def trace(self, tracer: Tracer, loops: Loops) -> Element | Product:
        raise NotImplementedError


class Pointwise(Job):
    """Its elements are independent, so it fits any frame."""

    fuses = True

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        position = loops.position
        return Element(position.flat, tracer.compute(self.op, position))


class Reduction(Job):
    fuses = True

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        (x,) = self.op.operands
        row = Position.over([*loops.before, *loops.after])
        if 0 in x.shape:
            return Element(row.flat, Literal(x.dtype, 0))
        runs = run_sizes(x.shape, self.op.attributes["axes"])
        parts = {
            reduced: iter(position.cut([size for is_reduced, size in runs if is_reduced == reduced]))
            for reduced, position in ((False, row), (True, Position.over(loops.inner)))
        }
        return Element(row.flat, tracer.element(x, Position.joined(next(parts[reduced]) for reduced, _ in runs)))


class PanelProduct(Job):
    fuses = True

    @property
    def is_conv(self) -> bool:
        return "depth" in self.op.attributes

    @property
    def batch_rank(self) -> int:
        """The number of axes over which there are several right matrices."""
        return int(self.op.attributes["batch_rank"])

    def trace(self, tracer: Tracer, loops: Loops) -> Product:
        (x, *others), form = self.op.operands, self.op.attributes["form"]
        rows, (columns,) = loops.before[-1], loops.inner or loops.after
        batch = dims.product(self.target.shape[: self.batch_rank])
        all_rows = dims.product(self.target.shape[self.batch_rank : -1])
        runs = exact_quotient(all_rows, rows.extent)
        assert runs is not None
        matrix = Position.over(loops.before[:-1]).cut([batch, runs])[0] if self.batch_rank else Position(())
        group = form.group if isinstance(form, Bytes) else 1
        if self.is_conv:
            row_offsets, taps = map(tracer.storage.home, (others.pop(-2), others.pop()))
            left = Load(tracer.storage.home(x), Index.of(Load(row_offsets, Position.over(loops.before).flat)))
            product = Product(rows, columns, left, [], self.op.attributes["depth"] // group, form, all_rows)
            product.taps, product.tap_count = taps, taps.type.size
            product.stride = self.op.attributes.get("stride", 0)
            product.has_holes = self.op.attributes["has_holes"]
        else:
            product = Product(
                rows, columns, self._first_of_row(tracer, loops), [], x.shape[-1] // group, form, all_rows
            )
        if self.op.attributes.get("has_span"):
            product.span = [tracer.element(others.pop(end), Position.over(loops.before)) for end in (-2, -1)]
        if isinstance(form, InPlace):
            self._read_in_place(tracer, matrix, product, *others)
            return product
        for operand in others:
            size = operand.type.size if isinstance(form, Decoded) else dims.product(operand.shape[self.batch_rank :])
            product.right.append(Load(tracer.storage.home(operand), matrix.flat * size + Index.of(Axis(size))))
        return product

    def _read_in_place(
        self, tracer: Tracer, matrix: Position, product: Product, y: Value, mask: Value | None = None
    ) -> None:
        """The right matrix must lie in memory without gaps in its rows, or else in its columns."""
        down, across = (Axis(size, rigid=True) for size in y.shape[-2:])
        load = _in_memory(tracer, y, Position.joined([matrix, Position.over([down, across])]))
        is_transposed = not _is_dense(load, across)
        if is_transposed and not _is_dense(load, down):
            raise MustStore(y)
        assert isinstance(product.form, InPlace)
        product.form = replace(product.form, is_transposed=is_transposed)
        product.stride = load.index.stride(across if is_transposed else down)
        product.right.append(load)
        if mask:
            along = Axis(mask.shape[-1], rigid=True)
            product.right.append(_in_memory(tracer, mask, Position.joined([matrix, Position.over([along])])))
            if not _is_dense(product.right[-1], along):
                raise MustStore(mask)

    def _first_of_row(self, tracer: Tracer, loops: Loops) -> Load:
        """A row of the left matrix must lie in memory, without gaps."""
        x = self.op.operands[0]
        depth = Axis(x.shape[-1], rigid=True)
        position = Position.over([*loops.before, depth])
        try:
            home = tracer.storage.home(x)
            load = tracer.read(home, position.flat, None) if home in tracer.storage else tracer.element(x, position)
        except MustStore:
            raise MustStore(x) from None
        if not isinstance(load, Load) or load.guard or tracer.checks:
            raise MustStore(x)
        if not _is_dense(load, depth):
            raise MustStore(x)
        return load


def _in_memory(tracer: Tracer, value: Value, position: Position) -> Load:
    """Where an element lies, through views. It is in memory as a whole, not in a temporary of the same kernel."""
    own = Tracer(tracer.storage, Load)
    try:
        home = own.storage.home(value)
        load = Load(home, position.flat) if home in own.storage else own.element(value, position)
    except MustStore:
        raise MustStore(value) from None
    if not isinstance(load, Load) or load.guard or own.checks:
        raise MustStore(value)
    tracer.ops |= own.ops
    return load


def _is_dense(load: Load, axis: Axis) -> bool:
    return axis.extent == 1 or load.index.stride(axis) == 1


@dataclass(eq=False)
class Fill(Job):
    """Starts the target off as `source`, or as zeros, for the next job to write into."""

    source: Value | None = None

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        position = loops.position
        value = tracer.element(self.source, position) if self.source else Literal(self.target.dtype, 0)
        return Element(position.flat, value)


@dataclass(eq=False)
class Piece(Job):
    """Writes an operand into a window of the target. A scalar fills the window."""

    operand: int = 0
    starts: Shape = ()
    sizes: Shape = ()
    steps: tuple[int, ...] = ()

    @staticmethod
    def of(op: Operation, operand: int, starts: Sequence[Dim], sizes: Sequence[Dim], steps: Any = None) -> Piece:
        frame = Frame(dims.product(sizes))
        return Piece(op, frame, None, operand, tuple(starts), tuple(sizes), steps or (1,) * len(sizes))

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        source, position = self.op.operands[self.operand], loops.position
        try:  # first, since the source can be stored if it does not suit the window's axes
            place = self._place(position)
        except NotAffine:
            place = self._place(self._with_rows_divided(loops))
        return Element(place, tracer.element(source, position if source.ndim else Position(())))

    def _place(self, position: Position) -> Index:
        return window_position(position, self.sizes, self.target.shape, self.starts, self.steps).flat

    def _with_rows_divided(self, loops: Loops) -> Position:
        """A product's rows cannot be split, so each finds its place by division."""
        if len(loops.before) != 1 or [axis.extent for axis in loops.after] != list(self.sizes[-1:]):
            raise NotAffine
        return Position.joined([divided(loops.before[0], self.sizes[:-1]), Position.over(loops.after)])


class Scatter(Job):
    sequential = True

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        x, updates, *indices = self.op.operands
        place = tracer.indexed_position(loops.position, None, x.shape, indices, **self.op.attributes)
        return Element(place.flat, tracer.element(updates, loops.position))


class Fold(Job):
    """Its width is the window, then the axes that the window slides along."""

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        (x,), axes, rank = self.op.operands, self.op.attributes["axes"], self.target.ndim
        sizes = [dims.product(x.shape[rank:]), Frame.around(x.shape[:rank], axes[0], axes[-1]).width]
        window, places = Position.over(loops.inner).cut(sizes)
        position = Position.joined([Position.over(loops.before), places, Position.over(loops.after), window])
        place = unfolded_position(position, x.shape, self.target.shape, **self.op.attributes)
        return Element(place.flat, tracer.element(x, position))


class RunningTotal(Job):
    sequential = True

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        step = Position.over(loops.inner)
        if self.op.attributes["reverse"]:
            step = Position.at(step.flat * -1 + (self.frame.width - 1), self.frame.width)
        position = Position.joined([Position.over(loops.before), step, Position.over(loops.after)])
        return Element(position.flat, tracer.element(self.op.operands[0], position))


class Selection(Job):
    """Its elements are the keys, and their place is where the row's result starts."""

    def trace(self, tracer: Tracer, loops: Loops) -> Element:
        start = Position.over(loops.before).flat * self.target.shape[-1]
        return Element(start, tracer.element(self.op.operands[0], loops.position))


def jobs_for(op: Operation) -> list[Job]:
    """The jobs that fill the op's result, in order."""
    whole, attributes = Frame(op.result.type.size), op.attributes
    if op.name in REDUCTIONS:
        return [Reduction(op, _reduction_frame(op), REDUCTIONS[op.name])]
    if op.name == PANEL_PRODUCT:
        return [PanelProduct(op, Frame(dims.product(op.result.shape[:-1]), 1, op.result.shape[-1]))]
    if op.name == "cumsum":
        return [RunningTotal(op, Frame.around(op.result.shape, attributes["axis"], attributes["axis"]), "add")]
    if op.name == SELECTION:
        return [Selection(op, Frame(dims.product(op.result.shape[:-1]), op.operands[0].shape[-1]))]
    if op.name == "concat":
        return _concat_pieces(op)
    if op.name == "update_slice":
        piece = Piece.of(op, 1, attributes["starts"], op.operands[1].shape, attributes["steps"])
        return [Fill(op, whole, source=op.operands[0]), *_unless_empty(piece)]
    if op.name == "scatter":
        first, listed = attributes["axes"][0], op.operands[2].ndim - attributes["batch"]
        frame = Frame.around(op.operands[1].shape, first, first + listed - 1)
        scatter = Scatter(op, frame, None if attributes["combine"] == "set" else attributes["combine"])
        return [Fill(op, whole, source=op.operands[0]), *_unless_empty(scatter)]
    if op.name == "fold":
        shape, rank = op.operands[0].shape, op.result.ndim
        before, places, after = Frame.around(shape[:rank], attributes["axes"][0], attributes["axes"][-1])
        fold = Fold(op, Frame(before, dims.product(shape[rank:]) * places, after), "add")
        return [Fill(op, whole), *_unless_empty(fold)]
    return [Pointwise(op, whole)]


def _unless_empty(job: Job) -> list[Job]:
    return [] if 0 in job.frame else [job]


def _reduction_frame(op: Operation) -> Frame:
    shape, axes = op.operands[0].shape, op.attributes["axes"]
    last = max((axis for axis in axes if shape[axis] != 1), default=len(shape))
    before = dims.product(size for axis, size in enumerate(shape[:last]) if axis not in axes)
    return Frame(before, dims.product(shape[axis] for axis in axes), dims.product(shape[last + 1 :]))


def _concat_pieces(op: Operation) -> list[Job]:
    axis, rank = op.attributes["axis"], op.result.ndim
    starts: list[Dim] = [0] * rank
    pieces = []
    for number, part in enumerate(op.operands):
        pieces += _unless_empty(Piece.of(op, number, starts, part.shape))
        starts[axis] += part.shape[axis]
    return pieces


def pad_pieces(op: Operation) -> list[Piece]:
    """The operand, and then the padding before and after it along each axis. No amount may be negative."""
    inner, whole, low = op.operands[0].shape, op.result.shape, op.attributes["low"]
    borders = [
        Piece.of(op, 1, (*low[:axis], start, *[0] * len(low[axis + 1 :])), (*inner[:axis], size, *whole[axis + 1 :]))
        for axis, high in enumerate(op.attributes["high"])
        for start, size in ((0, low[axis]), (low[axis] + inner[axis], high))
    ]
    return [Piece.of(op, 0, low, inner), *(border for border in borders if 0 not in border.frame)]
