"""Generating inputs that a model accepts, and on which it shows something."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pir import Block, Operation, Program, Value, dims, dtypes
from pir.dims import Sizes
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.types import TensorType

_Origins = dict[Value, frozenset[str]]
"""For each value, the integer inputs that it is computed from."""

_SMALL_INTEGERS = 5
_TAME_INTEGERS = {2: (0, 2), 3: (1, 2), 4: (0, 1)}
"""The range at each of the last levels of tameness: zeros and ones, then ones, then zeros."""
_MOST_ELEMENTS = 1 << 31


def candidate_feeds(prog: Program | None, inputs: Mapping[str, TensorType], sizes: Sizes) -> Iterator[dict[str, Array]]:
    """The most telling feed first, then ever tamer ones, for a model that fails or gives NaN on it."""
    for name, each in inputs.items():
        if dims.evaluate(each.size, sizes) > _MOST_ELEMENTS:
            raise ArgumentError(f"the input {name!r}, {each}, is too large to generate at these sizes")
    limits = _table_sizes(prog, sizes) if prog else {}
    for tameness in range(5):
        rng = np.random.default_rng(0)
        yield {
            name: _array(rng, name, [dims.evaluate(dim, sizes) for dim in each.shape], each.dtype, limits, tameness)
            for name, each in inputs.items()
        }


def _array(
    rng: np.random.Generator, name: str, shape: list[int], dtype: dtypes.DType, limits: Mapping[str, int], tameness: int
) -> Array:
    if "mask" in name.lower() and (dtype not in dtypes.FLOATS or len(shape) <= 2):
        return _padding_mask(shape).astype(dtype)
    if dtype == dtypes.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in dtypes.FLOATS:
        low, high = (0.1, 0.9) if tameness % 2 else (1.1, 2.0)
        return np.asarray(rng.uniform(low, high, shape) if tameness else rng.standard_normal(shape)).astype(dtype)
    if tameness > 1:
        return np.asarray(rng.integers(*_TAME_INTEGERS[tameness], shape)).astype(dtype)
    if name in limits:
        count = min(limits[name], dtypes.highest(dtype))
        return np.asarray(rng.integers(0, max(count // (1 + 3 * tameness), 1), shape)).astype(dtype)
    if dtype.itemsize == 1 and not tameness:  # pixels or quantised numbers
        return np.asarray(rng.integers(dtypes.lowest(dtype), dtypes.highest(dtype) + 1, shape)).astype(dtype)
    return np.asarray(rng.integers(1, _SMALL_INTEGERS, shape)).astype(dtype)


def _padding_mask(shape: list[int]) -> Array:
    """Ones, but for the last place of every second row."""
    mask = np.ones(shape, np.int64)
    if len(shape) > 1 and shape[-1] > 1:
        mask[1::2, ..., -1] = 0
    return mask


def _table_sizes(prog: Program, sizes: Sizes) -> dict[str, int]:
    """For each integer input that an index is computed from, the smallest axis that it indexes."""
    limits: dict[str, int] = {}
    origins = {value: frozenset({name}) for name, value in prog.inputs.items() if value.dtype in dtypes.INTEGERS}
    _follow(prog.entry, origins, sizes, limits)
    return limits


def _follow(block: Block, origins: _Origins, sizes: Sizes, limits: dict[str, int]) -> None:
    """Extend `origins` to the block's values, and lower `limits` to the axes that they index."""
    for op in block:
        sources = _sources(op.operands, origins)
        if op.body and sources:
            inner = _passed_in(op, op.body.block, origins)
            _follow(op.body.block, inner, sizes, limits)
            returned = zip(op.results, op.body.block.results, strict=True)
            origins |= {value: inner[last] for value, last in returned if last in inner}
            continue
        for region in op.regions if op.name != "custom_vjp" else ():
            origins |= _passed_in(op, region, origins)
            _follow(region, origins, sizes, limits)
            sources |= _sources(region.results, origins)
        if op.name in ("gather", "scatter"):
            _limit_indices(op, origins, sizes, limits)
            sources = _sources(op.operands[: -len(op.attributes["axes"])], origins)
        # What has become a flag or a real number no longer carries the input's size.
        origins |= {result: sources for result in op.results if sources and result.dtype in dtypes.INTEGERS}


def _limit_indices(op: Operation, origins: _Origins, sizes: Sizes, limits: dict[str, int]) -> None:
    axes = op.attributes["axes"]
    for axis, index in zip(axes, op.operands[-len(axes) :], strict=True):
        extent = dims.substitute(op.operands[0].shape[axis], sizes)
        if isinstance(extent, int):
            limits |= {name: min(limits.get(name, extent), extent) for name in _sources([index], origins)}


def _passed_in(op: Operation, block: Block, origins: _Origins) -> _Origins:
    pairs = zip(block.arguments, op.operands, strict=False)
    return {argument: _sources([operand], origins) for argument, operand in pairs}


def _sources(values: Sequence[Value], origins: _Origins) -> frozenset[str]:
    return frozenset(name for value in values for name in origins.get(value, ()))
