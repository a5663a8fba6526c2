"""Which elements of an operand each element of a result depends on.

Random operands show no wrong axis in a part that they never reach, such as a branch beyond a threshold, or that a small
factor hides. So each element gets a random label instead, and each op passes on the largest label that it reads.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from passes.raising.canonical import VIEWS, Canonical
from passes.raising.evaluation import Evaluation
from passes.raising.terms import Term
from pir.dtypes import Array
from pir.primitive import PRIMITIVE_TABLE, AxisMap, same_axes

_MOVING = VIEWS | {"slice", "concat"}


def labels_of(evaluation: Evaluation, canonical: Canonical, terms: Sequence[Term], operand: Term) -> Array:
    """Those of the last term; 0 where it does not depend on `operand`. Each term comes after those that it reads."""
    labels = {operand: 1 + np.random.default_rng(0).random(evaluation.shape(operand), np.float32)}

    def of(term: Term) -> Array:
        return labels[term] if term in labels else np.broadcast_to(np.float32(0), evaluation.shape(term))

    for term in terms:
        if term is operand or not any(x in labels for x in term.operands):
            continue
        if term.name in _MOVING:
            labels[term] = evaluation.primitive(term, [of(x) for x in term.operands])
        elif term.name == "select" and (chosen := canonical.viewed(term)):
            labels[term] = of(chosen)
        else:
            mapping = axis_map(term)
            read = zip(term.operands, mapping.operands, strict=False)
            parts = (_carried(labels[x], axes, mapping.result) for x, axes in read if x in labels)
            labels[term] = np.broadcast_to(functools.reduce(np.maximum, parts), evaluation.shape(term))
    return of(terms[-1])


def axis_map(term: Term) -> AxisMap:
    axes = PRIMITIVE_TABLE[term.name].axes or same_axes
    return axes(*(x.type for x in term.operands), **term.attributes)


def _carried(labels: Array, own: Sequence[Hashable], result: Sequence[Hashable]) -> Array:
    """On the result's axes. An axis that does not carry over is read whole."""
    kept = [axis for axis in result if axis is not None and axis in own]
    lost = tuple(place for place, axis in enumerate(own) if axis not in kept)
    left = [axis for axis in own if axis in kept]
    ordered = np.transpose(labels.max(lost, initial=0), [left.index(axis) for axis in kept])
    return np.expand_dims(ordered, [place for place, axis in enumerate(result) if axis not in kept])
