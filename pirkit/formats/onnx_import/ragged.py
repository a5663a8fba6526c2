"""A sequence whose length only a run can tell, as two tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pir import Tensor, dims, dtypes
from pir.dims import Dim
from pir.dtypes import DType
from pir.errors import UnsupportedError
from pir.ops import arange, concatenate, gather_axes, ones, read_dim, require, scatter_axes, where, zeros
from pir.ops.movement import reshaped
from pirkit.formats.static_values import tensor_of
from prim_rules.arguments import in_range
from prim_rules.shapes import repeat_interleave


class Kind(NamedTuple):
    """What the tensors of one ragged sequence share."""

    dtype: DType
    ndim: int


class Ragged(NamedTuple):
    elements: Tensor
    """Those of all its tensors, in one row."""
    shapes: Tensor
    """[length, rank]"""

    @property
    def length(self) -> Dim:
        return self.shapes.shape[0]

    @property
    def kind(self) -> Kind:
        return Kind(self.elements.dtype, int(self.shapes.shape[1]))

    def at(self, position: Tensor) -> Tensor:
        position = self._from_the_front(position, self.length - 1)
        shape = [read_dim(size) for size in self.shapes[position]]
        places = self._start(position) + arange(dims.product(shape))
        return reshaped(gather_axes(self.elements, [places], [0], wrap=False), shape)

    def inserted(self, x: Tensor, position: Tensor | None) -> Ragged:
        new = as_ragged([x], self.kind)
        if position is None:
            return _joined([self, new])
        before, after = self._cut(self._from_the_front(position, self.length))
        return _joined([before, new, after])

    def erased(self, position: Tensor) -> Ragged:
        position = self._from_the_front(position, self.length - 1)
        return _joined([self._cut(position)[0], self._cut(position + 1)[1]])

    def with_new_axis(self, axis: int) -> Ragged:
        column = ones([self.length, 1], dtypes.INT64)
        return Ragged(self.elements, concatenate([self.shapes[:, :axis], column, self.shapes[:, axis:]], 1))

    def concatenated(self, axis: int) -> Tensor:
        require(self.length, ">=", 1, "a sequence that is joined must not be empty")
        differences = where(arange(self.kind.ndim) == axis, 0, self.shapes - self.shapes[0])
        differences = in_range(differences, 0, 0, "off the joined axis, each difference of the tensors' sizes")
        agreed = self.shapes[0] + differences.sum(0)  # which keeps the check alive
        lengths = self.shapes[:, axis]
        shape = [read_dim(lengths.sum() if place == axis else size) for place, size in enumerate(agreed)]
        if axis == 0:
            return reshaped(self.elements, shape)
        rows = reshaped(self.elements, [dims.product(shape[: axis + 1]), dims.product(shape[axis + 1 :])])
        return reshaped(gather_axes(rows, [_rows_in_parts(shape, axis, lengths)], [0], wrap=False), shape)

    def _from_the_front(self, position: Tensor, last: Dim) -> Tensor:
        position = reshaped(position, []).astype(dtypes.INT64)
        return in_range(where(position < 0, position + self.length, position), 0, last, "a position in a sequence")

    def _start(self, position: Tensor) -> Tensor:
        return where(arange(self.length) < position, self.shapes.prod(1), 0).sum()

    def _cut(self, position: Tensor) -> tuple[Ragged, Ragged]:
        count, start = read_dim(position), read_dim(self._start(position))
        return Ragged(self.elements[:start], self.shapes[:count]), Ragged(self.elements[start:], self.shapes[count:])


def kind_of(*items: Any) -> Kind | None:
    """That of the first among these which is a sequence with a tensor in it."""
    for item in items:
        if isinstance(item, Ragged):
            return item.kind
        if isinstance(item, list) and item:
            return Kind(item[0].dtype, item[0].ndim)
    return None


def as_ragged(sequence: Any, kind: Kind) -> Ragged:
    if isinstance(sequence, Ragged):
        return sequence
    if not isinstance(sequence, list):
        raise UnsupportedError("a value that only a run decides to be a sequence or not is not supported")
    if odd := [x for x in sequence if (x.dtype, x.ndim) != kind]:
        raise UnsupportedError(
            f"a sequence of dynamic length must have tensors of one dtype and rank, here {kind.dtype} and "
            f"{kind.ndim}, but one is {odd[0].type}"
        )
    parts = [Ragged(reshaped(x, [x.size]), reshaped(tensor_of(x.shape), [1, x.ndim])) for x in sequence]
    return _joined(parts) if parts else Ragged(zeros([0], kind.dtype), zeros([0, kind.ndim], dtypes.INT64))


def split_ragged(x: Tensor, lengths: Tensor, axis: int, keeps_axis: bool) -> Ragged:
    lengths = in_range(lengths.astype(dtypes.INT64), 0, None, "each length of a part")
    lengths = lengths + in_range(lengths.sum() - x.shape[axis], 0, 0, "the parts' excess over the split axis")
    shapes = where(arange(x.ndim) == axis, lengths[:, None], tensor_of(x.shape))
    if axis:
        rows = reshaped(x, [dims.product(x.shape[: axis + 1]), dims.product(x.shape[axis + 1 :])])
        places = reshaped(_rows_in_parts(x.shape, axis, lengths), rows.shape[:1])
        x = scatter_axes(zeros(rows.shape, x.dtype), rows, [places], [0], wrap=False)
    others = shapes if keeps_axis else concatenate([shapes[:, :axis], shapes[:, axis + 1 :]], 1)
    return Ragged(reshaped(x, [x.size]), others)


def _joined(parts: Sequence[Ragged]) -> Ragged:
    return Ragged(*(concatenate(each) for each in zip(*parts, strict=True)))


def _rows_in_parts(shape: Sequence[Dim], axis: int, lengths: Tensor) -> Tensor:
    """For each place on the axes up to `axis`, its number when the parts along `axis` lie one after another."""
    outer, total = dims.product(shape[:axis]), shape[axis]
    part = reshaped(repeat_interleave(arange(lengths.shape[0]), lengths), [total])
    start = (lengths.cumsum(0) - lengths)[part]
    return start * (outer - 1) + arange(outer)[:, None] * lengths[part] + arange(total)
