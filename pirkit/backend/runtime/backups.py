"""What a run saves before it overwrites the program's state, and how that is put back if the run fails."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pir import Block, Operation, Value, dims
from pir.attributes import map_dims
from pir.dims import Sizes
from pir.dtypes import Array
from pir.primitive import PRIMITIVE_TABLE


class Saved(NamedTuple):
    values: list[Value]
    """The old elements, then the indices of a scatter."""
    write: Operation | None = None
    """Without one, all of the elements are saved."""

    @staticmethod
    def part_for(write: Operation) -> tuple[Saved, Block]:
        """What `write` overwrites, and a block that computes that. The run may reuse the memory of the indices."""
        (target, update, *indices), attributes = write.operands, dict(write.attributes)
        if write.name == "scatter":
            del attributes["combine"]
            reads = [("gather", [target, *indices], update, attributes)]
        else:
            reads = [("slice", [target], update, attributes | {"sizes": update.shape})]
        reads += [("identity", [index], index, {}) for index in indices]
        block = Block()
        block.results = [
            block.insert(Operation(name, operands, [like.type], given, (), write.location)).result
            for name, operands, like, given in reads
        ]
        return Saved(list(block.results), write), block

    def restore(self, target: Array, arrays: Mapping[Value, Array], sizes: Sizes) -> None:
        old, *indices = (arrays[value] for value in self.values)
        if self.write:
            attributes = dict(map_dims(lambda dim: dims.evaluate(dim, sizes), self.write.attributes))
            attributes |= {"combine": "set"} if indices else {}
            write, shape = PRIMITIVE_TABLE[self.write.name].evaluate, self.write.result.shape
            assert write
            old = write(target.reshape([dims.evaluate(dim, sizes) for dim in shape]), old, *indices, **attributes)
        np.copyto(target, old.reshape(target.shape))
