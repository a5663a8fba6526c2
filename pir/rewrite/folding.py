"""The constant folder. It gives an array that broadcasts to a value's shape, so that a uniform value stays small."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pir.dtypes import Array
from pir.errors import PirError
from pir.interpreter import evaluate_primitive
from pir.ir import Operation, Value
from pir.ops.operands import full
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite.definition import Match, Rewrite
from pir.rewrite.matchers import Custom
from pir.tensor import Tensor

_MOST_NEW_ELEMENTS = 64


def uniform_value(value: Value) -> Array | None:
    """The 0-d array that every element of `value` is, if it is one constant element or a broadcast of that."""
    op = value.op
    while op and op.name in ("broadcast", "reshape"):
        op = op.operands[0].op
    if op and op.name == "constant" and op.attributes["value"].size == 1:
        scalar: Array = op.attributes["value"].reshape(())
        return scalar
    return None


def constant_value(value: Value, depth: int = 0) -> Array | None:
    """The content of a constant, of its broadcast, or of what at most `depth` ops in a row compute from those."""
    if (scalar := uniform_value(value)) is not None:
        return scalar
    op = value.op
    while op and op.name == "broadcast":
        op = op.operands[0].op
    if op and op.name == "constant":
        stored: Array = op.attributes["value"]
        return stored
    arrays = _constant_operands(op, depth - 1) if op and depth else None
    return None if op is None or arrays is None else evaluated(op, arrays)


def evaluated(op: Operation, arrays: Sequence[Array], most_new_elements: int = _MOST_NEW_ELEMENTS) -> Array | None:
    """The op's result, from arrays that broadcast to its operands.

    None if it depends on a symbolic size, if it is an error, which is raised if and when the op runs, or if it takes
    an array that is larger than both `most_new_elements` and what it is made from.
    """
    primitive = PRIMITIVE_TABLE.get(op.name)
    if primitive is None or primitive.structural or primitive.evaluate is None or op.defines or len(op.results) != 1:
        return None
    if primitive.scalar and all(array.size == 1 for array in arrays):
        arrays = [array.reshape(()) for array in arrays]
    elif op.mentioned_symbols() or any(operand.type.symbols for operand in op.operands):
        return None
    else:
        largest = max(int(value.type.size) for value in (*op.operands, op.result))
        if largest > max(sum(array.size for array in arrays), most_new_elements):
            return None
        shapes = ([int(size) for size in operand.shape] for operand in op.operands)
        arrays = list(map(np.broadcast_to, arrays, shapes))
    try:
        with np.errstate(all="ignore"):
            return evaluate_primitive(op, arrays, {})[0]
    except PirError:
        return None


def _constant_operands(op: Operation, depth: int) -> list[Array] | None:
    arrays = []
    for operand in op.operands:
        if (array := constant_value(operand, depth)) is None:
            return None
        arrays.append(array)
    return arrays


def _foldable(op: Operation) -> Sequence[Match]:
    for operand in op.operands:
        if operand.op is None or operand.op.name not in ("constant", "broadcast"):
            return ()
    arrays = None if op.body or op.name == "broadcast" else _constant_operands(op, 0)
    result = evaluated(op, arrays) if arrays else None
    return () if result is None else (Match(op.results, op, (op.result, result)),)


def _fold_constants(value: Value, content: Array) -> Tensor:
    return full(value.shape, content)


FOLD_CONSTANTS = Rewrite(_fold_constants, [Custom(None, _foldable)], bitwise=True)
