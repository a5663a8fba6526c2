"""Convolution and pooling."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pir import Tensor, dims, ops
from pirkit import ops as rules
from pirkit.formats.paddle_import.table import Node, converts
from prim_rules.layouts import channels_first, in_format
from prim_rules.sliding import Window, same_padding


def layout(node: Node) -> str:
    """The layout of the first operand. Some ops say NCHW or NHWC whatever the rank."""
    space = {3: "L", 4: "HW", 5: "DHW"}[node.input(0).ndim]
    return f"N{space}C" if node.get("data_format", "NCHW").endswith("C") else f"NC{space}"


def _space(node: Node) -> tuple[dims.Dim, ...]:
    return node.input(0).shape[1:-1] if layout(node).endswith("C") else node.input(0).shape[2:]


def _padding(node: Node) -> Any:
    algorithm = node.get("padding_algorithm", "EXPLICIT")
    return node["paddings"] if algorithm == "EXPLICIT" else algorithm


def _geometry(node: Node) -> dict[str, Any]:
    padding = _padding(node)
    dilation = 1 if padding == "SAME" else node["dilations"]  # as Paddle's kernels do
    return {"stride": node["strides"], "padding": padding, "dilation": dilation, "data_format": layout(node)}


@converts("conv2d", "depthwise_conv2d", "conv3d")
def _conv(node: Node) -> Tensor:
    rule = rules.conv3d if node.op_type == "conv3d" else rules.conv2d
    return rule(node.input(0), node.input(1), groups=node["groups"], **_geometry(node))


@converts("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def _conv_transpose(node: Node) -> Tensor:
    rule = rules.conv3d_transpose if node.op_type == "conv3d_transpose" else rules.conv2d_transpose
    weight, geometry, size = node.input(1), _geometry(node), node.sizes("output_size", 2)
    if geometry["padding"] == "SAME":  # Paddle takes the padding that a convolution of the input would have
        geometry["padding"] = list(map(same_padding, _space(node), weight.shape[2:], node["strides"]))
    growth = {"output_size": size} if size else {"output_padding": node["output_padding"] or 0}
    return rule(node.input(0), weight, groups=node["groups"], **growth, **geometry)


@converts("pool2d", "pool3d", "lp_pool2d", "max_pool2d_with_index", "max_pool3d_with_index")
def _pool(node: Node) -> Any:
    x, kind, size = node.input(0), node.get("pooling_type", "max"), node.sizes("kernel_size", 1)
    if kind not in ("max", "avg", "lp"):
        raise node.unsupported(f"the pooling type {kind!r}")
    name = f"{kind}_pool{x.ndim - 2}d"
    if node["global_pooling"] or node["adaptive"]:
        name, options = f"adaptive_{name}", {"output_size": 1 if node["global_pooling"] else size}
    else:
        options = _window_options(node, kind, size)
        if kind == "avg" and not node["exclusive"]:
            x, options = _with_counted_padding(node, options)
    rule = getattr(rules, name)
    if not node.wants(1):
        return rule(x, data_format=layout(node), **options)
    y, positions = rule(x, data_format=layout(node), return_mask=True, **options)
    return y, positions.astype("int32")


def _window_options(node: Node, kind: str, size: Any) -> dict[str, Any]:
    options = {"kernel_size": size, "stride": node["strides"], "padding": _padding(node)}
    options |= {"ceil_mode": node.get("ceil_mode", False)}
    options |= {"exclusive": node["exclusive"]} if kind == "avg" else {}
    options |= {"norm_type": node["norm_type"]} if kind == "lp" else {}
    options |= {"dilation": node["dilations"]} if node.get("dilations") else {}
    if options["ceil_mode"]:
        _refuse_empty_windows(node, size, options.get("dilation", 1))
    return options


def _with_counted_padding(node: Node, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """An average that counts the padding takes that after an axis to be as wide as that before it."""
    x, space = node.input(0), _space(node)
    window = Window.over(space, options["kernel_size"], node["strides"], _padding(node), 1, node.op_type, layout(node))
    if all(low == high for low, high in window.padding):
        return x, options
    window = window.rounded_up(space) if options["ceil_mode"] else window
    counted = replace(window, padding=tuple((low, dims.dim_min(low, high)) for low, high in window.padding))
    rest = [(0, dims.dim_max(high - low, 0)) for low, high in window.padding]
    padded = in_format(counted.pad(channels_first(x, layout(node), node.op_type)), layout(node))
    return padded, options | {"padding": rest, "exclusive": True, "ceil_mode": False}


def _refuse_empty_windows(node: Node, size: Any, dilation: Any) -> None:
    """With ceil_mode, Paddle keeps a last window that holds no element, and gives it a meaningless value."""
    space = _space(node)
    window = Window.over(space, size, node["strides"], _padding(node), dilation, node.op_type, layout(node))
    for have, span, stride, (low, high) in zip(space, window.spans, window.strides, window.padding, strict=True):
        if not dims.is_nonnegative(span - high - stride):
            start = dims.ceil_divide(low + have + high - span, stride) * stride
            ops.assume(
                low + have - 1, ">=", start, f"{node.op_type}: with ceil_mode, the last window must not be empty"
            )


@converts("unpool", "unpool3d")
def _unpool(node: Node) -> Tensor:
    rule = rules.max_unpool2d if node.op_type == "unpool" else rules.max_unpool3d
    padding, size = node.get("padding", node.get("paddings")), node.sizes("output_size", 2)
    return rule(node.input(0), node.input(1), node["ksize"], node["strides"], padding, layout(node), size)


@converts("unfold", "fold")
def _columns(node: Node) -> Tensor:
    geometry = [node[name] for name in ("kernel_sizes", "strides", "paddings", "dilations")]
    if node.op_type == "unfold":
        return rules.unfold(node.input(0), *geometry)
    return rules.fold(node.input(0), node["output_sizes"], *geometry)
