"""Keeping the channels last from one conv to the next, by moving the transposes between them out of the way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from passes.built import Built
from passes.rewrites import REWRITES
from pir import Block, Operation, Tensor, Value, scope
from pir.dims import Shape
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import Custom, Driver, Match, Rewrite, Transaction, peephole
from pir.tensor import emit

_PER_AXIS_ATTRIBUTES = {"pad": ("low", "high"), "slice": ("starts", "sizes", "steps")}


class Permuted(NamedTuple):
    """A value as it is really computed: `tensor` is its transpose by `order`."""

    tensor: Tensor
    order: tuple[int, ...]


class Form(NamedTuple):
    """An op as it is on permuted operands."""

    attributes: dict[str, Any]
    """Those that change."""
    order: tuple[int, ...]
    """That of its result."""


Forms = Callable[[Operation, tuple[int, ...]], Form | None]


def primitive_form(op: Operation, order: tuple[int, ...]) -> Form | None:
    attributes = op.attributes
    if PRIMITIVE_TABLE[op.name].scalar:
        return Form({}, order)
    if op.name in _PER_AXIS_ATTRIBUTES:
        names = _PER_AXIS_ATTRIBUTES[op.name]
        return Form({name: tuple(attributes[name][axis] for axis in order) for name in names}, order)
    if op.name == "concat":
        return Form({"axis": order.index(attributes["axis"])}, order)
    if op.name == "unfold" or op.name.startswith("reduce_"):
        axes = tuple(order.index(axis) for axis in attributes["axes"])
        if op.name != "unfold":
            kept = [axis for axis in order if axis not in attributes["axes"]]
            return Form({"axes": tuple(sorted(axes))}, tuple(sorted(kept).index(axis) for axis in kept))
        if list(axes) == sorted(axes):
            return Form({"axes": axes}, (*order, *range(len(order), op.result.ndim)))
    return None


class Layouts:
    def __init__(self, forms: Forms = primitive_form) -> None:
        self._forms = forms
        self._permuted: dict[Value, Permuted] = {}
        self._transposes = Built()

    def order_of(self, value: Value) -> tuple[int, ...] | None:
        return self._permuted[value].order if value in self._permuted else None

    def in_order(self, value: Value, order: Sequence[int]) -> Tensor:
        known = self._permuted.get(value)
        if known and known.order == tuple(order):
            return known.tensor
        if value.op is None or value.op.name != "broadcast":
            return self._transposes.once((value, tuple(order)), lambda: transposed(Tensor(value), order))
        # Permuting before the broadcast keeps the repeated axes in one run, which a product's rows need.
        (small,) = value.op.operands
        aligned = reshaped(Tensor(small), (1,) * (value.ndim - small.ndim) + small.shape)
        if aligned.ndim - aligned.shape.count(1) > 1:
            permuted = transposed(aligned, order)
        else:
            permuted = reshaped(aligned, [aligned.shape[axis] for axis in order])
        return emit("broadcast", permuted, shape=tuple(value.shape[axis] for axis in order))

    def restored(self, permuted: Permuted) -> Tensor:
        """The value in its own order, for the users that cannot take it as it is."""
        plain = transposed(permuted.tensor, inverse_permutation(permuted.order))
        if plain.value is not permuted.tensor.value:
            self._permuted[plain.value] = permuted
        return plain

    def propagation(self) -> Rewrite:
        """Computes an op in the order of a permuted operand, if it has one and can be."""
        return Rewrite(self._in_operands_order, [Custom(None, self._with_permuted_operand)])

    def transposes(self) -> Rewrite:
        """Takes up an argument whose channels are last, and shares the transposes that put them last."""

        @peephole("transpose")
        def of_channels(op: Operation, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
            last, maker = (0, *range(2, x.ndim), 1), x.value.op
            if maker is None and x.ndim > 3 and axes == inverse_permutation(last):
                self._permuted[op.result] = Permuted(x, last)
            if x.ndim < 3 or axes != last or op.result in self._permuted or (maker and maker.name == "broadcast"):
                return None
            return self.in_order(x.value, axes)

        return of_channels

    def tokens_as_images(self) -> Rewrite:
        """Takes up tokens [batch, places, channels] that are made an image, as a vision transformer's are."""

        @peephole("reshape")
        def of_tokens(op: Operation, x: Tensor, *, shape: Shape) -> Tensor | None:
            turn = x.value.op
            if turn is None or turn.name != "transpose" or turn.attributes["axes"] != (0, 2, 1):
                return None
            if len(shape) < 4 or shape[:2] != x.shape[:2]:
                return None
            last = (0, *range(2, len(shape)), 1)
            return self.restored(Permuted(reshaped(Tensor(turn.operands[0]), _permuted(shape, last)), last))

        return of_tokens

    def _with_permuted_operand(self, op: Operation) -> Sequence[Match]:
        if self._permuted.keys().isdisjoint(op.operands):
            return ()
        order = next(self._permuted[value].order for value in op.operands if value in self._permuted)
        form = self._forms(op, order)
        return () if form is None else (Match(op.results, op, (op, order, form), covered=(op,)),)

    def _in_operands_order(self, op: Operation, order: tuple[int, ...], form: Form) -> Tensor:
        operands = [self.in_order(x, order) if x.ndim == len(order) else Tensor(x) for x in op.operands]
        attributes = {**op.attributes, **form.attributes}
        if op.name in PRIMITIVE_TABLE:
            return self.restored(Permuted(emit(op.name, *operands, **attributes), form.order))
        values, gives = [x.value for x in operands], op.result.type.with_shape(_permuted(op.result.shape, form.order))
        new = scope.append(op.name, values, lambda at: Operation(op.name, values, [gives], attributes, (), at))
        return self.restored(Permuted(Tensor(new.result), form.order))


class _Sinking(Layouts):
    """Takes up the transposes that a program already has, and carries them through reshapes too."""

    def __init__(self, forms: Forms, sources: Callable[[Value], bool]) -> None:
        super().__init__(lambda op, order: None if op.name in ("transpose", "reshape") else forms(op, order))
        self._sources = sources

    def restored(self, permuted: Permuted) -> Tensor:
        shape = _permuted(permuted.tensor.shape, inverse_permutation(permuted.order))
        return super().restored(permuted) if _moves(shape, permuted.order) else reshaped(permuted.tensor, shape)

    def views(self) -> Rewrite:
        @peephole("transpose", "reshape")
        def of_permuted(op: Operation, x: Tensor, axes: Sequence[int] = (), shape: Shape = ()) -> Tensor | None:
            known = self._permuted.get(x.value)
            if known is None:
                if axes and self._sources(x.value):
                    self._permuted[op.result] = Permuted(x, inverse_permutation(axes))
                return None
            if axes:
                return self.restored(Permuted(known.tensor, tuple(map(axes.index, known.order))))
            order = _order_after_reshape(x.shape, known.order, shape)
            if order is None:
                return None
            return self.restored(Permuted(reshaped(known.tensor, _permuted(shape, order)), order))

        return of_permuted


def sink_transposes(
    block: Block,
    edits: Transaction,
    forms: Forms,
    is_fixed: Callable[[Value], bool],
    is_anchor: Callable[[Value], bool],
) -> None:
    """Move transposes towards the results, so that they meet and cancel. Sizes must be static.

    It tries those of the anchors, the results of ops that dictate a layout, and then all. It keeps what transposes the
    fewest elements, so it never does harm. A value that `is_fixed` is transposed for nothing.
    """

    def sink(sources: Callable[[Value], bool]) -> None:
        layouts = _Sinking(forms, sources)
        Driver([layouts.views(), layouts.propagation()], edits, once=True).run(block.ops)
        Driver([REWRITES["transpose"], REWRITES["reshape"]], edits, cse=True).run(block.ops)

    def cost() -> int:
        moved = (op.result for op in _needed(block) if op.name == "transpose")
        return sum(int(x.type.size) for x in moved if not is_fixed(x))

    for sources in (is_anchor, lambda x: not is_fixed(x)):
        savepoint, before = edits.savepoint(), cost()
        if before:
            sink(sources)
            if cost() >= before:
                edits.roll_back(savepoint)


def _needed(block: Block) -> Iterator[Operation]:
    values = set(block.results)
    for op in reversed(block.ops):
        if not values.isdisjoint(op.results):
            values.update(op.operands, op.captures())
            yield op


def _permuted(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def _moves(shape: Shape, order: Sequence[int]) -> bool:
    """Whether the transpose is more than a reshape."""
    kept = [axis for axis in order if shape[axis] != 1]
    return kept != sorted(kept)


def _order_after_reshape(old: Shape, order: Sequence[int], new: Shape) -> tuple[int, ...] | None:
    """The order in which the same elements hold the reshaped value. None if it merges axes that lie apart."""
    ends = [list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (old, new)]
    cuts = sorted(set(ends[0]) & set(ends[1]))
    # The axes between two cuts, on either side, hold the same elements.
    groups = [[next(cut for cut in cuts if cut >= end) for end in each] for each in ends]
    axes, arranged = [axis for axis in order if old[axis] != 1], []
    for cut, run in itertools.groupby(axes, groups[0].__getitem__):
        if list(run) != [axis for axis in sorted(axes) if groups[0][axis] == cut]:
            return None
        arranged += [axis for axis, size in enumerate(new) if size != 1 and groups[1][axis] == cut]
    rest = iter(arranged)
    return tuple(axis if size == 1 else next(rest) for axis, size in enumerate(new))
