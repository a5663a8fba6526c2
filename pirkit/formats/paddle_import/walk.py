"""Walking a region: each op's meaning is emitted into the open program."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pir import Tensor
from pir.errors import FormatError, Location, UnsupportedError
from pirkit.formats.limits import check_shape
from pirkit.formats.paddle_import.node import Node
from pirkit.formats.paddle_import.syntax import ABSENT, Model, Op, Region
from pirkit.formats.paddle_import.table import CONVERTERS
from pirkit.formats.source_node import Item, importing
from pirkit.formats.static_values import StaticValues


class Walk:
    """What all the regions of one model share."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.static = StaticValues()
        # A loop is traced again when its sizes change, and nesting multiplies that.
        self.steps_left = 10_000 + 30 * model.op_count


@dataclass
class Frame:
    """What the variables hold in one region."""

    walk: Walk
    variables: ChainMap[int, Item] = field(default_factory=lambda: ChainMap({ABSENT: None}))

    def inner(self, variables: Mapping[int, Item]) -> Frame:
        """For a region inside this one, whose writes stay in it."""
        return Frame(self.walk, self.variables.new_child(dict(variables)))

    def run(self, region: Region) -> list[Item]:
        for op in region.ops:
            self.run_op(op)
        return self.read(region.results)

    def run_op(self, op: Op) -> None:
        self.walk.steps_left -= 1
        if self.walk.steps_left < 0:
            raise FormatError("too many loops that change their sizes are nested in each other")
        with importing(op.name, Location(op.label)):
            results = CONVERTERS[op.name](Node(op, self.read(op.operands), self))
            for variable, item in zip(op.results, results if isinstance(results, tuple) else [results], strict=False):
                for x in [item] if isinstance(item, Tensor) else item or ():
                    check_shape(x.shape, f"the result of {op.name}")
                if variable != ABSENT:
                    self.variables[variable] = item

    def read(self, variables: Iterable[int]) -> list[Item]:
        try:
            return [self.variables[variable] for variable in variables]
        except KeyError as error:
            raise UnsupportedError(f"%{error} is read, but it is a by-product that pirkit does not compute") from None
