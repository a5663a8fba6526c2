"""Constants, casts, and tensors that hold sizes."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from pir import Tensor, dtypes
from pir.dtypes import DType
from pir.ops import as_tensor, bitcast, broadcast_to, cast, constant, iota
from pir.tensor import emit
from pirkit.formats.onnx_import.table import Node, converts
from pirkit.formats.onnx_import.tensors import element_type
from pirkit.formats.shape_conventions import range_of
from pirkit.formats.source_node import Item
from pirkit.formats.static_values import tensor_of
from prim_rules.quantization import power_of_two, saturating_cast

converts("Cast")(lambda node: _cast(node, dtypes.as_dtype(node.dtype("to"))))
converts("CastLike")(lambda node: _cast(node, node.input(1).dtype))
converts("Shape")(lambda node: tensor_of(node.input(0).shape[node["start"] : node["end"]]))
converts("Size")(lambda node: as_tensor(node.input(0).size))


def _cast(node: Node, dtype: DType) -> Tensor:
    x = node.input(0)
    if dtype in dtypes.NARROW_INTEGERS and dtypes.widened(x.dtype) in dtypes.FLOATS:
        return cast(cast(x, "int32"), dtype)  # out of range it is undefined, and the standard's own cases wrap
    if dtype == dtypes.FLOAT8_E8M0:
        rounding = node.choice("round_mode", {mode: mode for mode in ("up", "down", "nearest")}, "up")
        return power_of_two(x, rounding, bool(node["saturate"]))
    return saturating_cast(x, dtype) if dtype in dtypes.NARROW_FLOATS and node["saturate"] else cast(x, dtype)


@converts("Identity")
def _identity(node: Node) -> tuple[Item]:
    return (node.items[0],)


@converts("Constant")
def _constant(node: Node) -> Tensor:
    if len(node.attributes) != 1:
        raise node.invalid(f"it needs exactly one attribute, but has {len(node.attributes)}")
    (kind,) = node.attributes
    if kind.startswith("value_string"):
        element_type(TensorProto.STRING, "the value of Constant")
    if kind in ("value", "sparse_value"):
        return emit("constant", value=node[kind])
    return constant(np.array(node[kind], np.float32 if kind.startswith("value_float") else np.int64))


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    return broadcast_to(constant(node.get("value", np.float32(0)).reshape(())), node.dims(0))


@converts("BitCast")
def _bit_cast(node: Node) -> Tensor:
    x, dtype = node.input(0), dtypes.as_dtype(node.dtype("to"))
    if dtypes.bits(x.dtype) != dtypes.bits(dtype):
        raise node.invalid(f"{x.dtype} and {dtype} differ in width")
    if dtypes.BOOL in (x.dtype, dtype):
        return cast(x, dtype)
    return bitcast(x, dtype)


@converts("EyeLike")
def _eye_like(node: Node) -> Tensor:
    x = node.input(0)
    if x.ndim != 2:
        raise node.invalid(f"the input must be a matrix, but is {x.type}")
    return cast(iota(x.shape, 1) - iota(x.shape, 0) == node["k"], node.dtype("dtype") or x.dtype)


@converts("Range")
def _range(node: Node) -> Tensor:
    return range_of(node.static, node.inputs, least=node.dtype("stash_type") or dtypes.FLOAT32)
