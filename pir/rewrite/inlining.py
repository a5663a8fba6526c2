"""The rewrite that puts a composite's body in its place."""

from __future__ import annotations

import functools

from pir.copying import Copier
from pir.errors import Location
from pir.ir import Operation, Value
from pir.rewrite.definition import Match, Rewrite
from pir.rewrite.matchers import Custom


def _inlined(op: Operation) -> list[Value]:
    assert op.body is not None and op.block is not None

    def relocate(location: Location) -> Location:
        return location if location.source else location.within(op.location, op.name)

    copier = Copier(dict(zip(op.body.block.arguments, op.operands, strict=True)), relocate=functools.cache(relocate))
    for inner in op.body.block.ops:
        copier.op(inner, op.block, op)
    return [copier.values[result] for result in op.body.block.results]


INLINE = Rewrite(_inlined, [Custom(None, lambda op: (Match(op.results, op, (op,)),))], bitwise=True)
