"""A legal program as MLIR text in the generic op form, which is the same for every version of the printer."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pir import Block, Value
from pir.dtypes import Array
from pirkit.formats.mlir.attributes import Verbatim, attribute_text, quoted
from pirkit.formats.mlir.dialect import Dialect

NAME = "pirkit.name"
"""The attribute of each argument and result of `main` that holds its name in the model."""

Named = Sequence[tuple[str, Value]]


class ModuleWriter:
    def __init__(self, dialect: Dialect, write: Callable[[str], object], weights: Mapping[Value, Array]) -> None:
        self.op_counts = Counter[str]()
        """Without constants and terminators."""
        self._dialect, self._write, self._weights = dialect, write, weights
        self._names: ChainMap[Value, str] = ChainMap()
        self._numbers, self._depth = itertools.count(), 0

    def module(self, entry: Block, arguments: Named, results: Named) -> None:
        """One function, `main`. The entry block's other arguments are weights."""
        given, returned = [x for _, x in arguments], [x for _, x in results]
        self._write('"builtin.module"() ({\n  "func.func"() ({\n')
        self._depth = 1
        self._block(entry, given, returned, "func.return")
        self._write("  })")
        self._attributes(
            {
                "sym_name": "main",
                "function_type": Verbatim(f"({self._types(given)}) -> ({self._types(returned)})"),
                "arg_attrs": [{NAME: name} for name, _ in arguments] or None,
                "res_attrs": [{NAME: name} for name, _ in results] or None,
            }
        )
        self._write(" : () -> ()\n}) : () -> ()\n")

    def _block(self, block: Block, arguments: Sequence[Value], results: Sequence[Value], terminator: str) -> None:
        self._names = self._names.new_child()
        declared = ", ".join(f"{self._define(x)}: {self._dialect.type_text(x)}" for x in arguments)
        self._write(f"{'  ' * self._depth}^bb0({declared}):\n" if arguments else "")
        self._depth += 1
        for op in block:
            if op.name not in ("constant", "require"):
                self._constants(x for x in op.captures() if x.ndim)
                self._op(op.name, op.operands, op.results, op.attributes, op.regions, op.location.source)
                self.op_counts[op.name] += 1
        self._op(terminator, results, (), {})
        self._depth -= 1
        self._names = self._names.parents

    def _op(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[Value],
        attributes: Mapping[str, Any],
        regions: Sequence[Block] = (),
        source: str = "",
    ) -> None:
        self._constants(operands)
        indent, defined = "  " * self._depth, ", ".join(map(self._define, results))
        read = ", ".join(self._names[x] for x in operands)
        self._write(f"{indent}{defined}{' = ' if defined else ''}{quoted(name)}({read})")
        for position, region in enumerate(regions):
            self._write(", {\n" if position else " ({\n")
            self._block(region, region.arguments, region.results, self._dialect.terminator)
            self._write(f"{indent}}}{')' if region is regions[-1] else ''}")
        self._attributes({key: value for key, value in attributes.items() if key != "defines"})
        returned = self._types(results) if len(results) == 1 else f"({self._types(results)})"
        self._write(f" : ({self._types(operands)}) -> {returned}{f' loc({quoted(source)})' if source else ''}\n")

    def _constants(self, values: Iterable[Value]) -> None:
        """Each stands before its first use. A region gets its own scalars, since a reducer may capture nothing."""
        name, attribute = self._dialect.constant
        for x in values:
            is_constant = x.op.name == "constant" if x.op else x in self._weights
            if is_constant and x not in (self._names if x.ndim else self._names.maps[0]):
                self._op(name, (), [x], {attribute: x.op.attributes["value"] if x.op else self._weights[x]})

    def _attributes(self, attributes: Mapping[str, Any]) -> None:
        if any(value is not None for value in attributes.values()):
            self._write(" ")
            for piece in attribute_text(attributes, self._dialect.element_type):
                self._write(piece)

    def _define(self, value: Value) -> str:
        name = self._names[value] = f"%{next(self._numbers)}"
        return name

    def _types(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._dialect.type_text, values))
