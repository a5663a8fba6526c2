"""The forms of a product: how its right matrix lies in memory. `codegen/products` has a routine for each.

A *panel* is `width` columns of that matrix, row after row, so that a tile of the result reads it in order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from pir.dtypes import DType

PANEL_PRODUCT = "panel_product"
"""The backend's op for matmul and conv. Its operands are x, those that its `form` lists, and a conv's two tables."""


@dataclass(frozen=True)
class Packed:
    """panels[..., count, depth, width], of x's dtype."""

    width: int


@dataclass(frozen=True)
class Bytes:
    """int8 panels[..., count, depth / group, width, group], then perhaps int32 zero_points[..., count * width].

    The result is x @ (matrix - zero_points) in int32. `group` unsigned elements of x make a word of 32 bits.
    """

    width: int
    group: int


@dataclass(frozen=True)
class InPlace:
    """The matrix[..., depth, columns] as it lies, then perhaps a bool mask[..., n] of the rows that are not 0.

    The mask may be one of columns instead. Whether the matrix lies column by column is found out in fusion.
    """

    CHUNK: ClassVar[int] = 128
    """The rows of a panel that are copied at a time."""

    width: int
    dtype: DType
    """That of x, or a half that is widened as it is read."""
    has_mask: bool = False
    masks_columns: bool = False
    is_transposed: bool = False


@dataclass(frozen=True)
class Diagonal:
    """panels[count, taps, group, length, width], for a conv in which a column reads only its own `group` of channels.

    A row reads `length` pixels from each tap, and its neighbour starts `step` pixels on. A tile has `height` of them.
    x has whole panels of channels. With a `group` of 0, all columns share weights[..., taps, length]: a pixel is then a
    line of one channel's image, and its columns are the places along that line.
    """

    width: int
    length: int
    step: int
    group: int
    height: int


@dataclass(frozen=True)
class Winograd:
    """For a conv whose window is 3 wide: plain[count, 3, depth, width] and mixed[count, 4, depth, width].

    The first has the weights of each place along that axis, and the second the four sums that F(4, 3) makes of them.
    """

    TILES: ClassVar[int] = 48
    """How many runs of four places are transformed at a time."""

    width: int


class Factor(NamedTuple):
    """Each of the matrices multiplies `repeats` lists of a row's elements. The results lie in that order."""

    matrices: int
    repeats: int
    depth: int
    columns: int


@dataclass(frozen=True)
class Factored:
    """int32 places, then each factor's weights[matrices, depth, columns]. A row of x has `length` elements.

    The places say which elements each factor reads of the one before, and then which of the last are the result, in
    whole vectors. Each is multiplied by `width`, the rows that are taken at once.
    """

    width: int
    length: int
    factors: tuple[Factor, ...]

    @property
    def longest(self) -> int:
        """Of a row, from first to last."""
        return max(self.length, *(each.matrices * each.repeats * each.columns for each in self.factors))


class Place(NamedTuple):
    """offset, plus strides times the decoder's counters, plus strides times the values of earlier steps."""

    offset: int
    by_loop: tuple[tuple[int, int], ...] = ()
    by_step: tuple[tuple[int, int], ...] = ()


class Step(NamedTuple):
    """One value of a decoder. `operands` are the numbers of earlier steps.

    | name | value |
    | --- | --- |
    | "literal" | `detail` |
    | "place" | `place` |
    | "scalar" | the element at `place` of the source numbered `detail` |
    | "row" | the row at `place` of that source's panel |
    | "runs" | likewise, in the low bits, where codes share bytes; `detail` is the source and a code's bits |
    | "lookup" | in the table at `place` of a source, each lane's entry; `detail` is the source and the table's size |
    | "table" | each lane's entry in `detail`, a tuple whose length is a power of two |
    | a primitive's | that primitive |
    """

    name: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None
    place: Place | None = None


class Row(NamedTuple):
    """The step whose value is the row at `place` of a panel."""

    step: int
    place: Place


@dataclass(frozen=True)
class Decoded:
    """Sources in narrow dtypes, from which `steps` compute float32 rows, once for each point of the `loops`.

    A format may pack neighbouring columns together. Then each panel of a source decodes to one for each *phase*.
    """

    width: int
    loops: tuple[int, ...]
    steps: tuple[Step, ...]
    phases: tuple[tuple[Row, ...], ...]
    panel_bytes: tuple[int, ...]
    """Of each source; 0 if all columns share it."""


Form: TypeAlias = Winograd | Packed | Bytes | InPlace | Diagonal | Decoded | Factored
