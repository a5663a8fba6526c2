"""The tensors that could be a composite's operands: a hole stands for a value and for all of its views."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from passes.raising.canonical import GRADIENT_MARKS, at_large
from passes.raising.sites import Site
from passes.raising.templates import Template
from passes.raising.terms import Term
from pir import Tensor, dtypes
from pir.ops import swapaxes
from pir.ops.movement import reshaped
from pir.tensor import emit
from pir.types import TensorType


class Choice(NamedTuple):
    """A tensor for an operand: a term, or a view of it that undoes one which the rule takes."""

    term: Term
    type: TensorType
    is_swapped: bool = False


def choices(site: Site, template: Template, name: str) -> list[Choice]:
    """Likeliest first: before any broadcast, at the rank that the template has, and near the use."""
    swaps, views = _is_swapped(template, name), site.views(name)
    ranks = [x.ndim for x in template.arguments.values() if isinstance(x, TensorType)]
    is_vector = template.arguments[name].ndim == 1 < max(ranks)

    def unlikeliness(choice: Choice) -> tuple[int, ...]:
        rank = choice.type.ndim if is_vector else choice.type.ndim != views[0].type.ndim
        is_foreign = choice.type.dtype in dtypes.FLOATS and choice.type.dtype != site.root.type.dtype
        is_turned = choice.is_swapped or any(x.name == "transpose" for x in views[: views.index(choice.term)])
        return at_large(choice.type.size), is_foreign, rank, is_turned != swaps

    distinct: dict[Hashable, Choice] = {}
    for term, turns in _sources(site, name):
        for choice in (*_views_of(term, swaps), *_reshapes_of(site, term)):
            distinct.setdefault((choice.type, choice.is_swapped, turns), choice)
    ranked = _with_whole_batch(site, sorted(distinct.values(), key=unlikeliness))
    tiers = [list(tier) for _, tier in itertools.groupby(ranked, lambda choice: choice.term.type.size)]
    return [choice for each in itertools.zip_longest(*tiers) for choice in each if choice]  # each size's best first


def _sources(site: Site, name: str) -> Iterator[tuple[Term, int]]:
    """The views from which the operand can be made, each with the number of transposes between it and its use."""
    shared = site.shared_views(name)
    gradients_differ = any(term.name in GRADIENT_MARKS and term not in shared for term in site.views(name))
    for chain in site.chains_of(name):
        turns = 0
        for place, term in enumerate(chain):
            is_at_hand = any(each in site.values for each in chain[place:])
            if is_at_hand and (term in shared or not gradients_differ):
                yield term, turns
            if term.name in GRADIENT_MARKS and term in shared:
                break
            turns += term.name == "transpose"


def _reshapes_of(site: Site, term: Term) -> list[Choice]:
    """To the shapes that the site's own tensors suggest."""
    shapes = [x.type.shape for x in reversed(site.covered)] if site.is_reshaped else []
    shapes += [(*shape[:-1], *term.type.shape[-1:]) for shape in shapes]
    shapes += [(*shape[:-2], shape[-2] * shape[-1]) for shape in shapes if len(shape) > 2]
    types = (term.type.with_shape(shape) for shape in dict.fromkeys(shapes) if 1 not in shape)
    return [Choice(term, each) for each in types if each.size == term.type.size]


def _with_whole_batch(site: Site, listed: Sequence[Choice]) -> Iterator[Choice]:
    """A batch that is stretched on the way to the result is stretched beforehand."""
    stretches = [(x.operands[0].type.shape[0], x.type.shape[0]) for x in site.covered if x.name == "stretch"]
    batches = {own: wide for own, wide in stretches if own != wide and wide in site.root.type.shape[:1]}
    for choice in listed:
        shape = choice.type.shape
        if shape and shape[0] in batches and len(shape) == choice.term.type.ndim:
            yield choice._replace(type=choice.type.with_shape((batches[shape[0]], *shape[1:])))
        else:
            yield choice


def _views_of(term: Term, swaps: bool) -> list[Choice]:
    shape = term.type.shape
    views = [Choice(term, term.type)]
    if 1 in shape:
        views.append(Choice(term, term.type.with_shape(size for size in shape if size != 1)))
    if swaps and len(shape) > 1:
        views.append(Choice(term, term.type.with_shape((*shape[:-2], shape[-1], shape[-2])), True))
    return views


def _is_swapped(template: Template, name: str) -> bool:
    """Whether the rule transposes the operand as a matrix."""
    trace = template.outline.trace
    views = {trace.operands[name]}
    for term in trace.terms:
        if len(term.operands) == 1 and term.operands[0] in views and term.name in ("cast", "reshape", "identity"):
            views.add(term)
        elif term.name == "transpose" and term.operands[0] in views:
            rank = term.type.ndim
            if term.attributes["axes"] == (*range(rank - 2), rank - 1, rank - 2):
                return True
    return False


def built(site: Site, choice: Choice) -> Tensor:
    x = _tensor_of(site, choice.term)
    x = swapaxes(x, -1, -2) if choice.is_swapped else x
    if x.size != choice.type.size:
        return emit("stretch", x, shape=choice.type.shape)
    return reshaped(x, choice.type.shape)


def _tensor_of(site: Site, term: Term) -> Tensor:
    """A view that only the body of a composite has is taken again."""
    if term in site.values:
        return Tensor(site.values[term])
    x = _tensor_of(site, term.operands[0])
    return emit("stop_gradient", x) if term.name == "custom_vjp" else emit(term.name, x, **term.attributes)
