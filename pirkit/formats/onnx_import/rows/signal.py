"""Fourier transforms, windows and mel filters."""

from __future__ import annotations

from pir import Tensor, dtypes
from pir.ops import arange, cast, expm1, floor, log1p, where
from pirkit.formats.onnx_import.table import Node, row
from prim_rules.signal import cosine_window, dft, stft

_WINDOWS = {"HannWindow": (0.5, 0.5), "HammingWindow": (25 / 46, 21 / 46), "BlackmanWindow": (0.42, 0.5, 0.08)}
_MEL_KNEE_HERTZ = 700


@row("DFT")
def _dft(node: Node) -> Tensor:
    axis = node["axis"] if node.opset < 20 else node.number(2)
    (length,) = node.dims(1) or [None]
    return dft(node.input(0), length, -2 if axis is None else axis, bool(node["inverse"]), bool(node["onesided"]))


@row("STFT")
def _stft(node: Node) -> Tensor:
    x, window = node.input(0), node.optional(2)
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    (length,) = node.dims(3) or [x.shape[1] if window is None else window.shape[0]]
    return stft(x, node.number(1), length, window, bool(node["onesided"]))


@row(*_WINDOWS)
def _window(node: Node) -> Tensor:
    coefficients = _WINDOWS[node.op_type] if node["alpha"] is None else (node["alpha"], node["beta"])
    return cosine_window(node.dims(0)[0], coefficients, bool(node["periodic"]), node.dtype("output_datatype"))


@row("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Tensor:
    """A triangle over the spectrum's bins for each band. The corners are evenly spaced in mel, and rounded down."""
    (bands,), (length,) = node.dims(0), node.dims(1)
    rate, lowest, highest = (cast(node.input(position), dtypes.FLOAT64).reshape(()) for position in (2, 3, 4))
    low, high = log1p(lowest / _MEL_KNEE_HERTZ), log1p(highest / _MEL_KNEE_HERTZ)
    hertz = _MEL_KNEE_HERTZ * expm1(low + arange(bands + 2, dtype=dtypes.FLOAT64) * (high - low) / (bands + 2))
    corners = floor((length + 1) * hertz / rate)
    left, peak, right = corners[:bands], corners[1 : bands + 1], corners[2:]
    bins = arange(length // 2 + 1, dtype=dtypes.FLOAT64)[:, None]
    slopes = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = where((bins == peak) & (left <= peak), 1, where((left < bins) & (bins < right), slopes, 0))
    return cast(weights, node.dtype("output_datatype"))
