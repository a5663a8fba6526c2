"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import dims, dtypes
from pir.dims import Dim
from pir.errors import ShapeError
from pir.ops.movement import pad_constant, reshaped, transposed, windows
from pir.ops.operands import Operand, broadcast, broadcast_shapes, located, may_equal, promoted, simplest, with_shape
from pir.tensor import Tensor, backs_method, emit
from pir.types import as_dims


@backs_method
def matmul(x: Operand, y: Operand) -> Tensor:
    """NumPy's matrix product: batch axes broadcast, and a vector counts as a row or a column."""
    x, y = promoted(x, y)
    if not x.ndim or not y.ndim or not may_equal(x.shape[-1], y.shape[-min(y.ndim, 2)]):
        raise located(
            ShapeError(f"matmul: the last size of x must be y's number of rows, but they are {x.type} and {y.type}")
        )
    if x.dtype == dtypes.BOOL:
        return matmul(x.astype(dtypes.INT64), y.astype(dtypes.INT64)).astype(dtypes.BOOL)
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.ndim > 1 else ()
    x, y = reshaped(x, x.shape if rows else (1, *x.shape)), reshaped(y, y.shape if columns else (*y.shape, 1))
    depth = simplest([x.shape[-1], y.shape[-2]])
    x = with_shape(x, (*x.shape[:-1], depth), "matmul: x")
    y = with_shape(y, (*y.shape[:-2], depth, y.shape[-1]), "matmul: y")
    batch = broadcast_shapes([x.shape[:-2], y.shape[:-2]], "matmul")
    x = broadcast(x, batch + x.shape[-2:], "matmul")
    if all(size == 1 for size in y.shape[:-2]) and (y.ndim == 2 or y.shape[:-2] != batch):
        y = reshaped(y, y.shape[-2:])  # one matrix for the whole batch
    else:
        y = broadcast(y, batch + y.shape[-2:], "matmul")
    return reshaped(emit("matmul", x, y), batch + rows + columns)


def conv(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    padding: Sequence[Sequence[Dim]],
    dilations: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """Cross-correlate x[N, C, *space] with weight[O, C / groups, *window]. `padding` has a pair for each axis."""
    x, weight = promoted(x, weight)
    if x.ndim == weight.ndim > 2:
        x = with_shape(x, (x.shape[0], weight.shape[1] * groups, *x.shape[2:]), f"conv: for weight {weight.type}, x")
    pairs = tuple(as_dims(pair) for pair in padding)
    return emit("conv", x, weight, strides=tuple(strides), padding=pairs, dilations=tuple(dilations), groups=groups)


def conv_patches(
    x: Tensor, window: Sequence[Dim], *, strides: Any, padding: Any, dilations: Any, groups: int
) -> Tensor:
    """What each filter meets at each place: [N, groups, C / groups * window, places]."""
    space = range(2, x.ndim)
    padded = pad_constant(x, [0, 0, *(low for low, _ in padding)], [0, 0, *(high for _, high in padding)])
    patches = windows(padded, space, window, strides, dilations)
    places = dims.product(patches.shape[2 : x.ndim])
    patches = transposed(patches, [0, 1, *range(x.ndim, patches.ndim), *space])
    return reshaped(patches, [x.shape[0], groups, x.shape[1] // groups * dims.product(window), places])


def conv_filters(weight: Tensor, groups: int) -> Tensor:
    """The weight as [groups, O / groups, C / groups * window]; times the patches it is the convolution."""
    return reshaped(weight, [groups, weight.shape[0] // groups, dims.product(weight.shape[1:])])
