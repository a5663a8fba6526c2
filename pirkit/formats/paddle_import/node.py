"""An op of the model, as a converter sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pir import Tensor, dtypes
from pir.dims import Dim
from pir.dtypes import Array, DType
from pir.errors import UnsupportedError
from pirkit.formats.dim_arithmetic import is_small
from pirkit.formats.paddle_import.syntax import Op
from pirkit.formats.source_node import Item, SourceNode

if TYPE_CHECKING:
    from pirkit.formats.paddle_import.walk import Frame


class Node(SourceNode):
    """Paddle passes many settings as inputs. The methods that read one take its position."""

    def __init__(self, op: Op, items: Sequence[Item], frame: Frame) -> None:
        super().__init__(op.name, items, frame.walk.static)
        self.op, self.frame = op, frame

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

    def wants(self, position: int) -> bool:
        """Whether anything reads this result."""
        return position < len(self.op.results) and self.op.results[position] in self.frame.walk.model.read

    def scalar(self, position: int) -> Any:
        """An input of one element: a Python number if it is known, else a 0-d tensor."""
        array = self.static.numbers(self.input(position))
        return self.input(position).reshape(()) if array is None else array.item()

    def number(self, position: int) -> Any:
        """An input of one element that must be known at import."""
        return self._known(self.input(position), position).item()

    def floats(self, position: int) -> list[float]:
        return [float(item) for x in self._parts(position) for item in self._known(x, position).flat]

    def ints(self, position: int) -> list[int]:
        return [int(item) for x in self._parts(position) for item in self._known(x, position).flat]

    def dims(self, position: int) -> list[Dim]:
        """An input as sizes. What only a run can tell becomes a new symbol, and cannot be negative."""
        return [size for x in self._parts(position) for size in self.static.dims(x.astype(dtypes.INT64))]

    def dim(self, position: int) -> Dim:
        """An input of one element as a size."""
        (size,) = self.dims(position)
        return size

    def entries(self, position: int) -> list[Any]:
        """An integer input's elements: a dim where one is known, else a 0-d tensor."""
        return [size for x in self._parts(position) for size in self.static.entries(x.astype(dtypes.INT64))]

    def sizes(self, name: str, position: int) -> list[Any]:
        """Sizes that are an attribute of some ops of a family, and an input of the others."""
        return self[name] if name in self.op.attributes else self.dims(position)

    def _parts(self, position: int) -> list[Tensor]:
        parts = self.sequence(position) if isinstance(self.items[position], list) else [self.input(position)]
        for part in parts:
            if part.type.symbols:
                raise self._not_known(position)
            if not is_small(part.value):
                raise self.invalid(f"input {position} must be a few numbers, but is {part.type}")
        return parts

    def _known(self, x: Tensor, position: int) -> Array:
        array = self.static.numbers(x)
        if array is None:
            raise self._not_known(position)
        return array

    def _not_known(self, position: int) -> UnsupportedError:
        return UnsupportedError(
            f"{self.op_type}: input {position} must be known when the model is loaded; "
            "if it follows from the model's inputs, bind those with constants={name: array} or --constants FILE.npz"
        )
