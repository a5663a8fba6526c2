"""Products with a tensor's windows, and products that are folded, as the convs that they are.

So conv's gradients and transposed conv, which are written with `unfold`, `matmul` and `fold`, copy no patches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from passes.layout import Layouts
from passes.pruning import remove_dead_ops
from passes.rewrites import REWRITES
from pir import Block, Operation, Tensor, Value, dims
from pir.dims import Dim
from pir.ops import conv, slice_axes
from pir.ops.movement import reshaped, swapaxes
from pir.rewrite import Driver, keep_requirements, peephole, uniform_value
from pirkit.backend.rewriting.conv_adjoints import transposed_conv, weight_gradient


def patches_as_convs(entry: Block, layouts: Layouts) -> set[Operation]:
    """Gives the new convs. Their padding stands for terms that do not exist, so no weight may turn it into NaN."""
    earlier = set(entry.walk())

    @peephole("fold", "pad", keeps_requirements=True)
    def folded_product(op: Operation, x: Tensor, *_: Tensor, **attributes: Any) -> Tensor | None:
        """With the crop that follows it, so that no more is computed than is kept."""
        fold = op if op.name == "fold" else x.value.op
        if fold is None or fold.name != "fold" or op is not (_crop_of(fold) or fold):
            return None
        starts = [-amount for amount in attributes.get("low", (0,) * op.result.ndim)[2:]]
        if (y := _as_transposed_conv(fold, starts, op.result.shape[2:], layouts)) is None:
            return None
        keep_requirements([fold] if op is not fold else [])
        return y if y.shape == op.result.shape else slice_axes(y, [0] * y.ndim, op.result.shape)

    driver = Driver([folded_product, _product_with_patches, _sum_of_products_with_patches], once=True)
    driver.run(entry.ops)
    if driver.applied:
        remove_dead_ops(entry)
        Driver([REWRITES["reshape"]], erase_dead=True).run(entry.ops)  # a pair of them would hide a conv's layout
    return {op for op in entry.walk() if op.name == "conv"} - earlier


def _crop_of(fold: Operation) -> Operation | None:
    if fold.result.user_count != 1 or (pad := fold.result.users[0]).name != "pad" or pad.block is not fold.block:
        return None
    low, high = pad.attributes["low"], pad.attributes["high"]
    is_spatial = low[:2] == high[:2] == (0, 0) and all(isinstance(amount, int) for amount in low)
    return pad if is_spatial and uniform_value(pad.operands[1]) == 0 else None


def _never_empty(sizes: Sequence[Dim], fold: Operation) -> list[Dim]:
    """A conv gives at least one place. So does the fold, but a crop as wide as its window may leave none."""
    window, dilations = fold.operands[0].shape[fold.result.ndim :], fold.attributes["dilations"]
    return [
        size if size == 0 or dims.is_nonnegative((taps - 1) * dilation - (whole - size)) else dims.dim_max(size, 1)
        for size, whole, taps, dilation in zip(sizes, fold.result.shape[2:], window, dilations, strict=True)
    ]


def _as_transposed_conv(
    fold: Operation, starts: Sequence[int], sizes: Sequence[Dim], layouts: Layouts
) -> Tensor | None:
    (patches,), rank = fold.operands, fold.result.ndim
    product = _behind_views(patches).op
    if rank < 3 or fold.attributes["axes"] != tuple(range(2, rank)) or product is None or product.name != "matmul":
        return None
    (batch, channels, *places), window = patches.shape[:rank], patches.shape[rank:]
    left, right = product.operands
    if right.ndim != 4 or (right.shape[0], right.shape[3]) != (batch, dims.product(places)):
        return None
    order = (0, 1, *range(rank, patches.ndim), *range(2, rank))
    source, filters = _source(patches, [batch, channels, *window, *places], order), _one_for_the_batch(left)
    _, groups, depth, _ = right.shape
    if source is not product.result or filters is None or not isinstance(groups, int) or groups < 1:
        return None
    if channels % groups != 0:
        return None
    x = _plain(right, [batch, groups * depth, *places])
    weight = reshaped(swapaxes(filters, 1, 2), [groups, depth, channels // groups, *window])
    strides, dilations = fold.attributes["strides"], fold.attributes["dilations"]
    return transposed_conv(x, weight, starts, _never_empty(sizes, fold), strides, dilations, layouts)


class _Patches:
    """The windows of x[batch, channels, *space] in `groups`, as an operand of a matmul may hold them."""

    def __init__(self, unfold: Operation, groups: int) -> None:
        self.unfold, self.groups, self.x = unfold, groups, Tensor(unfold.operands[0])
        self.batch, channels, *self.places = unfold.result.shape[: self.x.ndim]
        self.channels, self.window = channels // groups, unfold.attributes["window"]
        self.geometry = {name: unfold.attributes[name] for name in ("strides", "dilations")}

    @staticmethod
    def within(operand: Value, layout: str) -> _Patches | None:
        """`layout` spells the operand's axes with n for the batch, and the initials of the rest."""
        unfold, axes = _behind_views(operand).op, layout.split()
        if unfold is None or unfold.name != "unfold" or operand.ndim != len(axes):
            return None
        (x,), groups = unfold.operands, operand.shape[axes.index("g")]
        if x.ndim < 3 or unfold.attributes["axes"] != tuple(range(2, x.ndim)):
            return None
        if not isinstance(groups, int) or groups < 1 or x.shape[1] % groups != 0:
            return None
        found = _Patches(unfold, groups)
        sizes = [found.batch, groups, found.channels, *found.places, *found.window]
        parts = {"n": [0], "g": [1], "c": [2], "p": range(3, x.ndim + 1), "w": range(x.ndim + 1, len(sizes))}
        members = [[place for letter in axis for place in parts[letter]] for axis in axes]
        if operand.shape != tuple(dims.product(sizes[place] for place in each) for each in members):
            return None
        return found if _source(operand, sizes, [p for each in members for p in each]) is unfold.result else None

    def weight_gradient(self, cotangent: Tensor) -> Tensor | None:
        """As [groups, filters, channels and window]."""
        gradient = weight_gradient(self.x, cotangent, self.window, self.groups, **self.geometry)
        if gradient is None:
            return None
        keep_requirements([self.unfold])
        return reshaped(gradient, [self.groups, gradient.shape[0] // self.groups, dims.product(gradient.shape[1:])])


@peephole("matmul", keeps_requirements=True)
def _product_with_patches(op: Operation, left: Tensor, right: Tensor) -> Tensor | None:
    if patches := _Patches.within(right.value, "g np cw"):
        groups, filters, _ = left.shape
        sizes = [patches.batch, groups, filters, *patches.places]
        order = (1, 2, 0, *range(3, len(sizes)))
        if (cotangent := _source(left.value, sizes, order)) is None:
            return None
        return patches.weight_gradient(_plain(cotangent, [patches.batch, groups * filters, *patches.places]))
    patches = _Patches.within(right.value, "n g cw p")
    if patches and (weight := _one_for_the_batch(left.value)) is not None:
        keep_requirements([patches.unfold])
        weight = reshaped(weight, [patches.groups * weight.shape[1], patches.channels, *patches.window])
        y = conv(patches.x, weight, padding=[(0, 0)] * len(patches.places), groups=patches.groups, **patches.geometry)
        return reshaped(y, op.result.shape)
    gradient = _summed_over_batch(op) if left.shape[0] == 1 else None
    return None if gradient is None else reshaped(gradient, op.result.shape)


@peephole("reduce_sum", keeps_requirements=True)
def _sum_of_products_with_patches(op: Operation, x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    product = x.value.op
    is_own = product is not None and product.name == "matmul" and x.value.user_count == 1
    return _summed_over_batch(product) if product and is_own and axes == (0,) else None


def _summed_over_batch(product: Operation) -> Tensor | None:
    left, right = product.operands
    patches = _Patches.within(left, "n g cw p")
    if patches is None or right.ndim != 4:
        return None
    batch, groups, places, filters = right.shape
    if (cotangent := _source(right, [batch, groups, filters, places], (0, 1, 3, 2))) is None:
        return None
    gradient = patches.weight_gradient(_plain(cotangent, [batch, groups * filters, *patches.places]))
    return None if gradient is None else swapaxes(gradient, 1, 2)


def _one_for_the_batch(matrices: Value) -> Tensor | None:
    """matrices[0], if all along the first axis are the same."""
    shape = matrices.shape
    if matrices.op and matrices.op.name == "broadcast":
        (matrices,) = matrices.op.operands
    elif matrices.op and matrices.op.name == "transpose" and matrices.op.attributes["axes"] == (0, 1, 3, 2):
        inner = _one_for_the_batch(matrices.op.operands[0])
        return None if inner is None else swapaxes(inner, 1, 2)
    is_one = (1,) * (len(shape) - matrices.ndim) + matrices.shape == (1, *shape[1:])
    return reshaped(Tensor(matrices), shape[1:]) if is_one else None


def _plain(value: Value, shape: Sequence[Dim]) -> Tensor:
    """In this shape, and from before the reshapes if it had it there, since that value's layout may be known."""
    earlier = value
    while earlier.shape != tuple(shape) and earlier.op and earlier.op.name == "reshape" and _is_view(earlier.op):
        (earlier,) = earlier.op.operands
    return reshaped(Tensor(earlier), shape)


def _is_view(op: Operation) -> bool:
    return op.name == "transpose" or (op.name == "reshape" and op.operands[0].type.size == op.result.type.size)


def _behind_views(value: Value) -> Value:
    while value.op and _is_view(value.op):
        (value,) = value.op.operands
    return value


def _source(view: Value, sizes: Sequence[Dim], order: Sequence[int]) -> Value | None:
    """The earliest value whose elements are those of `view`, once it is reshaped to `sizes` and put in `order`."""
    axes, found = [axis for axis in order if sizes[axis] != 1], None
    while True:
        found = view if axes == sorted(axes) else found
        if view.op is None or not _is_view(view.op):
            return found
        if view.op.name == "transpose":
            runs: dict[int, list[int]] = {}
            for place, size in zip(view.op.attributes["axes"], view.shape, strict=True):
                run = runs[place] = []
                while dims.product(sizes[axis] for axis in run) != size:
                    if not axes:
                        return found
                    run.append(axes.pop(0))
            if axes:
                return found
            axes = [axis for place in sorted(runs) for axis in runs[place]]
        (view,) = view.op.operands
