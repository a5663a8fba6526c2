"""PyTorch's tensors as arrays and back, and where their elements lie in memory."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from pir import Tensor, dtypes
from pir.dtypes import Array, DType
from pir.errors import UnsupportedError
from prim_rules.complex_numbers import Complex
from prim_rules.shapes import stack

DTYPES: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
_PART_DTYPES = {torch.complex64: dtypes.FLOAT32, torch.complex128: dtypes.FLOAT64}

# `Tensor.numpy` is several times slower than a view of this, lacks bfloat16, and forbids resizing the tensor for good.
_FIRST_ADDRESS = 1
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(_FIRST_ADDRESS)).toreadonly()


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtypes.NAMES[dtype])


def _check_memory(tensor: Any) -> None:
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"a tensor is on {tensor.device}, and pirkit runs on the CPU")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("pirkit has no sparse or nested tensors")


def dtype_of(tensor: Any) -> DType:
    """The dtype of a tensor that pirkit can hold."""
    _check_memory(tensor)
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"pirkit has no dtype {tensor.dtype}")
    return DTYPES[tensor.dtype]


def part_dtype_of(tensor: Any) -> DType:
    """Like `dtype_of`, but a complex tensor has that of its two parts."""
    if tensor.dtype in _PART_DTYPES:
        _check_memory(tensor)
        return _PART_DTYPES[tensor.dtype]
    return dtype_of(tensor)


def is_complex(example: Any) -> bool:
    return isinstance(example, complex) or (isinstance(example, torch.Tensor) and example.is_complex())


def paired(value: Any) -> Any:
    """A value as it is at a Program's edges: a complex one has a last axis of 2."""
    return stack([value.real, value.imag], -1) if isinstance(value, Complex) else value


def unpaired(x: Tensor) -> Complex:
    return Complex(x[..., 0], x[..., 1])


def borrowed(tensor: Any, dtype: DType) -> Array:
    """The memory of a contiguous tensor of `dtype`, read-only. It is valid only while the tensor keeps that memory."""
    if address := tensor.const_data_ptr():
        return np.ndarray(tensor.shape, dtype, _MEMORY, address - _FIRST_ADDRESS)
    if tensor.numel() and not tensor._is_zerotensor():
        raise UnsupportedError(f"a tensor of shape {list(tensor.shape)} has no data")
    return np.zeros(tensor.shape, dtype)


def copied(tensor: Any) -> Array:
    """The elements of a tensor, in a C-ordered array of their own. Complex ones get a last axis of 2."""
    dtype = part_dtype_of(tensor)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return borrowed(torch.view_as_real(dense) if dense.is_complex() else dense, dtype).copy()


def adopted(array: Array) -> Any:
    """A tensor that takes over the memory of `array`."""
    if array.dtype is dtypes.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_known(condition: Any) -> bool:
    """Whether a condition on PyTorch's sizes holds for all that the graph may see. Asking adds no guard."""
    return bool(statically_known_true(condition))


def memory_order(example: Any) -> tuple[int, ...]:
    """The axes from the largest stride to the smallest. Those of size 1 or stride 0 stay in their places."""
    strides = [optimization_hint(stride, fallback=2**20) for stride in example.stride()]
    moving = [axis for axis, size in enumerate(example.shape) if strides[axis] and not is_known(size == 1)]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in range(example.ndim))


def is_dense(example: Any) -> bool:
    """Whether the elements fill a block of memory, in some order of the axes."""
    step = 1
    for axis in reversed(memory_order(example)):
        size, stride = (optimization_hint(each, fallback=2**20) for each in (example.size(axis), example.stride(axis)))
        if size != 1 and stride != step:
            return is_known(example.numel() == 0)
        step *= size
    return True
