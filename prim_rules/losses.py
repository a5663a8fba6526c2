"""Loss functions."""

from __future__ import annotations

from pir import Tensor, dims, dtypes, register_composite
from pir.errors import ShapeError
from pir.ops import abs, exp, gather_axes, log, log1p, logistic, maximum, minimum, moveaxis, sum, where, with_shape
from pir.ops.operands import broadcast
from prim_rules.activations import log1p_exp
from prim_rules.arguments import has_dtype, in_range, number, one_of, share, whole_or_tensor
from prim_rules.elementwise import clip
from prim_rules.norms import cosine_similarity, pairwise_distance
from prim_rules.precision import real_valued
from prim_rules.reductions import mean

__all__ = [
    "bce_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "hinge_embedding_loss", "huber_loss", "kl_div", "kldiv_loss", "l1_loss", "label_smooth", "log_loss",
    "margin_ranking_loss", "mse_loss", "nll_loss", "sigmoid_cross_entropy_with_logits", "sigmoid_focal_loss",
    "smooth_l1_loss", "soft_margin_loss", "square_error_cost", "triplet_margin_loss",
]  # fmt: skip

_REDUCTIONS = ("mean", "sum", "none")


def _reduced(losses: Tensor, reduction: str, name: str) -> Tensor:
    one_of(reduction, _REDUCTIONS, f"{name}: reduction")
    return mean(losses) if reduction == "mean" else sum(losses) if reduction == "sum" else losses


def _like(input: Tensor, label: Tensor, name: str) -> Tensor:
    """The label in the input's dtype. It does not broadcast: [n] against [n, 1] would compare all pairs."""
    return with_shape(label, input.shape, f"{name}: the label, like the input,").astype(input.dtype)


def _weighted(losses: Tensor, weight: Tensor | None, what: str) -> Tensor:
    return losses if weight is None else losses * broadcast(weight.astype(losses.dtype), losses.shape, what)


def _hinge(shortfall: Tensor) -> Tensor:
    """max(shortfall, 0). Unlike relu it has slope 1 at 0, so that scores which start out equal are pulled apart."""
    return clip(shortfall, 0)


@register_composite("square_error_cost")
@real_valued
def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    """(input - label)²."""
    return (input - label) ** 2


@register_composite("mse_loss")
@real_valued
def mse_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error, and then its "mean", its "sum" or "none"."""
    return _reduced(square_error_cost(input, label), reduction, "mse_loss")


@register_composite("l1_loss")
@real_valued
def l1_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return _reduced(abs(input - label), reduction, "l1_loss")


@register_composite("huber_loss")
@real_valued
def huber_loss(input: Tensor, label: Tensor, delta: float = 1.0, reduction: str = "none") -> Tensor:
    """Half the squared error up to `delta`; beyond, the straight line that continues it."""
    delta = number(delta, "huber_loss: delta", above=0)
    error = input - _like(input, label, "huber_loss")
    is_near = abs(error) <= delta
    near = where(is_near, error, 0)
    return _reduced(where(is_near, 0.5 * near * near, delta * (abs(error) - 0.5 * delta)), reduction, "huber_loss")


@register_composite("smooth_l1_loss")
def smooth_l1_loss(input: Tensor, label: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """The Huber loss. As in Paddle, and unlike in PyTorch, it is not divided by `delta`."""
    return huber_loss(input, label, delta, reduction)


def _probabilities(x: Tensor, what: str) -> Tensor:
    return in_range(x, 0, 1, f"binary_cross_entropy: each {what}", allows_nan=True)


def _bounded_logs(probability: Tensor) -> tuple[Tensor, Tensor]:
    return maximum(log(probability), -100), maximum(log1p(-probability), -100)


@real_valued
def _bce_loss_vjp(cotangent: Tensor, output: Tensor, input: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The bound on the logarithms would leave a certain, wrong prediction with no gradient to correct it."""
    input = _probabilities(input, "input")  # a run may need the gradient alone
    log_yes, log_no = _bounded_logs(input)
    slope = (input - _like(input, label, "bce_loss")) / maximum(input * (1 - input), 1e-12)
    return cotangent * slope, cotangent * (log_no - log_yes)


@register_composite("bce_loss", vjp=_bce_loss_vjp)
@real_valued
def bce_loss(input: Tensor, label: Tensor) -> Tensor:
    """The cross entropy of each probability against its label. A logarithm counts as at least -100.

    An input outside [0, 1] is an error.
    """
    label = _like(input, label, "bce_loss")
    log_yes, log_no = _bounded_logs(_probabilities(input, "input"))
    return (label - 1) * log_no - label * log_yes


@register_composite("binary_cross_entropy")
@real_valued
def binary_cross_entropy(input: Tensor, label: Tensor, weight: Tensor | None = None, reduction: str = "mean") -> Tensor:
    """`bce_loss`, weighted and reduced. An input or a label outside [0, 1] is an error."""
    label = _probabilities(_like(input, label, "binary_cross_entropy"), "label")
    losses = _weighted(bce_loss(input, label), weight, "binary_cross_entropy: weight")
    return _reduced(losses, reduction, "binary_cross_entropy")


@register_composite("log_loss")
@real_valued
def log_loss(input: Tensor, label: Tensor, epsilon: float = 1e-4) -> Tensor:
    """-label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)."""
    label, epsilon = _like(input, label, "log_loss"), number(epsilon, "log_loss: epsilon", at_least=0)
    return (label - 1) * log(1 - input + epsilon) - label * log(input + epsilon)


def _logit_cross_entropy(logit: Tensor, label: Tensor, pos_weight: Tensor | None, name: str) -> Tensor:
    if_yes = _weighted(label * log1p_exp(-logit), pos_weight, f"{name}: pos_weight")
    return if_yes + (1 - label) * log1p_exp(logit)


@register_composite("sigmoid_cross_entropy_with_logits")
@real_valued
def sigmoid_cross_entropy_with_logits(
    x: Tensor,
    label: Tensor,
    pos_weight: Tensor | None = None,
    normalize: bool = False,
    ignore_index: int = -100,
    log_weight: Tensor | None = None,
) -> Tensor:
    """The cross entropy of each sigmoid(x) against its label; 0 where that is `ignore_index`, whatever x holds.

    With `normalize` it is divided by the number of labels that count. `log_weight` stands in for 1 as the whole factor
    of -log(sigmoid(x)), where the loss is written (1 - label) * x - log(sigmoid(x)).
    """
    name = "sigmoid_cross_entropy_with_logits"
    label = _like(x, label, name)
    counts = label != number(ignore_index, f"{name}: ignore_index")
    x = where(counts, x, 0)
    losses = _logit_cross_entropy(x, label, pos_weight, name)
    if log_weight is not None:
        losses = losses + _weighted(log1p_exp(-x), log_weight - 1, f"{name}: log_weight")
    losses = where(counts, losses, 0)
    return losses / maximum(sum(counts), 1).astype(x.dtype) if normalize else losses


@register_composite("binary_cross_entropy_with_logits")
@real_valued
def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(logit), without its rounding. `pos_weight` scales the term of label 1."""
    name = "binary_cross_entropy_with_logits"
    losses = _logit_cross_entropy(logit, _like(logit, label, name), pos_weight, name)
    return _reduced(_weighted(losses, weight, f"{name}: weight"), reduction, name)


@register_composite("sigmoid_focal_loss")
@real_valued
def sigmoid_focal_loss(
    logit: Tensor,
    label: Tensor,
    normalizer: Tensor | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
) -> Tensor:
    """The cross entropy of logits, times the chance of a miss to the power `gamma`; `alpha` weighs label 1."""
    name = "sigmoid_focal_loss"
    label, alpha = _like(logit, label, name), number(alpha, f"{name}: alpha")
    miss = label * logistic(-logit) + (1 - label) * logistic(logit)
    focus = clip(miss, 1e-30) ** number(gamma, f"{name}: gamma", at_least=0)  # a root is infinitely steep at 0
    losses = (alpha * label + (1 - alpha) * (1 - label)) * focus * _logit_cross_entropy(logit, label, None, name)
    return _reduced(losses if normalizer is None else losses / normalizer.reshape(()), reduction, name)


@register_composite("kldiv_loss")
@real_valued
def kldiv_loss(x: Tensor, label: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """label * (log(label) - x), for log-probabilities x; 0 where the label is not above 0, whatever x holds.

    With `log_target` the label is a logarithm too. The reduction "batchmean" divides the sum by the first size.
    """
    one_of(reduction, (*_REDUCTIONS, "batchmean"), "kldiv_loss: reduction")
    label = _like(x, label, "kldiv_loss")
    target = exp(label) if log_target else label
    is_absent = target <= 0
    log_label = label if log_target else log(where(is_absent, 1, label))
    losses = target * where(is_absent, 0, log_label - x)
    if reduction == "batchmean":
        return sum(losses) / (x.shape[0] if x.ndim else 1)
    return _reduced(losses, reduction, "kldiv_loss")


def kl_div(input: Tensor, label: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The name that paddle.nn.functional has for `kldiv_loss`."""
    return kldiv_loss(input, label, reduction, log_target)


@register_composite("nll_loss")
@real_valued
def nll_loss(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    empty_is_zero: bool = False,
) -> Tensor:
    """-input[n, label[n, ...], ...], for log-probabilities whose axis 1 holds the classes.

    "mean" divides by the total `weight` of the labels that are not `ignore_index`. If there is none it gives NaN, or
    with `empty_is_zero` 0.
    """
    one_of(reduction, _REDUCTIONS, "nll_loss: reduction")
    has_dtype(label, dtypes.INTEGERS, "nll_loss: label")
    if not input.ndim:
        raise ShapeError(f"nll_loss: input must have an axis of classes, but is {input.type}")
    scores = moveaxis(input, min(input.ndim - 1, 1), -1)
    label = with_shape(label, scores.shape[:-1], "nll_loss: label, one for each row of classes,").astype(dtypes.INT64)
    counts = (
        label == label if ignore_index is None else label != whole_or_tensor(ignore_index, "nll_loss: ignore_index")
    )
    label = where(counts, label, 0)
    losses = where(counts, -gather_axes(scores, [label], [label.ndim], label.ndim, wrap=False), 0)
    shares = counts.astype(input.dtype)
    if weight is not None:
        weight = with_shape(weight, scores.shape[-1:], "nll_loss: weight, one for each class,").astype(input.dtype)
        shares = where(counts, gather_axes(weight, [label], [0], wrap=False), 0)
        losses = losses * shares
    if reduction != "mean":
        return _reduced(losses, reduction, "nll_loss")
    loss, total = sum(losses), sum(shares)
    return loss / (where(total == 0, 1, total) if empty_is_zero else total)


@register_composite("label_smooth")
@real_valued
def label_smooth(label: Tensor, prior_dist: Tensor | None = None, epsilon: float = 0.1) -> Tensor:
    """Mix the share `epsilon` of a prior, by default the uniform one, into distributions along the last axis."""
    epsilon = share(epsilon, "label_smooth: epsilon")
    if prior_dist is None:
        return (1 - epsilon) * label + epsilon / (dims.dim_max(label.shape[-1], 1) if label.ndim else 1)
    return (1 - epsilon) * label + epsilon * broadcast(prior_dist, label.shape, "label_smooth: prior_dist")


@register_composite("soft_margin_loss")
@real_valued
def soft_margin_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """log(1 + exp(-label * input)), for labels of -1 and 1."""
    return _reduced(log1p_exp(-_like(input, label, "soft_margin_loss") * input), reduction, "soft_margin_loss")


@register_composite("margin_ranking_loss")
@real_valued
def margin_ranking_loss(
    input: Tensor, other: Tensor, label: Tensor, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """max(0, margin - label * (input - other)), for labels of -1 and 1."""
    shortfall = number(margin, "margin_ranking_loss: margin") - label.astype(input.dtype) * (input - other)
    return _reduced(_hinge(shortfall), reduction, "margin_ranking_loss")


@register_composite("hinge_embedding_loss")
@real_valued
def hinge_embedding_loss(input: Tensor, label: Tensor, margin: float = 1.0, reduction: str = "mean") -> Tensor:
    """The input where the label is 1, and max(0, margin - input) where it is -1."""
    name = "hinge_embedding_loss"
    label, shortfall = _like(input, label, name), _hinge(number(margin, f"{name}: margin") - input)
    return _reduced(where(label == 1, input, where(label == -1, shortfall, 0)), reduction, name)


@register_composite("cosine_embedding_loss")
@real_valued
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, label: Tensor, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    """For the cosine between rows: 1 - cosine where the label is 1, and max(0, cosine - margin) where it is -1."""
    name = "cosine_embedding_loss"
    cosine = cosine_similarity(input1, input2, axis=-1)
    cosine = cosine.reshape(label.shape) if not cosine.ndim else cosine
    label, excess = _like(cosine, label, name), _hinge(cosine - number(margin, f"{name}: margin"))
    return _reduced(where(label == 1, 1 - cosine, where(label == -1, excess, 0)), reduction, name)


@register_composite("triplet_margin_loss")
@real_valued
def triplet_margin_loss(
    input: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    epsilon: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """By how much each row fails to be `margin` nearer to `positive` than to `negative`.

    With `swap`, the distance from `positive` to `negative` counts instead where it is smaller.
    """
    near, far = (pairwise_distance(input, other, p, epsilon) for other in (positive, negative))
    if swap:
        far = minimum(far, pairwise_distance(positive, negative, p, epsilon))
    shortfall = near - far + number(margin, "triplet_margin_loss: margin", at_least=0)
    return _reduced(_hinge(shortfall), reduction, "triplet_margin_loss")
