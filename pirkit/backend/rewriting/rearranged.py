"""A weight that runs read only in its packed form can be made again from that, so it need not be held twice."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Value
from pir.copying import Copier
from pir.dtypes import Array
from pir.ops.movement import inverse_permutation
from pir.rewrite import uniform_value
from pirkit.backend.rewriting.fixed import Prelude
from pirkit.backend.rewriting.sub_bytes import shared_codes, unshared

_LEAST_ELEMENTS = 1 << 14  # a smaller weight is not worth a prelude of its own


def with_rearrangements_apart(prelude: Prelude) -> list[Prelude]:
    """First a prelude for all the rest, then one for each large source that is rearranged, with its `inverse`."""
    block, parts = prelude.block, []
    sources = dict(zip(block.arguments, prelude.sources, strict=True))
    products = dict(zip(block.results, prelude.products, strict=True))
    unread = {argument for argument, source in sources.items() if not source.users}
    for result in block.results:
        ops = _rearranging_ops(result)
        if ops and (argument := _source(ops[0])) in unread and argument.type.size >= _LEAST_ELEMENTS:
            unread.remove(argument)
            own = _block_of(ops)
            inverse = functools.partial(_undone, own.results[0])
            parts.append(Prelude(own, [sources[argument]], [products.pop(result)], inverse))
    block.results = list(products)
    remove_dead_ops(block)
    block.remove_arguments([argument for argument in block.arguments if not argument.users])
    return [Prelude(block, [sources[argument] for argument in block.arguments], list(products.values())), *parts]


def _rearranging_ops(value: Value) -> list[Operation]:
    """The chain of ops that ends in `value`, each of which keeps every element."""
    ops: list[Operation] = []
    while value.op and _keeps_every_element(value.op):
        ops.insert(0, value.op)
        value = _source(value.op)
    return ops


def _source(op: Operation) -> Value:
    return shared_codes(op) or op.operands[0]


def _keeps_every_element(op: Operation) -> bool:
    if op.name == "reduce_sum":
        return shared_codes(op) is not None
    if op.name not in _UNDONE or any(uniform_value(operand) is None for operand in op.operands[1:]):
        return False
    return op.name != "pad" or all(amount >= 0 for amount in op.attributes["low"] + op.attributes["high"])


def _block_of(ops: Sequence[Operation]) -> Block:
    block, argument = Block(), _source(ops[0])
    copier = Copier({argument: block.add_argument(argument.type)})

    def copy(op: Operation) -> None:
        for operand in op.operands:
            if operand.op and operand not in copier.values:
                copy(operand.op)
        copier.op(op, block)

    copy(ops[-1])
    block.results = [copier.values[ops[-1].result]]
    return block


def _undone(result: Value, array: Array) -> Array:
    for op in reversed(_rearranging_ops(result)):
        array = _UNDONE[op.name](op, array)
    return np.array(array, order="C")


def _unpadded(op: Operation, array: Array) -> Array:
    ends = zip(op.attributes["low"], op.operands[0].shape, strict=True)
    return array[tuple(slice(low, low + size) for low, size in ends)]


_UNDONE: dict[str, Callable[[Operation, Array], Array]] = {
    "reshape": lambda op, array: array.reshape(op.operands[0].shape),
    "transpose": lambda op, array: array.transpose(inverse_permutation(op.attributes["axes"])),
    "pad": _unpadded,
    "reduce_sum": lambda op, array: unshared(_source(op), array),
    "bitcast": lambda op, array: array.view(op.operands[0].dtype),
    "xor": lambda op, array: array ^ uniform_value(op.operands[1]),
}
