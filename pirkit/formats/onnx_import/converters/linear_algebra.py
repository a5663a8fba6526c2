"""Matrix products and determinants."""

from __future__ import annotations

from pir import Tensor
from pir.ops import matmul, swapaxes, zeros
from pir.ops.operands import broadcast
from pir.ops.stretching import stretched_to
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.experts import grouped_linear
from prim_rules.linear_algebra import addmm, det
from prim_rules.shapes import flatten

converts("MatMul")(lambda node: matmul(*node.of_one_dtype(0, 1)))
converts("Det")(lambda node: det(node.input(0)))


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    (a, b), c = node.of_one_dtype(0, 1), node.optional(2)
    if b.ndim != 2 or not a.ndim or (a.ndim != 2 and node.opset < 29):
        raise node.invalid(f"A and B must be matrices, but are {a.type} and {b.type}")
    a = swapaxes(a, -1, -2) if node["transA"] and a.ndim > 1 else a
    b = b.T if node["transB"] else b
    if c is None and node["alpha"] == 1:
        return a @ b
    c, beta = (zeros((), a.dtype), 0) if c is None else (c, node["beta"])
    shape = (*a.shape[:-1], b.shape[1])
    c = stretched_to(c, shape)
    if a.ndim != 2:
        a, c = _as_rows(a), c if c.ndim < 2 else _as_rows(broadcast(c, shape, "Gemm: C"))
    return addmm(c, a, b, beta, node["alpha"]).astype(a.dtype).reshape(shape)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape([1, x.size]) if x.ndim == 1 else flatten(x, 0, -2)


@converts("GroupedMatMul")
def _grouped_matmul(node: Node) -> Tensor:
    x, weights = node.of_one_dtype(0, 1)
    return grouped_linear(x, swapaxes(weights, -1, -2) if node["transB"] else weights, node.input(2), node.optional(3))
