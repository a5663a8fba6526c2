"""A program as text."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pir import dims, dtypes
from pir.attributes import Opaque, Slot
from pir.dims import Dim, SymDim
from pir.dtypes import Array
from pir.ir import Block, Operation, RuleBody, Value
from pir.types import TensorType, shape_text

if TYPE_CHECKING:
    from pir.program import Program

_MOST_LISTED_ELEMENTS = 64
_BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z_0-9]*\Z")


def program_text(program: Program, store: Callable[[Array], str] | None = None) -> str:
    """The text. `store` takes over each large constant, and gives the name under which it keeps it."""
    return _Printer(store).program(program)


def attribute_text(value: Any) -> str:
    """An attribute for reading only, without the data of large arrays."""
    return _Printer(store=lambda array: "not shown")._attribute(value)


def _name(name: str) -> str:
    return name if _BARE_NAME.match(name) else json.dumps(name)


class _Printer:
    def __init__(self, store: Callable[[Array], str] | None) -> None:
        self._store = store
        self._numbers: dict[Value, int] = {}
        self._renamed: dict[SymDim, SymDim] = {}
        self._bodies: dict[RuleBody, int] = {}
        self._rule_lines: list[str] = []

    def program(self, program: Program) -> str:
        self._number_symbols(program.entry, set())
        lines = [f"program seed={program.seed} sites={program.random.sites} {{"]
        for role, table in (("input", program.inputs), ("parameter", program.parameters), ("buffer", program.buffers)):
            for name, value in table.items():
                suffix = " frozen" * (name in program.frozen) + " feedable" * (name in program.feedable)
                lines.append(f"  {role} {json.dumps(name)} {self._argument(value)}{suffix}")
        if program.random.argument:
            lines.append(f"  key {self._argument(program.random.argument)}")
        self._ops(program.entry, "  ", lines)
        for role, table in (("output", program.outputs), ("update", program.updates)):
            lines += [f"  {role} {json.dumps(name)} {self._value(value)}" for name, value in table.items()]
        return "\n".join([*self._rule_lines, *lines, "}"]) + "\n"

    def _number_symbols(self, block: Block, seen: set[RuleBody]) -> None:
        """Number the sizes that depend on data from 0, so that equal programs print alike."""
        for op in block.walk():
            for symbol in op.defines:
                self._renamed.setdefault(symbol, dims.symbol(f"${len(self._renamed)}"))
            if op.body and op.body not in seen:
                seen.add(op.body)
                self._number_symbols(op.body.block, seen)

    def _ops(self, block: Block, indent: str, lines: list[str]) -> None:
        for op in block.ops:
            lines.append(indent + self._op(op))
            for region in op.regions:
                self._block(region, "region", indent + "  ", lines)

    def _op(self, op: Operation) -> str:
        call = f"{_name(op.name)}({self._values(op.operands)})"
        if op.attributes:
            call += " " + self._attribute(op.attributes)
        if op.body:
            call += f" @{self._body(op.body)}"
        if op.results:
            call = f"{self._values(op.results)} = {call} : {', '.join(self._type(r.type) for r in op.results)}"
        if op.location.source:
            call += f" at {json.dumps(op.location.source)}"
        if op.location.rules:
            call += f" in {', '.join(map(_name, op.location.rules))}"
        return call

    def _block(self, block: Block, heading: str, indent: str, lines: list[str]) -> None:
        lines.append(f"{indent}{heading} ({', '.join(map(self._argument, block.arguments))}) {{")
        self._ops(block, indent + "  ", lines)
        lines += [f"{indent}  yield {self._values(block.results)}".rstrip(), f"{indent}}}"]

    def _body(self, body: RuleBody) -> int:
        if body not in self._bodies:
            number = self._bodies[body] = len(self._bodies)
            outer, self._numbers = self._numbers, {}
            lines: list[str] = []
            heading = f"rule @{number} {self._attribute(body.tensor_arguments)}{' random' * body.takes_key}"
            self._block(body.block, heading, "", lines)
            self._numbers = outer
            self._rule_lines += lines  # after the rules that it calls
        return self._bodies[body]

    def _value(self, value: Value) -> str:
        return f"%{self._numbers.setdefault(value, len(self._numbers))}"

    def _values(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._value, values))

    def _argument(self, value: Value) -> str:
        return f"{self._value(value)}: {self._type(value.type)}"

    def _dim(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._renamed)

    def _type(self, value_type: TensorType) -> str:
        return dtypes.NAMES[value_type.dtype] + shape_text(map(self._dim, value_type.shape))

    def _attribute(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return repr(value)
        if isinstance(value, int | float):
            return repr(int(value) if isinstance(value, int) else float(value))
        if isinstance(value, str):
            return json.dumps(value)
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._attribute, value))}]"
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return "{" + ", ".join(f"{_name(name)}={self._attribute(item)}" for name, item in value.items()) + "}"
        if isinstance(value, SymDim):
            return f"dim({self._dim(value)})"
        if isinstance(value, np.dtype) and value in dtypes.STORABLE:
            return dtypes.NAMES[value]
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, slice):
            return f"slice{self._attribute((value.start, value.stop, value.step))}"
        if isinstance(value, Slot):
            return f"operand({value.index})"
        if value is Ellipsis:
            return "Ellipsis"
        name = value.name if isinstance(value, Opaque) else getattr(value, "__name__", type(value).__name__)
        return f"opaque({json.dumps(name)})"

    def _array(self, array: Array) -> str:
        heading = self._type(TensorType(array.dtype, array.shape))
        if array.size <= _MOST_LISTED_ELEMENTS:
            return f"{heading}({', '.join(_element(item, array.dtype) for item in array.reshape(-1))})"
        if self._store:
            return f"{heading} stored {json.dumps(self._store(array))}"
        return f'{heading} base64 "{base64.b64encode(array.tobytes()).decode()}"'


def _element(item: Any, dtype: dtypes.DType) -> str:
    """The shortest text that reads back as `item`."""
    if dtype in dtypes.NARROW_FLOATS:
        return repr(float(item))
    if dtype not in dtypes.FLOATS:
        return str(item)
    short = str(item if dtype == dtypes.FLOAT64 else np.float32(item))
    return short if dtype.type(float(short)) == item else repr(float(item))
