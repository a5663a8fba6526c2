"""From ordinary Python functions and layers to programs."""

from pirkit.capture.arguments import InputSpec
from pirkit.capture.function import to_static
from pirkit.capture.layer import Layer
from pirkit.capture.layers import BatchNorm, Conv2D, Dropout, Embedding, LayerNorm, Linear, Sequential

__all__ = [
    "BatchNorm",
    "Conv2D",
    "Dropout",
    "Embedding",
    "InputSpec",
    "Layer",
    "LayerNorm",
    "Linear",
    "Sequential",
    "to_static",
]
