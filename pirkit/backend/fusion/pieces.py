"""A product writes straight into a concat or a pad, as the last step of its own kernel."""

from __future__ import annotations

from pir import Value, dims
from pirkit.backend.fusion.group import Group, Readers
from pirkit.backend.fusion.jobs import Job, Piece, Pointwise, pad_pieces

_MOST_KERNELS_BETWEEN = 24  # or many targets would hold their memory long before they are read


def with_pieces_fused(groups: list[Group], readers: Readers) -> list[Group]:
    """A piece may run as early as its sources allow, since nothing reads its target before the last piece."""
    fused: list[Group] = []
    last_writer: dict[Value, int] = {}
    for group in groups:
        pieces, remaining = _as_pieces(group.jobs), [group]
        place = max((last_writer.get(value, -1) for value in group.reads), default=-1)
        is_near = place >= max(0, len(fused) - _MOST_KERNELS_BETWEEN)
        if pieces and is_near and (joined := fused[place].with_piece(pieces[0])):
            remaining, fused[place] = [Group.of(piece) for piece in pieces[1:]], joined
            for value in group.reads:
                readers[value].remove(group)
                readers[value].update(each for each in (joined, *remaining) if value in each.reads)
            last_writer[pieces[0].target] = max(place, last_writer.get(pieces[0].target, -1))
        for each in remaining:
            last_writer |= dict.fromkeys(each.members, len(fused))
            fused.append(each)
    return fused


def _as_pieces(jobs: list[Job]) -> list[Piece]:
    """The piece that holds the data, and then those of the padding."""
    job, op = jobs[0], jobs[0].op
    if isinstance(job, Piece) and op.name == "concat":
        return [job]
    if len(jobs) > 1 or not isinstance(job, Pointwise) or op.name != "pad":
        return []
    if not all(map(dims.is_nonnegative, op.attributes["low"] + op.attributes["high"])):
        return []
    pieces = pad_pieces(op)
    for piece in pieces:
        piece.storage = job.storage
    return pieces
