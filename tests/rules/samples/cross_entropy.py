import numpy as np
from scipy.special import log_softmax, softmax

import pirkit as pk
from tests.rules.sample_table import Case

rng = np.random.default_rng(0)
logits, images = rng.standard_normal((4, 5)), rng.standard_normal((2, 3, 4))
labels, soft, weights = np.array([1, 4, -100, 0]), softmax(rng.standard_normal((4, 5)), -1), rng.uniform(0.5, 2, 5)


def reference(
    x, label, weight=None, ignore_index=-100, reduction="mean", soft_label=False, axis=-1, use_softmax=True,
    label_smoothing=0.0,
):  # fmt: skip
    log_p = np.moveaxis(log_softmax(x, axis) if use_softmax else np.log(x), axis, -1)
    classes = log_p.shape[-1]
    if soft_label:
        target = np.moveaxis(label, axis, -1)
    else:
        index = label.reshape(log_p.shape[:-1])
        target = np.eye(classes)[np.where(index == ignore_index, 0, index)]
    target = target * (1 - label_smoothing) + label_smoothing / classes
    shares = np.ones(log_p.shape[:-1]) if weight is None else target @ weight
    shares = shares if soft_label else shares * (index != ignore_index)
    loss = -(target * log_p).sum(-1) * shares
    if reduction == "none":
        return np.expand_dims(loss, axis) if soft_label else loss.reshape(label.shape)
    return loss.sum() / (shares.sum() if reduction == "mean" else 1)


def case(*arguments, **attributes):
    return Case(pk.cross_entropy, *arguments, reference=reference, **attributes)


SAMPLES = [
    case(logits, labels),
    case(logits * 300, labels[:, None].astype("int32"), reduction="none"),
    case(logits, labels, weights),
    case(logits, labels, weights, label_smoothing=0.1, reduction="sum"),
    case(images, rng.integers(0, 3, (2, 4)), axis=1, ignore_index=2, reduction="none"),
    case(logits, soft, soft_label=True, reduction="none"),
    case(logits, soft, weights, soft_label=True, label_smoothing=0.2),
    case(soft + 0.1, labels, use_softmax=False),
    case(soft + 0.1, soft[::-1].copy(), soft_label=True, use_softmax=False),
]
