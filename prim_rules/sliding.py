"""The geometry that convolution and pooling share: window sizes and padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from pir import Tensor, dims
from pir.dims import Dim
from pir.errors import ArgumentError
from pir.ops import fold_windows, pad_constant, windows
from pir.ops.movement import transposed
from prim_rules.arguments import one_of, per_axis

Rule: TypeAlias = Callable[..., Any]
Pairs: TypeAlias = "tuple[tuple[Dim, Dim], ...]"
_Function = TypeVar("_Function", bound=Rule)
_SMALL_WINDOW = 32  # along one axis; it keeps a static size


def named(name: str) -> Callable[[_Function], _Function]:
    """For a rule that is written once and registered for each number of spatial axes."""

    def rename(rule: _Function) -> _Function:
        rule.__name__ = rule.__qualname__ = name
        return rule

    return rename


def _padding_pairs(padding: Any, rank: int, name: str, data_format: str) -> Pairs:
    what = f"{name}: padding"
    items = list(padding) if isinstance(padding, tuple | list) else [padding]
    if items and all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        if len(items) == rank + 2:
            unpadded = items.pop(1 if data_format[1] == "C" else -1), items.pop(0)
            if any(amount != 0 for pair in unpadded for amount in pair):
                raise ArgumentError(f"{what} must be 0 on the batch and channel axes, but is {padding!r}")
        if len(items) == rank:
            items = [amount for pair in items for amount in pair]
    if len(items) == 2 * rank:
        amounts = per_axis(items, 2 * rank, what, least=0, symbolic=True)
        return tuple(zip(amounts[::2], amounts[1::2], strict=True))
    return tuple((amount, amount) for amount in per_axis(padding, rank, what, least=0, symbolic=True))


def halves(total: Dim) -> tuple[Dim, Dim]:
    """The smaller half, then the larger."""
    return total // 2, total - total // 2


def same_padding(size: Dim, span: Dim, stride: int) -> tuple[Dim, Dim]:
    """The padding that leaves ceil(size / stride) windows."""
    return halves(dims.dim_max((dims.ceil_divide(size, stride) - 1) * stride + span - size, 0))


@dataclass(frozen=True)
class Window:
    """A window that slides over the spatial axes of [batch, channels, *space]."""

    sizes: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Pairs

    @classmethod
    def over(
        cls, space: Sequence[Dim], size: Any, stride: Any, padding: Any, dilation: Any, name: str, data_format: str
    ) -> Window:
        """From a layer's arguments. `padding` is "SAME", "VALID", an int, or for each axis an int, two, or a pair."""
        rank = len(space)
        window = cls(
            per_axis(size, rank, f"{name}: the kernel's size", symbolic=True),
            per_axis(stride, rank, f"{name}: stride"),
            per_axis(dilation, rank, f"{name}: dilation"),
            ((0, 0),) * rank,
        )
        if not isinstance(padding, str):
            return replace(window, padding=_padding_pairs(padding, rank, name, data_format))
        one_of(padding.upper(), ("SAME", "VALID"), f"{name}: a padding by name")
        if padding.upper() == "VALID":
            return window
        return replace(window, padding=tuple(map(same_padding, space, window.spans, window.strides)))

    @property
    def spans(self) -> tuple[Dim, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(amount != 0 for pair in self.padding for amount in pair)

    def padded_sizes(self, space: Sequence[Dim]) -> list[Dim]:
        return [low + size + high for size, (low, high) in zip(space, self.padding, strict=True)]

    def counts(self, space: Sequence[Dim]) -> list[Dim]:
        """How many windows fit along each axis."""
        axes = zip(self.padded_sizes(space), self.spans, self.strides, strict=True)
        return [(size - span) // stride + 1 for size, span, stride in axes]

    def covered(self, counts: Sequence[Dim]) -> list[Dim]:
        """The least sizes, without the padding, that hold this many windows."""
        axes = zip(counts, self.strides, self.spans, self.padding, strict=True)
        return [(count - 1) * stride + span - low - high for count, stride, span, (low, high) in axes]

    def rounded_up(self, space: Sequence[Dim]) -> Window:
        """With the padding that ceil_mode adds: a last, partial window, unless it would start in the padding."""
        padding = []
        for size, span, stride, (low, high) in zip(space, self.spans, self.strides, self.padding, strict=True):
            end = dims.dim_min(high + stride - 1, span - 1)
            unused = (low + size + end - span) % stride
            padding.append((low, dims.dim_max(high, end - unused if isinstance(unused, int) else end)))
        return replace(self, padding=tuple(padding))

    def trimmed(self, space: Sequence[Dim]) -> Window:
        """Without the taps that lie past the data in every window, as when a huge window stands for a global pool."""
        sizes, padding = [], []
        for size, taps, step, (low, high) in zip(space, self.sizes, self.dilations, self.padding, strict=True):
            past: Dim = 0
            if not dims.is_nonnegative(_SMALL_WINDOW - taps):
                unused = dims.dim_max(taps - dims.ceil_divide(low + size, step), 0)
                past = dims.dim_min(dims.dim_min(high // step, unused), taps - 1)
            sizes.append(taps - past)
            padding.append((low, high - past * step))
        return replace(self, sizes=tuple(sizes), padding=tuple(padding))

    def beyond(self, other: Window) -> Window:
        """With only the padding that it has in excess of `other`."""
        pairs = zip(self.padding, other.padding, strict=True)
        return replace(self, padding=tuple((own[0] - less[0], own[1] - less[1]) for own, less in pairs))

    def pad(self, x: Tensor, fill: Any = 0) -> Tensor:
        lows, highs = zip(*self.padding, strict=True)
        return pad_constant(x, [0, 0, *lows], [0, 0, *highs], fill)

    def slide(self, x: Tensor, fill: Any = 0) -> Tensor:
        """[batch, channels, *counts, *sizes], with `fill` for the padding."""
        return windows(self.pad(x, fill), range(2, x.ndim), self.sizes, self.strides, self.dilations)

    def overlap_add(self, patches: Tensor, space: Sequence[Dim]) -> Tensor:
        """The adjoint of `slide`, from patches[batch, channels, *sizes, *counts]."""
        rank = len(space)
        reach = self.padded_sizes(self.covered(patches.shape[2 + rank :]))
        patches = transposed(patches, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
        whole = fold_windows(patches, range(2, 2 + rank), reach, self.strides, self.dilations)
        lows = [-low for low, _ in self.padding]
        highs = [size - have - low for size, have, low in zip(space, whole.shape[2:], lows, strict=True)]
        return pad_constant(whole, [0, 0, *lows], [0, 0, *highs])
