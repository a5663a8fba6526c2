"""cond, while and scan, and the sizes that a run finds in its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir import Tensor, dtypes
from pir.dims import Dim, SymDim
from pir.ops import constant, expand_dims, gather_axes, scatter_axes, zeros
from pir.types import TensorType
from pirkit.formats.exporting import emitted, region, result_types
from pirkit.formats.exporting.sizes import size_carrier, size_value
from pirkit.formats.mlir.stablehlo.ops import converts, hlo
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.control import called
from prim_rules.rewrites.registry import replaced_op

_COUNTER = TensorType(dtypes.INT64, ())

converts("dim_value")(size_value)
converts("read_dim")(size_carrier)


def _as_declared(values: Sequence[Tensor], types: Sequence[TensorType]) -> list[Tensor]:
    """A size that differs between branches or steps is dynamic in each of them."""

    def hidden(x: Tensor, wanted: TensorType) -> Tensor:
        fits = [is_static([n]) for n in x.shape] == [is_static([n]) for n in wanted.shape]
        return x if fits else hlo("convert", x, gives=wanted)

    return [hidden(x, wanted) for x, wanted in zip(values, types, strict=True)]


@converts("cond")
def _if(predicate: Tensor, *, defines: tuple[SymDim, ...]) -> list[Tensor]:
    types = result_types()
    branches = [region([], lambda own=each: _as_declared(called(own), types)) for each in replaced_op().regions]
    return emitted("stablehlo.if", [predicate], types, *branches, defines=defines)


def _loop(
    initial: Sequence[Tensor],
    types: Sequence[TensorType],
    goes_on: Callable[..., Tensor],
    step: Callable[..., Sequence[Tensor]],
    defines: tuple[SymDim, ...] = (),
) -> list[Tensor]:
    test = region(types, lambda *carried: [goes_on(*carried)])
    body = region(types, lambda *carried: _as_declared(step(*carried), types))
    return emitted("stablehlo.while", _as_declared(initial, types), types, test, body, defines=defines)


@converts("while")
def _while(*initial: Tensor, defines: tuple[SymDim, ...], max_iterations: int | None) -> list[Tensor]:
    (test, body), types = replaced_op().regions, result_types()
    if max_iterations is None:
        return _loop(initial, types, lambda *xs: called(test, xs)[0], lambda *xs: called(body, xs), defines)
    return _loop(
        [constant(0), *initial],
        [_COUNTER, *types],
        lambda done, *xs: (done < max_iterations) & called(test, xs)[0],
        lambda done, *xs: [done + 1, *called(body, xs)],
        defines,
    )[1:]


def _with_row(stack: Tensor, row: Tensor, y: Tensor) -> Tensor:
    if not is_static(stack.shape):
        return scatter_axes(stack, y, [row], [0], wrap=False)
    return hlo("dynamic_update_slice", stack, expand_dims(y, 0), row, *[constant(0)] * y.ndim, gives=stack.type)


@converts("scan")
def _scan(*operands: Tensor, carried: int, length: Dim, reverse: bool) -> list[Tensor] | None:
    """A loop that carries the stacks of its results too, and writes a row of each in each step."""
    (body,), types = replaced_op().regions, result_types()
    if length == 0:
        return None

    def step(done: Tensor, *state: Tensor) -> list[Tensor]:
        row = length - 1 - done if reverse else done
        items = [gather_axes(x, [row], [0], wrap=False) for x in operands[carried:]]
        results = called(body, [*state[:carried], *items])
        stacks = [_with_row(stack, row, y) for stack, y in zip(state[carried:], results[carried:], strict=True)]
        return [done + 1, *results[:carried], *stacks]

    initial = [constant(0), *operands[:carried], *(zeros(each.shape, each.dtype) for each in types[carried:])]
    return _loop(initial, [_COUNTER, *types], lambda done, *_: done < length, step)[1:]
