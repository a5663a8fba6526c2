"""The experimental ops that the standard dropped in opset 10, and that onnxruntime still runs."""

from __future__ import annotations

import numpy as np

from pir import Tensor
from pir.ops import constant, require, with_shape
from pirkit.formats.onnx_import.converters.onnxruntime_layers import ACTIVATIONS
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from prim_rules.elementwise import scale
from prim_rules.shapes import narrow

converts("Affine")(lambda node: scale(node.input(0), node["alpha"], node["beta"]))
converts("Scale")(lambda node: scale(node.input(0), node["scale"]))
converts("DynamicSlice")(lambda node: as_standard("Slice", node))


@converts("ParametricSoftplus", "ScaledTanh")
def _activation(node: Node) -> Tensor:
    if node["alpha"] is None or node["beta"] is None:
        raise node.invalid("it needs the attributes alpha and beta")
    return ACTIVATIONS[node.op_type](node.input(0), node["alpha"], node["beta"])


def _image(node: Node) -> Tensor:
    if (x := node.input(0)).ndim != 4:
        raise node.invalid(f"the input must be [batch, channels, height, width], but is {x.type}")
    return x


@converts("ImageScaler")
def _image_scaler(node: Node) -> Tensor:
    y = scale(_image(node), node["scale"])
    if not node["bias"]:
        return y
    return y + with_shape(constant(np.array(node["bias"], y.dtype)), y.shape[1:2], "ImageScaler: bias")[:, None, None]


@converts("Crop")
def _crop(node: Node) -> Tensor:
    x, border, size = _image(node), node.get("border", []), node["scale"]
    if len(border) != 4 or min(border) < 0 or (size and len(size) != 2):
        raise node.invalid(f"border must be 4 amounts and scale 2 sizes, but they are {border} and {size}")
    left, top, right, bottom = border
    height, width = size or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for length in (height, width):
        require(length, ">=", 0, "Crop: the borders must fit in the image")
    return narrow(narrow(x, 2, top, height), 3, left, width)
