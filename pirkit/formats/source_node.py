"""What a node of an ONNX model and an op of a Paddle model both offer to the converter that imports them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from pir import PirError, Tensor, scope
from pir.errors import FormatError, Location, UnsupportedError
from pirkit.formats.static_values import StaticValues

Item: TypeAlias = Tensor | list[Tensor] | tuple[Tensor, ...] | None
"""What a name in a model stands for: a tensor, a sequence of them, or nothing, as an omitted input does.

A tuple is a sequence of dynamic length, in the form that its front end gives it.
"""

# What a converter raises when a node's attributes or inputs make no sense.
_SYMPTOMS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class SourceNode:
    """Inputs are given out as new handles, since a converter may write to one."""

    def __init__(self, op_type: str, items: Sequence[Item], static: StaticValues) -> None:
        self.op_type, self.items, self.static = op_type, items, static

    @property
    def inputs(self) -> list[Any]:
        """The input tensors, with None for each that is omitted."""
        return [self.optional(position) for position in range(len(self.items))]

    def input(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise self.invalid(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        item = self.items[position] if position < len(self.items) else None
        if isinstance(item, list | tuple):
            raise self.invalid(f"input {position} must be a tensor, but is a sequence")
        return None if item is None else item.copy()

    def sequence(self, position: int) -> list[Tensor]:
        item = self.items[position]
        if isinstance(item, tuple):
            raise self.unsupported("a sequence whose length only a run can tell")
        if not isinstance(item, list):
            raise self.invalid(f"input {position} must be a sequence of tensors")
        return [tensor.copy() for tensor in item]

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.op_type}: {what} is not supported")

    def invalid(self, why: str) -> FormatError:
        return FormatError(f"{self.op_type}: {why}")


@contextmanager
def importing(op_type: str, location: Location) -> Iterator[None]:
    """Give the ops and errors of one node its location, and blame the model for what a converter trips over."""
    with scope.at_location(location):
        try:
            yield
        except PirError:
            raise
        except _SYMPTOMS as error:
            raise FormatError(f"{op_type}: its inputs or attributes are not valid ({error})") from error
