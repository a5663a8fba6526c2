"""The values worth trying for the attributes that are no real numbers: axes, sizes, dtypes and flags."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from passes.raising.sites import Site
from passes.raising.templates import Template, is_axis
from pir.attributes import attribute_key, nested_items
from pir.types import TensorType

# What primitives call the attributes that rules pass on to them.
_SYNONYMS = {
    "kernel_size": ("window",),
    "stride": ("strides",),
    "dilation": ("dilations",),
    "padding": ("padding",),
}


def candidates(site: Site, template: Template) -> dict[str, list[Any]]:
    """For each such attribute of the template, likeliest first."""
    found = {}
    for name, parameter in template.formula.parameters.items():
        given = template.arguments[name]
        if name in template.options:
            found[name] = list(template.options[name])
        elif not isinstance(given, TensorType | bool | str | float) and name not in template.reals:
            values = {attribute_key(value): value for value in _values(site, parameter)}
            found[name] = list(values.values())
    return found


def _values(site: Site, parameter: inspect.Parameter) -> Iterator[Any]:
    name, annotation = parameter.name, str(parameter.annotation)
    default = [] if parameter.default is parameter.empty else [parameter.default]
    shape = site.root.type.shape
    if name in _SYNONYMS:
        for term in site.covered:
            if name == "padding" and term.name == "pad":
                yield _spatial(list(zip(term.attributes["low"], term.attributes["high"], strict=True))[2:])
            yield from (_spatial(term.attributes[key]) for key in _SYNONYMS[name] if key in term.attributes)
        yield from default
    elif is_axis(name):
        reduced = list(_axes(site))
        yield from (axes[0] if len(axes) == 1 else axes for axes in reduced)
        yield from (*default, None, *range(-1, -len(shape) - 1, -1), *reduced)
    elif "dtype" in name:
        yield from (*default, site.root.type.dtype)
    elif "shape" in name:
        yield from (*default, *(shape[first:] for first in reversed(range(len(shape)))))
    elif default == [None] or "Tensor" in annotation or "float" in annotation or isinstance(parameter.default, tuple):
        yield from default
    else:
        yield from (term.attributes[name] for term in site.covered if name in term.attributes)
        yield from default
        sizes = [size for term in (*site.chains, *site.covered) for size in term.type.shape if isinstance(size, int)]
        numbers = [site.canonical.nodes[term].number for term in site.numbers]
        yield from sorted(sizes, key=lambda size: size == 1 or size in shape)
        yield from (int(number) for number in numbers if float(number).is_integer())


def _axes(site: Site) -> Iterator[tuple[int, ...]]:
    """Those that the covered ops work along, counted from the end."""
    for term in site.covered:
        if term.name.startswith("reduce_") or "axis" in term.attributes or term.name == "gather":
            axes = nested_items(term.attributes.get("axes", term.attributes.get("axis")))
            yield tuple(axis - term.operands[0].type.ndim for axis in axes)
        elif term.name == "slice":
            sizes = zip(term.type.shape, term.operands[0].type.shape, strict=True)
            yield tuple(axis for axis, (part, whole) in enumerate(sizes, -term.type.ndim) if part != whole)


def _spatial(amounts: Sequence[Any]) -> tuple[Any, ...]:
    """One for each spatial axis, or a low and a high one for each."""
    if all(isinstance(pair, tuple) for pair in amounts):
        return tuple(low for low, high in amounts) if all(a == b for a, b in amounts) else tuple(nested_items(amounts))
    return tuple(amounts)
