"""Checking a call's inputs against those of the other ranks, and taking this rank's part of them."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passes.sharding.layout import WHOLE, Layout, as_placements, local_type, splits
from passes.sharding.mesh import Seat
from passes.sharding.propagation import Propagation
from pir import dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import ShapeError
from pir.feed import bind_sizes, input_arrays
from pirkit.distributed.job import RankError
from pirkit.distributed.shards import as_term, window

_SAMPLED_ELEMENTS = 251
_MOST_SIGNATURES = 1024

Shapes = tuple[tuple[int, ...], ...]


class Summary(NamedTuple):
    """What a rank tells the others of its inputs."""

    shapes: Shapes
    samples: tuple[int, ...]
    """A checksum of some elements of each input that no rank takes only a part of."""


class Inputs:
    """With `local`, the inputs that the user marked arrive as shards. All others arrive whole."""

    def __init__(self, propagation: Propagation, seat: Seat, local: bool) -> None:
        values = propagation.program.inputs
        self._seat = seat
        self._types = {name: value.type for name, value in values.items()}
        self._layouts = {name: propagation.layouts[value] for name, value in values.items()}
        self._arriving: dict[str, Layout] = {
            name: self._layouts[name] if local and value in propagation.marked else WHOLE
            for name, value in values.items()
        }
        self._copied = [name for name, layout in self._layouts.items() if layout == WHOLE]
        self._signatures: dict[tuple[Shapes, ...], tuple[Sizes, dict[str, tuple[slice, ...]]]] = {}

    def read(self, feed: Mapping[str, Any]) -> tuple[dict[str, Array], Summary]:
        arrays = dict(zip(self._types, input_arrays(self._types, feed), strict=True))
        shapes = tuple(array.shape for array in arrays.values())
        return arrays, Summary(shapes, tuple(_sample(arrays[name]) for name in self._copied))

    def own_parts(self, arrays: dict[str, Array], summaries: Sequence[Summary]) -> tuple[dict[str, Array], Sizes]:
        """Also the whole sizes. An error depends only on the summaries, so every rank raises it."""
        signature = tuple(summary.shapes for summary in summaries)
        if signature not in self._signatures:
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            self._signatures[signature] = self._bind(signature)
        for rank, summary in enumerate(summaries):
            for name, first, sample in zip(self._copied, summaries[0].samples, summary.samples, strict=True):
                if sample != first:
                    raise RankError(
                        f"input {name!r} is not sharded, so every rank must pass the same array, "
                        f"but those of ranks 0 and {rank} differ"
                    )
        sizes, windows = self._signatures[signature]
        parts = {
            name: as_term(np.asarray(arrays[name][at]), self._seat, self._layouts[name]) for name, at in windows.items()
        }
        return arrays | parts, sizes

    def _bind(self, signature: Sequence[Shapes]) -> tuple[Sizes, dict[str, tuple[slice, ...]]]:
        seats = [Seat(self._seat.mesh, rank) for rank in range(len(signature))]
        given = dict(zip(self._types, zip(*signature, strict=True), strict=True))
        sizes = bind_sizes(self._types, [self._whole_shape(name, shapes, seats) for name, shapes in given.items()])
        for name, shapes in given.items():
            for seat, shape in zip(seats, shapes, strict=True):
                self._check_shape(name, seat, shape, sizes)
        cut = {name: layout for name, layout in self._layouts.items() if layout != self._arriving[name]}
        return sizes, {name: window(self._seat, layout, self._types[name].ndim, sizes) for name, layout in cut.items()}

    def _whole_shape(self, name: str, shapes: Shapes, seats: Sequence[Seat]) -> tuple[int, ...]:
        whole = list(shapes[0])
        if all(len(shape) == self._types[name].ndim for shape in shapes):
            for over, split in splits(self._arriving[name]):
                group = [seat.rank for seat in seats if seat.group_number(over) == seats[0].group_number(over)]
                whole[split.axis] = sum(shapes[rank][split.axis] for rank in group)
        return tuple(whole)

    def _check_shape(self, name: str, seat: Seat, shape: tuple[int, ...], sizes: Sizes) -> None:
        layout, whole = self._arriving[name], self._types[name]
        wanted = [dims.evaluate(dim, sizes) for dim in local_type(seat, layout, whole).shape]
        if list(shape) == wanted:
            return
        reason = "every rank passes the whole of it"
        if layout != WHOLE:
            reason = (
                f"that is its part of {[dims.evaluate(dim, sizes) for dim in whole.shape]} under "
                f"{as_placements(seat.mesh, layout)}, which splits as numpy.array_split does"
            )
        raise ShapeError(
            f"input {name!r} must have shape {wanted} on rank {seat.rank}, but has {list(shape)}: {reason}"
        )


def _sample(array: Array) -> int:
    return zlib.crc32(array.reshape(-1)[:: array.size // _SAMPLED_ELEMENTS | 1].tobytes())
