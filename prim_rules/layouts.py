"""Where a tensor keeps its channels: just after the batch, as in "NCHW", or last, as in "NHWC"."""

from __future__ import annotations

from pir import Tensor
from pir.errors import ShapeError
from pir.ops import with_shape
from pir.ops.movement import reshaped, transposed
from prim_rules.arguments import one_of

CHANNELS_FIRST = {1: "NCL", 2: "NCHW", 3: "NCDHW"}
_FORMATS = ("NC", "NCL", "NCW", "NCHW", "NCDHW", "NLC", "NWC", "NHWC", "NDHWC")


def is_channels_last(data_format: str, name: str, rank: int | None = None) -> bool:
    """With `rank`, the format must have that many spatial axes."""
    one_of(data_format, [each for each in _FORMATS if rank in (None, len(each) - 2)], f"{name}: data_format")
    return data_format[1] != "C"


def channel_axis(x: Tensor, data_format: str, name: str, rank: int | None = None) -> int:
    """With `rank`, `x` and its format must have that many spatial axes."""
    is_last = is_channels_last(data_format, name, rank)
    if x.ndim < 2 or rank not in (None, x.ndim - 2):
        raise ShapeError(f"{name}: x must have the axes {data_format}, but is {x.type}")
    return x.ndim - 1 if is_last else 1


def channels_first(x: Tensor, data_format: str, name: str, rank: int | None = None) -> Tensor:
    """`x` as [batch, channels, *space]."""
    axis = channel_axis(x, data_format, name, rank)
    return transposed(x, [0, axis, *(each for each in range(1, x.ndim) if each != axis)])


def in_format(y: Tensor, data_format: str) -> Tensor:
    """The inverse of `channels_first`."""
    return y if data_format[1] == "C" else transposed(y, [0, *range(2, y.ndim), 1])


def per_channel(factor: Tensor, x: Tensor, what: str, axis: int = 1) -> Tensor:
    """A vector with an element for each channel, shaped to broadcast against `x`."""
    factor = with_shape(factor, [x.shape[axis]], f"{what}, one for each channel,")
    return reshaped(factor, [x.shape[axis], *[1] * (x.ndim - 1 - axis)])


def with_bias(y: Tensor, bias: Tensor | None, name: str) -> Tensor:
    return y if bias is None else y + per_channel(bias, y, f"{name}: bias")
