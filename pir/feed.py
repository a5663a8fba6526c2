"""Checking what a caller passes against a program's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pir import dims, dtypes
from pir.dims import Sizes, SymDim
from pir.dtypes import Array, DType
from pir.errors import ArgumentError, DTypeError, ShapeError, did_you_mean
from pir.types import TensorType, shape_text


def as_array(data: Any, dtype: DType | None, what: str) -> Array:
    """`data` as an aligned C-ordered array of `dtype`, copied only if need be. A lossy cast is an error.

    Python's numbers have no dtype of their own: floats are rounded to a float `dtype`, and are float32 by default.
    """
    try:
        array = data if type(data) is np.ndarray else _elements(data)
        given = dtypes.as_dtype(array.dtype)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise DTypeError(f"{what} must be an array of numbers, but is a {type(data).__name__}: {error}") from None
    typed = hasattr(data, "dtype") or hasattr(data, "__dlpack__") or (given in dtypes.FLOATS and _lists_arrays(data))
    if dtype is None:
        dtype = dtypes.FLOAT32 if given == dtypes.FLOAT64 and not typed else given
    if given == dtype:
        return _dense(array, dtype)
    converted = dtypes.convert(array.astype(given), dtype)
    if {given, dtype} & dtypes.NARROW:  # few files and libraries have these, so any dtype serves that has the numbers
        if not np.array_equal(converted.astype(np.float64), array.astype(np.float64), equal_nan=True):
            raise DTypeError(f"{what} must be {dtype}, which cannot hold its values")
        return _dense(converted, dtype)
    if typed and dtypes.promote(given, dtype) != dtype:
        raise DTypeError(f"{what} must be {dtype}, but is {given}; cast it with .astype({dtype.name!r})")
    if given in dtypes.FLOATS and dtype in dtypes.FLOATS:
        exact = np.array_equal(np.isfinite(converted), np.isfinite(array))
    elif given in dtypes.FLOATS and not typed:  # NumPy has already rounded the large ints of a list that has a float
        exact = converted.tolist() == np.asarray(data, object).tolist()
    else:
        exact = np.array_equal(dtypes.convert(converted, given), array) and np.array_equal(converted < 0, array < 0)
    if not exact:
        raise DTypeError(f"{what} must be {dtype}, which cannot hold its values")
    return _dense(converted, dtype)


def _lists_arrays(data: Any) -> bool:
    """Whether all its numbers are in arrays, such as the rows of a batch, and so have a dtype."""
    if not isinstance(data, list | tuple) or not data:
        return False
    return all(getattr(item, "ndim", 0) or _lists_arrays(item) for item in data)


def _elements(data: Any) -> Array:
    if isinstance(data, np.ndarray) and np.any(getattr(data, "mask", False)):
        raise ValueError("some elements are masked; give them a value with .filled()")
    if hasattr(data, "resolve_neg"):  # a PyTorch tensor, which gives NumPy neither a weight nor bfloat16
        data = data.detach().resolve_neg()
        if str(data.dtype) == "torch.bfloat16":
            return np.asarray(data.float()).astype(dtypes.BFLOAT16)
    dlpack_only = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
    return np.from_dlpack(data) if dlpack_only else np.asarray(data)


def _dense(array: Array, dtype: DType) -> Array:
    return np.require(np.asarray(array), dtype, ["C_CONTIGUOUS", "ALIGNED"])


def sequence_names(name: str) -> list[str]:
    """The two inputs or outputs that stand for a list of arrays: all their elements in one row, and their shapes."""
    return [f"{name}.elements", f"{name}.shapes"]


def _as_sequence(inputs: Mapping[str, TensorType], name: Any, data: Any) -> dict[str, Any]:
    """A feed's entry, or the two that it stands for."""
    elements, shapes = sequence_names(name)
    if name in inputs or not inputs.keys() >= {elements, shapes} or inputs[shapes].ndim != 2:
        return {name: data}
    if not isinstance(data, list | tuple):
        raise ArgumentError(f"the input {name!r} is a sequence and takes a list, not a {type(data).__name__}")
    dtype, rank = inputs[elements].dtype, inputs[shapes].shape[1]
    arrays = [as_array(each, dtype, f"input {name!r}") for each in data]
    if odd := [x for x in arrays if x.ndim != rank]:
        raise ShapeError(f"each array of the input {name!r} must have rank {rank}, but one has {list(odd[0].shape)}")
    table = np.array([x.shape for x in arrays], np.int64).reshape(len(arrays), int(rank))
    return {elements: np.concatenate([np.zeros(0, dtype), *(x.ravel() for x in arrays)]), shapes: table}


def input_arrays(inputs: Mapping[str, TensorType], feed: Any) -> list[Array]:
    """The feed's arrays, in the inputs' order and dtypes."""
    if not isinstance(feed, Mapping):
        raise ArgumentError(f"pass a mapping from input name to array, not a {type(feed).__name__}")
    feed = {part: x for name, data in feed.items() for part, x in _as_sequence(inputs, name, data).items()}
    expected = ", ".join(f"{name}: {input_type}" for name, input_type in inputs.items()) or "none"
    for name in feed:
        if name not in inputs:
            raise ArgumentError(f"unknown input {name!r}{did_you_mean(name, inputs)}\n  the inputs are {expected}")
    missing = [repr(name) for name in inputs if name not in feed]
    if missing:
        raise ArgumentError(f"missing input {', '.join(missing)}\n  the inputs are {expected}")
    return [as_array(feed[name], input_type.dtype, f"input {name!r}") for name, input_type in inputs.items()]


def bind_sizes(inputs: Mapping[str, TensorType], shapes: list[tuple[int, ...]]) -> Sizes:
    """The size of each symbol, given each input's shape."""
    sizes: Sizes = {}
    origins: dict[SymDim, str] = {}
    for (name, input_type), shape in zip(inputs.items(), shapes, strict=True):
        for dim, size in zip(input_type.shape, shape, strict=False):
            if isinstance(dim, SymDim) and dim.name is not None and dim not in sizes:
                sizes[dim], origins[dim] = size, name
    for (name, input_type), shape in zip(inputs.items(), shapes, strict=True):
        if tuple(dims.substitute(dim, sizes) for dim in input_type.shape) != shape:
            bound = [f"{s} = {sizes[s]} from input {origins[s]!r}" for s in input_type.symbols if s in sizes]
            where = f" ({', '.join(sorted(bound))})" if bound and len(shape) == input_type.ndim else ""
            raise ShapeError(
                f"input {name!r} must have shape {shape_text(input_type.shape)}{where}, but has {list(shape)}"
            )
    return sizes
