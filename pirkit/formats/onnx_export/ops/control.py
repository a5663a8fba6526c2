"""cond, while and scan as If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir import Tensor, Value, dims, dtypes
from pir.dims import Dim, SymDim
from pir.ops import constant, take
from pir.rewrite.folding import constant_value
from pir.types import TensorType
from pirkit.formats.exporting import copied, region, result_types
from pirkit.formats.exporting.sizes import sizes
from pirkit.formats.onnx_export.nodes import converts, node, nodes, target
from prim_rules.rewrites.axes import is_static, sliced
from prim_rules.rewrites.control import called
from prim_rules.rewrites.registry import replaced_op, splat_value

_COUNTERS = [TensorType(dtypes.INT64, ()), TensorType(dtypes.BOOL, ())]


@converts("cond")
def _if(predicate: Tensor, *, defines: tuple[SymDim, ...]) -> list[Tensor]:
    branches = list(map(copied, replaced_op().regions))
    return nodes("If", predicate, gives=result_types(), regions=branches, defines=defines)


@converts("while")
def _counted_loop(*initial: Tensor, defines: tuple[SymDim, ...], max_iterations: int | None) -> list[Tensor] | None:
    """A loop that carries its number and its condition first, as an imported Loop does, leaves both to the node."""
    op, types = replaced_op(), result_types()
    (test, body), limit = op.regions, None
    if types[:2] != _COUNTERS or not types[2:] or max_iterations is not None or any(x.users for x in op.results[:2]):
        return None
    goes_on = test.results[0]
    if (both := _operands(goes_on, "and")) and (less := _operands(both[1], "lt"))[:1] == (test.arguments[0],):
        goes_on, limit = both[0], Tensor(less[1])
    step = _operands(body.results[0], "add")
    counts = step[:1] == (body.arguments[0],) and (splat_value(initial[0]), splat_value(Tensor(step[1]))) == (0, 1)
    if not counts or goes_on is not test.arguments[1] or (limit is not None and limit.value.block is test):
        return None
    graph = region(types, lambda *carried: called(body, carried)[1:])
    return [*initial[:2], *nodes("Loop", limit, *initial[1:], gives=types[2:], regions=[graph], defines=defines)]


def _operands(value: Value, name: str) -> tuple[Value, ...]:
    return value.op.operands if value.op and value.op.name == name else ()


@converts("while")
def _loop(*initial: Tensor, defines: tuple[SymDim, ...], max_iterations: int | None) -> list[Tensor]:
    """Loop tests at the end of its body, so the condition is written twice."""
    (test, body), types = replaced_op().regions, result_types()

    def goes_on(carried: Sequence[Tensor]) -> Tensor:
        pairs = (pair for own, x in zip(types, carried, strict=True) for pair in zip(own.shape, x.shape, strict=True))
        return called(test, carried, {own: size for own, size in pairs if own in defines})[0]  # type: ignore[misc]

    def step(_: Tensor, __: Tensor, *carried: Tensor) -> list[Tensor]:
        following = called(body, carried)
        return [goes_on(following), *following]

    most = None if max_iterations is None else constant(max_iterations)
    first, graph = goes_on(initial), region(_COUNTERS + types, step)
    return nodes("Loop", most, first, *initial, gives=types, regions=[graph], defines=defines)


@converts("scan")
def _scan(
    *operands: Tensor, carried: int, length: Dim, reverse: bool, even_if_empty: bool = False
) -> list[Tensor] | None:
    """Runtimes refuse an empty Scan, so one that may be empty is the last choice."""
    types, scanned = result_types(), len(operands) - carried
    is_taken = not isinstance(length, int) if even_if_empty else dims.is_nonnegative(length - 1)
    if not is_taken or not scanned or target().opset < 9:
        return None
    counts = {"scan_input_directions": scanned, "scan_output_directions": len(types) - carried}
    backwards: dict[str, Any] = {name: [1] * count for name, count in counts.items() if reverse and count}
    graph = copied(replaced_op().regions[0])
    return nodes("Scan", *operands, gives=types, regions=[graph], num_scan_inputs=scanned, **backwards)


def _item(x: Tensor, number: Tensor) -> Tensor:
    maker = x.value.op.name if x.value.op and x.dtype == number.dtype and x.ndim == 1 else ""
    is_fixed_count = maker == "constant" and np.array_equal(np.asarray(constant_value(x.value)), np.arange(int(x.size)))
    return number if is_fixed_count or maker == "iota" else take(x, number, 0)


@converts("scan")
def _scan_as_loop(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Tensor] | None:
    (body,), types = replaced_op().regions, result_types()

    def step(number: Tensor, goes_on: Tensor, *carry: Tensor) -> list[Tensor]:
        items = [take(x, -1 - number, 0) if reverse else _item(x, number) for x in operands[carried:]]
        return [goes_on, *called(body, [*carry, *items])]

    def stacked(y: Tensor) -> Tensor:
        if not is_static(y.shape[1:]) and target().opset >= 14 and target().has("Reshape"):
            y = node("Reshape", y, sizes(y.shape), allowzero=1, gives=y.type)  # one that never ran lacks these sizes
        return sliced(y, 0, length - 1, length, -1) if reverse else y

    if length == 0:
        return None
    graph = region(_COUNTERS + types[:carried], step)
    results = nodes("Loop", constant(length), constant(True), *operands[:carried], gives=types, regions=[graph])
    return [*results[:carried], *map(stacked, results[carried:])]


converts("scan")(functools.partial(_scan, even_if_empty=True))
