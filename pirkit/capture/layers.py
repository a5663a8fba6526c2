"""The built-in layers, with Paddle's arguments and names of state. They are captured like any user's layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pir import Tensor
from pir.errors import ArgumentError
from pirkit import ops
from pirkit.capture.layer import Layer


def _sizes(layer: Layer, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
            raise ArgumentError(f"{type(layer).__name__}: {name} must be a positive int, but is {size!r}")


def _uniform(shape: Sequence[int], bound: float) -> Any:
    # NumPy's global generator, so that np.random.seed makes a model repeatable.
    return np.random.uniform(-bound, bound, shape).astype(np.float32)


class Linear(Layer):
    """x @ weight + bias, with a weight of shape [in_features, out_features]."""

    def __init__(self, in_features: int, out_features: int, *, bias_attr: bool | None = None) -> None:
        _sizes(self, in_features=in_features, out_features=out_features)
        bound = math.sqrt(6 / (in_features + out_features))
        self.weight = self.create_parameter(_uniform([in_features, out_features], bound))
        self.bias = None if bias_attr is False else self.create_parameter(np.zeros(out_features, np.float32))

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Layer):
    """The rows of a weight that the ids name; zeros for `padding_idx`."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        _sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ArgumentError(f"Embedding: padding_idx must name one of {num_embeddings} rows, but is {padding_idx}")
        table = _uniform([num_embeddings, embedding_dim], math.sqrt(3 / embedding_dim))
        if padding_idx is not None:
            table[padding_idx] = 0
        self.weight, self.padding_idx = self.create_parameter(table), padding_idx

    def forward(self, x: Tensor) -> Tensor:
        return ops.embedding(x, self.weight, self.padding_idx)


class Conv2D(Layer):
    """A convolution with a weight of shape [out_channels, in_channels / groups, *kernel_size]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        bias_attr: bool | None = None,
        data_format: str = "NCHW",
    ) -> None:
        kernel = list(kernel_size) if isinstance(kernel_size, Sequence) else [kernel_size] * 2
        if len(kernel) != 2:
            raise ArgumentError(f"Conv2D: kernel_size must be one int or two, but is {kernel_size!r}")
        _sizes(self, in_channels=in_channels, out_channels=out_channels, groups=groups, kernel_size=min(kernel))
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(f"Conv2D: {groups} groups must divide {in_channels} and {out_channels} channels")
        shape = [out_channels, in_channels // groups, *kernel]
        self.weight = self.create_parameter(_uniform(shape, math.sqrt(6 / math.prod(shape[1:]))))
        self.bias = None if bias_attr is False else self.create_parameter(np.zeros(out_channels, np.float32))
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.data_format = groups, data_format

    def forward(self, x: Tensor) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.groups, self.data_format
        return ops.conv2d(x, self.weight, self.bias, *options)


class LayerNorm(Layer):
    """Normalises the last axes, of `normalized_shape`; then scales and shifts."""

    def __init__(self, normalized_shape: int | Sequence[int], epsilon: float = 1e-5) -> None:
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        _sizes(self, normalized_shape=min(shape, default=0))
        self.weight = self.create_parameter(np.ones(shape, np.float32))
        self.bias = self.create_parameter(np.zeros(shape, np.float32))
        self.normalized_shape, self.epsilon = shape, epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.epsilon)


class BatchNorm(Layer):
    """Normalises each channel: by the batch in training, which moves `_mean` and `_variance`, and by those in eval."""

    _mean: Tensor
    _variance: Tensor

    def __init__(
        self, num_features: int, momentum: float = 0.9, epsilon: float = 1e-5, *, data_format: str = "NCHW"
    ) -> None:
        _sizes(self, num_features=num_features)
        self.weight = self.create_parameter(np.ones(num_features, np.float32))
        self.bias = self.create_parameter(np.zeros(num_features, np.float32))
        self.register_buffer("_mean", np.zeros(num_features, np.float32))
        self.register_buffer("_variance", np.ones(num_features, np.float32))
        self.momentum, self.epsilon, self.data_format = momentum, epsilon, data_format

    def forward(self, x: Tensor) -> Tensor:
        options = self.training, self.momentum, self.epsilon, self.data_format
        return ops.batch_norm(x, self._mean, self._variance, self.weight, self.bias, *options)


class Dropout(Layer):
    """Zeroes each element with probability `p` in training. In eval it is the identity."""

    def __init__(self, p: float = 0.5, axis: Any = None, mode: str = "upscale_in_train") -> None:
        if not isinstance(p, int | float | np.number) or not 0 <= p <= 1:
            raise ArgumentError(f"Dropout: p must be a number from 0 to 1, but is {p!r}")
        self.p, self.axis, self.mode = p, axis, mode

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.axis, self.training, self.mode)


class Sequential(Layer):
    """Layers or functions, applied in turn. Each is named by its position, or is given as a pair (name, layer)."""

    def __init__(self, *steps: Any) -> None:
        named = [step if isinstance(step, tuple) else (str(position), step) for position, step in enumerate(steps)]
        for name, step in named:
            if not callable(step) or not isinstance(name, str) or hasattr(self, name):
                raise ArgumentError(f"Sequential takes layers or functions with distinct names, not {name!r}: {step!r}")
            setattr(self, name, step)
        self._names = tuple(name for name, _ in named)

    def forward(self, x: Any) -> Any:
        for step in self:
            x = step(x)
        return x

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name in self._names])

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, slice):
            return Sequential(*[(name, getattr(self, name)) for name in self._names[index]])
        return getattr(self, index if isinstance(index, str) else self._names[index])
