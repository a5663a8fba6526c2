"""For type checkers: the signatures of the rules that are written once for every number of spatial axes."""

from __future__ import annotations

from typing import Any, Protocol

from pir import Tensor


class Conv(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = ...,
        stride: Any = ...,
        padding: Any = ...,
        dilation: Any = ...,
        groups: int = ...,
        data_format: str = ...,
    ) -> Tensor: ...


class MaxPool(Protocol):
    def __call__(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = ...,
        padding: Any = ...,
        return_mask: bool = ...,
        ceil_mode: bool = ...,
        data_format: str = ...,
        *,
        dilation: Any = ...,
    ) -> Any: ...


class AvgPool(Protocol):
    def __call__(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = ...,
        padding: Any = ...,
        ceil_mode: bool = ...,
        exclusive: bool = ...,
        divisor_override: float | None = ...,
        data_format: str = ...,
        *,
        dilation: Any = ...,
    ) -> Tensor: ...


class LpPool(Protocol):
    def __call__(
        self,
        x: Tensor,
        norm_type: float,
        kernel_size: Any,
        stride: Any = ...,
        padding: Any = ...,
        ceil_mode: bool = ...,
        data_format: str = ...,
        *,
        dilation: Any = ...,
    ) -> Tensor: ...


class AdaptiveAvgPool(Protocol):
    def __call__(self, x: Tensor, output_size: Any, data_format: str = ...) -> Tensor: ...


class AdaptiveMaxPool(Protocol):
    def __call__(self, x: Tensor, output_size: Any, return_mask: bool = ..., data_format: str = ...) -> Any: ...


class MaxUnpool(Protocol):
    def __call__(
        self,
        x: Tensor,
        indices: Tensor,
        kernel_size: Any,
        stride: Any = ...,
        padding: Any = ...,
        data_format: str = ...,
        output_size: Any = ...,
    ) -> Tensor: ...
