"""What the exports share, whatever the format: converters, ops that only a format has, names and options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pir import Block, Operation, Tensor, dims, scope
from pir.dims import Dim
from pir.errors import ArgumentError, did_you_mean
from pir.requirement import Requirement
from pir.types import TensorType
from prim_rules.rewrites.control import called
from prim_rules.rewrites.registry import Lowering, replaced_op

_Function = TypeVar("_Function", bound=Callable[..., Any])

NEXT = ".next"
"""Ends the name of the output that holds the new value of a parameter or buffer."""
RANDOM_KEY = "random_key"


class Converters(dict[str, list[Lowering]]):
    """For each of pirkit's ops, the rewrites that make a format's ops of it."""

    def register(self, *names: str, **details: Any) -> Callable[[_Function], _Function]:
        """Of an op's converters, the first that fits the target is taken. One declines by giving None."""

        def add(function: _Function) -> _Function:
            for name in names:
                self.setdefault(name, []).append(Lowering(name, function, **details))
            return function

        return add


def emitted(
    name: str, operands: Sequence[Tensor], gives: Sequence[TensorType], /, *regions: Block, **attributes: Any
) -> list[Tensor]:
    """An op that only a format has."""
    values = [x.value for x in operands]
    op = scope.append(name, values, lambda at: Operation(name, values, gives, attributes, regions, at))
    return [Tensor(result) for result in op.results]


def result_types() -> list[TensorType]:
    return [result.type for result in replaced_op().results]


def region(arguments: Sequence[TensorType], build: Callable[..., Sequence[Tensor]]) -> Block:
    """A region for an op of a format. Its ops are legalised once that op has been taken."""
    block, outer = Block(arguments), scope.current_scope()
    with scope.entered(replace(outer, block=block, visible=outer.visible | {block}, before=None)):
        block.results = [x.value for x in build(*map(Tensor, block.arguments))]
    return block


def copied(block: Block) -> Block:
    return region([x.type for x in block.arguments], lambda *arguments: called(block, arguments))


def violation_of(op: Operation) -> Dim:
    """A size that is above 0 exactly where the op is an assumption that does not hold."""
    if op.name != "require" or not op.attributes.get("assumed"):
        return 0
    return dims.total(dims.dim_max(-margin, 0) for margin in Requirement(**op.attributes).margins)


def shape_flags(size: Dim) -> str:
    """What `--shape` would have to give for the size to be known."""
    symbols = sorted(dims.symbols(size), key=str)
    return ",".join(f"{symbol.name}=SIZE" for symbol in symbols if not dims.is_fresh(symbol))


def check_options(form: str, known: Sequence[str], unknown: Iterable[str], shape: object, **switches: object) -> None:
    for name in unknown:
        hint = did_you_mean(name, known) or f"; it has {', '.join(known)}"
        raise ArgumentError(f"saving as {form} has no option {name!r}{hint}")
    for name, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise ArgumentError(f"{name} must be True or False, but is {value!r}")
    if shape is not None and not isinstance(shape, Mapping):
        raise ArgumentError(f"shape must map the names of dims to sizes, but is {shape!r}")
