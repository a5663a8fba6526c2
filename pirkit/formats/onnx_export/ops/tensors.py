"""Reductions, indexing, shape ops and quantisation that stay whole."""

from __future__ import annotations

import operator
import re
from typing import Any

from pir import Tensor, dims, dtypes
from pir.dtypes import FLOATS, INT64
from pir.ops import constant
from pir.ops.movement import reshaped
from pir.types import TensorType, as_axis, reduction_axes
from pirkit.formats.exporting import result_types
from pirkit.formats.exporting.sizes import size, sizes
from pirkit.formats.onnx_export.nodes import converts, node, nodes, target, whole
from prim_rules.padding import pad_amounts
from prim_rules.quantization import uniform_parameters
from prim_rules.rewrites.axes import is_static
from prim_rules.rewrites.registry import replaced_op, result_type
from prim_rules.signal import dft_in

_SCATTER_REDUCTIONS = {"assign": None, "add": "add", "mul": "mul", "amax": "max", "amin": "min"}
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_CODES = frozenset(map(dtypes.as_dtype, ("int8", "uint8"))) | dtypes.NARROW


@whole("ReduceMean", "mean", shared=True)
@whole("ReduceLogSumExp", "logsumexp", shared=True)
def _reduced(op_type: str, x: Tensor, axis: Any, keepdim: bool) -> Tensor | None:
    axes = reduction_axes(None if axis == () else axis, x.ndim)
    return node(op_type, x, axes=axes, keepdims=int(keepdim)) if axes and x.dtype in FLOATS else None


@whole("ReduceMean", "mean")
def _mean_with_other_axes(x: Tensor, axis: Any, keepdim: bool) -> Tensor | None:
    """For a target that limits keepdims."""
    axes = reduction_axes(None if axis == () else axis, x.ndim)
    if "ReduceMean" not in target().limits or not axes or x.dtype not in FLOATS:
        return None
    other = [1 if place in axes else n for place, n in enumerate(x.shape) if not (keepdim and place in axes)]
    y = node("ReduceMean", x, axes=axes, keepdims=int(not keepdim), gives=x.type.with_shape(other))
    return reshaped(y, result_type().shape)


@whole("ReduceL2", "p_norm", shared=True, by_name=True)
@whole("ReduceL1", "p_norm", shared=True, by_name=True)
def _norm(op_type: str, x: Tensor, porder: float, axis: Any, keepdim: bool, asvector: bool, **_: Any) -> Tensor | None:
    if porder != int(op_type[-1]) or (porder == 2 and not target().names(op_type)):  # the rule does not overflow
        return None
    return _reduced(op_type, x, None if asvector else axis, keepdim)


@whole("ArgMax", "argmax", shared=True)
@whole("ArgMin", "argmin", shared=True)
def _position_of_extreme(op_type: str, x: Tensor, axis: int | None, keepdim: bool, dtype: Any) -> Tensor | None:
    if axis is None or not x.ndim:
        return None
    gives = TensorType(INT64, result_type().shape)
    return node(op_type, x, axis=as_axis(axis, x.ndim), keepdims=int(keepdim), gives=gives).astype(dtype)


@whole("TopK", "topk")
def _topk(x: Tensor, k: Any, axis: int | None, largest: bool, _: bool) -> list[Tensor]:
    axis = as_axis(-1 if axis is None else axis, x.ndim)
    return nodes("TopK", x, size(k), axis=axis, largest=None if largest else 0, gives=result_types())


@whole("CumProd", "cumprod")
def _cumprod(x: Tensor, dim: int | None, dtype: Any) -> Tensor | None:
    return node("CumProd", x, constant(dim)) if dim is not None and x.ndim and x.type == result_type() else None


# The rule computes in float64, which a model in narrower floats must not come to need.
converts("dft")(lambda x, *arguments: dft_in(dtypes.promote(x.dtype, dtypes.FLOAT32), x, *arguments))
whole("Det", "det")(lambda x: node("Det", x) if x.dtype in FLOATS else None)


@whole("Einsum", "einsum")
def _einsum(equation: str, *operands: Tensor) -> Tensor | None:
    """Only with explicit, lower-case labels that do not broadcast; runtimes differ on the rest."""
    equation = equation.replace(" ", "")
    if not re.fullmatch(r"[a-z]+(,[a-z]+)*->[a-z]*", equation) or any(x.dtype != result_type().dtype for x in operands):
        return None
    terms = zip(equation.partition("->")[0].split(","), operands, strict=True)
    extents = {pair for labels, x in terms for pair in zip(labels, x.shape, strict=True)}
    return node("Einsum", *operands, equation=equation) if len(extents) == len(dict(extents)) else None


@whole("Trilu", "tril", "triu")
def _triangle(x: Tensor, diagonal: Any) -> Tensor | None:
    if x.dtype not in FLOATS | {INT64, dtypes.BOOL}:
        return None
    return node("Trilu", x, reshaped(constant(diagonal, INT64), ()), upper=int(replaced_op().name == "triu"))


@whole("Split", "split", "chunk")
def _split(x: Tensor, _: Any, axis: int) -> list[Tensor]:
    axis = as_axis(axis, x.ndim)
    return nodes("Split", x, split=sizes(part.shape[axis] for part in result_types()), axis=axis, gives=result_types())


@whole("Tile", "tile")
def _tile(x: Tensor, times: Any) -> Tensor | None:
    is_plain = isinstance(times, tuple) and len(times) == x.ndim > 0 and not any(isinstance(n, Tensor) for n in times)
    return node("Tile", x, sizes(times)) if is_plain and x.dtype not in dtypes.HALVES else None


@whole("Pad", "pad_nd")
def _pad(x: Tensor, amounts: Any, mode: str, value: Any, data_format: Any) -> Tensor | None:
    """The constant mode is the primitive's."""
    if mode == "constant" or len(amounts) > 2 * x.ndim or (mode == "circular" and target().opset < 19):
        return None
    low, high = pad_amounts(amounts, x.ndim, channels_last=data_format is not None and data_format.endswith("C"))
    if not is_static([*low, *high]) or min(*low, *high) < 0:
        return None
    if mode != "replicate" and any(map(dims.is_nonnegative, map(operator.sub, [*low, *high], x.shape * 2))):
        return None
    return node("Pad", x, pads=sizes([*low, *high]), mode=_PAD_MODES[mode])


@whole("GatherElements", "gather_elements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return node("GatherElements", x, indices.astype(INT64), axis=as_axis(axis, x.ndim))


@whole("GatherND", "gather_nd")
def _gather_nd(x: Tensor, index: Tensor, batch_dims: int) -> Tensor:
    return node("GatherND", x, index.astype(INT64), batch_dims=batch_dims or None)


@whole("ScatterElements", "scatter_elements")
def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduce: str) -> Tensor | None:
    has_it = reduce == "assign" or (x.dtype.itemsize >= 4 and (reduce in ("add", "mul") or target().opset >= 18))
    if reduce not in _SCATTER_REDUCTIONS or not has_it or not isinstance(updates, Tensor):
        return None
    operands = x, indices.astype(INT64), updates.astype(x.dtype)
    return node("ScatterElements", *operands, axis=as_axis(axis, x.ndim), reduction=_SCATTER_REDUCTIONS[reduce])


@whole("QuantizeLinear", "quantize_linear", shared=True)
@whole("DequantizeLinear", "dequantize_linear", shared=True)
def _quantised(op_type: str, x: Tensor, scale: Any, zero_point: Any, axis: int, block_size: int, _: Any) -> Any:
    real, integer = (x.dtype, result_type().dtype) if op_type == "QuantizeLinear" else (result_type().dtype, x.dtype)
    takes_it = integer in _CODES or (integer == "int32" and op_type == "DequantizeLinear")
    is_usual = real == dtypes.FLOAT32 or integer in dtypes.NARROW or block_size
    given = uniform_parameters(x, scale, zero_point, block_size, real, integer) if takes_it and is_usual else None
    layout: Any = {"axis": axis, "block_size": block_size or None} if given and given[0].ndim else {}
    return node(op_type, x, *given, **layout) if given else None
