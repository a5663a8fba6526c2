"""Matrix products, distances and attention."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converts, pull_back
from prim_rules.precision import computed_in

converts("mm", "mv", "dot", "matmul")(lambda call, x, y: pk.matmul(x, y))
converts("bmm")(lambda call, x, y: pk.bmm(x, y))
converts("_cdist_forward")(lambda call, x, y, p, compute_mode: pk.cdist(x, y, p))
converts("_pdist_forward")(lambda call, x, p: pk.pdist(x, p))


@converts("addmm", "baddbmm")
def scaled_product(call: Call, *operands: Tensor, beta: Any, alpha: Any) -> Tensor:
    """PyTorch truncates the factors of an integer product."""
    factors = (int(f) if isinstance(f, float) and call.dtype in dtypes.INTEGERS else f for f in (beta, alpha))
    rule: Any = pk.addmm if len(call.shape) == 2 else pk.baddbmm
    return rule(*operands, *factors)


@converts("addbmm")
def summed_products(call: Call, input: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    depth = x.shape[0] * x.shape[2]
    x, y = pk.swapaxes(x, 0, 1).reshape([x.shape[1], depth]), y.reshape([depth, y.shape[2]])
    return scaled_product(call, input, x, y, **factors)


@converts("_trilinear")
def trilinear(call: Call, *arguments: Any) -> Tensor:
    """Each operand lacks the axes that are listed for it."""
    operands, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = operands[0].ndim + len(lacking[0])

    def letters(without: list[int]) -> str:
        return "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in [each % rank for each in without])

    return pk.einsum(f"{','.join(map(letters, lacking))}->{letters(summed)}", *operands)


@converts("_cdist_backward")
def cdist_backward(call: Call, cotangent: Tensor, x: Tensor, y: Tensor, p: float, _: Tensor) -> Tensor | None:
    return pull_back(lambda x: pk.cdist(x, y, p), cotangent, pk.broadcast_to(x, call.shape))[0]


@converts("_pdist_backward")
def pdist_backward(call: Call, cotangent: Tensor, x: Tensor, p: float, _: Tensor) -> Tensor | None:
    return pull_back(lambda x: pk.pdist(x, p), cotangent, x)[0]


@converts("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return pk.linear(x, weight.T, bias) if weight.ndim == 2 else call.shaped(pk.linear(x, weight[:, None], bias))


@converts("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    operands = [query, key, value]
    rank = max(each.ndim for each in operands)
    query, key, value = [each if each.ndim == rank else each[(None,) * (rank - each.ndim)] for each in operands]
    scale = pk.cast(scale, computed_in(query.dtype)) if isinstance(scale, Tensor) else scale
    return pk.attention(query, key, value, mask, dropout_p, is_causal, scale=scale)
