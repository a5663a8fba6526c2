"""A weight that runs read only in its packed form can be made again from that, so it need not be held twice."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Value
from pir.copying import Copier
from pir.dtypes import Array
from pir.ops.movement import inverse_permutation
from pirkit.backend.rewriting.fixed import Prelude

_LEAST_ELEMENTS = 1 << 14  # a smaller weight is not worth a prelude of its own


def with_rearrangements_apart(prelude: Prelude) -> list[Prelude]:
    """A prelude for each large source that is only rearranged, with its `inverse`, and last one for all the rest."""
    block, parts = prelude.block, []
    sources = dict(zip(block.arguments, prelude.sources, strict=True))
    products = dict(zip(block.results, prelude.products, strict=True))
    for argument, source in sources.items():
        ops = _rearranging_ops(argument)
        is_only_rearranged = ops and not source.users and ops[-1].result.users == [block.terminator]
        if is_only_rearranged and source.type.size >= _LEAST_ELEMENTS:
            own = _block_of(ops)
            inverse = functools.partial(_undone, [op for op in own.ops if op.operands])
            parts.append(Prelude(own, [source], [products.pop(ops[-1].result)], inverse))
    block.results = list(products)
    remove_dead_ops(block)
    block.remove_arguments([argument for argument in block.arguments if not argument.users])
    return [*parts, Prelude(block, [sources[argument] for argument in block.arguments], list(products.values()))]


def _rearranging_ops(value: Value) -> list[Operation]:
    """The chain from `value` on in which each op is the only user of the last, and keeps every element."""
    ops = []
    while len(value.users) == 1 and _keeps_every_element(op := value.users[0]) and op.operands[0] is value:
        ops.append(op)
        value = op.result
    return ops


def _keeps_every_element(op: Operation) -> bool:
    if op.name == "pad":
        fill, amounts = op.operands[1].op, op.attributes["low"] + op.attributes["high"]
        return fill is not None and fill.name == "constant" and all(amount >= 0 for amount in amounts)
    return op.name in ("reshape", "transpose")


def _block_of(ops: Sequence[Operation]) -> Block:
    block, argument = Block(), ops[0].operands[0]
    copier = Copier({argument: block.add_argument(argument.type)})
    for op in ops:
        for fill in filter(None, (operand.op for operand in op.operands[1:])):
            copier.op(fill, block)
        copier.op(op, block)
    block.results = [copier.values[ops[-1].result]]
    return block


def _undone(ops: Sequence[Operation], array: Array) -> Array:
    for op in reversed(ops):
        shape = op.operands[0].shape
        if op.name == "transpose":
            array = array.transpose(inverse_permutation(op.attributes["axes"]))
        elif op.name == "pad":
            array = array[tuple(slice(low, low + size) for low, size in zip(op.attributes["low"], shape, strict=True))]
        else:
            array = array.reshape(shape)
    return np.array(array, order="C")
