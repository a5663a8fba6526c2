"""Which values of a block get a loop of their own. Every other is computed inside the loops of its users."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict

from pir import Block, Operation, Value
from pir.primitive import PRIMITIVE_TABLE
from pir.primitives.reductions import REDUCTIONS
from pirkit.backend.loops.forms import PANEL_PRODUCT, InPlace
from pirkit.backend.rewriting.selection import SELECTION

WRITES = frozenset({"update_slice", "scatter"})

ALIASES = frozenset({"reshape", "barrier"})
_STRIDED_VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "unfold"})
_VIEWS = _STRIDED_VIEWS | {"pad"}
_SELECTIONS = frozenset({"slice", "pad", "unfold", "gather"})
_SOURCES = frozenset({"constant", "iota", "dim_value"})
_OWN_LOOP = frozenset({*REDUCTIONS, *WRITES, "cumsum", "concat", "fold", SELECTION, PANEL_PRODUCT})
_IN_KERNELS = ALIASES | _VIEWS | _SOURCES | _OWN_LOOP | {"gather", "require"}

_MOST_INLINED_OPS = 64
_MOST_TURNED_OPS = 12
_MOST_CHEAP_COST = 6
_MOST_REPEATED_COST = 24


def is_elementwise(op: Operation) -> bool:
    return op.name in PRIMITIVE_TABLE and PRIMITIVE_TABLE[op.name].scalar is not None


def runs_on_host(op: Operation) -> bool:
    return op.name not in _IN_KERNELS and not is_elementwise(op)


class Storage:
    """The values that are *stored*: computed once and read by position, be it from memory or within one kernel.

    It never changes once it is built. To store one more value gives a new Storage.
    """

    def __init__(self, block: Block) -> None:
        self._block = block
        self._stored: set[Value] = set()
        # Those that are added later, numbered. The copies share the table, and each sees only its first entries.
        self._added: dict[Value, int] = {}
        self._added_count = 0
        ops = block.ops
        for result in block.results:
            self._store(result)
        self._store_around_products(ops)
        self._store_running_totals(ops)
        self._store_what_needs_memory(ops)
        self._store_what_would_repeat_or_skip(ops)
        self._store_long_expressions(ops)
        self._store_what_writes_read(ops)
        self._store_what_is_read_before_writes(ops)

    def home(self, value: Value) -> Value:
        """The value whose buffer holds `value`."""
        while value.op and value.op.name in ALIASES and value.op.block is self._block:
            value = value.op.operands[0]
        return value

    def including(self, value: Value) -> Storage:
        assert self._added_count == len(self._added), "only the latest Storage can be extended"
        extended = copy.copy(self)
        self._added[self.home(value)] = self._added_count
        extended._added_count += 1
        return extended

    def __contains__(self, value: Value) -> bool:
        if value in self._stored or value.op is None or value.op.block is not self._block:
            return True
        return self._added.get(value, self._added_count) < self._added_count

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

    def _store(self, value: Value) -> None:
        self._stored.add(self.home(value))

    def _store_what_needs_memory(self, ops: list[Operation]) -> None:
        for op in ops:
            if runs_on_host(op) or op.name == "barrier":
                self._stored.update(op.results)
                for operand in (*op.operands, *op.captures()):
                    self._store(operand)
            elif op.name in _OWN_LOOP or (op.name == "constant" and op.result.type.size != 1):
                self._stored.add(op.result)

    def _store_what_would_repeat_or_skip(self, ops: list[Operation]) -> None:
        """From the last op back, since both depend on which of a value's users are stored.

        A gather must not skip an element, or an index that is out of range would go unnoticed.
        """
        costs = _costs_to_recompute(ops)
        evaluations: Counter[Value] = Counter()  # of one element, were the value computed in its users
        partly_read: set[Value] = set()
        for op in reversed(ops):
            if not op.results or runs_on_host(op) or op.name == "barrier":
                continue
            value = op.result
            is_cheap = value in costs and costs[value] * evaluations[value] <= _MOST_REPEATED_COST
            would_repeat = evaluations[value] > 1 and op.name not in _VIEWS and not is_cheap
            if would_repeat or (op.name == "gather" and value in partly_read):
                self._stored.add(value)
            if value in partly_read and value not in self._stored:
                partly_read.update(op.operands)
            elif op.name in _SELECTIONS:
                partly_read.add(op.operands[0])
            count = 1 if value in self._stored else min(evaluations[value], _MOST_REPEATED_COST)
            for operand in dict.fromkeys(op.operands):
                evaluations[operand] += count * _reads_of_each_element(op, operand)

    def _store_around_products(self, ops: list[Operation]) -> None:
        """A product reads memory. Arithmetic on it is free in its kernel, so that does not wait for a rearrangement."""
        follows_product: set[Value] = set()
        for op in ops:
            if op.name == PANEL_PRODUCT:
                follows_product.add(op.result)
                for number, operand in enumerate(op.operands):
                    takes_views = _takes_views(op, number)
                    while takes_views and operand.op and operand.op.name in _STRIDED_VIEWS and operand not in self:
                        operand = operand.op.operands[0]
                    self._store(operand)
            elif not follows_product.isdisjoint(op.operands):
                if op.name == "cast" and op.result.dtype.itemsize == 1:
                    self._store(op.result)  # the narrowest that other kernels can read
                elif op.name == "reshape" or is_elementwise(op):
                    follows_product.add(op.result)
                elif op.name in _VIEWS:
                    self._store(op.operands[0])

    def _store_running_totals(self, ops: list[Operation]) -> None:
        """A sum of many products, as a shared weight's gradient is, would otherwise keep them all until the last."""
        terms: set[Value] = set()
        for op in ops:
            is_passed_on = op.name in ("add", "cast", "reshape", "transpose") and not terms.isdisjoint(op.operands)
            if op.name == PANEL_PRODUCT or is_passed_on:
                terms.add(op.result)
            if op.name == "add" and terms.issuperset(op.operands):
                self._stored.update(
                    x for x in op.operands if x.op and x.op.name == "add" and terms.issuperset(x.op.operands)
                )

    def _store_long_expressions(self, ops: list[Operation]) -> None:
        lengths: Counter[Value] = Counter()
        for op in ops:
            if op.name == "transpose" and lengths[op.operands[0]] > _MOST_TURNED_OPS and _moves_last_axis(op):
                self._store(op.operands[0])  # or each of its loads would be strided
                del lengths[op.operands[0]]
            if len(op.results) == 1 and op.result not in self:
                lengths[op.result] = 1 + sum(lengths[operand] for operand in dict.fromkeys(op.operands))
                if lengths[op.result] > _MOST_INLINED_OPS:
                    self._store(op.result)
                    del lengths[op.result]

    def _store_what_writes_read(self, ops: list[Operation]) -> None:
        """A write can be in place only if it does not read what it overwrites."""
        for op in ops:
            if op.name in WRITES and self.home(op.operands[0]) in self:
                for operand in op.operands[1:]:
                    self._store(operand)

    def _store_what_is_read_before_writes(self, ops: list[Operation]) -> None:
        """Or a part that was read earlier might be computed in a later user, and keep the old value alive."""
        parts: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in ops:
            if op.name in ("gather", "slice"):
                parts[self.home(op.operands[0])].append(op.result)
            elif op.name in WRITES or any(inner.name in WRITES for region in op.regions for inner in region.walk()):
                for target in (*op.operands, *op.captures()) if op.regions else op.operands[:1]:
                    if self.home(target) in self:
                        self._stored.update(parts.pop(self.home(target), ()))


def _takes_views(product: Operation, operand: int) -> bool:
    attributes = product.attributes
    is_span = attributes.get("has_span") and operand >= len(product.operands) - 2
    return bool(is_span or isinstance(attributes["form"], InPlace) or (operand == 0 and "depth" not in attributes))


def _moves_last_axis(transpose: Operation) -> bool:
    return transpose.attributes["axes"][-1:] != (transpose.result.ndim - 1,)


def _reads_of_each_element(op: Operation, operand: Value) -> int:
    """Roughly. What a broadcast repeats is mostly hoisted out of the innermost loop, so that counts as two."""
    if op.name == "unfold" or (op.name == "gather" and operand is op.operands[0]):
        return _MOST_REPEATED_COST
    if op.name in ("broadcast", "gather"):
        return 1 if operand.type.size == op.result.type.size else 2
    if op.name == "scatter" and operand in op.operands[2:]:
        return 1 if operand.type.size == op.operands[1].type.size else 2
    return 1


def _costs_to_recompute(ops: list[Operation]) -> dict[Value, int]:
    """For the values that are cheaper to compute again than to store: short formulas that load one tensor at most.

    Scalars, positions and what is broadcast do not count as loads. With no load at all, as in a causal mask, a formula
    is free: stored, it could outgrow every tensor around it.
    """
    costs: dict[Value, int] = {}
    loads: dict[Value, frozenset[Value]] = {}
    for op in ops:
        if op.name not in _VIEWS and op.name not in ("iota", "dim_value") and not is_elementwise(op):
            continue
        is_scalar = op.result.type.size == 1  # computed outside the loops, so only its length counts
        cost = 0 if not is_elementwise(op) else 1 if is_scalar else PRIMITIVE_TABLE[op.name].cost
        tensors = frozenset().union(*(loads.get(operand, {operand}) for operand in op.operands))
        if is_scalar or (op.name == "broadcast" and op.operands[0].type.size != op.result.type.size):
            tensors = frozenset()
        cost += sum(costs.get(operand, 0) for operand in set(op.operands))
        # What it is computed from would be stored in its place: a mask takes less room than the bits behind it.
        narrows = any(t.op and is_elementwise(t.op) and t.dtype.itemsize > op.result.dtype.itemsize for t in tensors)
        if cost <= _MOST_CHEAP_COST and len(tensors) <= 1 and not narrows:
            costs[op.result], loads[op.result] = cost, tensors
    return {value: cost if loads[value] else 0 for value, cost in costs.items()}
