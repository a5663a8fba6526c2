"""The matchers that need no pattern."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from inspect import BoundArguments
from typing import Any

from pir.composite import COMPOSITE_TABLE
from pir.ir import Operation
from pir.rewrite.definition import Finder, Match, Rewrite
from pir.rule_arguments import call_arguments
from pir.tensor import Tensor


@dataclass(frozen=True)
class ByName:
    """Every op of one name. The function is called as a composite's rule is, or with operands and attributes."""

    name: str
    reach = 2  # the function may look at its operands' other users

    @property
    def roots(self) -> Collection[str]:
        return (self.name,)

    def finder(self) -> Finder:
        return self._matches

    def _matches(self, op: Operation) -> Iterator[Match]:
        if op.defines and (op.body is None or any(result.type.symbols & set(op.defines) for result in op.results)):
            return  # no other op can give the size that it finds in its data
        tensors = [Tensor(operand) for operand in op.operands]
        if op.body is None:
            yield Match(op.results, op, tensors, op.attributes, (op,), op.operands)
            return
        signature, arguments = COMPOSITE_TABLE[op.name].signature, call_arguments(op, tensors)
        if arguments.keys() == signature.parameters.keys():  # a file may bring another rule of this name
            bound = BoundArguments(signature, arguments)
            yield Match(op.results, op, bound.args, bound.kwargs, (op,), op.operands)


@dataclass(frozen=True)
class Custom:
    """For a pass that finds its matches by reading the IR."""

    roots: Collection[str] | None
    find: Finder
    reach = 0

    def finder(self) -> Finder:
        return self.find


def peephole(
    *names: str, bitwise: bool = False, keeps_requirements: bool = False
) -> Callable[[Callable[..., Any]], Rewrite]:
    """Make a Rewrite of a pass's own from a function of the op, its operands and its attributes."""

    def find(op: Operation) -> tuple[Match]:
        return (Match(op.results, op, (op, *map(Tensor, op.operands)), op.attributes, (op,) * keeps_requirements),)

    return lambda function: Rewrite(function, [Custom(names, find)], bitwise=bitwise)
