"""Running a block's ops again, where new ops now go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pir import Block, Operation, Tensor, Value, scope
from pir.copying import Copier
from pir.dims import Dim, SymDim
from pir.silencing import silence


class Replay(NamedTuple):
    ops: list[Operation]
    results: list[Value]

    @property
    def tensors(self) -> list[Tensor]:
        return [Tensor(result) for result in self.results]


def replay(
    block: Block, arguments: Sequence[Value | Tensor] = (), within: Operation | None = None, *, prints: bool = False
) -> Replay:
    """Copy the ops of `block`, with `arguments` for its own. `within` is the composite whose body it is.

    The copy `prints` only if the block itself never runs.
    """
    values = [argument.value if isinstance(argument, Tensor) else argument for argument in arguments]
    # The sizes that a loop changes are symbols of that loop alone.
    sizes: dict[SymDim, Dim] = {
        old: new
        for own, given in zip(block.arguments, values, strict=True)
        for old, new in zip(own.shape, given.shape, strict=True)
        if isinstance(old, SymDim) and old != new
    }
    copier = Copier(dict(zip(block.arguments, values, strict=True)), sizes)
    if within:
        copier.relocate = lambda location: location.within(within.location, within.name)
    current = scope.current_scope()
    ops = [copier.op(op, current.block, current.before) for op in block.ops]
    return Replay(ops if prints else silence(ops), [copier.values.get(result, result) for result in block.results])
