"""What depends only on constants and on state that no run updates, such as packed weights, is computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from passes.pruning import remove_dead_ops
from pir import Block, Operation, Value
from pir.copying import Copier
from pir.dtypes import Array
from pir.primitive import PRIMITIVE_TABLE

_FREE = frozenset({"constant", "reshape", "broadcast", "iota", "dim_value"})
_SMALL = 1 << 16


class FixedValues:
    """Tells whether a value is the same at every run. Show it the ops in order."""

    def __init__(self, entry: Block, arguments: Iterable[Value]) -> None:
        self._entry = entry
        self._data: dict[Value, int] = {argument: _size(argument) for argument in arguments}
        self._computed: set[Value] = set()

    def __contains__(self, value: Value) -> bool:
        return value in self._data

    def note(self, op: Operation) -> None:
        if len(op.results) != 1 or not all(operand in self._data for operand in op.operands):
            return
        primitive = PRIMITIVE_TABLE.get(op.name)
        has_effects = primitive and (primitive.structural or primitive.evaluate is None or op.defines)
        may_fail_unseen = op.name in ("gather", "scatter") and op.block is not self._entry
        if not has_effects and not may_fail_unseen and not op.mentioned_symbols():
            behind = sum(self._data[operand] for operand in op.operands)
            self._data[op.result] = _size(op.result) if op.name == "constant" else min(_size(op.result), behind)
            if op.name not in _FREE or not self._computed.isdisjoint(op.operands):
                self._computed.add(op.result)

    def is_worth_keeping(self, value: Value) -> bool:
        """Whether it takes work to compute, and not much more room than what it is made of."""
        is_repetition = value.op is not None and value.op.name in ("broadcast", "reshape")
        words = _size(value) * min(value.dtype.itemsize, 4) // 4
        return value in self._computed and not is_repetition and words <= max(_SMALL, 4 * self._data[value])

    def is_computed(self, value: Value) -> bool:
        return value in self._computed


@dataclass(frozen=True, eq=False)
class Prelude:
    """A block that maps `sources`, arguments of the entry block, to `products`, the arguments added to it."""

    block: Block
    sources: list[Value]
    products: list[Value]
    inverse: Callable[[Array], Array] | None = None
    """If one source is only rearranged into one product: what gives the source back."""

    @property
    def product_bytes(self) -> list[int]:
        return [_size(product) * product.dtype.itemsize for product in self.products]


def hoist_fixed(entry: Block, arguments: Iterable[Value]) -> Prelude:
    fixed = FixedValues(entry, arguments)
    ops = list(entry.walk())
    for op in ops:
        fixed.note(op)
    users = [op for op in ops if not op.results or op.results[0] not in fixed]
    users += [block.terminator for block in entry.nested_blocks()]
    kept = _reached([value for op in users for value in op.operands if value in fixed], fixed)
    block = Block()
    sources = [argument for argument in entry.arguments if argument in fixed]
    copier = Copier({source: block.add_argument(source.type) for source in sources})
    for op in ops if kept else ():
        if op.results and op.results[0] in fixed:
            copier.op(op, block)
    block.results = [copier.values[value] for value in kept]
    products = [entry.add_argument(value.type) for value in kept]
    for value, product in zip(kept, products, strict=True):
        value.replace_uses(product)
    remove_dead_ops(block)
    remove_dead_ops(entry)
    used = [source for source in sources if copier.values[source].users]
    block.remove_arguments([argument for argument in block.arguments if not argument.users])
    return Prelude(block, used, products)


def _reached(pending: list[Value], fixed: FixedValues) -> list[Value]:
    """On each way back from these values, the first that is worth keeping."""
    seen: dict[Value, None] = {}
    while pending:
        value = pending.pop()
        if value not in seen:
            seen[value] = None
            if value.op and fixed.is_computed(value) and not fixed.is_worth_keeping(value):
                pending += value.op.operands
    return [value for value in reversed(seen) if fixed.is_worth_keeping(value)]


def _size(value: Value) -> int:
    size = value.type.size
    assert isinstance(size, int)
    return size
