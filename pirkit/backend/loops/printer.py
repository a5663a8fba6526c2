"""The loop IR as text, for reading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pirkit.backend.loops.index import Axis, Index, Start
from pirkit.backend.loops.ir import (
    Accumulate,
    Apply,
    AtLeastZero,
    Checked,
    Expression,
    Kernel,
    Literal,
    Load,
    Number,
    Product,
    Reduce,
    Select,
    Stage,
    Store,
    Temporary,
    Transposition,
    expressions_in,
)


def kernel_text(kernel: Kernel) -> str:
    return "\n".join(_Printer().kernel(kernel))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._counts: Counter[str] = Counter()

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        ranges = [f"{self._name(axis)} < {axis.extent}" for axis in kernel.outer]
        ranges += [f"blocks of {self._name(axis)} < {axis.extent}" for axis in kernel.blocked]
        yield f"parallel {', '.join(ranges)}:" if ranges else "once:"
        for stage in kernel.stages:
            if isinstance(stage, Transposition):
                yield f"  {self._name(stage.result)} = block of {self._access(stage.source)}, transposed"
            else:
                lines = self._product(stage) if isinstance(stage, Product) else self._stage(stage, kernel.blocked)
                yield from (f"  {line}" for line in lines)

    def _product(self, stage: Product) -> Iterator[str]:
        yield f"product over {self._name(stage.rows)}, {self._name(stage.columns)}:"
        left, right = self._access(stage.left), ", ".join(map(self._access, stage.right))
        form = type(stage.form).__name__
        yield f"  {self._name(stage.result)} = {left} @ {form}({right}), {stage.tap_count * stage.depth} deep"

    def _stage(self, stage: Stage, blocked: list[Axis]) -> Iterator[str]:
        ranges = [self._name(axis) + (" in block" if axis in blocked else f" < {axis.extent}") for axis in stage.loops]
        if stage.inside:
            ranges[-1 - stage.inside] += " in vectors"
        yield f"for {', '.join(ranges)}:" if ranges else "once:"
        for expression in expressions_in(stage.statements):
            if not isinstance(expression, Literal):
                yield f"  {self._name(expression)} = {self._expression(expression)}"
        for statement in stage.statements:
            if isinstance(statement, Select):
                keys = f"{statement.length} from {self._name(statement.value)} on"
                yield f"  {self._access(statement)} = positions of the {statement.count} least of {keys}"
            elif isinstance(statement, Store):
                sign = f"{statement.combine}=" if isinstance(statement, Reduce | Accumulate) else "="
                yield f"  {self._access(statement)} {sign} {self._name(statement.value)}"

    def _expression(self, expression: Expression) -> str:
        match expression:
            case Apply():
                return f"{expression.primitive}({', '.join(map(self._name, expression.operands))})"
            case Number():
                return self._index(expression.index)
            case AtLeastZero():
                return f"{self._index(expression.index)} >= 0"
            case Checked():
                return f"checked({self._name(expression.position)} < {expression.extent})"
        assert isinstance(expression, Load)
        return self._access(expression) + (f" if {self._name(expression.guard)}" if expression.guard else "")

    def _access(self, access: Load | Store) -> str:
        return f"{self._name(access.buffer)}[{self._index(access.index)}]"

    def _index(self, index: Index) -> str:
        parts = [self._name(variable) + ("" if by == 1 else f"*({by})") for variable, by in index.terms.items()]
        return " + ".join(parts + ([str(index.offset)] if index.offset != 0 or not parts else []))

    def _name(self, thing: Any) -> str:
        if isinstance(thing, Literal):
            return str(thing.value)
        if isinstance(thing, Start):
            return f"start({self._name(thing.axis)})"
        if thing not in self._names:
            prefix = {Axis: "i", Temporary: "temp"}.get(type(thing), "v" if isinstance(thing, Expression) else "buffer")
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]
