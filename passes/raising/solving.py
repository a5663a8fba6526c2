"""Finding the arguments for which a template's rule has the normal form of a site."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes

from passes.raising.attributes import candidates
from passes.raising.canonical import ARITHMETIC, GRADIENT_MARKS, HOLE, LARGE, NUMBER, SMALL, Canonical, Point
from passes.raising.forms import Forms, paired_numbers
from passes.raising.polynomials import TooLarge
from passes.raising.sites import Choice, Site
from passes.raising.templates import Arguments, Template, Trace
from passes.raising.terms import cone
from pir import dtypes
from pir.attributes import attribute_key
from pir.dtypes import DType
from pir.types import TensorType

Pairs = list[tuple[float, float]]
"""The rule's numbers beside the site's."""

_MOST_GUESSES = 160
_STEP = 1.0625
_ROUNDINGS = 4
"""How many units in the last place two numbers may differ by, since each side rounds a few constants."""


class Solution(NamedTuple):
    operands: Mapping[str, int]
    """The position of each among the site's choices."""
    attributes: Arguments


class Solver:
    def __init__(self, site: Site, template: Template, trace: Callable[[Arguments], Trace | None]) -> None:
        self._site, self._template, self._trace = site, template, trace
        self._forms: dict[Point, Forms] = {}
        floats = [x.type.dtype for x in (site.root, *site.numbers) if x.type.dtype in dtypes.FLOATS]
        coarsest = max(floats, key=_epsilon, default=dtypes.FLOAT64)
        self._tolerance = _epsilon(coarsest) * (2 if coarsest in dtypes.HALVES else _ROUNDINGS)

    def solutions(self) -> Iterator[Solution]:
        site, template = self._site, self._template
        choices = {name: site.choices(template, name) for name in site.holes}
        options = candidates(site, template)
        refuted: set[Hashable] = set()
        guesses = _nearest_first([*map(len, choices.values()), *map(len, options.values())])
        for _, places in zip(range(_MOST_GUESSES), guesses, strict=False):
            operands = dict(zip(choices, places, strict=False))
            chosen = {name: choices[name][place] for name, place in operands.items()}
            guessed = {name: options[name][place] for name, place in zip(options, places[len(choices) :], strict=True)}
            if attribute_key(guessed) in refuted:
                continue
            arguments = {**template.arguments, **guessed, **{name: choice.type for name, choice in chosen.items()}}
            try:
                if (pairs := self._pairs(arguments, chosen)) is None:
                    continue
                if (solved := self._solved(arguments, chosen, pairs)) is None:
                    refuted.add(attribute_key(guessed))  # other views of the operands would give the same numbers
                elif self._loses_nothing(solved, chosen) and self._has_its_scalars(solved):
                    yield Solution(operands, {name: value for name, value in solved.items() if name not in chosen})
            except TooLarge:
                return

    def _forms_at(self, point: Point) -> Forms:
        if point not in self._forms:
            canonical = Canonical(point)
            for label, node in enumerate(self._site.holes.values()):
                for use in self._site.uses[node] if node.kind != NUMBER else ():
                    canonical.nodes.update(dict.fromkeys(self._site.chains[use], canonical.hole(label)))
            self._forms[point] = Forms(canonical)
        return self._forms[point]

    def _pairs(self, arguments: Arguments, chosen: Mapping[str, Choice], point: Point = LARGE) -> Pairs | None:
        """None unless the rule gives the site's type and shape of form."""
        trace = self._trace(arguments)
        if trace is None or not self._site.fits(trace.result.type) or not self._site.implies(trace.body.block):
            return None
        forms = self._forms_at(point)
        canonical = forms.canonical
        if trace.result not in canonical.nodes:
            canonical.nodes.update({term: canonical[chosen[name].term] for name, term in trace.operands.items()})
        return paired_numbers(forms[canonical[trace.result]], forms[canonical[self._site.root]])

    def _differences(self, pairs: Pairs | None) -> float:
        if pairs is None:
            return math.inf
        return sum(not math.isclose(a, b, rel_tol=self._tolerance) and (a == a or b == b) for a, b in pairs)

    def _solved(self, arguments: Arguments, chosen: Mapping[str, Choice], pairs: Pairs) -> Arguments | None:
        """With the real attributes that make the numbers equal. Each is its default if that will do."""
        unsolved = list(self._template.reals)
        while unsolved and self._differences(pairs):
            moved = {name: self._pairs({**arguments, name: arguments[name] * _STEP}, chosen) for name in unsolved}
            effects = [
                (name, place, after[place][0])
                for name, after in moved.items()
                if after and len(after) == len(pairs)
                for place, (before, _) in enumerate(pairs)
                if after[place][0] != before and math.isfinite(before)
                if not math.isclose(after[place][0], before, rel_tol=1e-3 * (_STEP - 1))
            ]
            if not effects:
                break
            # The number that the fewest attributes go into tells the most.
            name, place, after = min(effects, key=lambda effect: sum(other[1] == effect[1] for other in effects))
            tried = [{**arguments, name: value} for value in _inverses(arguments[name], *pairs[place], after)]
            arguments = min([*tried, arguments], key=lambda each: self._differences(self._pairs(each, chosen)))
            pairs = self._pairs(arguments, chosen) or pairs
            unsolved.remove(name)
        if self._differences(pairs):
            return None
        for name in self._template.reals:
            parameter = self._template.formula.parameters[name]
            plain = {**arguments, name: parameter.default}
            if parameter.default is not parameter.empty and not self._differences(self._pairs(plain, chosen)):
                arguments = plain
        has_sizes = self._forms[LARGE].canonical.sized
        return None if has_sizes and self._differences(self._pairs(arguments, chosen, SMALL)) else arguments

    def _has_its_scalars(self, arguments: Arguments) -> bool:
        """Whether each number that stands in for a tensor is in the site. Otherwise any factor of 1 could be one."""
        numbers = [abs(self._site.canonical.nodes[term].number) for term in self._site.numbers]
        numbers += [1 / number for number in numbers if number]
        (base, _), *_ = self._template.formula.bases
        scalars = (x for name, x in arguments.items() if isinstance(base[name], TensorType) and isinstance(x, float))
        return all(any(math.isclose(abs(x), each, rel_tol=self._tolerance) for each in numbers) for x in scalars)

    def _loses_nothing(self, arguments: Arguments, chosen: Mapping[str, Choice]) -> bool:
        """Whether the rule is as careful as the site, rounds no less at its edges, and stops the same gradients."""
        site, trace, forms = self._site, self._trace(arguments), self._forms[LARGE]
        assert trace is not None
        marks = [
            {(term.name in GRADIENT_MARKS or term.name, forms[forms.canonical[term]].shape) for term in terms}
            for terms in (site.marks(), [x for x in trace.terms if x.name in (*GRADIENT_MARKS, "log1p", "expm1")])
        ]
        nodes = cone([forms.canonical[site.root]], lambda node: node.operands)
        kinds = {node.kind for node in nodes} - {*ARITHMETIC, HOLE, NUMBER, *self._template.outline.kinds}
        is_careless = not marks[0] <= marks[1] or (kinds and not any(name == "log1p" for name, _ in marks[1]))
        if is_careless and not self._template.formula.rule.is_built_in and not self._template.formula.build:
            return False
        if not {mark for mark in marks[0] if mark[0] is True} <= marks[1]:
            return False
        inside = _widths([x.type.dtype for x in (*site.covered, *site.chains) if x not in site.numbers])
        edges = _widths([site.root.type.dtype, *(choice.type.dtype for choice in chosen.values())])
        widest = max(_widths([x.type.dtype for x in trace.terms]), default=0)
        return not inside or not edges or (min(edges) <= min(inside) and max(inside) <= max(widest, 4))


def _widths(listed: Sequence[DType]) -> list[int]:
    return [dtype.itemsize for dtype in listed if dtype in dtypes.FLOATS]


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _inverses(value: float, number: float, wanted: float, moved: float) -> list[float]:
    """The attribute that gives `wanted`, if the number is a power of it or a line in it. `value` gave `number`."""
    found = []
    if number * moved > 0 and (degree := round(2 * math.log(moved / number, _STEP)) / 2) and (wanted or degree > 0):
        size = value * abs(wanted / number) ** (1 / degree)
        found += [_shortest(size, 6e-8), _shortest(-size, 6e-8), size, -size]
    on_line = value + (wanted - number) * value * (_STEP - 1) / (moved - number)
    return list(dict.fromkeys(each for each in (*found, _shortest(on_line, 1e-5), on_line) if each == each))


def _shortest(number: float, tolerance: float) -> float:
    """1e-05 rather than what float32 makes of it."""
    roundings = (float(f"{number:.{digits}g}") for digits in range(1, 9))
    return next((each for each in roundings if math.isclose(each, number, rel_tol=tolerance)), number)


def _nearest_first(lengths: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Positions in lists of these lengths, by their sum."""
    pending: list[tuple[int, tuple[int, ...], int]] = [(0, (0,) * len(lengths), 0)] if all(lengths) else []
    while pending:
        total, places, first = heapq.heappop(pending)
        yield places
        for axis in range(first, len(lengths)):
            if places[axis] + 1 < lengths[axis]:
                heapq.heappush(pending, (total + 1, (*places[:axis], places[axis] + 1, *places[axis + 1 :]), axis))
