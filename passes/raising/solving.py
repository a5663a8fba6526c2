"""Finding the arguments for which a template's rule has the normal form of a site."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes

from passes.raising.attributes import candidates
from passes.raising.canonical import ARITHMETIC, GRADIENT_MARKS, HOLE, NUMBER, Canonical, Point, at_large, at_small
from passes.raising.forms import Forms, paired_numbers
from passes.raising.operands import Choice, choices
from passes.raising.polynomials import TooLarge
from passes.raising.sites import Site
from passes.raising.templates import Arguments, Template, Trace
from passes.raising.terms import Term, cone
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


class _Effect(NamedTuple):
    """When the attribute `name` grows by a step, the rule's number at `place` becomes `moved`."""

    name: str
    place: int
    moved: float


class Solver:
    def __init__(self, site: Site, template: Template, trace: Callable[[Arguments], Trace | None]) -> None:
        self._site, self._template, self._trace = site, template, trace
        self._forms: dict[Point, Forms] = {}
        floats = [x.type.dtype for x in (site.root, *site.numbers) if x.type.dtype in dtypes.FLOATS]
        coarsest = max(floats, key=_epsilon, default=dtypes.FLOAT64)
        self._tolerance = _epsilon(coarsest) * (2 if coarsest in dtypes.HALVES else _ROUNDINGS)

    def solutions(self) -> Iterator[Solution]:
        site, template = self._site, self._template
        tensors = {name: choices(site, template, name) for name in site.holes}
        options = candidates(site, template)
        refuted: set[Hashable] = set()
        guesses = _nearest_first([*map(len, tensors.values()), *map(len, options.values())])
        for places in itertools.islice(guesses, _MOST_GUESSES):
            operands = dict(zip(tensors, places, strict=False))
            chosen = {name: tensors[name][place] for name, place in operands.items()}
            guessed = {name: options[name][place] for name, place in zip(options, places[len(tensors) :], strict=True)}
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

    def _pairs(self, arguments: Arguments, chosen: Mapping[str, Choice], point: Point = at_large) -> Pairs | None:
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

        def misfit(tried: Arguments) -> tuple[float, bool]:
            """Equal numbers beat close ones: a clip's bound of 50.25 is no bound of 50."""
            found = self._pairs(tried, chosen)
            return self._differences(found), any(a != b for a, b in found or ())

        unsolved = list(self._template.reals)
        while self._differences(pairs):
            effects = [each for name in unsolved for each in self._effects(name, arguments, chosen, pairs)]
            if not effects:
                return None
            # The number that the fewest attributes go into tells the most.
            shared = Counter(effect.place for effect in effects)
            name, place, moved = min(effects, key=lambda effect: shared[effect.place])
            tried = [{**arguments, name: value} for value in _inverses(arguments[name], *pairs[place], moved)]
            arguments = min([*tried, arguments], key=misfit)
            pairs = self._pairs(arguments, chosen) or pairs
            unsolved.remove(name)
        for name in self._template.reals:
            parameter = self._template.formula.parameters[name]
            plain = {**arguments, name: parameter.default}
            if parameter.default is not parameter.empty and misfit(plain) <= misfit(arguments):
                arguments = plain
        has_sizes = self._forms[at_large].canonical.sized
        return None if has_sizes and self._differences(self._pairs(arguments, chosen, at_small)) else arguments

    def _effects(self, name: str, arguments: Arguments, chosen: Mapping[str, Choice], pairs: Pairs) -> list[_Effect]:
        after = self._pairs({**arguments, name: arguments[name] * _STEP}, chosen)
        if not after or len(after) != len(pairs):
            return []
        return [
            _Effect(name, place, new)
            for place, ((old, _), (new, _)) in enumerate(zip(pairs, after, strict=True))
            if math.isfinite(old) and not math.isclose(new, old, rel_tol=1e-3 * (_STEP - 1))
        ]

    def _has_its_scalars(self, arguments: Arguments) -> bool:
        """Whether each number that stands in for a tensor is in the site. Otherwise any factor of 1 could be one."""
        numbers = [abs(self._site.canonical.nodes[term].number) for term in self._site.numbers]
        numbers += [1 / number for number in numbers if number]
        (base, _), *_ = self._template.formula.bases
        scalars = (x for name, x in arguments.items() if isinstance(base[name], TensorType) and isinstance(x, float))
        return all(any(math.isclose(abs(x), each, rel_tol=self._tolerance) for each in numbers) for x in scalars)

    def _loses_nothing(self, arguments: Arguments, chosen: Mapping[str, Choice]) -> bool:
        """Of what the normal form leaves out: stopped gradients, roundings, and care near 0."""
        site, trace = self._site, self._trace(arguments)
        assert trace is not None
        stopped = [self._shapes(x for x in terms if x.name in GRADIENT_MARKS) for terms in (site.inside, trace.terms)]
        edges = {site.root.type.dtype, *(choice.type.dtype for choice in chosen.values())}
        return stopped[0] <= stopped[1] and self._rounds_alike(trace, edges) and self._is_as_careful(trace)

    def _shapes(self, terms: Iterable[Term]) -> set[int]:
        forms = self._forms[at_large]
        return {forms[forms.canonical[term]].shape for term in terms}

    def _rounds_alike(self, trace: Trace, edges: set[DType]) -> bool:
        """Whether both round to a float that no operand has at the same places, and the rule is wide enough."""
        sides = [x for x in (*self._site.inside, *self._site.chains) if x not in self._site.numbers], trace.terms
        narrowest = min((dtype.itemsize for dtype in edges & dtypes.FLOATS), default=4)
        for dtype in (each for each in dtypes.FLOATS - edges if each.itemsize <= narrowest):
            old, new = (self._shapes(x for x in terms if x.type.dtype == dtype) for terms in sides)
            if old != new and (edges & dtypes.FLOATS or dtype in dtypes.HALVES):
                return False
        was_wide, is_wide = (any(x.type.dtype == dtypes.FLOAT64 for x in terms) for terms in sides)
        return is_wide or not was_wide or dtypes.FLOAT32 not in edges or narrowest == 2

    def _is_as_careful(self, trace: Trace) -> bool:
        """A user's log(1 + x) replaces neither log1p(x) nor a spelling that corrects its rounding."""
        formula, site = self._template.formula, self._site
        if formula.rule.is_built_in or formula.build:
            return True
        for name in ("log1p", "expm1"):
            old, new = (self._shapes(x for x in terms if x.name == name) for terms in (site.inside, trace.terms))
            if not old <= new:
                return False
        nodes = cone([self._forms[at_large].canonical[site.root]], lambda node: node.operands)
        cancelled = {node.kind for node in nodes} - {*ARITHMETIC, HOLE, NUMBER, *self._template.outline.kinds}
        return not cancelled or any(term.name == "log1p" for term in trace.terms)


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _inverses(value: float, number: float, wanted: float, moved: float) -> list[float]:
    """The attributes that may give `wanted`, as a power of them or a line in them. `value` gave `number`."""
    found = []
    if number * moved > 0 and (degree := round(2 * math.log(moved / number, _STEP)) / 2) and (wanted or degree > 0):
        size = value * abs(wanted / number) ** (1 / degree)
        found += [_shortest(size, 6e-8), _shortest(-size, 6e-8), size, -size]
    on_line = value + (wanted - number) * value * (_STEP - 1) / (moved - number)
    found += [_shortest(on_line, 1e-5), on_line, wanted, -wanted]
    return list(dict.fromkeys(each for each in found if not math.isnan(each)))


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
