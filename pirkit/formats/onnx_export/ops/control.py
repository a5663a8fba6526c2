"""cond, while and scan as If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from pir import Tensor, dims, dtypes
from pir.dims import Dim, SymDim
from pir.ops import constant, take
from pir.types import TensorType
from pirkit.formats.exporting import copied, region, result_types
from pirkit.formats.onnx_export.nodes import converts, node, nodes, target
from pirkit.formats.onnx_export.sizes import sizes
from prim_rules.rewrites.axes import is_static, sliced
from prim_rules.rewrites.control import called
from prim_rules.rewrites.registry import replaced_op

_COUNTERS = [TensorType(dtypes.INT64, ()), TensorType(dtypes.BOOL, ())]


@converts("cond")
def _if(predicate: Tensor, *, defines: tuple[SymDim, ...]) -> list[Tensor]:
    return nodes(
        "If", predicate, gives=result_types(), regions=list(map(copied, replaced_op().regions)), defines=defines
    )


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
    return nodes(
        "Loop",
        most,
        goes_on(initial),
        *initial,
        gives=types,
        regions=[region(_COUNTERS + types, step)],
        defines=defines,
    )


def _scan(operands: Sequence[Tensor], carried: int, reverse: bool) -> list[Tensor] | None:
    types, scanned = result_types(), len(operands) - carried
    if not scanned or target().opset < 9:
        return None
    return nodes(
        "Scan",
        *operands,
        gives=types,
        regions=[copied(replaced_op().regions[0])],
        num_scan_inputs=scanned,
        scan_input_directions=[1] * scanned if reverse else None,
        scan_output_directions=[1] * (len(types) - carried) if reverse and types[carried:] else None,
    )


@converts("scan")
def _scan_of_some(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Tensor] | None:
    """Runtimes refuse an empty Scan."""
    return _scan(operands, carried, reverse) if dims.is_nonnegative(length - 1) else None


@converts("scan")
def _scan_as_loop(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Tensor] | None:
    (body,), types = replaced_op().regions, result_types()

    def step(number: Tensor, goes_on: Tensor, *carry: Tensor) -> list[Tensor]:
        items = [take(x, -1 - number if reverse else number, 0) for x in operands[carried:]]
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


@converts("scan")
def _scan_of_any(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Tensor] | None:
    return None if isinstance(length, int) else _scan(operands, carried, reverse)
