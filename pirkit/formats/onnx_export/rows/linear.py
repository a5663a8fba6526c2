"""matmul and conv."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dims, dtypes
from pir.ops import expand_dims, pad_constant, zeros
from pir.ops.linear import conv_filters, conv_patches
from pir.ops.movement import reshaped, transposed
from pir.tensor import emit
from pirkit.formats.onnx_export.forms import is_static, node, rewrite, row, wanted


@row("matmul")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return zeros(wanted().shape, x.dtype)
    if x.dtype.name in ("uint32", "uint64") and not is_static(x.shape[-1:]):
        signed = x.dtype.name.removeprefix("u")  # the same bits; onnxruntime fails on an empty unsigned product
        return emit("matmul", x.astype(signed), y.astype(signed)).astype(x.dtype)
    return node("MatMul", x, y)


def _as_matrix(x: Tensor) -> Tensor:
    return reshaped(x, [dims.product(x.shape[:-1]), x.shape[-1]])


@rewrite("matmul")
def _matmul_by_gemm(x: Tensor, y: Tensor) -> Tensor | None:
    if y.ndim > 2:
        return None
    rows = _as_matrix(x)
    product = node("Gemm", rows, y, zeros([1], x.dtype), gives=x.type.with_shape([rows.shape[0], y.shape[1]]))
    return reshaped(product, wanted().shape)


@rewrite("matmul")
def _matmul_by_einsum(x: Tensor, y: Tensor) -> Tensor:
    return node("Einsum", x, y, equation=f"...mk,{'...' * (y.ndim > 2)}kn->...mn")


@rewrite("matmul")
def _matmul_by_conv(x: Tensor, y: Tensor) -> Tensor | None:
    if y.ndim > 2:
        return None
    pixels, filters = expand_dims(_as_matrix(x), (2, 3)), expand_dims(transposed(y, [1, 0]), (2, 3))
    product = node("Conv", pixels, filters, gives=x.type.with_shape([pixels.shape[0], y.shape[1], 1, 1]))
    return reshaped(product, wanted().shape)


@rewrite("matmul")
def _matmul_by_sum(x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype in dtypes.HALVES:
        return None
    return emit("reduce_sum", expand_dims(x, -1) * expand_dims(y, -3), axes=(x.ndim - 1,))


def conv_node(x: Tensor, weight: Tensor, bias: Tensor | None, *, padding: Any, groups: int, **steps: Any) -> Tensor:
    low, high = ([pair[side] for pair in padding] for side in (0, 1))
    if not is_static(low + high) or min(low + high) < 0:
        x, low, high = pad_constant(x, [0, 0, *low], [0, 0, *high]), [0] * len(low), [0] * len(high)
    window = weight.shape[2:] if is_static(weight.shape[2:]) else None
    return node("Conv", x, weight, bias, kernel_shape=window, pads=low + high, group=groups, **steps)


@row("conv")
def _conv(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    return zeros(wanted().shape, x.dtype) if 0 in weight.shape else conv_node(x, weight, None, **geometry)


@rewrite("conv")
def _conv_by_matmul(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    patches = conv_patches(x, weight.shape[2:], **geometry)
    return reshaped(conv_filters(weight, geometry["groups"]) @ patches, wanted().shape)
