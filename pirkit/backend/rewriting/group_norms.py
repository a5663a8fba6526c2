"""Work on groups of channels, as in a group norm, done in the image's own shape, so that its channels can stay last."""

from __future__ import annotations

from pir import Block, Operation, Tensor, Value, dims
from pir.dims import Shape
from pir.ops.movement import reshaped
from pir.ops.operands import broadcast
from pir.primitives.reductions import REDUCTIONS
from pir.rewrite import Custom, Driver, Match, Rewrite
from pir.tensor import emit
from pirkit.backend.fusion.storage import is_elementwise
from pirkit.backend.rewriting.quantized import unbroadcast

_KEEP_LAYOUT = frozenset({"concat", "pad", "slice"})


def in_image_shape(entry: Block) -> None:
    """An image [batch, channels, *space] that follows a conv may be reshaped to [batch, groups, ...]."""
    images = {op.result for op in entry.walk() if op.name == "conv"}

    def image_of(value: Value) -> Value | None:
        source = value.op.operands[0] if value.op and value.op.name == "reshape" else None
        return source if source in images and _are_groups(value.shape, source.shape) else None

    def find(op: Operation) -> list[Match]:
        if (is_elementwise(op) or op.name in _KEEP_LAYOUT) and not images.isdisjoint(op.operands):
            images.add(op.result)
        image = next(filter(None, map(image_of, op.operands)), None)
        return [Match(op.results, op, (op, image), covered=(op,))] if image else []

    def rewritten(op: Operation, image: Value) -> Tensor | None:
        (batch, channels, *_), grouped = image.shape, op.operands[-1].shape
        if op.name == "reshape" and op.result.shape == image.shape:
            return Tensor(image)
        if op.name in REDUCTIONS and op.attributes["axes"] == tuple(range(2, len(grouped))):
            by_channel = emit(op.name, Tensor(image), axes=tuple(range(2, image.ndim)))
            return emit(op.name, reshaped(by_channel, [batch, grouped[1], channels // grouped[1]]), axes=(2,))
        if not is_elementwise(op):
            return None
        operands = [
            Tensor(own) if (own := image_of(x)) and own.shape == image.shape else _by_channel(x, image.shape)
            for x in op.operands
        ]
        if any(operand is None for operand in operands):
            return None
        result = emit(op.name, *operands, **op.attributes)  # type: ignore[arg-type]
        images.add(result.value)
        return reshaped(result, grouped)

    if images:
        Driver([Rewrite(rewritten, [Custom(None, find)])], once=True).run(entry.ops)


def _are_groups(shape: Shape, image: Shape) -> bool:
    if len(shape) < 3 or shape == image or shape[0] != image[0] or dims.product(shape) != dims.product(image):
        return False
    groups, channels = shape[1], image[1]
    return isinstance(groups, int) and isinstance(channels, int) and groups > 0 and channels % groups == 0


def _by_channel(value: Value, image: Shape) -> Tensor | None:
    """A broadcast of a number for each group, or for each channel, in the image's shape."""
    small, (_, groups, size, *_) = unbroadcast(value), value.shape
    size = size if size * groups == image[1] else 1
    if small is None or dims.product(small.shape[3:]) != 1 or small.shape[2] not in (1, size):
        return None
    if small.size == 1:
        return broadcast(reshaped(small, ()), image, "norm")
    batch = small.shape[0]
    each = broadcast(reshaped(small, small.shape[:3]), (batch, groups, image[1] // groups), "norm")
    stored = emit("barrier", reshaped(each, [batch, image[1]]))  # or the loop over the channels would be split
    return broadcast(reshaped(stored, [batch, image[1], *[1] * (len(image) - 2)]), image, "norm")
