"""Primitives that annotate a program and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from pir import dtypes
from pir.dims import Dim
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.ir import Block
from pir.primitive import define, same_axes
from pir.primitives.checks import expect, expect_dims, expect_dtype, expect_flags
from pir.requirement import Relation, Requirement
from pir.types import TensorType


def _require_type(
    *, left: Dim, relation: Relation, right: Dim, message: str, assumed: bool = False
) -> list[TensorType]:
    expect_dims("require", 2, sides=(left, right))
    expect_flags("require", assumed=assumed)
    relations = get_args(Relation)
    expect(relation in relations, "require", f"the relation must be one of {', '.join(relations)}", relation)
    return []


define("require", _require_type, lambda **_: [], requires=lambda **fields: [Requirement(**fields)], structural=True)


# The identity, across which nothing is shared, fused or moved: what follows it is computed anew, where it stands.
define("barrier", lambda x: x, lambda x: x, vjp=lambda g, y, x: g, axes=same_axes, structural=True)


def _assert_range_type(x: TensorType, *, low: Dim, high: Dim | None, allows_nan: bool, what: str) -> TensorType:
    """The identity, which fails unless each element is from `low` to `high`. An export leaves it out."""
    expect_dtype("assert_range", dtypes.NUMBERS, x)
    expect_dims("assert_range", None, bounds=(low,) if high is None else (low, high))
    expect_flags("assert_range", allows_nan=allows_nan)
    return x


def _assert_range(x: Array, *, low: int, high: int | None, allows_nan: bool, what: str) -> Array:
    outside = (x < low) | (x > (np.inf if high is None else high)) | ((x != x) & (not allows_nan))
    if outside.any():
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ArgumentError(f"{what} must be {wanted}, but got {x[outside][0]!s}")
    return x


define("assert_range", _assert_range_type, _assert_range, vjp=lambda g, y, x, **_: g, axes=same_axes, structural=True)


def _custom_vjp_type(
    *operands: TensorType, regions: Sequence[Block], recompute: bool = False, refusal: str = ""
) -> list[TensorType]:
    """custom_vjp(*outputs, *inputs) gives the outputs back, and sends their gradient to the inputs instead.

    Its region, which uses no outer value, maps (*cotangents, *outputs, *inputs) to a gradient for each input.
    With `recompute` it maps the inputs to the outputs instead, and the gradient is that of running it again.
    With `refusal` the gradient is not known, and asking for it is an error that gives this reason.
    """
    (backward,) = regions
    expect_flags("custom_vjp", recompute=recompute)
    if recompute:
        signature = [value.type for value in (*backward.results, *backward.arguments)]
        expect(signature == list(operands), "custom_vjp", "the region must map the inputs to the outputs", signature)
        return list(operands[: len(backward.results)])
    count = len(backward.arguments) - len(operands)
    arguments, results = ([value.type for value in values] for values in (backward.arguments, backward.results))
    fits = count > 0 and arguments == [*operands[:count], *operands] and results == list(operands[count:])
    expect(fits, "custom_vjp", "the region must map cotangents, outputs and inputs to gradients", arguments, results)
    return list(operands[:count])


def _forward(op: Any, arrays: Sequence[Any], regions: Any, sizes: Any) -> Sequence[Any]:
    return arrays[: len(op.results)]


define("custom_vjp", _custom_vjp_type, None, execute=_forward, structural=True)
