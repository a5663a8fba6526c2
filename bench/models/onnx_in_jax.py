"""Just enough of ONNX in jax.numpy for jax.jit to compile the benchmarks' models."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx.reference.ops import load_op

_MOST_FOLDED_ELEMENTS = 64


def as_jax_function(path: Path) -> tuple[Callable[..., list[Any]], dict[str, np.ndarray]]:
    """A function of (weights, feed), and the weights. Whatever depends on shapes alone is folded while it is traced."""
    model = onnx.load(path)
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def function(weights: Mapping[str, Any], feed: Mapping[str, Any]) -> list[Any]:
        values = {"": None, **arrays, **weights, **feed}
        for node in model.graph.node:
            operands = [values[name] for name in node.input]
            if node.op_type == "Shape":
                operands = [np.broadcast_to(0, operands[0].shape)]
            if any(isinstance(operand, jax.Array) for operand in operands):
                attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
                results = _OPS[node.op_type](*operands, **attributes)
            else:
                results = _folded(node, operands, model.opset_import[0].version)
            values.update(zip(node.output, results if isinstance(results, list | tuple) else [results], strict=True))
        return [values[output.name] for output in model.graph.output]

    return function, {name: array for name, array in arrays.items() if array.size > _MOST_FOLDED_ELEMENTS}


def _folded(node: onnx.NodeProto, operands: list[Any], opset: int) -> tuple[np.ndarray, ...]:
    reference = load_op("", node.op_type, opset)
    return reference(node, {"log": lambda *message: None, "opsets": {"": opset}, "new_ops": None}).run(*operands)


def _conv(x: Any, w: Any, b: Any = None, *, strides: Any, pads: Any, dilations: Any, group: int, **unused: Any) -> Any:
    padding = list(zip(pads[:2], pads[2:], strict=True))
    y = jax.lax.conv_general_dilated(x, w, strides, padding, rhs_dilation=dilations, feature_group_count=group)
    return y if b is None else y + b[:, None, None]


def _max_pool(x: Any, *, kernel_shape: Any, strides: Any, pads: Any, **unused: Any) -> Any:
    padding = [(0, 0), (0, 0), *zip(pads[:2], pads[2:], strict=True)]
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, *kernel_shape), (1, 1, *strides), padding)


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any = None) -> Any:
    spans = map(slice, starts.tolist(), ends.tolist(), [1] * len(axes) if steps is None else steps.tolist())
    by_axis = dict(zip((axes % x.ndim).tolist(), spans, strict=True))
    return x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))]


def _gemm(a: Any, b: Any, c: Any, *, alpha: float = 1, beta: float = 1, transB: int = 0) -> Any:
    return alpha * (a @ (b.T if transB else b)) + beta * c


def _layer_norm(x: Any, w: Any, b: Any, *, axis: int, epsilon: float) -> Any:
    return jax.nn.standardize(x, axis, epsilon=epsilon, algorithm="stable") * w + b


_OPS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "And": operator.and_,
    "Cast": lambda x, to: x.astype(jax.dtypes.canonicalize_dtype(onnx.helper.tensor_dtype_to_np_dtype(to))),
    "Clip": jnp.clip,
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "Conv": _conv,
    "Div": operator.truediv,
    "Erf": jax.lax.erf,
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": functools.partial(jnp.take, axis=0),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdims=True),
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "MatMul": operator.matmul,
    "MaxPool": _max_pool,
    "Mul": operator.mul,
    "Pow": lambda x, power: x ** (int(power) if power % 1 == 0 else power),
    "ReduceMean": lambda x, axes, keepdims=1: x.mean(axes, keepdims=bool(keepdims)),
    "Relu": jax.nn.relu,
    "Reshape": lambda x, shape, allowzero=0: x.reshape([size or x.shape[i] for i, size in enumerate(shape.tolist())]),
    "Slice": _slice,
    "Softmax": jax.nn.softmax,
    "Split": lambda x, sizes, axis: jnp.split(x, np.cumsum(sizes)[:-1], axis),
    "Sqrt": jnp.sqrt,
    "Sub": operator.sub,
    "Tanh": jnp.tanh,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, tuple(axes)),
    "Where": jnp.where,
}
