"""onnxruntime's general ops: those that it had before the standard did, and those that the standard still lacks."""

from __future__ import annotations

from typing import Any

from pir import Tensor, dtypes
from pir.ops import broadcast_to, ones, read_dim, with_shape
from pir.ops.movement import windows
from pir.ops.stretching import stretched_together
from pir.types import as_axis
from pirkit.formats.onnx_import.converters.windows import convolved_transposed
from pirkit.formats.onnx_import.table import Node, as_standard, converts
from pirkit.formats.onnxruntime_ops import MS
from prim_rules.arguments import has_matrices, static_int
from prim_rules.creation import eye
from prim_rules.distances import cdist
from prim_rules.factorizations import solve
from prim_rules.sampling import crop_and_resize
from prim_rules.shapes import narrow
from prim_rules.time_warping import warping_path


@converts(MS + "GatherND", MS + "GridSample", MS + "Trilu")
def _standardised(node: Node) -> Any:
    return as_standard(node.op_type.removeprefix(MS), node)


converts(MS + "ExpandDims")(lambda node: as_standard("Unsqueeze", node))
converts(MS + "Pad")(
    lambda node: as_standard("Pad", node, node.input(0), node.input(1).reshape([-1]), *node.inputs[2:])
)


@converts(MS + "Range")
def _range(node: Node) -> Any:
    return as_standard(
        "Range", node, *(ones((), node.input(0).dtype) if x is None else x for x in map(node.optional, range(3)))
    )


@converts(MS + "Unique")
def _unique(node: Node) -> Any:
    values, _, inverse, counts = as_standard("Unique", node)
    return values, inverse, counts


@converts(MS + "UnfoldTensor")
def _unfold_tensor(node: Node) -> Tensor:
    x, (size, step) = node.input(0), (static_int(node[x], f"{node.op_type}: {x}", at_least=1) for x in ("size", "step"))
    return windows(x, [as_axis(node["dim"], x.ndim)], [size], [step], [1])


@converts(MS + "CDist")
def _cdist(node: Node) -> Tensor:
    a, b = node.of_one_dtype()
    distances = cdist(a, b)
    return distances * distances if node.choice("metric", {"sqeuclidean": True, "euclidean": False}) else distances


@converts(MS + "Inverse")
def _inverse(node: Node) -> Tensor:
    has_matrices(x := node.input(0), f"{node.op_type}: X")
    return solve(x, broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape))


@converts(MS + "MatMulInteger16")
def _matmul_integer16(node: Node) -> Tensor:
    wide = "uint32" if all(x.dtype in dtypes.UNSIGNED for x in node.inputs) else "int32"
    a, b = stretched_together([x.astype(wide) for x in node.inputs], core=2)
    return a @ b


@converts(MS + "ConvTransposeWithDynamicPads")
def _conv_transpose(node: Node) -> Tensor:
    return convolved_transposed(node, node.optional(3), node.dims(2))


@converts(MS + "CropAndResize")
def _crop_and_resize(node: Node) -> Tensor:
    x, boxes = node.of_one_dtype(0, 1)
    return crop_and_resize(x, boxes, node.input(2), node.dims(3), node["mode"].lower(), node["extrapolation_value"])


@converts(MS + "DynamicTimeWarping")
def _dynamic_time_warping(node: Node) -> Tensor:
    x = node.input(0)
    path = warping_path(with_shape(x, [1, *x.shape[1:]], f"{node.op_type}: the input")[0] if x.ndim == 3 else x)
    length = read_dim((path[0] >= 0).sum())
    return narrow(path, 1, path.shape[1] - length, length)
