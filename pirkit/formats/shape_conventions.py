"""How ONNX and Paddle both write shapes, slices and ranges. A size is a dim, or a 0-d tensor that a run fills."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dims import Dim, SymDim
from pir.errors import FormatError
from pir.ops import arange, as_tensor, assume, cast, constant, floor, iota, maximum, read_dim, require, where
from pir.ops.stretching import joint_size, stretched_to
from pirkit.formats.limits import check_shape
from pirkit.formats.static_values import StaticValues
from prim_rules.einsum import einsum, operand_labels
from prim_rules.shapes import squeeze

TO_THE_END = 2**31 - 1  # models write the largest int32 or int64 for a slice without an end

# Up to these, the product with any size of an image fits the dtype's mantissa.
_EXACT_NUMERATORS = {dtypes.FLOAT32: 2**8, dtypes.FLOAT64: 2**22}


def reshape_to(x: Tensor, sizes: Sequence[Any], zero_copies: bool = True) -> Tensor:
    """One size may be -1, for the rest. With `zero_copies`, a 0 is the size that `x` has on that axis."""
    sizes = list(sizes)
    if zero_copies:
        if any(isinstance(size, int) and size == 0 for size in sizes[x.ndim :]):
            raise FormatError(f"reshape: a 0 copies a size of {x.type}, but there is none to copy")
        sizes[: x.ndim] = map(_or_if_zero, sizes, x.shape)
    if any(isinstance(size, Tensor) for size in sizes):
        sizes = _sizes_read_at_run_time(sizes, x.size)
    return x.reshape(sizes)


def _or_if_zero(size: Any, copied: Dim) -> Any:
    return where(size == 0, copied, size) if isinstance(size, Tensor) else copied if size == 0 else size


def _sizes_read_at_run_time(sizes: Sequence[Any], total: Dim) -> list[Any]:
    """Any of the tensors among `sizes` may be the -1 that stands for the rest."""
    others = as_tensor(1)
    for size in sizes:
        others = others * (where(size == -1, 1, size) if isinstance(size, Tensor) else 1 if size == -1 else size)
    return [read_dim(where(size == -1, total // others, size)) if isinstance(size, Tensor) else size for size in sizes]


def squeeze_all(x: Tensor) -> Tensor:
    """Drop every axis of size 1. The rank is fixed at import, so a dynamic size must not turn out to be 1."""
    for size in x.shape:
        if isinstance(size, SymDim):
            distance = dims.dim_max(size - 1, 1 - size)
            assume(distance, ">=", 1, f"Squeeze names no axes, so the dynamic size {size} cannot be 1")
    return squeeze(x)


def stretched_einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """An einsum in which a dynamic size of 1 broadcasts."""
    terms = list(zip(operands, operand_labels(equation, operands), strict=True))
    axes = [axis for x, labels in terms for axis in zip(labels, x.shape, strict=True)]
    sizes = {label: joint_size(size for other, size in axes if other == label) for label, _ in axes}
    return einsum(equation, *(stretched_to(x, [sizes[label] for label in labels]) for x, labels in terms))


def scaled_size(static: StaticValues, size: Dim, scale: float, dtype: dtypes.DType) -> Dim:
    """The size of a resized axis: a product in `dtype`, truncated. So 1.3 of 90 is 116 in float32, and 117 in float64.

    Where the product can round, only a run knows a dynamic size.
    """
    if not 0 < scale < math.inf:
        raise FormatError(f"a scale must be finite and above 0, but is {scale}")
    if isinstance(size, int):
        return int(dtype.type(size) * dtype.type(scale))
    numerator, denominator = float(scale).as_integer_ratio()
    if numerator <= _EXACT_NUMERATORS[dtype]:
        return size * numerator // denominator
    (scaled,) = static.dims(cast(constant(size, dtype) * scale, dtypes.INT64))
    return scaled


def open_ended(start: Any, end: Any, step: int) -> slice:
    """The slice, without the bounds that only say "as far as it goes"."""
    direction = 1 if step > 0 else -1
    return slice(_open_if_far(start, -direction), _open_if_far(end, direction), step)


def _open_if_far(bound: Any, direction: int) -> Any:
    return None if isinstance(bound, int) and bound * direction >= TO_THE_END else bound


def range_of(
    static: StaticValues,
    bounds: Sequence[Tensor],
    least: dtypes.DType = dtypes.FLOAT32,
    counted_in: dtypes.DType = dtypes.FLOAT64,
) -> Tensor:
    """The range from a start to a limit by a step, each a tensor of one element.

    Floats are at `least` that wide. Their number is worked out in `counted_in`, whose rounding can change it by one.
    """
    start, limit, delta = (x.reshape(()) for x in bounds)
    dtype = start.dtype
    if dtype in dtypes.INTEGERS:
        (first,), (last,), (step,) = map(static.entries, (start, limit, delta))
        if isinstance(step, int):
            return arange(first, last, step, dtype)
        (moves,) = static.dims(cast(delta != 0, dtypes.INT64))
        require(moves, "==", 1, "the step of a range must not be 0")
        steps = -((start - limit) // delta)
    else:
        start, limit, delta = (cast(x, dtypes.promote(dtype, least)) for x in (start, limit, delta))
        span = (cast(start, counted_in) - cast(limit, counted_in)) / cast(delta, counted_in)
        steps = cast(-floor(span), dtypes.INT64)
    (known,) = static.entries(steps)
    count = read_dim(maximum(known, 0)) if isinstance(known, Tensor) else dims.dim_max(known, 0)
    check_shape((count,), "the range")
    return cast(start + cast(iota([count], 0), start.dtype) * delta, dtype)
