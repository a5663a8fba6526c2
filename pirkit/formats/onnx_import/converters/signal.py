"""Fourier transforms, windows and mel filters."""

from __future__ import annotations

from pir import Tensor
from pirkit.formats.onnx_import.table import Node, converts
from prim_rules.signal import cosine_window, dft, mel_filters, stft

_WINDOWS = {"HannWindow": (0.5, 0.5), "HammingWindow": (25 / 46, 21 / 46), "BlackmanWindow": (0.42, 0.5, 0.08)}


@converts("DFT")
def _dft(node: Node) -> Tensor:
    axis = node["axis"] if node.opset < 20 else node.number(2)
    (length,) = node.dims(1) or [None]
    return dft(node.input(0), length, -2 if axis is None else axis, bool(node["inverse"]), bool(node["onesided"]))


@converts("STFT")
def _stft(node: Node) -> Tensor:
    x, window = node.input(0), node.optional(2)
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    (length,) = node.dims(3) or [x.shape[1] if window is None else window.shape[0]]
    return stft(x, node.number(1), length, window, bool(node["onesided"]))


@converts(*_WINDOWS)
def _window(node: Node) -> Tensor:
    coefficients = _WINDOWS[node.op_type] if node["alpha"] is None else (node["alpha"], node["beta"])
    return cosine_window(node.dims(0)[0], coefficients, bool(node["periodic"]), node.dtype("output_datatype"))


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Tensor:
    (bands,), (length,) = node.dims(0), node.dims(1)
    return mel_filters(node.input(2), node.input(3), node.input(4), bands, length, node.dtype("output_datatype"))
