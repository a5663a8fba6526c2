"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir import Tensor, dims, trees
from pir.ops.movement import reshaped
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, backward_of, converts, pull_back
from prim_rules.gathering import scatter_elements


def _batched(rank: int, x: Tensor, function: Callable[[Tensor], Any]) -> Any:
    """PyTorch's windows also take one sample without a batch axis."""
    return function(x) if x.ndim == rank + 2 else trees.map_leaves(lambda y: y[0], function(x[None]))


def _each(setting: list[Any], rank: int) -> list[Any]:
    return setting * rank if len(setting) == 1 else setting


@converts("convolution")
def convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    rank = weight.ndim - 2
    settings = {"stride": _each(stride, rank), "padding": _each(padding, rank), "dilation": _each(dilation, rank)}
    if transposed:
        settings["output_padding"] = _each(output_padding, rank)
    rule = getattr(pk, f"conv{rank}d_transpose" if transposed else f"conv{rank}d")
    return rule(x, weight, bias, groups=groups, **settings)


@converts("convolution_backward")
def convolution_backward(call: Call, cotangent: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> list[Any]:
    *geometry, wanted = rest
    bias = pk.zeros([cotangent.shape[1]], cotangent.dtype)
    return pull_back(lambda *each: convolution(call, *each, *geometry), cotangent, x, weight, bias, wanted=wanted)


def _pooling_converters(rank: int) -> None:
    def rule(name: str) -> Any:
        return getattr(pk, f"{name}{rank}d")

    def geometry(kernel: Any, stride: Any, padding: Any) -> list[Any]:
        return [_each(setting, rank) for setting in (kernel, stride or kernel, padding)]

    def max_pool(call: Call, x: Tensor, *settings: Any) -> Any:
        *window, dilation, ceil_mode = settings
        arguments = *geometry(*window), isinstance(call.example, tuple | list), ceil_mode
        return _batched(rank, x, lambda x: rule("max_pool")(x, *arguments, dilation=_each(dilation, rank)))

    def avg_pool(call: Call, x: Tensor, *settings: Any) -> Tensor:
        ceil_mode, count_include_pad, *divisor = settings[3:]
        options = {"ceil_mode": ceil_mode, "exclusive": not count_include_pad}
        options |= {"divisor_override": divisor[0]} if divisor else {}
        return _batched(rank, x, lambda x: rule("avg_pool")(x, *geometry(*settings[:3]), **options))

    def adaptive_avg_pool(call: Call, x: Tensor, sizes: Any = None) -> Tensor:
        return _batched(rank, x, lambda x: rule("adaptive_avg_pool")(x, call.shape[-rank:]))

    def adaptive_max_pool(call: Call, x: Tensor, sizes: Any) -> Any:
        return _batched(rank, x, lambda x: rule("adaptive_max_pool")(x, sizes, return_mask=True))

    def to_maxima(call: Call, cotangent: Tensor, x: Tensor, *rest: Any) -> Tensor:
        def flat(each: Tensor) -> Tensor:
            return reshaped(each, [*each.shape[:-rank], dims.product(each.shape[-rank:])])

        return call.shaped(scatter_elements(flat(pk.zeros_like(x)), flat(rest[-1]), flat(cotangent), -1, "add"))

    converts(f"max_pool{rank}d", f"max_pool{rank}d_with_indices")(max_pool)
    converts(f"avg_pool{rank}d")(avg_pool)
    converts(f"adaptive_avg_pool{rank}d")(adaptive_avg_pool)
    if rank > 1:  # PyTorch computes one axis as two
        converts(f"_adaptive_avg_pool{rank}d")(adaptive_avg_pool)
        converts(f"adaptive_max_pool{rank}d")(adaptive_max_pool)
        converts(f"avg_pool{rank}d_backward")(backward_of(avg_pool))
        converts(f"_adaptive_avg_pool{rank}d_backward")(backward_of(adaptive_avg_pool))
        converts(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")(to_maxima)


for _rank in (1, 2, 3):
    _pooling_converters(_rank)


@converts("im2col")
def im2col(call: Call, x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    return _batched(2, x, lambda x: pk.unfold(x, kernel, stride, padding, dilation))


@converts("col2im")
def col2im(call: Call, x: Tensor, sizes: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    return _batched(1, x, lambda x: pk.fold(x, sizes, kernel, stride, padding, dilation))
