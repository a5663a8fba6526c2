"""New tensors, copies and casts. Memory that PyTorch leaves undefined holds zeros."""

from __future__ import annotations

from typing import Any

import torch

from pir import Tensor, dtypes
from pir.errors import UnsupportedError
from pir.ops import bitcast
from pirkit import ops as pk
from pirkit.formats.torch_import.gradient_marks import STRAIGHT_THROUGH, with_gradient
from pirkit.formats.torch_import.table import Call, converted, converts, fitting


def _filled(call: Call, value: Any) -> Tensor:
    return pk.full(call.shape, converted(fitting(value, call.dtype, call.shape), call.dtype))


@converts(
    "empty.memory_format", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
    "new_zeros", "zeros", "zeros_like", "zero", "_efficientzerotensor",
)  # fmt: skip
def zeros(call: Call, *_: Any) -> Tensor:
    return _filled(call, 0)


@converts("ones", "ones_like", "new_ones")
def ones(call: Call, *_: Any) -> Tensor:
    return _filled(call, 1)


@converts("full", "full_like", "new_full", "fill.Scalar", "fill.Tensor", "scalar_tensor")
def full(call: Call, *arguments: Any) -> Tensor:
    return _filled(call, arguments[-1])


@converts("arange.start_step", "arange.start")
def arange(call: Call, start: Any, end: Any, step: Any = 1) -> Tensor:
    wide = dtypes.FLOAT64 if call.dtype in dtypes.FLOATS else dtypes.INT64
    if call.importer.sizes.measure(call.example.shape[0]) is None:
        return pk.arange(start, end, step)
    return pk.arange(call.shape[0], dtype=wide) * converted(step, wide) + converted(start, wide)


@converts("arange")
def arange_from_zero(call: Call, end: Any) -> Tensor:
    return arange(call, 0, end)


@converts("eye", "eye.m")
def eye(call: Call, *sizes: Any) -> Tensor:
    return pk.eye(call.shape[0], call.shape[1], dtype=call.dtype)


@converts("alias", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy", torch.ops.prims.convert_element_type.default)
def same(call: Call, x: Tensor, *_: Any) -> Tensor:
    if x.dtype in dtypes.FLOATS and call.dtype in dtypes.INTEGERS and call.dtype.itemsize < 4:
        return pk.cast(x, dtypes.INT64)  # from where it wraps around, as PyTorch's does
    return x


@converts("detach")
def detach(call: Call, x: Tensor) -> Tensor:
    return pk.stop_gradient(x)


@converts(STRAIGHT_THROUGH)
def straight_through(call: Call, y: Tensor, x: Tensor) -> Any:
    return with_gradient([y], [x], lambda cotangents, outputs, inputs: cotangents)[0]


@converts("copy")
def copy(call: Call, x: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return pk.broadcast_to(same(call, source) if isinstance(source, Tensor) else converted(source, x.dtype), x.shape)


@converts("view.dtype")
def view_as_dtype(call: Call, x: Tensor, dtype: Any) -> Tensor:
    if x.dtype.itemsize != call.dtype.itemsize:
        raise UnsupportedError(f"{x.dtype} and {call.dtype} differ in width")
    return x if x.dtype == call.dtype else bitcast(x, call.dtype)
