"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir import Tensor, dims, trees
from pir.dims import Dim
from pir.ops import iota, scatter_axes, with_shape, zeros
from pir.ops.movement import reshaped
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules import convolution, pooling
from prim_rules.activations import silu
from prim_rules.reductions import mean
from prim_rules.sampling import deform_conv2d
from prim_rules.sliding import Window, halves, same_padding

_Pairs = list[tuple[Dim, Dim]]


def _for_rank(node: Node, family: Any, pattern: str, x: Tensor) -> Any:
    """The composite for as many spatial axes as `x` has."""
    if x.ndim < 3:
        raise node.invalid(f"the input must be [batch, channels, *space], but is {x.type}")
    if x.ndim > 5 and family is convolution:
        return getattr(family, pattern.format("_n"))
    if x.ndim > 5:
        raise node.unsupported(f"an input with {x.ndim - 2} spatial axes")
    return getattr(family, pattern.format(x.ndim - 2))


def _listed(node: Node, name: str, length: int, default: int | None = None) -> list[int]:
    values: list[int] = node[name] or ([] if default is None else [default] * length)
    if len(values) != length:
        raise node.invalid(f"{name} must have {length} entries, but is {values}")
    return values


def _steps(node: Node, rank: int) -> tuple[list[int], list[int]]:
    strides, dilations = _listed(node, "strides", rank, 1), _listed(node, "dilations", rank, 1)
    if min(strides + dilations, default=1) < 1:
        raise node.invalid(f"strides and dilations must be positive, but are {strides} and {dilations}")
    return strides, dilations


def _auto_pad(node: Node) -> str:
    mode: str = node["auto_pad"] or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise node.invalid(f"auto_pad cannot be {mode!r}")
    return mode


def _explicit_pads(node: Node, rank: int, given: Sequence[Dim] | None = None) -> _Pairs:
    if given and len(given) != 2 * rank:
        raise node.invalid(f"the pads must have {2 * rank} entries, but have {len(given)}")
    pads = [0] * (2 * rank) if _auto_pad(node) == "VALID" else given or _listed(node, "pads", 2 * rank, 0)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _geometry(node: Node, x: Tensor, kernel: Sequence[Dim]) -> dict[str, Any]:
    strides, dilations = _steps(node, len(kernel))
    mode, padding = _auto_pad(node), _explicit_pads(node, len(kernel))
    if mode.startswith("SAME"):
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        padding = list(map(same_padding, x.shape[2:], spans, strides))
        padding = padding if mode == "SAME_UPPER" else [(high, low) for low, high in padding]
    return {"stride": strides, "padding": padding, "dilation": dilations}


def _kernel_of(node: Node, x: Tensor, weight: Tensor) -> Sequence[Dim]:
    if weight.ndim != x.ndim:
        raise node.invalid(f"the weight must have the rank of the input, but they are {weight.type} and {x.type}")
    if node["kernel_shape"]:
        with_shape(weight, [*weight.shape[:2], *node["kernel_shape"]], f"{node.op_type}: by kernel_shape, the weight")
    return weight.shape[2:]


def convolved(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    conv = _for_rank(node, convolution, "conv{}d", x)
    y: Tensor = conv(x, weight, bias, groups=node["group"], **_geometry(node, x, _kernel_of(node, x, weight)))
    return y


converts("Conv")(lambda node: convolved(node, node.input(0), node.input(1), node.optional(2)))


def convolved_transposed(node: Node, bias: Tensor | None, pads: Sequence[Dim] | None = None) -> Tensor:
    """`pads` stand for the attribute."""
    x, weight = node.input(0), node.input(1)
    conv, kernel = _for_rank(node, convolution, "conv{}d_transpose", x), _kernel_of(node, x, weight)
    rank, mode = len(kernel), _auto_pad(node)
    (strides, dilations), extra = _steps(node, rank), _listed(node, "output_padding", rank, 0)
    padding, wanted = _explicit_pads(node, rank, pads), (node["output_shape"] or [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    if wanted:
        if len(wanted) != rank:
            raise node.invalid(f"output_shape must have {rank} entries, but is {wanted}")
        whole = Window(tuple(kernel), tuple(strides), tuple(dilations), ((0, 0),) * rank).covered(x.shape[2:])
        surplus = [size + more - goal for size, more, goal in zip(whole, extra, wanted, strict=True)]
        padding = [halves(dims.dim_max(amount, 0)) for amount in surplus]
        padding = padding if mode == "SAME_UPPER" else [(high, low) for low, high in padding]
        extra = [more + dims.dim_max(-amount, 0) for more, amount in zip(extra, surplus, strict=True)]
    y: Tensor = conv(x, weight, bias, strides, padding, extra, dilation=dilations, groups=node["group"])
    return y


converts("ConvTranspose")(lambda node: convolved_transposed(node, node.optional(2)))


@converts("DeformConv")
def _deform_conv(node: Node) -> Tensor:
    x, weight = node.input(0), node.input(1)
    options = {"deformable_groups": node["offset_group"], "groups": node["group"], "mask": node.optional(4)}
    geometry = _geometry(node, x, _kernel_of(node, x, weight))
    return deform_conv2d(x, node.input(2), weight, node.optional(3), **geometry, **options)


def after_causal_conv(node: Node, y: Tensor) -> Tensor:
    return silu(y) if node.choice("activation", {"none": False, "silu": True, "swish": True}) else y


@converts("CausalConvWithState")
def _causal_conv(node: Node) -> tuple[Tensor, Tensor]:
    y, state = convolution.causal_conv1d(
        node.input(0), node.input(1), node.optional(2), node.optional(3), node.get("dilation", 1)
    )
    return after_causal_conv(node, y), state


@converts("Col2Im")
def _col2im(node: Node) -> Tensor:
    image, block = node.dims(1), node.dims(2)
    strides, dilations = _steps(node, len(image))
    return convolution.fold(node.input(0), image, block, strides, _listed(node, "pads", 2 * len(image), 0), dilations)


def _pool_options(node: Node, x: Tensor) -> dict[str, Any]:
    kernel = _listed(node, "kernel_shape", x.ndim - 2)
    ceil_mode = bool(node["ceil_mode"]) and _auto_pad(node) == "NOTSET"  # auto_pad fixes the output's size
    return {"kernel_size": kernel, "ceil_mode": ceil_mode, **_geometry(node, x, kernel)}


def _pooled(node: Node, pool: Any, x: Tensor, options: dict[str, Any], *arguments: Any, **more: Any) -> Any:
    """An axis that is shorter than the window by less than a stride has one window, as it has with ceil_mode."""
    window = _window_of(options)
    counts = window.counts(x.shape[2:])
    if not options["ceil_mode"]:
        axes = zip(counts, window.strides, window.counts([1] * len(counts)), strict=True)
        node.frame.importer.margins += [
            count - 1 for count, stride, least in axes if dims.symbols(count) and stride > 1 and _may_be_none(least)
        ]
    if options["ceil_mode"] or 0 not in counts:
        return pool(x, *arguments, **options, **more)
    kept = (slice(None), slice(None), *(slice(1 if count == 0 else count) for count in counts))
    return trees.map_leaves(lambda y: y[kept], pool(x, *arguments, **options | {"ceil_mode": True}, **more))


def _may_be_none(count: Dim) -> bool:
    return isinstance(count, int) and count < 1  # it is symbolic only by auto_pad, which leaves a window


def _window_of(options: dict[str, Any]) -> Window:
    return Window(*(tuple(options[name]) for name in ("kernel_size", "stride", "dilation", "padding")))


def _in_column_major_order(position: Tensor, space: Sequence[Dim]) -> Tensor:
    result = zeros((), position.dtype)
    for size in reversed(space):
        result, position = result * size + position % size, position // size
    return result


@converts("MaxPool")
def _max_pool(node: Node) -> Any:
    x = node.input(0)
    result = _pooled(
        node, _for_rank(node, pooling, "max_pool{}d", x), x, _pool_options(node, x), return_mask=node.wants(1)
    )
    if not node.wants(1):
        return result
    y, position = result
    position = _in_column_major_order(position, x.shape[2:]) if node["storage_order"] else position
    channel = iota(y.shape, 0) * x.shape[1] + iota(y.shape, 1)
    return y, channel * dims.product(x.shape[2:]) + position


@converts("AveragePool")
def _average_pool(node: Node) -> Any:
    x = node.input(0)
    pool, options = _for_rank(node, pooling, "avg_pool{}d", x), _pool_options(node, x)
    return _pooled(node, pool, x, options, exclusive=not node["count_include_pad"])


def averaged_over_whole_windows(node: Node, x: Tensor) -> Any:
    """As QLinearAveragePool counts its padding: with what ceil_mode adds to it."""
    options = _pool_options(node, x)
    if options["ceil_mode"]:
        options |= {"padding": list(_window_of(options).rounded_up(x.shape[2:]).padding), "ceil_mode": False}
    return _pooled(node, _for_rank(node, pooling, "avg_pool{}d", x), x, options, exclusive=False)


def _magnitudes(x: Tensor, p: int) -> Tensor:
    return abs(x) if p % 2 else x


@converts("LpPool")
def _lp_pool(node: Node) -> Any:
    x, p = node.input(0), node["p"]
    return _pooled(node, _for_rank(node, pooling, "lp_pool{}d", x), _magnitudes(x, p), _pool_options(node, x), p)


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Any:
    x = node.input(0)
    if x.ndim > 5:
        return mean(x, tuple(range(2, x.ndim)), keepdim=True)
    return _for_rank(node, pooling, "adaptive_avg_pool{}d", x)(x, 1)


@converts("GlobalMaxPool")
def _global_max_pool(node: Node) -> Any:
    x = node.input(0)
    if x.ndim > 5:
        return x.max(range(2, x.ndim), keepdim=True)
    return _for_rank(node, pooling, "adaptive_max_pool{}d", x)(x, 1)


@converts("GlobalLpPool")
def _global_lp_pool(node: Node) -> Any:
    x, p = node.input(0), node["p"]
    return _for_rank(node, pooling, "lp_pool{}d", x)(_magnitudes(x, p), p, x.shape[2:], stride=1)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    """Unlike max_unpool2d's, these positions count through the whole batch."""
    x, rank = node.input(0), node.input(0).ndim - 2
    kernel, (strides, dilations) = _listed(node, "kernel_shape", rank), _steps(node, rank)
    window = Window.over(x.shape[2:], kernel, strides, _explicit_pads(node, rank), dilations, "MaxUnpool", "NCHW")
    shape = node.dims(2) or [*x.shape[:2], *window.covered(x.shape[2:])]
    positions = reshaped(with_shape(node.input(1), x.shape, "MaxUnpool: the indices"), [x.size])
    flat = scatter_axes(zeros([dims.product(shape)], x.dtype), reshaped(x, [x.size]), [positions], [0], wrap=False)
    return reshaped(flat, shape)
