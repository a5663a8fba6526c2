"""Calls into each library, from NumPy arrays to NumPy arrays, all on the same number of threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from bench.harness.case import Call

CACHE = platformdirs.user_cache_path("pirkit-bench")
"""Exported models and Inductor's kernels, kept between runs."""

_ALIGNMENT = 64


def threads() -> int:
    return int(os.environ["OMP_NUM_THREADS"])


def normal(shape: Sequence[int], seed: int) -> np.ndarray:
    """Seeded float32 data, aligned so that JAX takes it without a copy."""
    data = np.random.default_rng(seed).standard_normal(shape, np.float32)
    space = np.empty(data.nbytes + _ALIGNMENT, np.uint8)
    aligned = space[-space.ctypes.data % _ALIGNMENT :][: data.nbytes].view(np.float32).reshape(shape)
    aligned[...] = data
    return aligned


def pirkit_call(prog: Any, feed: Mapping[str, np.ndarray]) -> Call:
    import pirkit as pk

    run = pk.compile(prog, threads=threads())
    return lambda: run(feed).values()


def onnxruntime_call(model: Path | bytes, feed: Mapping[str, np.ndarray]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads(), 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def openvino_call(model: Path | bytes, feed: Mapping[str, np.ndarray], is_static: bool = True) -> Call:
    """It is at its fastest for the very shapes of `feed`. Without the hint it would use bfloat16."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    if is_static:
        graph.reshape({name: array.shape for name, array in feed.items()})
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads(), "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    return lambda: request.infer(dict(feed), share_inputs=True, share_outputs=is_static).to_tuple()


def torch_call(function: Callable[..., Sequence[Any]], arrays: Iterable[np.ndarray], gradients: bool = False) -> Call:
    import torch

    torch.set_num_threads(threads())
    torch.set_grad_enabled(gradients)
    return lambda: [result.detach().numpy() for result in function(*map(torch.from_numpy, arrays))]


def inductor(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function` compiled for the very shapes that it is called with, which is Inductor at its fastest."""
    import torch

    torch.compiler.reset()  # after eight variants of one function it would quietly run eagerly
    return torch.compile(function, dynamic=False, options=options or None)


def jax_call(function: Callable[..., Sequence[Any]], arrays: Sequence[Any], weights: Any = None) -> Call:
    """`function` takes `weights` first, if there are any. They are handed to JAX once."""
    import jax

    jitted = jax.jit(function)
    resident = () if weights is None else (jax.device_put(weights),)
    return lambda: [np.asarray(result) for result in jitted(*resident, *arrays)]


def onnx_model(inputs: Mapping[str, np.ndarray], nodes: str) -> bytes:
    """A model from nodes in ONNX's text syntax. Its one output is the float tensor `y`."""
    import onnx
    import onnx.parser

    heading = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{heading} main () => (float[] y) {{ {nodes} }}")
    for name, array in inputs.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, array.shape))
    return model.SerializeToString()
