"""The collectives, on NumPy arrays."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import dtypes
from pir.dtypes import Array, DType
from pir.primitives.reductions import UFUNCS
from pirkit.backend.runtime.memory import ArrayPool, aligned
from pirkit.system import yield_core

Spans = Sequence[tuple[int, int]]

_PACKED_BYTES = 1 << 16
"""Below this, copying an array into a shared message costs less than sending it by itself."""
_LONGEST_MESSAGE = 1 << 30
"""In bytes. Before MPI 4, as in Open MPI 5, counts and offsets are 32-bit, so anything longer goes in pieces."""
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 2e-3
_BYTE = np.dtype(np.uint8)


def wait(requests: Sequence[Any], patience: float, limit: float = math.inf) -> bool:
    """Poll, which is what moves the data. After `patience` seconds sleep in between, to leave the core to others.

    False if `limit` more seconds were not enough.
    """
    deadline = time.monotonic() + patience
    for request in requests:
        while not request.Test():
            if (overdue := time.monotonic() - deadline) < 0:
                yield_core()
            elif overdue < limit:
                time.sleep(min(_SHORTEST_NAP + overdue / 100, _LONGEST_NAP))
            else:
                return False
    return True


class Group:
    """Some ranks, in the order of their positions. `spans` has a start and a size for each."""

    def __init__(self, comm: Any, patience: float, pool: ArrayPool) -> None:
        self._comm, self._patience, self._pool = comm, patience, pool
        self._position, self._size = comm.rank, comm.size

    def all_reduce(self, *terms: Array, combine: str) -> list[Array]:
        """The terms have one dtype."""
        dtype = terms[0].dtype
        if (wide := _summed_as(dtype)) != dtype and (combine == "add" or dtype in dtypes.HALVES):
            totals = self.all_reduce(*(term.astype(wide) for term in terms), combine=combine)
            return [dtypes.convert(total, dtype) for total in totals]
        order = sorted(range(len(terms)), key=lambda place: terms[place].nbytes >= _PACKED_BYTES)
        small = [np.ravel(terms[place]) for place in order if terms[place].nbytes < _PACKED_BYTES]
        messages = [np.concatenate(small)] if small else []
        messages += [np.ravel(terms[place]) for place in order[len(small) :]]
        reduced = self._sums(messages) if combine == "add" else [self._folded(each, combine) for each in messages]
        if small:
            reduced[:1] = _runs(reduced[0], [len(term) for term in small])
        results = dict(zip(order, reduced, strict=True))
        return [results[place].reshape(term.shape) for place, term in enumerate(terms)]

    def all_gather(self, x: Array, *, axis: int, spans: Spans, size: int) -> Array:
        shape = _resized(x.shape, axis, size)
        whole = self._new(shape, x.dtype)
        row = math.prod(_resized(x.shape, axis, 1)) * x.itemsize
        counts = [length * row for _, length in spans]
        if math.prod(shape[:axis]) == 1:  # each part is one run of the whole
            self._gather(_bytes(x), _bytes(whole), counts, [at * row for at, _ in spans])
            return whole
        received = self._new((sum(counts),), _BYTE)
        self._gather(_bytes(x), received, counts, _starts(counts))
        _unpack(received, [_along(whole, axis, span) for span in spans])
        return whole

    def reduce_scatter(self, x: Array, *, axis: int, spans: Spans) -> Array:
        if (wide := _summed_as(x.dtype)) != x.dtype:
            return dtypes.convert(self.reduce_scatter(x.astype(wide), axis=axis, spans=spans), x.dtype)
        pieces = [_along(x, axis, span) for span in spans]
        total = self._new(pieces[self._position].shape, x.dtype)
        terms, counts = self._packed(pieces).view(x.dtype), [piece.size for piece in pieces]
        if terms.nbytes <= _LONGEST_MESSAGE:
            self._wait(self._comm.Ireduce_scatter(terms, total.reshape(-1), counts))
            return total
        for root, run in enumerate(_runs(terms, counts)):
            sums = _cut(total.reshape(-1)) if root == self._position else itertools.repeat(None)
            for term, piece in zip(_cut(run), sums, strict=False):
                self._wait(self._comm.Ireduce(term, piece, root=root))
        return total

    def all_to_all(self, x: Array, *, axis: int, spans: Spans, size: int, new_axis: int, new_spans: Spans) -> Array:
        old, new = spans[self._position], new_spans[self._position]
        result = self._new(_resized(_resized(x.shape, axis, size), new_axis, new[1]), x.dtype)
        # Unlike what one rank sends or receives, this is the same on all.
        whole_shape = _resized(_resized(x.shape, new_axis, sum(length for _, length in new_spans)), axis, size)
        if axis == new_axis:
            new_spans, spans = [_overlap(old, span) for span in new_spans], [_overlap(new, span) for span in spans]
        outgoing = [_along(x, new_axis, span) for span in new_spans]
        incoming = [_along(result, axis, span) for span in spans]
        sent, due = ([piece.nbytes for piece in pieces] for pieces in (outgoing, incoming))
        packed, received = self._packed(outgoing), self._new((sum(due),), _BYTE)
        if math.prod(whole_shape) * x.itemsize <= _LONGEST_MESSAGE:
            self._wait(self._comm.Ialltoallv([packed, sent], [received, due]))
        else:
            self._exchange(_runs(packed, sent), _runs(received, due))
        _unpack(received, incoming)
        return result

    def _gather(self, own: Array, received: Array, counts: list[int], starts: list[int]) -> None:
        if received.nbytes <= _LONGEST_MESSAGE:
            self._wait(self._comm.Iallgatherv(own, [received, (counts, starts)]))
        else:
            self._exchange([own] * self._size, [received[at : at + n] for at, n in zip(starts, counts, strict=True)])

    def _exchange(self, outgoing: Sequence[Array], incoming: Sequence[Array]) -> None:
        """Bytes to and from each position. Those between two ranks arrive in order."""
        receipts = [self._comm.Irecv(piece, rank) for rank, run in enumerate(incoming) for piece in _cut(run)]
        sends = [self._comm.Isend(piece, rank) for rank, run in enumerate(outgoing) for piece in _cut(run)]
        self._wait(*receipts, *sends)

    def _sums(self, messages: Sequence[Array]) -> list[Array]:
        """All are in flight at once, and each is read where it lies."""
        starts = [0, *itertools.accumulate(aligned(message.nbytes) for message in messages)]
        memory = self._new((starts[-1],), _BYTE)
        totals = [memory[at : at + each.nbytes].view(each.dtype) for at, each in zip(starts, messages, strict=False)]
        terms, sums = ([piece for array in arrays for piece in _cut(array)] for arrays in (messages, totals))
        self._wait(*map(self._comm.Iallreduce, terms, sums))
        if len(terms) > 1:
            # With its queues full, MPI holds back receipts that others wait for, until this rank next polls.
            self._wait(self._comm.Ibarrier())
        return totals

    def _folded(self, message: Array, combine: str) -> Array:
        """MPI's own maximum and minimum drop a NaN, and take no bools."""
        each = self.all_gather(message[None], axis=0, spans=[(at, 1) for at in range(self._size)], size=self._size)
        with np.errstate(all="ignore"):
            return np.asarray(UFUNCS[combine].reduce(each, axis=0, dtype=message.dtype))

    def _packed(self, pieces: Sequence[Array]) -> Array:
        packed = self._new((sum(piece.nbytes for piece in pieces),), _BYTE)
        for slot, piece in zip(_slots(packed, pieces), pieces, strict=True):
            slot[...] = piece
        return packed

    def _new(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._pool.new(shape, dtype, kind=(math.prod(shape) * dtype.itemsize).bit_length())

    def _wait(self, *requests: Any) -> None:
        wait(requests, self._patience)


def _summed_as(dtype: DType) -> DType:
    """MPI has no 16-bit floats, and Open MPI's sums of 8-bit and 16-bit integers saturate where ours wrap around."""
    if dtype in dtypes.HALVES:
        return dtypes.FLOAT32
    return np.dtype(np.int32) if dtype in dtypes.INTEGERS and dtype.itemsize < 4 else dtype


def _cut(flat: Array) -> list[Array]:
    step = _LONGEST_MESSAGE // flat.itemsize
    return [flat[start : start + step] for start in range(0, len(flat), step)]


def _starts(counts: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(counts[:-1], initial=0))


def _runs(flat: Array, counts: Sequence[int]) -> list[Array]:
    return np.split(flat, _starts(counts)[1:])


def _bytes(array: Array) -> Array:
    return np.ravel(array).view(np.uint8)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _along(array: Array, axis: int, span: tuple[int, int]) -> Array:
    return array[(slice(None),) * axis + (slice(span[0], span[0] + span[1]),)]


def _overlap(own: tuple[int, int], other: tuple[int, int]) -> tuple[int, int]:
    """What two spans share, counted from the start of the first."""
    start, end = max(own[0], other[0]), min(sum(own), sum(other))
    return start - own[0], max(end - start, 0)


def _slots(message: Array, pieces: Sequence[Array]) -> list[Array]:
    """Views of a message's bytes, one after another, with the shapes of `pieces`."""
    starts = itertools.accumulate((piece.nbytes for piece in pieces), initial=0)
    return [message[at : at + p.nbytes].view(p.dtype).reshape(p.shape) for at, p in zip(starts, pieces, strict=False)]


def _unpack(message: Array, pieces: Sequence[Array]) -> None:
    for slot, piece in zip(_slots(message, pieces), pieces, strict=True):
        piece[...] = slot
