"""How one value crosses between PyTorch and a program at each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pir import dtypes
from pir.dtypes import Array, DType
from pir.ops.movement import inverse_permutation
from pirkit.formats.torch_import.tensors import adopted

KEY = "random key"

Reader = Callable[[Any], Any]
"""Gives a contiguous tensor, whose memory the program borrows, or an array."""
Writer = Callable[[Array], Any]


def tensor_reader(order: Sequence[int], repeated: Sequence[int]) -> Reader:
    """A tensor is copied only if its memory has gaps, or is not laid out as the traced one's was."""
    if list(order) == sorted(order) and not repeated:
        return torch.Tensor.contiguous
    if not repeated:
        return lambda tensor: tensor.permute(order).contiguous()
    first = tuple(slice(1 if axis in repeated else None) for axis in range(len(order)))
    return lambda tensor: tensor[first].permute(order).contiguous()


def resolving_sign(read: Reader) -> Reader:
    """For a lazily negated view, such as `z.conj().imag`, whose memory holds the opposites of its elements."""
    return lambda tensor: read(tensor).resolve_neg()


def number_reader(dtype: DType) -> Reader:
    return lambda number: np.array(number, dtype)


def read_size(size: int) -> Array:
    return np.empty((size, 0), dtypes.BOOL)


def draw_key() -> Array:
    """From PyTorch's generator, so that `torch.manual_seed` and its saved states govern our draws too."""
    return np.array(torch.empty((), dtype=torch.int64, device="cpu").random_().item(), dtypes.UINT64)


def write_number(array: Array) -> Any:
    return array.item()


def tensor_writer(order: Sequence[int]) -> Writer:
    """For an array whose axes are the tensor's in `order`."""
    back = inverse_permutation(order)
    return adopted if list(order) == sorted(order) else lambda array: adopted(array.transpose(back))


def spread(tensor: Any, layout: Array) -> Any:
    """A copy with gaps in its memory. `layout` holds the storage offset and then the strides."""
    offset, *strides = layout.tolist()
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return tensor.new_zeros(extent).as_strided(tensor.shape, strides, offset).copy_(tensor)
