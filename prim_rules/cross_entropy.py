"""The cross-entropy loss."""

from __future__ import annotations

import math

from pir import Tensor, dtypes, register_composite
from pir.errors import DTypeError, ShapeError
from pir.ops import arange, as_tensor, constant, exp, gather_axes, iota, log, sum, where, with_shape
from pir.types import as_axis
from prim_rules.activations import below_largest
from prim_rules.arguments import one_of, share, whole_or_tensor
from prim_rules.precision import real_valued

__all__ = ["cross_entropy"]


@register_composite("cross_entropy")
@real_valued
def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-probability of `label`. `input` holds logits, or probabilities if not `use_softmax`.

    A label is a class, with `axis` left out or of size 1; with `soft_label` it is a distribution along `axis`.
    A sample weighs as its class does in `weight`, or as its distribution's mean. "mean" divides by the total
    weight, and gives 0 if that is 0. A sample labelled `ignore_index` counts for nothing, whatever it holds.
    "none" keeps the shape of a class label; for a soft label it keeps `axis` with size 1.
    """
    one_of(reduction, ("mean", "sum", "none"), "cross_entropy: reduction")
    label_smoothing = share(label_smoothing, "cross_entropy: label_smoothing")
    ignored = whole_or_tensor(ignore_index, "cross_entropy: ignore_index")
    label = as_tensor(label)
    axis = as_axis(axis, input.ndim)
    classes = input.shape[axis]
    per_sample = (*input.shape[:axis], 1, *input.shape[axis + 1 :])
    counted = None
    if soft_label or (label_smoothing and label.dtype in dtypes.FLOATS):
        target = with_shape(label, input.shape, "cross_entropy: a soft label, like the input,").astype(input.dtype)
    else:
        index = _class_index(label, input, axis).reshape(per_sample)
        counted = index != ignored
        input = where(counted, input, 1)  # what an ignored sample holds reaches neither the loss nor its gradient
        # The gather rejects a label that is no class. The compare, unlike a gather, has a gradient that fuses.
        target = gather_axes(arange(classes), [where(counted, index, 0)], [0], wrap=False) == iota(input.shape, axis)
    if label_smoothing:
        target = target.astype(input.dtype) * (1 - label_smoothing) + label_smoothing / constant(classes, input.dtype)
    loss = (_of_class if target.dtype == dtypes.BOOL else _of_distribution)(input, target, axis, use_softmax)
    shares = None
    if weight is not None:
        weight = with_shape(constant(weight, input.dtype), [classes], "cross_entropy: weight, one for each class,")
        weight = weight.reshape([classes if each == axis else 1 for each in range(input.ndim)])
        shares = sum(where(target, weight, 0) if target.dtype == dtypes.BOOL else target * weight, axis, keepdim=True)
        loss = loss * shares
    if counted is not None:
        loss = where(counted, loss, 0)
        shares = counted.astype(input.dtype) if shares is None else where(counted, shares, 0)
    if reduction == "none":
        return loss if counted is None else loss.reshape(label.shape)
    if reduction == "sum":
        return sum(loss)
    total = sum(shares) if shares is not None else constant(loss.size, input.dtype)
    return sum(loss) / where(total == 0, 1, total)


def _class_index(label: Tensor, input: Tensor, axis: int) -> Tensor:
    if label.dtype not in dtypes.INTEGERS:
        raise DTypeError(
            f"cross_entropy: label must hold integer classes, but is {label.type}; for probabilities pass soft_label"
        )
    if label.ndim not in (input.ndim - 1, input.ndim):
        raise ShapeError(f"cross_entropy: label must have one class for each sample of {input.type}, not {label.type}")
    kept = (1,) * (label.ndim == input.ndim)
    shape = (*input.shape[:axis], *kept, *input.shape[axis + 1 :])
    return with_shape(label, shape, "cross_entropy: label, one for each sample,").astype(dtypes.INT64)


def _shift_and_normaliser(logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Two terms whose difference is log_softmax."""
    shifted = below_largest(logits, (axis,))
    return shifted, log(sum(exp(shifted), axis, keepdim=True))


def _of_class(input: Tensor, chosen: Tensor, axis: int, use_softmax: bool) -> Tensor:
    if not use_softmax:
        return -log(sum(where(chosen, input, 0), axis, keepdim=True))
    shifted, normaliser = _shift_and_normaliser(input, axis)
    return normaliser - sum(where(chosen, shifted, 0), axis, keepdim=True)


def _of_distribution(input: Tensor, target: Tensor, axis: int, use_softmax: bool) -> Tensor:
    """A class that is impossible in both distributions adds 0, not 0 * inf."""
    if use_softmax:
        shifted, normaliser = _shift_and_normaliser(input, axis)
        log_probability = where((target == 0) & (input == -math.inf), 0, shifted - normaliser)
    else:
        log_probability = log(where((target == 0) & (input == 0), 1, input))
    return -sum(target * log_probability, axis, keepdim=True)
