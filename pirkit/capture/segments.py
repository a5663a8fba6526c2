"""Running the ops between two graph breaks. Equal segments compile once, whatever numbers Python put into them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pir import Block, Operation, Program, Value, dims, dtypes
from pir.attributes import attribute_key, map_dims
from pir.dims import Dim, SymDim
from pir.dtypes import Array
from pir.forks import ForkSafe
from pir.types import TensorType
from pirkit.compile import compile

_MAX_SEGMENTS = 1024

_standard_symbols: list[SymDim] = []
"""Every segment calls its data-dependent sizes by these names, so that equal segments look the same."""
_turns = ForkSafe()


class _Compiled(NamedTuple):
    outputs: frozenset[int]
    run: Callable[[dict[str, Array]], dict[str, Array]]


class Segments:
    """The compiled segments of one function."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, _Compiled] = {}

    def run(
        self, ops: Sequence[Operation], wanted: Sequence[Value], given: Mapping[Value, Array], sizes: dict[SymDim, int]
    ) -> dict[Value, Array]:
        """The arrays of `wanted`, from `given` ones. `sizes` gains the sizes that the ops find in their data."""
        copy = _Copy(given, sizes)
        values: dict[Value, Value] = {}
        copy.ops(ops, values, copy.program.entry)
        found = {symbol: copy.size_value(symbol) for op in ops for symbol in op.defines}
        numbers = {value: copy.numbers[values[value]] for value in wanted}
        needed = frozenset([*numbers.values(), *(copy.numbers[value] for value in found.values())])
        key = tuple(copy.key)
        compiled = self._compiled.pop(key, None)
        if compiled is None or not needed <= compiled.outputs:
            compiled = copy.compiled(needed | (compiled.outputs if compiled else frozenset()))
        with _turns.lock:
            self._compiled[key] = compiled  # the most recently used comes last
            if len(self._compiled) > _MAX_SEGMENTS:
                del self._compiled[next(iter(self._compiled))]
        outputs = compiled.run(copy.feed)
        sizes.update((symbol, int(outputs[f"out{copy.numbers[value]}"])) for symbol, value in found.items())
        return {value: outputs[f"out{number}"] for value, number in numbers.items()}


class _Copy:
    """A segment as a program of primitives whose constants are inputs, and a key that says all there is to it."""

    def __init__(self, given: Mapping[Value, Array], sizes: Mapping[SymDim, int]) -> None:
        self.program = Program()
        self.feed: dict[str, Array] = {}
        self.key: list[Hashable] = []
        self.numbers: dict[Value, int] = {}
        self._given, self._known_sizes = given, sizes
        self._renamed: dict[SymDim, Dim] = {}

    def compiled(self, outputs: frozenset[int]) -> _Compiled:
        for value, number in self.numbers.items():
            if number in outputs:
                self.program.set_result("output", f"out{number}", value)
        return _Compiled(outputs, compile(self.program))

    def size_value(self, symbol: SymDim) -> Value:
        op = Operation("dim_value", [], [TensorType(dtypes.INT64, ())], {"dim": self._dim(symbol)})
        self._number(self.program.entry.insert(op).results)
        return op.result

    def ops(self, ops: Sequence[Operation], values: dict[Value, Value], into: Block) -> None:
        for op in ops:
            operands = [self._operand(operand, values) for operand in op.operands]
            results: Sequence[Value]
            if op.body:
                inner = dict(zip(op.body.block.arguments, operands, strict=True))
                self.ops(op.body.block.ops, inner, into)
                results = [inner[result] for result in op.body.block.results]
            elif op.name == "constant":
                results = [self._input(op.attributes["value"])]
            elif op.name == "custom_vjp":
                results = operands[: len(op.results)]
            else:
                results = self._primitive(op, operands, values, into)
            values.update(zip(op.results, results, strict=True))

    def _primitive(self, op: Operation, operands: list[Value], values: dict[Value, Value], into: Block) -> Any:
        attributes = map_dims(self._dim, op.attributes)
        regions = [self._region(region, values) for region in op.regions]
        types = [self._type(result) for result in op.results]
        meaning = attributes | {"message": None}  # a requirement's text names symbols, which are new at each call
        self.key.append((op.name, attribute_key(meaning), *(self.numbers[operand] for operand in operands)))
        copy = into.insert(Operation(op.name, operands, types, attributes, regions, op.location))
        self._number(copy.results)
        return copy.results

    def _region(self, region: Block, values: dict[Value, Value]) -> Block:
        copy = Block(map(self._type, region.arguments))
        self.key.append(("region", *(argument.type for argument in copy.arguments)))
        self._number(copy.arguments)
        values.update(zip(region.arguments, copy.arguments, strict=True))
        self.ops(region.ops, values, copy)
        copy.results = [self._operand(result, values) for result in region.results]
        self.key.append(("yield", *(self.numbers[result] for result in copy.results)))
        return copy

    def _operand(self, value: Value, values: dict[Value, Value]) -> Value:
        if value not in values:
            values[value] = self._input(self._given[value])
        return values[value]

    def _input(self, array: Array) -> Value:
        name, input_type = f"in{len(self.feed)}", TensorType(array.dtype, array.shape)
        self.feed[name] = array
        self.key.append(input_type)
        value = self.program.declare("input", name, input_type).value
        self._number([value])
        return value

    def _number(self, values: Sequence[Value]) -> None:
        for value in values:
            self.numbers[value] = len(self.numbers)

    def _type(self, value: Value) -> TensorType:
        return value.type.with_shape(map(self._dim, value.shape))

    def _dim(self, size: Dim) -> Dim:
        for symbol in sorted(dims.symbols(size) - self._renamed.keys(), key=lambda s: (len(s.text), s.text)):
            known = self._known_sizes.get(symbol)
            self._renamed[symbol] = _standard_symbol(len(self._renamed)) if known is None else known
        return dims.substitute(size, self._renamed)


def _standard_symbol(position: int) -> SymDim:
    with _turns.lock:
        while len(_standard_symbols) <= position:
            _standard_symbols.append(dims.fresh_symbol())
        return _standard_symbols[position]
