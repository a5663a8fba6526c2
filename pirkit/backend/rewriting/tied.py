"""An embedding that is also a product's weight is read from its panels, so that it need not be held twice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pir import Block, Operation, Tensor, Value
from pir.dims import Dim
from pir.ops import gather_axes
from pir.ops.movement import reshaped
from pir.rewrite import Driver, peephole
from pir.tensor import emit


def gather_from_panels(entry: Block, packed_weights: Mapping[tuple[Value, Dim], Value]) -> None:
    """`packed_weights` maps a weight[columns, inner] and its columns to panels[count, inner, width]."""
    packed = {(_unreshaped(weight), columns): panels for (weight, columns), panels in packed_weights.items()}

    @peephole("gather", keeps_requirements=True)
    def from_panels(op: Operation, x: Tensor, *indices: Tensor, **layout: Any) -> Tensor | None:
        weight, rows = _unreshaped(x.value), x.shape[0]
        panels = packed.get((weight, rows))
        if panels is None or weight.op or layout["axes"] != (0,) or panels.block is not entry:
            return None
        _move_to_start(panels, entry)
        count, width = panels.shape[0], panels.shape[-1]
        row = gather_axes(emit("iota", size=rows), indices, [0], wrap=layout["wrap"])  # which checks the index
        cube = reshaped(Tensor(panels), [count, x.size // rows, width])
        return reshaped(gather_axes(cube, [row // width, row % width], [0, 2], wrap=False), op.result.shape)

    Driver([from_panels], once=True).run(entry.ops)


def _unreshaped(value: Value) -> Value:
    while value.op and value.op.name == "reshape":
        value = value.op.operands[0]
    return value


def _move_to_start(value: Value, entry: Block) -> None:
    if value.op:
        if value.op is not (first := next(iter(entry))):
            value.op.move_before(first)
        for operand in value.op.operands:
            _move_to_start(operand, entry)
