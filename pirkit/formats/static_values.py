"""What is known of a tensor's content while a model is imported.

Model formats compute shapes with tensors, and the IR holds them as dims. A front end emits such ops like any
other, and asks here where it needs a size: the answer comes from evaluating the IR on arrays of dims. At the
end `fold` removes the ops that were only ever sizes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pir import Block, Operation, Tensor, Value, dtypes, insert_before, scope
from pir.dims import Dim, SymDim
from pir.dtypes import Array, DType
from pir.errors import FormatError
from pir.ops import as_tensor, cast, concatenate, constant, read_dim
from pir.ops.movement import reshaped
from pirkit.formats.dim_arithmetic import MAX_DIMS, Unknown, as_objects, evaluate, is_small, may_outgrow


class Content(NamedTuple):
    array: Array | None
    """Numbers, or objects of which some are symbolic dims or `Unknown`. None if nothing is known."""
    assumptions: frozenset[Value] = frozenset()
    """The assumed values that it follows from."""
    is_exact: bool = True
    """False if the model works it out in a dtype that large sizes outgrow. As data, it is then left to the run."""

    @property
    def is_numeric(self) -> bool:
        return self.array is not None and self.array.dtype != object

    @property
    def is_complete(self) -> bool:
        """Whether every element is a number or a dim."""
        if self.array is None or self.is_numeric:
            return self.is_numeric
        return not any(isinstance(item, Unknown) for item in self.array.flat)


_NOTHING = Content(None)


class StaticValues:
    """The contents of one program's small tensors, worked out on demand."""

    def __init__(self) -> None:
        self._contents: dict[Value, Content] = {}
        self._read: dict[Unknown, tuple[SymDim, Block]] = {}
        self.relied_on: set[Value] = set()
        """The assumed values that have decided something."""

    def assume(self, argument: Value, array: Array) -> None:
        """Let a weight or an input count as `array` where a size depends on it. It is never folded."""
        self._contents[argument] = Content(array, frozenset({argument}))

    def peek(self, value: Value) -> Content:
        pending = [value]
        while pending:
            top = pending[-1]
            if top in self._contents:
                pending.pop()
            elif top.op and top.op.name == "constant":
                self._contents[top] = Content(top.op.attributes["value"])
            elif top.op is None or top.op.regions or not is_small(top):
                self._contents[top] = _NOTHING
            elif missing := [operand for operand in top.op.operands if operand not in self._contents]:
                pending += missing
            else:
                self._evaluate(top.op)
        return self._contents[value]

    def numbers(self, x: Tensor) -> Array | None:
        """The content of `x`, if all of it is known as numbers."""
        content = self.peek(x.value)
        if not content.is_numeric:
            return None
        self.relied_on |= content.assumptions
        return content.array

    def entries(self, x: Tensor) -> list[Dim | Tensor]:
        """The elements of a small integer tensor: a dim where one is known, else a 0-d int64 tensor."""
        return [_element(item) if isinstance(item, Unknown) else item for item in self._items(x)]

    def reals(self, x: Tensor) -> list[float | Tensor]:
        """The elements of a small vector of floats: a number where one is known, else a 0-d tensor."""
        return [item if isinstance(item, float) else x[place] for place, item in enumerate(self._items(x))]

    def dims(self, x: Tensor) -> list[Dim]:
        """The elements of a small integer tensor as sizes. One that depends on data becomes a new symbol."""
        return [self._read_dim(item) if isinstance(item, Unknown) else item for item in self._items(x)]

    def fold(self, block: Block) -> None:
        """Replace each integer computation that follows from constants and sizes alone by its result."""
        for op in reversed(block.ops):
            for region in op.regions:
                self.fold(region)
            if not op.results or not all(map(self._is_foldable, op.results)):
                continue
            if not any(result.users for result in op.results):
                op.erase()
            elif op.operands and op.name != "broadcast" and all(result.dtype in dtypes.BITS for result in op.results):
                with insert_before(op):
                    op.replace_with(*(tensor_of(self._contents[r].array, r.dtype) for r in op.results))

    def _is_foldable(self, value: Value) -> bool:
        if not is_small(value, MAX_DIMS) or (value.dtype in dtypes.FLOATS and value not in self._contents):
            return False
        content = self.peek(value)
        return content.is_complete and not (value.users and (content.assumptions or not content.is_exact))

    def _evaluate(self, op: Operation) -> None:
        operands = [self._contents[operand] for operand in op.operands]
        assumptions = frozenset().union(*(content.assumptions for content in operands))
        for result, array in zip(op.results, evaluate(op, [content.array for content in operands]), strict=True):
            is_exact = all(content.is_exact for content in operands) and not may_outgrow(array, result.dtype)
            self._contents[result] = _NOTHING if array is None else Content(array, assumptions, is_exact)

    def _items(self, x: Tensor) -> list[Dim | Unknown]:
        if not is_small(x.value):
            raise FormatError(f"expected a few numbers, but found a {x.type}")
        content = self.peek(x.value)
        self.relied_on |= content.assumptions
        visible = scope.current_scope().visible
        items = as_objects(content.array, x.value).ravel().tolist()
        return [
            self._read[item][0] if item in self._read and self._read[item][1] in visible else item for item in items
        ]

    def _read_dim(self, item: Unknown) -> SymDim:
        self._read[item] = read_dim(_element(item)), scope.current_scope().block
        return self._read[item][0]


def _element(item: Unknown) -> Tensor:
    x = Tensor(item.value)
    return cast(reshaped(x, [x.size])[item.position] if x.size != 1 else reshaped(x, []), dtypes.INT64)


def tensor_of(items: Iterable[Dim] | Array | None, dtype: DType = dtypes.INT64) -> Tensor:
    """A tensor that holds numbers and dims."""
    array = items if isinstance(items, np.ndarray) else np.fromiter(items or (), object)
    if not any(isinstance(item, SymDim) for item in array.flat):
        return constant(array.astype(dtype))
    if array.size == 1:
        return cast(reshaped(as_tensor(array.item()), array.shape), dtype)
    parts = [reshaped(as_tensor(item), [1]) for item in array.flat]
    return cast(reshaped(concatenate(parts), array.shape), dtype)
