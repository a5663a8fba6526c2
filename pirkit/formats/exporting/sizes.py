"""Dynamic sizes, read off shapes and computed as int64[1], the shape in which a format's ops take them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol, cast

import numpy as np

from passes.legalize.search import Progress
from pir import Block, Operation, Tensor, Value, dims, insert_before, scope
from pir.dims import Dim, SymDim
from pir.dtypes import BOOL, INT64
from pir.errors import UnsupportedError
from pir.ir import Insertions
from pir.ops import concatenate, constant, maximum, zeros
from pir.ops.movement import reshaped
from pir.tensor import emit
from pir.types import TensorType
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.registry import destination, replaced_op, result_type

SIZE_TYPE = TensorType(INT64, (1,))
_FARTHEST_REUSE = 4096  # in ops, so that looking for a size stays cheaper than computing it again


class Prelude:
    """The start of a program, where its sizes are computed."""

    def __init__(self, progress: Progress) -> None:
        self.entry, self.edits = progress.prog.entry, progress.edits
        self._end: Operation | None = None
        self.sizes: dict[SymDim, Value] = {}
        self.definers: dict[SymDim, Operation] = {}

    def end(self) -> Operation:
        """An unused constant marks it. If that has been erased as dead, the prelude begins anew."""
        if self._end is None or self._end.block is None:
            with insert_before(self.entry.terminator.next):
                self._end, self.sizes = constant(False).value.op, {}
        assert self._end is not None
        return self._end


class SizedTarget(Protocol):
    """What a Target needs for its converters to call `size`. It treats `read_dim` as lazy."""

    prelude: Prelude

    def is_final(self, op: Operation) -> bool: ...

    def axis_size(self, x: Tensor, axis: int) -> Tensor: ...

    def size_quotient(self, top: Tensor, bottom: Tensor) -> Tensor:
        """Of two sizes, neither of them negative, and the second not 0."""


def _target() -> SizedTarget:
    return cast(SizedTarget, destination.get())


def size_value(*, dim: Dim) -> Tensor:
    """The converter of `dim_value`."""
    return reshaped(size(dim), ())


def size_carrier(size: Tensor, *, defines: tuple[SymDim, ...]) -> Tensor:
    """That of `read_dim`, for a user of its empty result. The op stays, unused, as where its size is found."""
    emit("read_dim", size, defines=defines)
    return zeros(result_type().shape, BOOL)


def sizes(shape: Iterable[Dim]) -> Tensor:
    shape = list(shape)
    return constant(np.array(shape, INT64)) if is_static(shape) else concatenate([size(dim) for dim in shape])


def size(dim: Dim) -> Tensor:
    """What follows from the inputs' shapes is computed once, at the start. Other sizes, where first needed."""
    if not isinstance(dim, SymDim):
        return constant([dim], INT64)
    computed = (x for x in replaced_op().operands if x.op and _target().is_final(x.op))
    if dims.broadcast_members(dim) and (held := _read_off(dim, computed)) is not None:
        return held
    prelude, here = _target().prelude, scope.current_scope()
    if any(map(dims.is_fresh, dim.symbols)) or "broadcast(" in dim.text:
        known = prelude.sizes[dim].current() if dim in prelude.sizes else None
        above = itertools.islice(_ops_above(here.before), _FARTHEST_REUSE) if here.before else ()
        if known is None or not any(op is known.op for op in above):
            known = prelude.sizes[dim] = _computed(dim).value
        return Tensor(known)
    start = prelude.end()
    if dim not in prelude.sizes or prelude.sizes[dim].current() is None:
        added = Insertions(start)
        with scope.entered(replace(here, block=prelude.entry, before=start)):
            prelude.sizes[dim] = _computed(dim).value
        prelude.edits.on_roll_back(functools.partial(_erase, added.ops()))  # they may use what is taken back
    return Tensor(prelude.sizes[dim].current() or prelude.sizes[dim])


def _erase(ops: list[Operation]) -> None:
    for op in reversed(ops):
        if op.block:
            op.erase()


def _computed(dim: SymDim) -> Tensor:
    if dim.name is not None:
        return _symbol(dim)
    if (atom := dim.atom) is None:
        terms = (math.prod(map(size, map(dims.from_atom, atoms)), start=size(n)) for atoms, n in dim.terms.items())
        return functools.reduce(operator.add, terms)
    if atom.kind == "positive_part":
        return maximum(size(atom.operands[0]), 0)
    if atom.kind == "broadcast":  # the largest, unless one is 0
        return size(functools.reduce(dims.dim_max, atom.operands) * dims.dim_min(dims.product(atom.operands), 1))
    top, bottom = atom.operands
    if dims.is_nonnegative(top) and dims.is_nonnegative(bottom - 1):
        return _target().size_quotient(size(top), size(bottom))
    return size(top) // size(bottom)


def _symbol(symbol: SymDim) -> Tensor:
    """From the nearest op above that defines it, or from the arguments of a loop or of the program."""
    prelude, visible = _target().prelude, scope.current_scope().visible
    definer = prelude.definers.get(symbol)
    if definer is None or definer.block not in visible or definer.regions:  # a loop gives its regions other sizes
        for block, last in _blocks_around(replaced_op()):
            above = _ops_above(last) if dims.is_fresh(symbol) else ()
            if definer := next((op for op in above if symbol in op.defines), None):
                prelude.definers[symbol] = definer
                break
            is_given = block.parent is None or symbol in block.parent.defines
            if is_given and (held := _read_off(symbol, block.arguments)) is not None:
                return held
    if definer and definer.name == "read_dim":
        return reshaped(Tensor(definer.operands[0]).astype(INT64), [1])
    if definer is None or (held := _read_off(symbol, definer.results)) is None:
        raise UnsupportedError(f"the size {symbol} is not that of any tensor's axis, so the file cannot find it")
    return held


def _blocks_around(op: Operation | None) -> Iterator[tuple[Block, Operation]]:
    while op and op.block:
        yield op.block, op
        op = op.block.parent


def _ops_above(op: Operation) -> Iterator[Operation]:
    while (op := op.previous).name != "yield":
        yield op


def _read_off(dim: SymDim, values: Iterable[Value]) -> Tensor | None:
    x = next((Tensor(value) for value in values if dim in value.shape), None)
    return None if x is None else _target().axis_size(x, x.shape.index(dim))
