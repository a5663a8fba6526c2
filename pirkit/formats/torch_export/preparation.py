"""From any program to one whose every op has a converter, and the same gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from passes import grad, simplify, to_prim
from passes.autodiff.replay import replay
from passes.recomputation import is_recompute_marker
from pir import Block, Operation, Program, Tensor, Value, dtypes, insert_before
from pir.dtypes import Array, DType
from pir.ops import constant, gather_axes, maximum, minimum, stop_gradient, where, zeros_like
from pir.ops.linear import conv_filters, conv_patches
from pir.ops.movement import reshaped
from pir.primitive import PRIMITIVE_TABLE
from pir.program import copy_program
from pir.rewrite import Driver, peephole, uniform_value
from pir.silencing import silence
from pir.tensor import emit
from prim_rules.rewrites.catalogue import BUILT_IN
from prim_rules.rewrites.registry import before_broadcast

_UINT32 = np.dtype("uint32")
_MOST_CONV_RANK = 5
# These are linear in their floating-point operands taken together.
_LINEAR = frozenset(
    "identity neg add sub select cast reshape transpose broadcast slice update_slice pad concat unfold fold gather "  # noqa: SIM905
    "scatter reduce_sum cumsum".split()
)


def prepared(prog: Program) -> Program:
    """A copy in primitives, whose constants of several elements all stand at its start."""
    copy = copy_program(prog, prog.state)
    to_prim(copy)
    for block in copy.blocks:
        silence(block.ops)
    for op in reversed(list(copy.walk())):  # a region's ops before the op that holds it
        if op.name == "custom_vjp":
            _replace_custom_gradient(op)
    Driver([_conv_by_product, _narrow_by_table, *BUILT_IN["random_bits"]]).run(copy.entry.ops)
    simplify(copy)
    for op in list(copy.walk()):
        if op.name == "constant" and op.result.type.size != 1:
            op.move_before(copy.entry.terminator.next)
    return copy


def _replace_custom_gradient(op: Operation) -> None:
    """Where a vjp only selects, moves and scales, as that of max pooling does, plain ops can have it as their gradient.

    The vjp's transpose is applied to zeros that carry the inputs' gradient, and added to the results. Unlike an
    `autograd.Function`, that survives an export.
    """
    count, (region,) = len(op.results), op.regions
    if is_recompute_marker(op):
        op.replace_with(*op.operands[:count])
        return
    if op.attributes.get("refusal") or not _only_routes(region, count):
        return
    with insert_before(op):
        outputs, inputs = ([Tensor(x) for x in each] for each in (op.operands[:count], op.operands[count:]))
        fixed, cotangents = list(map(stop_gradient, outputs + inputs)), list(map(zeros_like, outputs))
        cotangents = [emit("barrier", each) for each in cotangents]
        gradients = replay(region, cotangents + fixed).tensors
        pairs = [
            (gradient, where(abs(x) < np.inf, x - still, 0))
            for gradient, x, still in zip(gradients, inputs, fixed[count:], strict=True)
            if x.dtype in dtypes.FLOATS
        ]
        results = fixed[:count]
        for place, y in enumerate(results):
            if y.dtype in dtypes.FLOATS and pairs:
                (zeros,) = grad([gradient for gradient, _ in pairs], [cotangents[place]], [zero for _, zero in pairs])
                results[place] = y - (stop_gradient(zeros) - zeros)  # which leaves -0.0 as it is
    op.replace_with(*results)


def _only_routes(region: Block, count: int) -> bool:
    """Whether a vjp is linear in the cotangents, with finite factors that have no gradient of their own."""
    linear = {value for value in region.arguments[:count] if value.dtype in dtypes.FLOATS}

    def is_zero_or_linear(x: Value) -> bool:
        return x in linear or x.dtype not in dtypes.FLOATS or uniform_value(x) == 0

    for op in region.ops:
        if linear.isdisjoint((*op.operands, *op.captures())):
            continue
        if op.name == "mul":
            fits = any(_is_bounded(x) for x in op.operands if x not in linear)
        else:
            fits = op.name in _LINEAR and op.attributes.get("combine", "add") in ("add", "set")
            fits = fits and all(map(is_zero_or_linear, op.operands)) and op.result.dtype in dtypes.FLOATS
        if not fits:
            return False
        linear.add(op.result)
    return all(map(is_zero_or_linear, region.results))


def _is_bounded(factor: Value) -> bool:
    op = before_broadcast(Tensor(factor)).value.op
    if op and op.name == "constant":
        return bool(np.isfinite(op.attributes["value"].astype(np.float64)).all())
    return op is not None and op.name == "cast" and op.operands[0].dtype == dtypes.BOOL


@peephole("conv", keeps_requirements=True)
def _conv_by_product(op: Operation, x: Tensor, w: Tensor, **geometry: Any) -> Tensor | None:
    if x.dtype in dtypes.FLOATS and x.ndim <= _MOST_CONV_RANK and 0 not in (*x.shape[1:], *w.shape):
        return None
    return reshaped(conv_filters(w, geometry["groups"]) @ conv_patches(x, w.shape[2:], **geometry), op.result.shape)


@functools.cache
def _table(name: str, source: DType, dtype: DType) -> Array:
    """The primitive's result for each top half of a float32, when the other half is zero and when it is not."""
    codes = np.arange(1 << 17, dtype=_UINT32)
    evaluate: Callable[..., Array] | None = PRIMITIVE_TABLE[name].evaluate
    assert evaluate is not None
    return evaluate(dtypes.convert((codes >> 1 << 16 | codes & 1).view(np.float32), source), dtype=dtype)


@peephole("cast", "bitcast")
def _narrow_by_table(op: Operation, x: Tensor, *, dtype: DType) -> Tensor | None:
    """A narrow number has so few bits that those of `_table` decide how a float32 rounds to it."""
    if dtype not in dtypes.NARROW and (op.name == "cast" or x.dtype not in dtypes.NARROW):
        return None
    if op.name == "cast":
        clips = dtypes.widened(x.dtype) in dtypes.FLOATS and dtype in dtypes.NARROW_INTEGERS
        x = x.astype(dtypes.widened(dtype))
        x = minimum(maximum(x, dtypes.lowest(dtype)), dtypes.highest(dtype)) if clips else x
    bits = emit("bitcast", x.astype(dtypes.FLOAT32), dtype=_UINT32).astype(dtypes.INT64)
    return gather_axes(constant(_table(op.name, x.dtype, dtype)), [(bits >> 16) * 2 + (bits & 0xFFFF != 0)], [0])
