"""Products, reductions and sorting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pir import Operation, Tensor, dtypes
from pir.dims import Dim
from pir.ops import broadcast_to, constant, expand_dims, full, iota, pad_constant, where, zeros
from pir.ops.movement import reshaped
from pir.primitives.reductions import REDUCTIONS, identity_of
from pir.primitives.windows import window_count
from pir.types import TensorType
from pirkit.formats.exporting import emitted, region
from pirkit.formats.mlir.attributes import DenseArray, Verbatim, i64s
from pirkit.formats.mlir.stablehlo.ops import FULL_PRECISION, combiner, converts, fields, hlo, summed_in
from prim_rules.rewrites.axes import is_static, sliced
from prim_rules.rewrites.registry import replaced_op, result_type


@converts("matmul")
def _dot_general(x: Tensor, y: Tensor) -> Tensor | None:
    shape = result_type().shape
    if x.shape[-1] == 0:
        return zeros(shape, x.dtype)
    if not is_static((*x.shape, *y.shape)):  # in these cases IREE would reshape an operand, which it then cannot do
        if x.shape[-1] == 1:
            return None
        if y.ndim == 2 and (x.ndim > 2 or 1 in shape):
            x, y = expand_dims(x, 0), expand_dims(y, 0)
        if y.shape[:-2] == (1,) and is_static(shape):
            x, y = expand_dims(x, 0), expand_dims(y, 0)
    batch, gives = range(y.ndim - 2), TensorType(summed_in(x.dtype), (*x.shape[:-1], y.shape[-1]))
    numbers = fields(
        "dot",
        lhs_batching_dimensions=batch,
        rhs_batching_dimensions=batch,
        lhs_contracting_dimensions=[x.ndim - 1],
        rhs_contracting_dimensions=[y.ndim - 2],
    )
    product = hlo("dot_general", x, y, gives=gives, dot_dimension_numbers=numbers, precision_config=FULL_PRECISION)
    return reshaped(product.astype(x.dtype), shape)


@converts("conv")
def _convolution(
    x: Tensor,
    w: Tensor,
    *,
    strides: Sequence[int],
    padding: Sequence[tuple[Dim, Dim]],
    dilations: Sequence[int],
    groups: int,
) -> Tensor | None:
    if not is_static((*x.shape[groups == 1 :], *w.shape)):  # the standard allows that, but IREE does not
        return None
    padding = [  # IREE needs a lone window to fill its axis
        (low, (length - 1) * dilation + 1 - low - extent if count == 1 else high)
        for (low, high), extent, count, length, dilation in zip(
            padding, x.shape[2:], result_type().shape[2:], w.shape[2:], dilations, strict=True
        )
    ]
    if not all(isinstance(amount, int) and amount >= 0 for pair in padding for amount in pair):
        x = pad_constant(x, [0, 0, *(low for low, _ in padding)], [0, 0, *(high for _, high in padding)])
        padding = [(0, 0)] * len(padding)
    space = ", ".join(map(str, range(x.ndim - 2)))
    return hlo(
        "convolution",
        x,
        w,
        gives=TensorType(summed_in(x.dtype), result_type().shape),
        window_strides=i64s(strides),
        padding=np.array(padding, dtypes.INT64),
        rhs_dilation=i64s(dilations),
        dimension_numbers=Verbatim(f"#stablehlo.conv<[b, f, {space}]x[o, i, {space}]->[b, f, {space}]>"),
        feature_group_count=groups,
        batch_group_count=1,
        precision_config=FULL_PRECISION,
    ).astype(x.dtype)


@converts(*REDUCTIONS)
def _reduce(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """A reduction over each window of an `unfold` is a `reduce_window`, so that the windows are never stored."""
    combine, dtype = REDUCTIONS[replaced_op().name], x.dtype
    if 0 in x.shape:
        return full(result_type().shape, identity_of(combine, dtype), dtype)
    wide = summed_in(dtype) if combine in ("add", "mul") else dtype
    name, attributes = "stablehlo.reduce", {"dimensions": i64s(axes)}
    if (unfold := x.value.op) and _is_reduced_whole(unfold, axes):
        name, (x, attributes) = "stablehlo.reduce_window", _windows(Tensor(unfold.operands[0]), **unfold.attributes)
    operands = [x.astype(wide), constant(identity_of(combine, wide), wide)]
    (total,) = emitted(name, operands, [TensorType(wide, result_type().shape)], combiner(combine, wide), **attributes)
    return total.astype(dtype)


def _windows(
    x: Tensor, axes: Sequence[int], window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[Tensor, dict[str, DenseArray]]:
    for axis, length, stride, dilation in zip(axes, window, strides, dilations, strict=True):
        if window_count(x.shape[axis], length, stride, dilation) == 1:  # IREE needs a lone window to fill its axis
            x = sliced(x, axis, 0, (length - 1) * dilation + 1)
    given = {"window_dimensions": window, "window_strides": strides, "window_dilations": dilations}
    return x, {
        name: i64s(each[axes.index(axis)] if axis in axes else 1 for axis in range(x.ndim))
        for name, each in given.items()
    }


def _is_reduced_whole(op: Operation, axes: tuple[int, ...]) -> bool:
    is_unfold = op.name == "unfold" and is_static(op.result.shape)  # as IREE needs
    return is_unfold and axes == tuple(range(op.operands[0].ndim, op.result.ndim))


@converts("argsort")
def _sort(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    """NaN is the largest number. Ties go by position, so the order is total, and any sort is stable."""

    def comes_first(a: Tensor, b: Tensor, a_place: Tensor, b_place: Tensor) -> list[Tensor]:
        def is_less(low: Tensor, high: Tensor) -> Tensor:
            return (low < high) | ((low == low) & (high != high)) if x.dtype in dtypes.FLOATS else low < high

        a, b = (b, a) if descending else (a, b)
        return [where(a_place < b_place, ~is_less(b, a), is_less(a, b))]

    places = broadcast_to(iota(x.shape, axis), x.shape)
    comparator = region([TensorType(each.dtype, ()) for each in (x, x, places, places)], comes_first)
    keys, order = emitted("stablehlo.sort", [x, places], [x.type, places.type], comparator, dimension=axis)
    # This changes nothing. IREE would put the sorted keys on its small stack if nothing read them.
    return where(keys.astype(dtypes.FLOAT32) < keys.astype(dtypes.FLOAT32), 0, order)
