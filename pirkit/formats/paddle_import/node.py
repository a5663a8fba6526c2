"""An op of the model, as a row of the table sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from pir import Tensor, dtypes
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import FormatError, UnsupportedError
from pirkit.formats.dim_arithmetic import is_small
from pirkit.formats.paddle_import.syntax import Op

if TYPE_CHECKING:
    from pirkit.formats.paddle_import.walk import Frame

Item: TypeAlias = "Tensor | list[Tensor] | None"
"""What a variable holds: a tensor, a list of them, or nothing (an omitted operand)."""


class Node:
    """Paddle passes many settings as operands. The methods that read one take its position."""

    def __init__(self, op: Op, items: Sequence[Item], frame: Frame) -> None:
        self.op, self.name, self.items, self.frame = op, op.name, items, frame
        self.static = frame.walk.static

    def __getitem__(self, name: str) -> Any:
        if name not in self.op.attributes:
            raise self.invalid(f"the attribute {name!r} is missing")
        return self.op.attributes[name]

    def get(self, name: str, fallback: Any = None) -> Any:
        return self.op.attributes.get(name, fallback)

    def dtype(self, name: str = "dtype") -> DType | None:
        """The dtype that an attribute names; None if it is left open."""
        if self[name].startswith("Undefined"):
            return None
        if self[name] not in dtypes.BY_NAME:
            raise self.unsupported(f"the dtype {self[name]}")
        return dtypes.BY_NAME[self[name]]

    @property
    def inputs(self) -> list[Any]:
        """The operands, with None for each that is omitted."""
        return [self.optional(position) for position in range(len(self.items))]

    def input(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise self.invalid(f"operand {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        item = self.items[position] if position < len(self.items) else None
        if isinstance(item, list):
            raise self.invalid(f"operand {position} must be a tensor, but is a list")
        return None if item is None else item.copy()

    def tensors(self, position: int) -> list[Tensor]:
        item = self.items[position]
        if not isinstance(item, list):
            raise self.invalid(f"operand {position} must be a list of tensors")
        return [tensor.copy() for tensor in item]

    def wants(self, position: int) -> bool:
        """Whether anything reads this result."""
        return position < len(self.op.results) and self.op.results[position] in self.frame.walk.model.read

    def scalar(self, position: int) -> Any:
        """An operand of one element: a Python number if it is known, else a 0-d tensor."""
        array = self.static.numbers(self.input(position))
        return self.input(position).reshape(()) if array is None else array.item()

    def number(self, position: int) -> Any:
        """An operand of one element that must be known at import."""
        return self._known(self.input(position), position).item()

    def floats(self, position: int) -> list[float]:
        return [float(item) for x in self._parts(position) for item in self._known(x, position).flat]

    def ints(self, position: int) -> list[int]:
        return [int(item) for x in self._parts(position) for item in self._known(x, position).flat]

    def dims(self, position: int) -> list[Dim]:
        """An operand as sizes. What only a run can tell becomes a new symbol, and cannot be negative."""
        return [size for x in self._parts(position) for size in self.static.dims(x.astype(dtypes.INT64))]

    def dim(self, position: int) -> Dim:
        """An operand of one element as a size."""
        (size,) = self.dims(position)
        return size

    def entries(self, position: int) -> list[Any]:
        """An integer operand's elements: a dim where one is known, else a 0-d tensor."""
        return [size for x in self._parts(position) for size in self.static.entries(x.astype(dtypes.INT64))]

    def sizes(self, name: str, position: int) -> list[Any]:
        """Sizes that are an attribute of some ops of a family, and an operand of the others."""
        return self[name] if name in self.op.attributes else self.dims(position)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name}: {what} is not supported")

    def invalid(self, why: str) -> FormatError:
        return FormatError(f"{self.name}: {why}")

    def _parts(self, position: int) -> list[Tensor]:
        parts = self.tensors(position) if isinstance(self.items[position], list) else [self.input(position)]
        for part in parts:
            if part.type.symbols:
                raise self._not_known(position)
            if not is_small(part.value):
                raise self.invalid(f"operand {position} must be a few numbers, but is {part.type}")
        return parts

    def _known(self, x: Tensor, position: int) -> Array:
        array = self.static.numbers(x)
        if array is None:
            raise self._not_known(position)
        return array

    def _not_known(self, position: int) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name}: operand {position} must be known when the model is loaded; "
            "if it follows from an input, bind that with constants={name: array} or --constants FILE.npz"
        )
