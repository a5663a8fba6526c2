"""Which values of a block get a loop of their own. Every other is computed inside the loops of its users."""

from __future__ import annotations

from collections import Counter

from pir import Block, Operation, Value
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.rewriting.panels import PANEL_PRODUCT

REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "maximum", "reduce_min": "minimum"}
WRITES = frozenset({"update_slice", "scatter"})

_ALIASES = frozenset({"reshape", "barrier"})
_VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "pad", "unfold"})
_SOURCES = frozenset({"constant", "iota", "dim_value"})
_OWN_LOOP = frozenset({*REDUCTIONS, *WRITES, "cumsum", "concat", "fold", PANEL_PRODUCT})
_IN_KERNELS = _ALIASES | _VIEWS | _SOURCES | _OWN_LOOP | {"gather", "require"}

_MOST_INLINED_OPS = 64
_MOST_REPEATED_COST = 10


def is_elementwise(op: Operation) -> bool:
    return op.name in PRIMITIVE_TABLE and PRIMITIVE_TABLE[op.name].scalar is not None


def runs_on_host(op: Operation) -> bool:
    return op.name not in _IN_KERNELS and not is_elementwise(op)


class Storage:
    """The values that are *stored*: computed once and read by position, be it from memory or within one kernel."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._stored: set[Value] = set()
        ops = block.ops
        for result in block.results:
            self.store(result)
        self._store_what_would_repeat(ops)
        self._store_product_epilogues(ops)
        self._store_long_expressions(ops)
        self._store_what_writes_read(ops)

    def home(self, value: Value) -> Value:
        """The value whose buffer holds `value`."""
        while value.op and value.op.name in _ALIASES and value.op.block is self._block:
            value = value.op.operands[0]
        return value

    def store(self, value: Value) -> None:
        self._stored.add(self.home(value))

    def __contains__(self, value: Value) -> bool:
        return value in self._stored or value.op is None or value.op.block is not self._block

    def sources(self, op: Operation) -> list[Value]:
        """The stored values that `op` reads, directly or through those that are not."""
        seen: dict[Value, None] = {}
        pending = list(op.operands)
        while pending:
            value = pending.pop()
            if value not in seen:
                seen[value] = None
                if value.op and value not in self:
                    pending += value.op.operands
        return [value for value in seen if value in self]

    def _store_what_would_repeat(self, ops: list[Operation]) -> None:
        cheap = _cheap_values(ops)
        evaluations: Counter[Value] = Counter()  # of one element, were the value computed in its users
        for op in reversed(ops):
            if runs_on_host(op) or op.name == "barrier":
                self._stored.update(op.results)
                for operand in (*op.operands, *op.captures()):
                    self.store(operand)
            elif op.results:
                value = op.result
                is_table = op.name == "constant" and value.type.size != 1
                repeats = evaluations[value] > 1 and op.name not in _VIEWS and value not in cheap
                if op.name in _OWN_LOOP or is_table or repeats:
                    self._stored.add(value)
                count = 1 if value in self._stored else min(evaluations[value], 2)
                for operand in dict.fromkeys(op.operands):
                    evaluations[operand] += count * (2 if _reads_repeatedly(op, operand) else 1)
                for table in op.operands[1:] if op.name == PANEL_PRODUCT else ():
                    self.store(table)

    def _store_product_epilogues(self, ops: list[Operation]) -> None:
        """Arithmetic on a product is free in the product's kernel, so it is not put off until after a rearrangement."""
        follows_product: set[Value] = set()
        for op in ops:
            if op.name == PANEL_PRODUCT:
                follows_product.add(op.result)
            elif not follows_product.isdisjoint(op.operands):
                if op.name == "reshape" or is_elementwise(op):
                    follows_product.add(op.result)
                elif op.name in _VIEWS:
                    self.store(op.operands[0])

    def _store_long_expressions(self, ops: list[Operation]) -> None:
        lengths: Counter[Value] = Counter()
        for op in ops:
            if len(op.results) == 1 and op.result not in self:
                lengths[op.result] = 1 + sum(lengths[operand] for operand in dict.fromkeys(op.operands))
                if lengths[op.result] > _MOST_INLINED_OPS:
                    self.store(op.result)
                    del lengths[op.result]

    def _store_what_writes_read(self, ops: list[Operation]) -> None:
        """A write can be in place only if it does not read what it overwrites."""
        for op in ops:
            if op.name in WRITES and self.home(op.operands[0]) in self:
                for operand in op.operands[1:]:
                    self.store(operand)


def _reads_repeatedly(op: Operation, operand: Value) -> bool:
    if op.name in ("broadcast", "gather"):
        return operand.type.size != op.result.type.size or (op.name == "gather" and operand is op.operands[0])
    if op.name == "scatter":
        return operand in op.operands[2:] and operand.type.size != op.operands[1].type.size
    return op.name in ("unfold", PANEL_PRODUCT)


def _cheap_values(ops: list[Operation]) -> set[Value]:
    """What costs less to compute again than to load: short formulas of scalars and of positions."""
    costs: dict[Value, int] = {}
    for op in ops:
        if op.name in _VIEWS or op.name in _SOURCES or is_elementwise(op):
            is_scalar = op.result.type.size == 1  # computed outside the loops, so only its length counts
            cost = 0 if not is_elementwise(op) else 1 if is_scalar else PRIMITIVE_TABLE[op.name].cost
            for operand in op.operands:
                cost += costs.get(operand, 0 if operand.type.size == 1 else _MOST_REPEATED_COST + 1)
            if cost <= _MOST_REPEATED_COST and (op.name != "constant" or is_scalar):
                costs[op.result] = cost
    return set(costs)
