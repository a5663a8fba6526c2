"""The last steps on a legal program: its transposes cancel, and its movements become TOSA's ops."""

from __future__ import annotations

import functools
from typing import Any

from passes.layout import Form, primitive_form, sink_transposes
from passes.legalize.constants import Constants
from passes.legalize.walk import Walk, erase_dead
from passes.rewrites import REWRITES
from pir import Operation, Tensor, Value
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import Driver, Rewrite, peephole, uniform_value
from pir.tensor import emit
from pirkit.formats.mlir.attributes import DenseArray
from pirkit.formats.mlir.tosa.layers import CHANNELS_LAST
from pirkit.formats.mlir.tosa.limits import MOVEMENTS
from pirkit.formats.mlir.tosa.ops import INT32, PREFIX, const_shape, i32, number, sizes, tosa

_HAVE_A_LAYOUT = CHANNELS_LAST | {"tosa.matmul", "tosa.gather", "tosa.scatter"}


def finish(walk: Walk) -> None:
    entry, edits, constants = walk.progress.prog.entry, walk.progress.edits, walk.progress.constants
    sink_transposes(entry, edits, _form, constants.is_fixed, _is_channels_last)
    erase_dead(entry, edits, False)
    simplifications = [REWRITES[name] for name in MOVEMENTS]
    Driver([*simplifications, _folding(constants)], edits, cse=True).run(entry.ops)
    erase_dead(entry, edits, False)
    Driver([_movement], edits, once=True).run(entry.ops)
    Driver([], edits, cse=True).run(entry.ops)
    _give_results_ops(walk)


def _is_channels_last(value: Value) -> bool:
    while value.op and value.op.name == "reshape":
        value = value.op.operands[0]
    return value.op is not None and (value.op.name in CHANNELS_LAST or bool(value.op.attributes.get("per_channel")))


def _form(op: Operation, order: tuple[int, ...]) -> Form | None:
    if op.name in PRIMITIVE_TABLE:
        return primitive_form(op, order)
    if op.name in _HAVE_A_LAYOUT or op.attributes.get("per_channel"):
        return None
    if "axis" not in op.attributes:
        return Form({}, order)
    axis = op.attributes["axis"].value
    rest = tuple(each - (each > axis) for each in order if each != axis)
    return Form({"axis": i32(order.index(axis))}, rest if op.name == "tosa.argmax" else order)


def _folding(constants: Constants) -> Rewrite:
    @peephole("transpose", "reshape", "broadcast")
    def folded(op: Operation, x: Tensor, **_: Any) -> Tensor | None:
        arrays = (
            constants.arrays(op.results) if x.size == op.result.type.size and constants.is_worth_folding(op) else None
        )
        return None if arrays is None else emit("constant", value=arrays[0])

    return folded


def _reshaped(x: Tensor, shape: Any) -> Tensor:
    return x if x.shape == tuple(shape) else tosa("reshape", x, const_shape(shape), gives=x.type.with_shape(shape))


@peephole(*MOVEMENTS)
def _movement(op: Operation, *operands: Tensor, **given: Any) -> Tensor:
    x, shape = operands[0], sizes(op.result.type)
    match op.name:
        case "reshape":
            return _reshaped(x, shape)
        case "transpose":
            return tosa("transpose", x, perms=DenseArray(given["axes"], INT32))
        case "broadcast":
            x = _reshaped(x, [1] * (len(shape) - x.ndim) + sizes(x))
            times = [size // own for size, own in zip(shape, sizes(x), strict=True)]
            return tosa("tile", x, const_shape(times)) if max(times) > 1 else x
        case "slice":
            return tosa("slice", x, const_shape(given["starts"]), const_shape(shape))
        case "pad":
            amounts = (amount for pair in zip(given["low"], given["high"], strict=True) for amount in pair)
            return tosa("pad", x, const_shape(amounts), number(uniform_value(operands[1].value), x.dtype))
        case _:
            return tosa("concat", *operands, axis=i32(given["axis"]))


def _give_results_ops(walk: Walk) -> None:
    """The serialised form names a tensor by what it is, so it cannot be an argument and a result, or two results."""
    end, seen = walk.progress.prog.entry.terminator, set()
    for position, result in enumerate(end.operands):
        source = result
        while source.op and not source.op.name.startswith(PREFIX) and source.op.operands:  # a cast that will go
            source = source.op.operands[0]
        if source.op is None or source in seen:
            copy = walk.progress.insert(Operation("tosa.identity", [result], [result.type]), end)
            walk.progress.edits.on_roll_back(functools.partial(end.splice_operand, position, result))
            end.splice_operand(position, copy.result)
        seen.add(source)
