"""Keeping the channels last from one conv to the next, by moving the transposes between them out of the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pir import Operation, Tensor, Value
from pir.ops.movement import inverse_permutation, reshaped, transposed
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import Custom, Match, Rewrite
from pir.tensor import emit
from pirkit.backend.rewriting.built import Built

_PER_AXIS_ATTRIBUTES = {"pad": ("low", "high"), "slice": ("starts", "sizes", "steps")}


class Permuted(NamedTuple):
    """A value as it is really computed: `tensor` is its transpose by `order`."""

    tensor: Tensor
    order: tuple[int, ...]


class Layouts:
    def __init__(self) -> None:
        self._permuted: dict[Value, Permuted] = {}
        self._transposes = Built()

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

    def _with_permuted_operand(self, op: Operation) -> Sequence[Match]:
        if self._permuted.keys().isdisjoint(op.operands):
            return ()
        order = next(self._permuted[value].order for value in op.operands if value in self._permuted)
        change = _permuted_form(op, order)
        return () if change is None else (Match(op.results, op, (op, order, *change), covered=(op,)),)

    def _in_operands_order(
        self, op: Operation, order: tuple[int, ...], attributes: dict[str, Any], result_order: tuple[int, ...]
    ) -> Tensor:
        operands = [self.in_order(value, order) if value.ndim else Tensor(value) for value in op.operands]
        return self.restored(Permuted(emit(op.name, *operands, **{**op.attributes, **attributes}), result_order))


def _permuted_form(op: Operation, order: tuple[int, ...]) -> tuple[dict[str, Any], tuple[int, ...]] | None:
    """The attributes that change, and the order of the result."""
    attributes = op.attributes
    if PRIMITIVE_TABLE[op.name].scalar:
        return {}, order
    if op.name in _PER_AXIS_ATTRIBUTES:
        return {name: tuple(attributes[name][axis] for axis in order) for name in _PER_AXIS_ATTRIBUTES[op.name]}, order
    if op.name == "concat":
        return {"axis": order.index(attributes["axis"])}, order
    if op.name == "unfold" or op.name.startswith("reduce_"):
        axes = tuple(order.index(axis) for axis in attributes["axes"])
        if op.name != "unfold":
            kept = [axis for axis in order if axis not in attributes["axes"]]
            return {"axes": tuple(sorted(axes))}, tuple(sorted(kept).index(axis) for axis in kept)
        if list(axes) == sorted(axes):
            return {"axes": axes}, (*order, *range(len(order), op.result.ndim))
    return None
