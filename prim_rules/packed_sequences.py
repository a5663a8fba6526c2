"""Sequences that lie end to end along one axis. Sequence i has the tokens from offsets[i] up to offsets[i + 1]."""

from __future__ import annotations

from pir import Tensor, dtypes, register_composite
from pir.dims import Dim
from pir.ops import concatenate, expand_dims, gather_axes, iota, pad_constant, swapaxes, where, with_shape
from prim_rules.arguments import has_dtype, has_rank, in_range, whole
from prim_rules.convolution import causal_conv1d
from prim_rules.shapes import narrow


def sequence_bounds(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Where each sequence starts, and its length, as columns."""
    has_rank(offsets, (1,), "the offsets of sequences")
    has_dtype(offsets, dtypes.INTEGERS, "the offsets of sequences")
    starts, ends = (expand_dims(narrow(offsets, 0, at, offsets.size - 1), 1).astype(dtypes.INT64) for at in (0, 1))
    return starts, in_range(ends - starts, 0, None, "the step from each offset to the next")


@register_composite("pad_sequences")
def pad_sequences(x: Tensor, offsets: Tensor, length: Dim) -> Tensor:
    """x[tokens, ...] as [batch, length, ...], with zeros after each sequence."""
    (starts, lengths), step = sequence_bounds(offsets), iota([1, whole(length, "pad_sequences: length")], 1)
    with_blank = pad_constant(x, [0] * x.ndim, [1] + [0] * (x.ndim - 1))
    return gather_axes(with_blank, [where(step < lengths, starts + step, x.shape[0])], [0], wrap=False)


@register_composite("pack_sequences")
def pack_sequences(x: Tensor, offsets: Tensor, tokens: Dim) -> Tensor:
    """The inverse of pad_sequences."""
    (starts, lengths), token = sequence_bounds(offsets), iota([whole(tokens, "pack_sequences: tokens")], 0)
    sequence = (token >= starts + lengths).sum(0)
    return gather_axes(
        x, [sequence, token - gather_axes(starts[:, 0], [sequence], [0], wrap=False)], [0, 1], wrap=False
    )


@register_composite("packed_causal_conv1d")
def packed_causal_conv1d(
    x: Tensor, offsets: Tensor, longest: Dim, weight: Tensor, bias: Tensor | None, state: Tensor, dilation: int = 1
) -> tuple[Tensor, Tensor]:
    """`causal_conv1d` of each sequence of x[tokens, channels]. None has more than `longest` tokens."""
    has_rank(x, (2,), "packed_causal_conv1d: x")
    has_rank(state, (3,), "packed_causal_conv1d: state")
    offsets = with_shape(offsets, [state.shape[0] + 1], "packed_causal_conv1d: offsets")
    padded = swapaxes(pad_sequences(x, offsets, longest), 1, 2)
    y, _ = causal_conv1d(padded, weight, bias, state, dilation)
    latest = sequence_bounds(offsets)[1] + iota([1, state.shape[2]], 1)
    state = gather_axes(concatenate([state, padded], 2), [latest], [2], batch=1, wrap=False)
    return pack_sequences(swapaxes(y, 1, 2), offsets, x.shape[0]), state
