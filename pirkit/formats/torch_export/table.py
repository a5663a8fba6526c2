"""The table of converters, and what they build graphs with.

A converter takes the primitive's op, then proxies of its operands, then its attributes, in which each dim has become
a number or a proxy. PyTorch hardly computes in uint16, uint32 and uint64, so those are *held* as the signed integers
with the same bits. A narrow dtype is held as the wider one that has all its numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch

from pir import dtypes
from pir.dtypes import Array, DType

_Converter = TypeVar("_Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
HELD_AS_SIGNED = {np.dtype(f"uint{bits}"): np.dtype(f"int{bits}") for bits in (16, 32, 64)}

open_tracer: ContextVar[Any] = ContextVar("pirkit_torch_tracer")


def converter(*names: str) -> Callable[[_Converter], _Converter]:
    def register(function: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def aten(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Add the overload called "add.Tensor", or "relu" for a default one, to the open graph."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return open_tracer.get().create_proxy("call_function", op, args, kwargs)


def held(dtype: DType) -> DType:
    return HELD_AS_SIGNED.get(dtype) or dtypes.widened(dtype)


def in_torch(dtype: DType) -> Any:
    """The dtype of PyTorch's in which `dtype` is held."""
    return getattr(torch, held(dtype).name)


def as_held(array: Array) -> Array:
    return array.astype(held(array.dtype))


def full(shape: Any, number: Any, dtype: DType) -> Any:
    return aten("full", list(shape), as_held(np.array(number, dtype)).item(), dtype=in_torch(dtype))


def converted(x: Any, dtype: Any) -> Any:
    return aten("_to_copy", x, dtype=dtype)


def in_order(x: Any, dtype: DType) -> Any:
    """Flipping the top bit maps the order of unsigned numbers to that of signed ones, and back."""
    return aten("bitwise_xor.Scalar", x, dtypes.lowest(held(dtype))) if dtype in HELD_AS_SIGNED else x
