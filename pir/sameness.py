"""Whether two traces of a rule came out the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import dims
from pir.attributes import attribute_key, map_dims
from pir.dims import SymDim
from pir.ir import Block, Operation, RuleBody, Value


def same_body(a: RuleBody, b: RuleBody) -> bool:
    """Whether they have the same ops, but for the names of the sizes that those find in their data."""
    return _Twins().bodies(a, b)


class _Twins:
    def __init__(self) -> None:
        self._values: dict[Value, Value] = {}
        self._sizes: dict[SymDim, SymDim] = {}

    def bodies(self, a: RuleBody | None, b: RuleBody | None) -> bool:
        if a is None or b is None or a is b:
            return a is b
        return a.takes_key == b.takes_key and self._blocks(a.block, b.block)

    def _blocks(self, a: Block, b: Block) -> bool:
        mine, others = [*a.ops, a.terminator], [*b.ops, b.terminator]
        return len(mine) == len(others) and self._pair(a.arguments, b.arguments) and all(map(self._ops, mine, others))

    def _ops(self, a: Operation, b: Operation) -> bool:
        self._sizes.update(zip(a.defines, b.defines, strict=False))
        ignored = {"message": None} if self._sizes and a.name == "require" else {}  # it names those sizes
        return (
            (a.name, len(a.regions)) == (b.name, len(b.regions))
            and tuple(map(self._values.get, a.operands)) == b.operands
            and attribute_key(self._renamed({**a.attributes, **ignored})) == attribute_key({**b.attributes, **ignored})
            and all(map(self._blocks, a.regions, b.regions))
            and self.bodies(a.body, b.body)
            and self._pair(a.results, b.results)
        )

    def _pair(self, mine: Sequence[Value], others: Sequence[Value]) -> bool:
        self._values.update(zip(mine, others, strict=False))
        return [(x.dtype, self._renamed(x.shape)) for x in mine] == [(x.dtype, x.shape) for x in others]

    def _renamed(self, value: Any) -> Any:
        return map_dims(lambda size: dims.substitute(size, self._sizes), value) if self._sizes else value
