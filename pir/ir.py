"""Typed SSA: values, operations and blocks, and the edits that keep their use lists right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from pir.attributes import nested_items
from pir.dims import Shape, SymDim
from pir.dtypes import DType
from pir.errors import InvalidProgramError, Location, OutOfRangeError
from pir.types import TensorType

if TYPE_CHECKING:
    from pir.program import Program

_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})
_NOWHERE = Location()


class Use(NamedTuple):
    """Operand `position` of `op`. A block's results are the operands of its op named yield."""

    op: Operation
    position: int


class Value:
    """One SSA value: a result of `op`, or an argument of a block when `op` is None."""

    __slots__ = ("_block", "_successor", "_users", "op", "type")

    def __init__(self, type: TensorType, op: Operation | None = None, block: Block | None = None) -> None:
        self.type = type
        self.op = op
        self._block = block
        self._successor: Value | None = None
        self._users: dict[Operation, list[int]] = {}
        """For each op that uses this value, at which positions."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def block(self) -> Block | None:
        """The block that defines this value; None once its op is erased."""
        return self.op.block if self.op else self._block

    @property
    def users(self) -> list[Operation]:
        return list(self._users)

    @property
    def user_count(self) -> int:
        """In constant time, where `users` makes a copy."""
        return len(self._users)

    @property
    def uses(self) -> list[Use]:
        return [Use(op, position) for op, positions in self._users.items() for position in sorted(positions)]

    def replace_uses(self, new: Any) -> None:
        """Make every user of this value use `new`, a Value or Tensor of the same type, but for `new`'s own op."""
        new = _replacement(self, new)
        self._successor, new._successor = new, None
        for op in self.users:
            if op is not new.op and new is not self:
                positions, operands = self._users.pop(op), op._editable_operands()
                for position in positions:
                    operands[position] = new
                new._users.setdefault(op, []).extend(positions)

    def current(self) -> Value | None:
        """This value or, once it is erased, the one that took over its uses; None if none did."""
        value: Value | None = self
        while value and value.block is None:
            value = value._successor
        return value

    def __repr__(self) -> str:
        return f"<Value {self.type} from {self.op.name}>" if self.op else f"<Value {self.type}, an argument>"


def _replacement(old: Value, new: Any) -> Value:
    value = getattr(new, "value", new)
    if not isinstance(value, Value) or value.type != old.type or value.block is None:
        raise InvalidProgramError(f"a value of type {old.type} cannot be replaced by {new!r}")
    return value


@dataclass(frozen=True, eq=False)
class RuleBody:
    """What a composite op means: its rule, traced for its operand types. Equal calls share one; never edit it."""

    block: Block
    tensor_arguments: Mapping[str, Any]
    """The rule's arguments that hold tensors, with a `Slot` for each."""
    takes_key: bool
    """Whether the last operand is a random key, which is no argument of the rule."""

    @cached_property
    def defines(self) -> tuple[SymDim, ...]:
        """The symbols whose sizes its ops find in their data."""
        return tuple({symbol: None for op in self.block for symbol in op.defines})

    @cached_property
    def prints(self) -> bool:
        return any(op.prints for op in self.block)


class Operation:
    """One op: a primitive if its name is in `PRIMITIVES`, else a composite."""

    __slots__ = (
        "_next",
        "_operands",
        "_previous",
        "attributes",
        "block",
        "body",
        "location",
        "name",
        "regions",
        "results",
    )

    def __init__(
        self,
        name: str,
        operands: Sequence[Value],
        result_types: Iterable[TensorType],
        attributes: Mapping[str, Any] = _NO_ATTRIBUTES,
        regions: Sequence[Block] = (),
        location: Location = _NOWHERE,
        body: RuleBody | None = None,
    ) -> None:
        self.name = name
        self._operands: tuple[Value, ...] | list[Value] = tuple(operands)
        for position, value in enumerate(self._operands):
            value._users.setdefault(self, []).append(position)
        self.results = tuple([Value(result_type, self) for result_type in result_types])
        self.attributes = attributes if isinstance(attributes, MappingProxyType) else MappingProxyType(attributes)
        self.regions = tuple(regions)
        for region in regions:
            region.parent = self
        self.location = location
        self.body = body
        """What a composite means; None for a primitive."""
        self.block: Block | None = None
        self._previous = self._next = self

    @property
    def operands(self) -> tuple[Value, ...]:
        if isinstance(self._operands, list):
            self._operands = tuple(self._operands)
        return self._operands

    def _editable_operands(self) -> list[Value]:
        """They stay a list until they are read, so that each edit of an op with thousands of operands costs O(1)."""
        if isinstance(self._operands, tuple):
            self._operands = list(self._operands)
        return self._operands

    @property
    def result(self) -> Value:
        if len(self.results) != 1:
            raise InvalidProgramError(f"{self.name} has {len(self.results)} results; use .results")
        return self.results[0]

    @property
    def previous(self) -> Operation:
        """The ops of a block form a ring with its terminator."""
        return self._previous

    @property
    def next(self) -> Operation:
        return self._next

    @property
    def defines(self) -> tuple[SymDim, ...]:
        """The symbols whose sizes this op finds in its data."""
        return self.body.defines if self.body else self.attributes.get("defines", ())

    @property
    def prints(self) -> bool:
        """Whether it is or holds a debug_print, and so must run exactly once, whatever becomes of its results."""
        if self.body:
            return self.body.prints
        if self.regions and self.name != "custom_vjp":  # whose region does not run
            return any(op.prints for region in self.regions for op in region)
        return self.name == "debug_print"

    def mentioned_symbols(self) -> set[SymDim]:
        """The symbols in this op's attributes and result types."""
        items = [dim for result in self.results for dim in result.type.shape]
        if self.attributes:
            items += nested_items(tuple(self.attributes.values()))
        return {symbol for item in items if type(item) is SymDim for symbol in item.symbols}

    def captures(self) -> list[Value]:
        """The outer values that this op's regions use."""
        if not self.regions:
            return []
        blocks = {block: None for region in self.regions for block in region.nested_blocks()}
        used = (value for block in blocks for op in (*block, block.terminator) for value in op.operands)
        return list({value: None for value in used if value.block not in blocks})

    def set_operands(self, operands: Iterable[Value]) -> None:
        for value in self._operands:
            value._users.pop(self, None)
        self._operands = tuple(operands)
        for position, value in enumerate(self._operands):
            value._users.setdefault(self, []).append(position)

    def set_operand(self, position: int, value: Any) -> None:
        """Use `value`, a Value or Tensor of the same type, in place of one operand."""
        count = len(self._operands)
        if not -count <= position < count:
            raise OutOfRangeError(f"{self.name} has {count} operands, so none at position {position}")
        self.splice_operand(position % count, _replacement(self._operands[position], value))

    def splice_operand(self, position: int, value: Value) -> None:
        """Replace an operand by any value, or add one at the end, without touching the others' use lists."""
        operands = self._editable_operands()
        for old in operands[position : position + 1]:
            old._users[self].remove(position)
            if not old._users[self]:
                del old._users[self]
        operands[position : position + 1] = [value]
        value._users.setdefault(self, []).append(position)

    def adopt(self, values: Mapping[Value, Value]) -> None:
        """In place of some results, define values that another op did until now, so that handles to them stay valid."""
        for own, value in values.items():
            if own._users:
                own.replace_uses(value)
            value.op = self
        self.results = tuple([values.get(result, result) for result in self.results])

    def replace_with(self, *values: Any) -> None:
        """Replace each result by a Value or Tensor of its type, and erase this op."""
        if len(values) != len(self.results):
            raise InvalidProgramError(f"{self.name} has {len(self.results)} results, but {len(values)} replace them")
        if self.block is None:
            raise InvalidProgramError(f"{self.name} has been erased, so it cannot be replaced")
        replacements = [_replacement(old, new) for old, new in zip(self.results, values, strict=True)]
        if any(new.op and (new.op is self or any(v.op is self for v in new.op.operands)) for new in replacements):
            raise InvalidProgramError(f"{self.name} cannot be replaced by a value that is computed from its result")
        for old, new in zip(self.results, replacements, strict=True):
            old.replace_uses(new)
        self.erase()

    def move_before(self, other: Operation) -> None:
        """Take this op out of its place, with its uses, and put it before an op of any block."""
        assert other.block is not None
        if other is not self:
            self._previous._next, self._next._previous = self._next, self._previous
            other.block.insert(self, other)

    def erase(self) -> None:
        """Remove this op, whose results must be unused."""
        if self.block is None or self is self.block.terminator:
            raise InvalidProgramError(f"{self.name} is not among the ops of a block, so it cannot be erased")
        for result in self.results:
            if result.op is self and result._users:
                raise InvalidProgramError(f"{self.name} cannot be erased: {result.users[0].name} uses its result")
        for region in self.regions:
            region.discard()
        self.set_operands(())
        self._previous._next, self._next._previous = self._next, self._previous
        self.block = None

    def __repr__(self) -> str:
        return f"<Operation {self.name} -> {', '.join(str(result.type) for result in self.results)}>"


class Block:
    """Arguments, a list of ops and results. It is a program's entry, a region of `parent`, or a rule's body."""

    __slots__ = ("_program", "arguments", "parent", "terminator")

    def __init__(self, argument_types: Iterable[TensorType] = (), program: Program | None = None) -> None:
        self.arguments = [Value(argument_type, block=self) for argument_type in argument_types]
        self.parent: Operation | None = None
        self._program = program
        self.terminator = Operation("yield", (), ())  # closes the ring of ops, and uses the results
        self.terminator.block = self

    @property
    def results(self) -> tuple[Value, ...]:
        return self.terminator.operands

    @results.setter
    def results(self, values: Iterable[Value]) -> None:
        self.terminator.set_operands(values)

    @property
    def ops(self) -> list[Operation]:
        """The ops as they are now; the block may be edited while the list is read."""
        found = []
        op = self.terminator._next
        while op is not self.terminator:
            found.append(op)
            op = op._next
        return found

    @property
    def program(self) -> Program | None:
        return self.ancestors()[-1]._program

    def __iter__(self) -> Iterator[Operation]:
        """The ops that were here when iteration began, less those erased since."""
        return (op for op in self.ops if op.block is self)

    def __reversed__(self) -> Iterator[Operation]:
        """Last op first, at no cost for those that are not reached. The block may not be edited meanwhile."""
        op = self.terminator
        while (op := op._previous) is not self.terminator:
            yield op

    def walk(self) -> Iterator[Operation]:
        """Every op, each before those of its regions. Ops may be inserted and erased meanwhile."""
        for op in self:
            yield op
            for region in op.regions:
                yield from region.walk()

    def nested_blocks(self) -> list[Block]:
        """This block and all the regions inside it."""
        return [self, *(region for op in self.walk() for region in op.regions)]

    def ancestors(self) -> list[Block]:
        """This block, then the blocks around it."""
        chain = [self]
        while chain[-1].parent and chain[-1].parent.block:
            chain.append(chain[-1].parent.block)
        return chain

    def add_argument(self, argument_type: TensorType) -> Value:
        self.arguments.append(Value(argument_type, block=self))
        return self.arguments[-1]

    def remove_arguments(self, unused: Iterable[Value]) -> None:
        doomed = set(unused)
        for argument in doomed:
            argument._block = None
        self.arguments = [argument for argument in self.arguments if argument not in doomed]

    def insert(self, op: Operation, before: Operation | None = None) -> Operation:
        """Link a new op in before another, or at the end."""
        before = before or self.terminator
        if before.block is not self:
            raise InvalidProgramError(f"cannot insert before {before.name}, which is no longer in the block")
        op.block, op._previous, op._next = self, before._previous, before
        op._previous._next = before._previous = op
        return op

    def discard(self) -> None:
        """Erase everything, which releases the outer values that the block uses."""
        self.results = ()
        for op in reversed(self.ops):
            op.erase()

    def __repr__(self) -> str:
        return f"<Block of {len(self.ops)} ops>"


class Insertions:
    """The ops that are inserted just before `end` from now on."""

    __slots__ = ("_end", "_last_old")

    def __init__(self, end: Operation) -> None:
        self._end, self._last_old = end, end._previous

    def ops(self) -> list[Operation]:
        found, op = [], self._end
        while (op := op._previous) is not self._last_old and op is not self._end:
            found.append(op)
        return found[::-1]
