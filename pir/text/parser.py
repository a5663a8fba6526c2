"""Reading a program's text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pir.attributes import Slot, nested_items
from pir.collector import collector_paused
from pir.composite import MAX_NESTING
from pir.dims import SymDim
from pir.dtypes import Array
from pir.errors import FormatError, Location, PirError, did_you_mean
from pir.ir import Block, Operation, RuleBody, Value
from pir.ops.random import KEY_TYPE
from pir.primitive import PRIMITIVE_TABLE
from pir.program import ArgumentRole, Program, ResultRole
from pir.reserved import RESERVED, composite_name
from pir.text.literals import LiteralReader
from pir.text.tokens import END_OF_LINE, END_OF_TEXT, Tokens
from pir.types import TensorType
from pir.verifier import verify

_ARGUMENT_ROLES: dict[str, ArgumentRole] = {"input": "input", "parameter": "parameter", "buffer": "buffer"}
_RESULT_ROLES: dict[str, ResultRole] = {"output": "output", "update": "update"}
_MOST_LOWERED_OPS = 20_000_000


def parse(text: str) -> Program:
    """The program that `str(program)` printed. Text holds no data of parameters or buffers: assign `.state`."""
    return parse_with_constants(text, {})


def parse_with_constants(text: str, stored: Mapping[str, Array]) -> Program:
    if not isinstance(text, str):
        raise FormatError(f"parse takes a program's text, not a {type(text).__name__}")
    tokens = Tokens(text)
    try:
        try:
            with collector_paused():
                program = _Parser(tokens, stored).program()
        except FormatError:
            raise
        except PirError as error:
            raise tokens.error(error.args[0]) from None
        verify(program)
    except RecursionError:
        raise tokens.error("the text is nested too deeply") from None
    return program


class _Parser:
    def __init__(self, tokens: Tokens, stored: Mapping[str, Array]) -> None:
        self._tokens = tokens
        self._literals = LiteralReader(tokens, stored)
        self._values: dict[str, Value] = {}
        self._bodies: dict[str, RuleBody] = {}
        self._extents: dict[RuleBody | None, tuple[int, int]] = {None: (0, 0)}

    def program(self) -> Program:
        tokens = self._tokens
        while tokens.accept("rule"):
            self._rule()
        tokens.expect("program")
        seed, sites = self._setting("seed"), self._setting("sites")
        program = Program(seed)
        program.random.sites = sites
        tokens.expect("{", END_OF_LINE)
        while not tokens.accept("}"):
            self._statement(program)
        tokens.expect(END_OF_LINE, END_OF_TEXT)
        self._extent(program.entry)
        return program

    def _setting(self, name: str) -> int:
        if not self._tokens.accept(name):
            return 0
        self._tokens.expect("=")
        return self._tokens.integer()

    def _statement(self, program: Program) -> None:
        tokens = self._tokens
        if tokens.next in _ARGUMENT_ROLES:
            role, name = _ARGUMENT_ROLES[tokens.take()], tokens.string()
            label, value_type = self._argument()
            self._define(label, program.declare(role, name, value_type, trainable=not tokens.accept("frozen")).value)
            if role != "input" and tokens.accept("feedable"):
                program.feedable.add(name)
        elif tokens.accept("key"):
            label, value_type = self._argument()
            if value_type != KEY_TYPE:
                raise tokens.error(f"the key must be {KEY_TYPE}, but is {value_type}")
            self._define(label, program.random.key())
        elif tokens.next in _RESULT_ROLES:
            result_role, name = _RESULT_ROLES[tokens.take()], tokens.string()
            if program.has_result(result_role, name):
                raise tokens.error(f"the {result_role} {name!r} stands twice")
            program.set_result(result_role, name, self._use())
        else:
            return self._op(program.entry)
        tokens.expect(END_OF_LINE)

    def _rule(self) -> None:
        tokens = self._tokens
        label = self._label("@")
        arguments, takes_key = self._literals.attributes(), tokens.accept("random")
        block = self._block()
        slots = [item.index for item in nested_items(arguments) if isinstance(item, Slot)]
        if label in self._bodies or sorted(slots) != list(range(len(block.arguments) - takes_key)):
            raise tokens.error(f"rule {label} stands twice, or its heading does not name each operand once")
        self._bodies[label] = RuleBody(block, arguments, takes_key)
        self._extents[self._bodies[label]] = self._extent(block)
        self._values.clear()

    def _extent(self, block: Block) -> tuple[int, int]:
        """How many ops lowering the block makes, and how deep its rules nest. A short text can stand for 2^60 ops."""
        extents = [self._extents[op.body] for op in block.walk()]
        count, depth = sum(ops + 1 for ops, _ in extents), max((depth for _, depth in extents), default=0)
        if count > _MOST_LOWERED_OPS or depth > MAX_NESTING:
            raise self._tokens.error(f"the rules expand to {count} ops, nested {depth} deep, which is too much to run")
        return count, depth + 1

    def _block(self, depth: int = 0) -> Block:
        tokens, block = self._tokens, Block()
        if depth > MAX_NESTING:
            raise tokens.error(f"regions are nested more than {MAX_NESTING} deep")
        for label, value_type in self._literals.enclosed("()", self._argument):
            self._define(label, block.add_argument(value_type))
        tokens.expect("{", END_OF_LINE)
        while not tokens.accept("yield"):
            self._op(block, depth)
        block.results = [] if tokens.next == END_OF_LINE else self._literals.separated(self._use)
        tokens.expect(END_OF_LINE, "}", END_OF_LINE)
        return block

    def _op(self, block: Block, depth: int = 0) -> None:
        tokens, literals = self._tokens, self._literals
        labels = []
        if tokens.next.startswith("%"):
            labels = literals.separated(self._label)
            tokens.expect("=")
        name = tokens.name()
        operands = literals.enclosed("()", self._use)
        attributes = literals.attributes() if tokens.next == "{" else {}
        if (body := self._body(name)) is None:
            self._check_primitive_attributes(attributes)
        else:
            name = composite_name(name)  # the file may be older than a primitive of this name
        types = literals.separated(literals.type) if tokens.accept(":") else []
        if len(types) != len(labels):
            raise tokens.error(f"{name} has {len(labels)} results, but {len(types)} types")
        source = tokens.string() if tokens.accept("at") else ""
        rules = tuple(literals.separated(tokens.name)) if tokens.accept("in") else ()
        tokens.expect(END_OF_LINE)
        regions = []
        while body is None and tokens.accept("region"):
            regions.append(self._block(depth + 1))
        op = block.insert(Operation(name, operands, types, attributes, regions, Location(source, rules), body))
        for label, result in zip(labels, op.results, strict=True):
            self._define(label, result)

    def _check_primitive_attributes(self, attributes: Mapping[str, Any]) -> None:
        """What type rules and kernels take for granted."""
        defines = attributes.get("defines", ())
        if not isinstance(defines, tuple) or not all(isinstance(symbol, SymDim) for symbol in defines):
            raise self._tokens.error("defines must list symbols, as in [dim($0)]")
        if any(type(item) is int and item.bit_length() > 64 for item in nested_items(attributes)):
            raise self._tokens.error("a primitive's attribute must fit in 64 bits")

    def _body(self, name: str) -> RuleBody | None:
        tokens = self._tokens
        if name in PRIMITIVE_TABLE and (name in RESERVED or not tokens.next.startswith("@")):
            return None
        if not tokens.next.startswith("@"):
            raise tokens.error(f"{name!r} is no primitive, and names no rule{did_you_mean(name, PRIMITIVE_TABLE)}")
        if (label := tokens.take()) not in self._bodies:
            raise tokens.error(f"rule {label} is not defined above")
        return self._bodies[label]

    def _label(self, mark: str = "%") -> str:
        if not self._tokens.next.startswith(mark):
            raise self._tokens.unexpected(f"a name such as {mark}0")
        return self._tokens.take()

    def _argument(self) -> tuple[str, TensorType]:
        label = self._label()
        self._tokens.expect(":")
        return label, self._literals.type()

    def _define(self, label: str, value: Value) -> None:
        if self._values.setdefault(label, value) is not value:
            raise self._tokens.error(f"{label} is defined twice")

    def _use(self) -> Value:
        if (label := self._label()) not in self._values:
            raise self._tokens.error(f"{label} is not defined above")
        return self._values[label]
