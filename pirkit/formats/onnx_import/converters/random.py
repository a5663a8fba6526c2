"""Dropout and random draws. The numbers are pirkit's own; a node with a seed draws the same ones at every run,
but others in each iteration of a loop.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pir import Tensor, Value, dtypes, scope
from pir.dims import Shape
from pir.dtypes import DType
from pir.ops import constant, full, where
from pir.state import key_from_seed
from pir.tensor import emit
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.activations import softmax
from prim_rules.arguments import in_range
from prim_rules.random import bernoulli, dropout, multinomial, rand, randn, uniform


class _SeededStream:
    """The random source of one seeded node in a loop. Its key follows from the seed and the loops' counters."""

    def __init__(self, seed: int, iterations: Sequence[Tensor]) -> None:
        self._seed, self._iterations, self._sites = seed, iterations, itertools.count()

    def key(self) -> Value:
        key = constant(key_from_seed(self._seed), dtypes.UINT64)
        for iteration in self._iterations:
            key = emit("random_bits", key, iteration.astype(dtypes.UINT64))
        return key.value

    def next_site(self) -> int:
        return next(self._sites)


def _drawing(*op_types: str, since: int = 1) -> Callable[[Callable[[Node, int | None], Any]], None]:
    """Register a converter that also takes the seed to pass to its rule."""

    def register(convert: Callable[[Node, int | None], Any]) -> None:
        @converts(*op_types, since=since)
        def seeded(node: Node) -> Any:
            seed = node["seed"]
            if isinstance(seed, float):  # its bits, with one more set, since `uniform` takes 0 for no seed
                seed = int.from_bytes(struct.pack("<f", seed), "little") | 1 << 32
            if seed is None or not node.frame.iterations:
                return convert(node, seed)
            with scope.entered(replace(scope.current_scope(), random=_SeededStream(seed, node.frame.iterations))):
                return convert(node, None)

    return register


@converts("Dropout")
def _dropout_for_inference(node: Node) -> tuple[Tensor, Tensor | None]:
    x = node.input(0)
    return x, full(x.shape, 1, dtypes.BOOL if node.opset >= 10 else x.dtype) if node.wants(1) else None


@_drawing("Dropout", since=12)
def _dropout(node: Node, seed: int | None) -> Any:
    x, ratio, training = node.input(0), node.optional(1), node.optional(2)
    if training is None or (node.is_known(2) and not node.number(2)):
        return _dropout_for_inference(node)
    if node.is_known(2) and (ratio is None or node.is_known(1)):
        return dropout(x, 0.5 if ratio is None else node.number(1), seed=seed, return_mask=node.wants(1))
    wide = dtypes.promote(x.dtype, dtypes.FLOAT32)
    p = where(training.reshape(()), 0.5 if ratio is None else ratio.reshape(()), 0).astype(wide)
    p = in_range(p, 0, 1, "Dropout: the ratio")
    kept = rand(x.shape, seed=seed) >= p
    return where(kept, x * (1 / where(p == 1, 1, 1 - p)), 0).astype(x.dtype), kept


def _shape_and_dtype(node: Node) -> tuple[Shape, DType]:
    dtype = node.dtype("dtype")
    if node.op_type.endswith("Like"):
        return node.input(0).shape, node.input(0).dtype if dtype is None else dtype
    if node["shape"] is None:
        raise node.invalid("the attribute 'shape' is missing")
    return tuple(node["shape"]), dtypes.FLOAT32 if dtype is None else dtype


@_drawing("RandomUniform", "RandomUniformLike")
def _uniform(node: Node, seed: int | None) -> Tensor:
    return uniform(*_shape_and_dtype(node), node["low"], node["high"], seed)


@_drawing("RandomNormal", "RandomNormalLike")
def _normal(node: Node, seed: int | None) -> Tensor:
    noise = randn(*_shape_and_dtype(node), seed=seed)
    return noise if (node["mean"], node["scale"]) == (0, 1) else noise * node["scale"] + node["mean"]


@_drawing("Bernoulli")
def _bernoulli(node: Node, seed: int | None) -> Tensor:
    draws, dtype = bernoulli(node.input(0), seed=seed), node.dtype("dtype")
    return draws if dtype is None else draws.astype(dtype)


@_drawing("Multinomial")
def _multinomial(node: Node, seed: int | None) -> Tensor:
    """The input holds logarithms of weights."""
    weights = softmax(node.input(0), dtype=dtypes.FLOAT64)
    return multinomial(weights, node["sample_size"], replacement=True, seed=seed).astype(node.dtype("dtype"))
