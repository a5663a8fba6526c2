"""Dropout and random draws. The numbers are pirkit's own; a node with a seed draws the same ones at every run."""

from __future__ import annotations

import struct
from typing import Any

from pir import Tensor, dtypes
from pir.dims import Shape
from pir.dtypes import DType
from pir.ops import full, where
from pirkit.formats.onnx_import.table import Node, row
from prim_rules.activations import softmax
from prim_rules.random import bernoulli, dropout, multinomial, rand, randn, uniform


def _seed(node: Node) -> int | None:
    """The bits of a float seed, with one more set, since `uniform` takes 0 for no seed."""
    seed: int | float | None = node["seed"]
    return int.from_bytes(struct.pack("<f", seed), "little") | 1 << 32 if isinstance(seed, float) else seed


@row("Dropout")
def _dropout_for_inference(node: Node) -> tuple[Tensor, Tensor | None]:
    x = node.input(0)
    return x, full(x.shape, 1, dtypes.BOOL if node.opset >= 10 else x.dtype) if node.wants(1) else None


@row("Dropout", since=12)
def _dropout(node: Node) -> Any:
    x, ratio, training = node.input(0), node.optional(1), node.optional(2)
    if training is None or (node.is_known(2) and not node.number(2)):
        return _dropout_for_inference(node)
    if node.is_known(2) and (ratio is None or node.is_known(1)):
        return dropout(x, 0.5 if ratio is None else node.number(1), seed=_seed(node), return_mask=node.wants(1))
    wide = dtypes.promote(x.dtype, dtypes.FLOAT32)
    p = where(training.reshape(()), 0.5 if ratio is None else ratio.reshape(()), 0).astype(wide)
    kept = rand(x.shape, seed=_seed(node)) >= p
    return where(kept, x * (1 / where(p == 1, 1, 1 - p)), 0).astype(x.dtype), kept


def _shape_and_dtype(node: Node) -> tuple[Shape, DType]:
    dtype = node.dtype("dtype")
    if node.op_type.endswith("Like"):
        return node.input(0).shape, node.input(0).dtype if dtype is None else dtype
    if node["shape"] is None:
        raise node.invalid("the attribute 'shape' is missing")
    return tuple(node["shape"]), dtypes.FLOAT32 if dtype is None else dtype


@row("RandomUniform", "RandomUniformLike")
def _uniform(node: Node) -> Tensor:
    return uniform(*_shape_and_dtype(node), node["low"], node["high"], _seed(node))


@row("RandomNormal", "RandomNormalLike")
def _normal(node: Node) -> Tensor:
    noise = randn(*_shape_and_dtype(node), seed=_seed(node))
    return noise if (node["mean"], node["scale"]) == (0, 1) else noise * node["scale"] + node["mean"]


@row("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    draws, dtype = bernoulli(node.input(0), seed=_seed(node)), node.dtype("dtype")
    return draws if dtype is None else draws.astype(dtype)


@row("Multinomial")
def _multinomial(node: Node) -> Tensor:
    """The input holds logarithms of weights."""
    weights = softmax(node.input(0), dtype=dtypes.FLOAT64)
    return multinomial(weights, node["sample_size"], replacement=True, seed=_seed(node)).astype(node.dtype("dtype"))
