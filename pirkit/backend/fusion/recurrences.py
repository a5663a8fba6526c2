"""A scan whose elements never meet, as in a running product, is one kernel: a block of them takes all the steps."""

from __future__ import annotations

from pir import Block, Operation, Value, dims
from pir.primitive import requirements
from pirkit.backend.fusion.storage import Storage, is_elementwise
from pirkit.backend.fusion.tracing import Guard, MustStore, Tracer
from pirkit.backend.loops.index import ZERO, Axis, Index, NotAffine, Position, SplitNeeded, Start
from pirkit.backend.loops.ir import BLOCK_SIZES, Expression, Kernel, Load, Stage, Statement, Store, Temporary

_TRACED = frozenset({"constant", "iota", "dim_value", "broadcast", "reshape", "transpose", "slice"})
_MOST_OPS = 100


class _ElementsMeet(Exception):
    """A step reads another element of a variable than the one that it computes."""


class _NothingStored(Storage):
    def __init__(self, block: Block) -> None:
        self._block = block

    def __contains__(self, value: Value) -> bool:
        return value.op is None or value.block is not self._block or value.op.name == "constant"


def recurrence_kernel(scan: Operation, storage: Storage) -> Kernel | None:
    """`storage` is that of the block around the scan."""
    (body,) = scan.regions
    ops, sizes = body.ops, {result.type.size for result in body.results}
    if len(ops) > _MOST_OPS or len(sizes) != 1 or 0 in sizes or scan.attributes["length"] == 0:
        return None
    if not all((is_elementwise(op) or op.name in _TRACED) and not list(requirements(op)) for op in ops):
        return None
    for extents in (sizes, body.results[0].shape):
        try:
            return _Recurrence(scan, storage, [Axis(extent) for extent in extents if extent != 1]).kernel()
        except (_ElementsMeet, MustStore, NotAffine, SplitNeeded):
            continue
    return None


class _Recurrence:
    def __init__(self, scan: Operation, storage: Storage, axes: list[Axis]) -> None:
        self._scan, self._storage, self._axes = scan, storage, axes
        self._body, self._count, length = scan.regions[0], scan.attributes["carried"], scan.attributes["length"]
        self._time, self._position = Axis(length, rigid=True), Position.over(axes)
        self._step = Index.of(self._time) * -1 + (length - 1) if scan.attributes["reverse"] else Index.of(self._time)
        self._in_block = Index({axes[-1]: 1, Start(axes[-1]): -1}) if axes else ZERO
        self._variables = {argument: self._temporary(argument) for argument in self._body.arguments[: self._count]}
        self._xs = dict(zip(self._body.arguments[self._count :], scan.operands[self._count :], strict=True))
        self._reads: dict[Value, None] = {}
        self._loads: dict[Value, Load] = {}

    def kernel(self) -> Kernel:
        scan, count, place, blocked = self._scan, self._count, self._position.flat, self._axes[-1:]
        tracer = Tracer(_NothingStored(self._body), self._read)
        values = [tracer.element(result, self._position) for result in self._body.results]
        in_stack = self._step * dims.product(axis.extent for axis in self._axes) + place
        step: list[Statement] = [
            Store(stack, in_stack, y) for stack, y in zip(scan.results[count:], values[count:], strict=True)
        ]
        # A value is computed where it is first stored, and all must be before any variable changes.
        step += [
            Store(self._temporary(new), self._in_block, new) for new in values[1:count] if new not in values[count:]
        ]
        start: list[Statement] = []
        finish: list[Statement] = []
        for variable, first, new, last in zip(
            self._variables.values(), scan.operands, values, scan.results, strict=False
        ):
            start.append(Store(variable, self._in_block, self._read(first, place, None)))
            step.append(Store(variable, self._in_block, new))
            finish.append(Store(last, place, Load(variable, self._in_block)))
        stages = [
            Stage(blocked, start),
            Stage([self._time, *blocked], step, sequential=not blocked, variables=list(self._loads.values())),
            Stage(blocked, finish),
        ]
        return Kernel(
            self._axes[:-1],
            blocked,
            [stage for stage in stages if stage.statements],
            list(self._reads),
            list(scan.results),
            [scan, *tracer.ops],
        )

    def _temporary(self, like: Value | Expression) -> Temporary:
        return Temporary(like.dtype, BLOCK_SIZES[0] if self._axes else 1)

    def _read(self, value: Value, index: Index, guard: Guard) -> Expression:
        if value in self._variables:
            if index != self._position.flat:
                raise _ElementsMeet
            return self._loads.setdefault(value, Load(self._variables[value], self._in_block, repeats=(self._time,)))
        if value in self._xs:
            value, index = self._xs[value], self._step * value.type.size + index
        self._reads[home := self._storage.home(value)] = None
        return Load(home, index)
