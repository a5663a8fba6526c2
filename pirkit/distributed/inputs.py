"""Checking a call's inputs against those of the other ranks, and taking this rank's part of them."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passes.sharding.layout import WHOLE, Layout, as_placements, local_type, mesh_axes, splits
from passes.sharding.mesh import Seat
from passes.sharding.propagation import Propagation
from pir import dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import ShapeError
from pir.feed import bind_sizes, input_arrays
from pirkit.distributed.job import RankError
from pirkit.distributed.shards import as_term, window

_MOST_SIGNATURES = 1024

Shapes = tuple[tuple[int, ...], ...]


class Summary(NamedTuple):
    """What a rank tells the others of its inputs."""

    shapes: Shapes
    checksums: tuple[int, ...]
    """Of each input that several ranks must pass alike."""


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
        self._seats = [Seat(seat.mesh, rank) for rank in sorted(seat.mesh.process_ids)]
        twins = {name: _twins(self._seats, layout) for name, layout in self._arriving.items()}
        self._twins = {name: pairs for name, pairs in twins.items() if pairs}
        self._signatures: dict[tuple[Shapes, ...], tuple[Sizes, dict[str, tuple[slice, ...]]]] = {}

    def read(self, feed: Mapping[str, Any]) -> tuple[dict[str, Array], Summary]:
        arrays = dict(zip(self._types, input_arrays(self._types, feed), strict=True))
        shapes = tuple(array.shape for array in arrays.values())
        return arrays, Summary(shapes, tuple(_checksum(arrays[name]) for name in self._twins))

    def own_parts(self, arrays: dict[str, Array], summaries: Sequence[Summary]) -> tuple[dict[str, Array], Sizes]:
        """Also the whole sizes. An error depends only on the summaries, so every rank raises it."""
        signature = tuple(summary.shapes for summary in summaries)
        if signature not in self._signatures:
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            self._signatures[signature] = self._bind(signature)
        self._compare_checksums(summaries)
        sizes, windows = self._signatures[signature]
        parts = {
            name: as_term(np.asarray(arrays[name][at]), self._seat, self._layouts[name]) for name, at in windows.items()
        }
        return arrays | parts, sizes

    def _compare_checksums(self, summaries: Sequence[Summary]) -> None:
        for place, (name, pairs) in enumerate(self._twins.items()):
            for first, other in pairs:
                if summaries[first].checksums[place] != summaries[other].checksums[place]:
                    raise self._differing(name, f"the same array, but those of ranks {first} and {other} differ")

    def _differing(self, name: str, fault: str) -> RankError:
        if not (layout := self._layouts[name]):
            return RankError(f"input {name!r} is not sharded, so every rank must pass {fault}")
        if self._arriving[name]:
            placements = as_placements(self._seat.mesh, layout)
            return RankError(f"input {name!r} lies as {placements}, so ranks that take the same part must pass {fault}")
        return RankError(
            f"input {name!r} is passed whole, so every rank must pass {fault}; if each rank loads its own part, "
            "mark the input with shard_tensor and compile with local=True"
        )

    def _bind(self, signature: Sequence[Shapes]) -> tuple[Sizes, dict[str, tuple[slice, ...]]]:
        given = dict(zip(self._types, zip(*signature, strict=True), strict=True))
        sizes = bind_sizes(self._types, [self._whole_shape(name, shapes) for name, shapes in given.items()])
        for name, shapes in given.items():
            for seat, shape in zip(self._seats, shapes, strict=True):
                self._check_shape(name, seat, shape, sizes)
        cut = {name: layout for name, layout in self._layouts.items() if layout != self._arriving[name]}
        return sizes, {name: window(self._seat, layout, self._types[name].ndim, sizes) for name, layout in cut.items()}

    def _whole_shape(self, name: str, shapes: Shapes) -> tuple[int, ...]:
        whole, seats = list(shapes[0]), self._seats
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


def _twins(seats: Sequence[Seat], layout: Layout) -> list[tuple[int, int]]:
    """Each rank that passes the same part as an earlier one, after the first that does."""
    over, firsts = tuple(sorted(mesh_axes(layout))), dict[int, int]()
    pairs = [(firsts.setdefault(seat.position(over), seat.rank), seat.rank) for seat in seats]
    return [(first, rank) for first, rank in pairs if first != rank]


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ravel(array).view(np.uint8).data)
