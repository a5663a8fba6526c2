"""Constants, tensors that hold sizes, and random numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir import Tensor, dtypes, ops
from pirkit import ops as rules
from pirkit.formats.limits import check_shape
from pirkit.formats.paddle_import.table import Node, converts, direct
from pirkit.formats.shape_conventions import range_of
from pirkit.formats.static_values import tensor_of

converts("assign", "assign_out", "memcpy", "memcpy_d2h", "memcpy_h2d", "print")(lambda node: node.input(0))
converts("shape64")(lambda node: tensor_of(node.input(0).shape))
converts("shape")(lambda node: tensor_of(node.input(0).shape, dtypes.as_dtype("int32")))
converts("numel")(lambda node: ops.as_tensor(node.input(0).size))
converts("full_int_array")(lambda node: ops.constant(np.array(node["value"], np.int64), node.dtype()))
converts("full_with_tensor")(lambda node: ops.full(node.dims(1), node.scalar(0), node.dtype()))
converts("full_like")(lambda node: rules.full_like(node.input(0), node.scalar(1), node.dtype()))
converts("empty")(lambda node: ops.zeros(node.dims(0), node.dtype()))
converts("empty_like")(lambda node: ops.zeros_like(node.input(0), node.dtype()))
converts("assign_value")(lambda node: stored_values(node, node.dtype()))
converts("eye")(lambda node: rules.eye(node.dim(0), node.dim(1), node.dtype()))
converts("linspace")(lambda node: rules.linspace(node.scalar(0), node.scalar(1), node.dim(2), node.dtype()))
converts("one_hot")(lambda node: rules.one_hot(node.input(0), node.dim(1)))


@converts("arange")
def _arange(node: Node) -> Tensor:
    """Paddle converts the bounds to the result's dtype, and counts the elements in it."""
    bounds = node.inputs
    dtype = node.dtype() or bounds[0].dtype
    wide = dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype
    if any(x.dtype in dtypes.FLOATS for x in bounds):
        bounds = [x.astype(wide) for x in bounds]
    return range_of(node.static, bounds, counted_in=wide).astype(dtype)


def stored_values(node: Node, dtype: dtypes.DType | None) -> Tensor:
    return ops.constant(np.array(node["values"]).reshape(node["shape"]), dtype)


@converts("meshgrid")
def _meshgrid(node: Node) -> list[Tensor]:
    check_shape(tuple(x.size for x in node.sequence(0)), "the grid")
    return list(rules.meshgrid(node.sequence(0)))


@converts("full")
def _full(node: Node) -> Tensor:
    shape, declared = node["shape"], node.op.declared[0].shape
    if not shape:  # a stand-in for a name that a branch or loop assigns later has that value's rank in its type alone
        shape = [max(size, 0) for size in declared]
    return ops.full(shape, node["value"], node.dtype())


@converts("full_batch_size_like")
def _full_batch_size_like(node: Node) -> Tensor:
    x, shape = node.input(0), list(node["shape"])
    shape[node["output_dim_idx"]] = x.shape[node["input_dim_idx"]]
    shape = [x.shape[axis] if size == -1 else size for axis, size in enumerate(shape)]
    return ops.full(shape, node["value"], node.dtype())


@converts("sequence_mask")
def _sequence_mask(node: Node) -> Tensor:
    (length,) = node.dims(1)
    return rules.sequence_mask(node.input(0), None if length == -1 else length, node.dtype("out_dtype"))


direct("bernoulli", rules.bernoulli)
converts("randperm")(lambda node: rules.randperm(node["n"], node.dtype()))
converts("randint")(lambda node: rules.randint(node["low"], node["high"], node.dims(0), node.dtype()))
converts("uniform")(
    lambda node: rules.uniform(node.dims(0), node.dtype(), node.number(1), node.number(2), node["seed"])
)


@converts("gaussian")
def _gaussian(node: Node) -> Tensor:
    return rules.scale(rules.randn(node.dims(0), node.dtype(), seed=node["seed"] or None), node["std"], node["mean"])


@converts("dropout")
def _dropout(node: Node) -> Any:
    if node.optional(1) is not None and not node["is_test"]:
        raise node.unsupported("a seed that is a tensor")
    results = rules.dropout(
        node.input(0),
        node.number(2),
        training=not node["is_test"],
        mode="downscale_in_infer" if node["mode"] == "downgrade_in_infer" else node["mode"],
        seed=node["seed"] if node["fix_seed"] else None,
        return_mask=node.wants(1),
    )
    return (results[0], results[1].astype("uint8")) if node.wants(1) else results
