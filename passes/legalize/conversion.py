"""Putting a legal program into the dtypes that its target has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from passes.legalize.target import Target
from passes.lowering import to_prim
from pir import Block, Operation, Program, Value, dims, dtypes
from pir.copying import Copier
from pir.dtypes import Array, DType
from pir.errors import DTypeError, PirError
from pir.interpreter import run_observed
from pir.ir import RuleBody
from pir.types import TensorType
from prim_rules.rewrites.logic import AS_FLAG

_GIVE_POSITIONS = frozenset({"iota", "dim_value", "argsort", "nonzero"})
_LARGEST_HALF = float(np.finfo(np.float16).max)
_SAMPLE_SIZES = (8, 64, 1)


def converted_data(data: Array, dtype: DType, what: str = "the model has a constant") -> Array:
    """A constant or a weight in the dtype that stands in for its own."""
    if data.dtype == dtype:
        return data
    if dtype == dtypes.FLOAT16 and data.dtype in dtypes.FLOATS:  # an approximation; a mask's -1e9 must stay finite
        return dtypes.convert(np.where(np.isinf(data), data, np.clip(data, -_LARGEST_HALF, _LARGEST_HALF)), dtype)
    if data.dtype == dtypes.INT64:  # the extremes stand for "no bound"
        far = (data >= dtypes.highest(data.dtype) - 1) | (data <= dtypes.lowest(data.dtype) + 1)
        data = np.where(far, np.clip(data, dtypes.lowest(dtype), dtypes.highest(dtype)), data)
    stored = dtypes.convert(data, dtype)
    if data.dtype in dtypes.FLOATS:
        lost = np.isinf(stored) & np.isfinite(data)
        lost |= (data != 0) & (not stored.any())  # among larger numbers, a tiny one may round to 0
    else:
        lost = stored != data
    if lost.any():
        raise DTypeError(f"cannot narrow: {what} {data[lost].flat[0]}, which does not fit in {dtype}")
    return stored


def converted_constants(ops: Iterable[Operation], target: Target) -> dict[Operation, Array]:
    """The new data of the constants among `ops`. It raises if one does not fit, so before anything has changed."""
    found = {}
    for op in ops:
        if op.name == "constant" and op.result.dtype in target.conversions:
            try:
                found[op] = converted_data(op.attributes["value"], target.stored(op.result.dtype))
            except PirError as error:
                raise error.at(op.location) from None
    return found


def convert_block(block: Block, target: Target, data: Mapping[Operation, Array]) -> None:
    """Change the types of the block's values, and what its ops say of them."""
    before = {op: [x.dtype for x in op.operands] for op in block.walk() if op.body}
    for value in (argument for each in block.nested_blocks() for argument in each.arguments):
        _retype(value, target)
    bodies: dict[RuleBody, RuleBody] = {}
    for op in block.walk():
        results = () if op.name == "read_dim" else op.results  # that one is empty, and only carries a size
        is_changed = any([_retype(result, target) for result in results])  # noqa: C419  (each one is retyped)
        changes: dict[str, Any] = {}
        if op.name == "constant" and is_changed:
            changes["value"] = converted_data(op.attributes["value"], op.result.dtype) if op not in data else data[op]
        elif op.body and (is_changed or before[op] != [x.dtype for x in op.operands]):
            op.body = bodies.setdefault(op.body, bodies.get(op.body) or _between_casts(op.body, op))
        elif is_changed and (op.name == "cast" or op.name in _GIVE_POSITIONS):
            changes["dtype"] = op.result.dtype
        op.attributes = MappingProxyType({**op.attributes, **changes}) if changes else op.attributes
        if op.name == AS_FLAG or (op.name == "cast" and op.operands[0].dtype == op.result.dtype):
            op.replace_with(op.operands[0])


def convert_partition(op: Operation, target: Target, data: Mapping[Operation, Array]) -> None:
    """Convert a partition's body. The host keeps the source's dtypes, and casts at its edges."""
    assert op.body is not None and op.block is not None
    convert_block(op.body.block, target, data)
    for position, (given, taken) in enumerate(zip(op.operands, op.body.block.arguments, strict=True)):
        op.splice_operand(position, _cast(given, taken.dtype, op))
    block, after, results = op.body.block, op.next, op.results
    outside, kept = dict(zip(block.arguments, op.operands, strict=True)), []
    inner_results = block.results
    for inner in inner_results:  # without the casts that did nothing, one may be an argument, or come twice
        if inner not in outside:
            outside[inner] = Value(inner.type, op)
            kept.append(inner)
    block.results, op.results = kept, tuple(outside[inner] for inner in kept)
    for result, inner in zip(results, inner_results, strict=True):
        value = _cast(outside[inner], result.dtype, after)
        if value in results or value in op.operands:
            result.replace_uses(value)
        elif value.op:
            value.op.adopt({value: result})
            outside[inner] = result if value is outside[inner] else outside[inner]


def _retype(value: Value, target: Target) -> bool:
    if is_changed := value.dtype in target.conversions:
        value.type = TensorType(target.stored(value.dtype), value.shape)
    return is_changed


def _cast(value: Value, dtype: DType, before: Operation) -> Value:
    if value.dtype == dtype:
        return value
    assert before.block is not None
    cast = Operation("cast", [value], [TensorType(dtype, value.shape)], {"dtype": dtype}, (), before.location)
    return before.block.insert(cast, before).result


def _between_casts(body: RuleBody, op: Operation) -> RuleBody:
    """The meaning of a composite that is now called with other dtypes."""
    block = Block(x.type for x in op.operands)
    end = block.terminator
    copier = Copier(
        {own: _cast(x, own.dtype, end) for own, x in zip(body.block.arguments, block.arguments, strict=True)}
    )
    for inner in body.block.ops:
        copier.op(inner, block)
    results = zip(body.block.results, op.results, strict=True)
    block.results = [_cast(copier.values[own], x.dtype, end) for own, x in results]
    return RuleBody(block, body.tensor_arguments, body.takes_key)


def overflowing(prog: Program) -> list[str]:
    """The weights and nodes whose numbers float16 cannot hold: by their constants, and in a run on normal inputs."""

    def is_too_large(array: Array) -> bool:
        return array.dtype in dtypes.FLOATS and bool(((np.abs(array) > _LARGEST_HALF) & np.isfinite(array)).any())

    def observe(op: Operation, results: Iterable[Array]) -> None:
        found.update({op.location.source: None} if any(map(is_too_large, results)) else {})

    sample, rng = prog.clone(), np.random.default_rng(0)
    found = dict.fromkeys(name for name in sample.state if is_too_large(sample.state[name]))
    to_prim(sample)  # a rule may overflow inside
    for op in sample.walk():
        if op.name == "constant" and is_too_large(op.attributes["value"]):
            found.update((each.location.source, None) for each in op.result.users)
    for size in _SAMPLE_SIZES:
        sizes = {symbol: size for x in sample.inputs.values() for symbol in x.type.symbols}
        shapes = {name: [dims.evaluate(dim, sizes) for dim in x.shape] for name, x in sample.inputs.items()}
        feed = {
            name: (rng.standard_normal(shapes[name]) if x.dtype in dtypes.FLOATS else np.ones(shapes[name])).astype(
                x.dtype
            )
            for name, x in sample.inputs.items()
        }
        try:
            run_observed(sample, feed, observe)
        except PirError:
            continue  # the model does not take these sizes
        break
    return [source for source in found if source]
