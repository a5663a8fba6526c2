"""What a rule looks like, found by calling it on made-up arguments. Nobody writes a pattern.

Each way to call it that gives another outline is a Template: with or without an optional tensor, a flag on or off.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from passes.raising.canonical import HOLE, Canonical, Node
from passes.raising.polynomials import MOST_LEAVES, Cut, TooLarge, whole_cut
from passes.raising.terms import OPAQUE, Term, Terms, cone
from pir import PirError, dtypes
from pir.attributes import Slot
from pir.composite import COMPOSITE_TABLE, Composite
from pir.ir import RuleBody
from pir.types import TensorType
from prim_rules.arguments import ChoiceError

Arguments = Mapping[str, Any]
"""Of a call, by name, with a TensorType in place of each tensor."""

_SIZE = 4
_DIVISIBLE_SIZE = 960
_MOST_VARIANTS = 48
_MOST_TERMS = 2000
_MIXED_PROBES = 600


class Trace(NamedTuple):
    body: RuleBody
    operands: Mapping[str, Term]
    result: Term
    terms: Sequence[Term]


def _body(rule: Composite, arguments: Arguments) -> RuleBody:
    types = {name: value for name, value in arguments.items() if isinstance(value, TensorType)}
    slots = {name: Slot(place) for place, name in enumerate(types)}
    return rule.trace({**arguments, **slots}, list(types.values())).body


def traced(rule: Composite, arguments: Arguments) -> Trace | None:
    """None if the rule refuses the arguments, or gives what cannot be raised: several results, a draw or a loop."""
    try:
        body = _body(rule, arguments)
    except PirError:
        return None
    if body.takes_key or len(body.block.results) != 1:
        return None
    terms, tensors = Terms(body.block.ops, {}), [name for name, x in arguments.items() if isinstance(x, TensorType)]
    operands = dict(zip(tensors, map(terms.__getitem__, body.block.arguments), strict=True))
    needed = cone([terms[body.block.results[0]]], lambda term: term.operands)
    is_closed = {term for term in needed if term.name == OPAQUE} == set(operands.values())
    return Trace(body, operands, needed[-1], needed) if is_closed and len(needed) <= _MOST_TERMS else None


class Outline:
    """A trace's canonical graph, in which each operand is a hole."""

    def __init__(self, trace: Trace, parameters: Sequence[str]) -> None:
        canonical = Canonical()
        self.holes = {name: canonical.hole(parameters.index(name)) for name in trace.operands}
        canonical.nodes.update({term: self.holes[name] for name, term in trace.operands.items()})
        self.root, self.trace = canonical[trace.result], trace
        self.cuts: dict[Node, Cut] = {}
        """For the root and each operand of an op that is no arithmetic."""
        self.key = self._key(self.root, {})
        self.kinds = {leaf.kind for cut in self.cuts.values() for leaf in cut.leaves} - {HOLE}
        self.last_views: set[str] = set()
        term = trace.result
        while viewed := canonical.viewed(term):
            self.last_views.add(term.name)
            term = viewed

    def _key(self, node: Node, known: dict[Node, int]) -> int:
        """Equal for graphs that differ only in their numbers. It fills `cuts`."""
        if node not in known:
            cut = self.cuts[node] = whole_cut(node)
            leaves = [hash((x.kind, x.number, *(self._key(y, known) for y in x.operands))) for x in cut.leaves]
            known[node] = hash(frozenset(tuple(sorted(leaves[place] for place in each)) for each in cut.monomials))
        return known[node]

    @property
    def can_match(self) -> bool:
        reached = {leaf for cut in self.cuts.values() for leaf in cut.leaves}
        is_narrow = all(len(cut.leaves) <= MOST_LEAVES for cut in self.cuts.values())
        return self.root.kind != HOLE and is_narrow and reached >= set(self.holes.values()) and bool(self.holes)


@dataclass(eq=False)
class Template:
    formula: Formula
    arguments: Arguments
    outline: Outline
    reals: Sequence[str]
    """The attributes to solve for."""
    options: Mapping[str, Sequence[Any]]
    """The flags that leave the outline as it is, with their values."""
    last_views: set[str] = field(default_factory=set)
    """The views with which the rule may end."""


@dataclass(eq=False)
class Formula:
    """A function of tensors that computes the composite `name`: its rule, or another spelling of it."""

    name: str
    rule: Composite
    build: Callable[..., Any] | None = None
    """Takes the site and the function's arguments, and gives the composite or None. By default it is called alike."""
    examples: Sequence[Arguments] = ()
    """Operands that the function takes, if they are hard to guess."""

    @property
    def is_spelling(self) -> bool:
        return self.rule is not COMPOSITE_TABLE[self.name]

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return self.rule.signature.parameters

    @functools.cached_property
    def bases(self) -> list[tuple[Arguments, Outline]]:
        """Calls that work, with every default."""
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        returns_several = str(self.rule.signature.return_annotation).startswith(("tuple", "list"))
        if returns_several or any(each.kind in variadic for each in self.parameters.values()):
            return []
        defaults = {name: each.default for name, each in self.parameters.items()}
        calls = [{**defaults, **example} for example in self.examples] or self._guesses(defaults)
        working = ((call, outline) for call in calls if (outline := self._outline(call)))
        return [self._with_bools(*each) for each in itertools.islice(working, len(self.examples) or 1)]

    @functools.cached_property
    def templates(self) -> list[Template]:
        found: dict[Hashable, Template] = {}
        for base in self.bases:
            for template in self._variants(*base):
                found.setdefault(template.outline.key, template)
        return list(found.values())

    def _outline(self, arguments: Arguments) -> Outline | None:
        with contextlib.suppress(TooLarge, RecursionError):
            if trace := traced(self.rule, arguments):
                return Outline(trace, list(self.parameters))
        return None

    def _guesses(self, defaults: Arguments) -> Iterator[Arguments]:
        """Calls with the usual ranks; then, for a user's rule, with random ones."""
        required = [each for each in self.parameters.values() if each.default is each.empty]
        tensors = [each.name for each in required if _may_be_tensor(each)]
        attributes = [each for each in required if not _may_be_tensor(each)]
        if not tensors:
            return
        values = [
            [_real(place)] if "float" in _annotation(each) else [(_SIZE,), 2] for place, each in enumerate(attributes)
        ]
        for types in _operand_types(len(tensors)):
            for chosen in itertools.product(*values):
                named = zip((*tensors, *(each.name for each in attributes)), (*types, *chosen), strict=True)
                yield {**defaults, **dict(named)}
        rng = random.Random(0)
        for _ in range(0 if self.rule.is_built_in else _MIXED_PROBES):
            size = rng.choice([_SIZE, _DIVISIBLE_SIZE])
            yield {**defaults, **{each.name: _any_argument(each, size, rng) for each in required}}

    def _with_bools(self, arguments: Arguments, outline: Outline) -> tuple[Arguments, Outline]:
        """An operand that the rule casts to bool is usually one."""
        casts = (term for term in outline.trace.terms if term.name == "cast" and term.type.dtype == dtypes.BOOL)
        cast = {term.operands[0] for term in casts}
        bools = {name: TensorType(dtypes.BOOL, x.type.shape) for name, x in outline.trace.operands.items() if x in cast}
        changed = self._outline({**arguments, **bools}) if bools else None
        return ({**arguments, **bools}, changed) if changed else (arguments, outline)

    def _variants(self, base: Arguments, outline: Outline) -> Iterator[Template]:
        """Each parameter is varied by itself, and those that change the outline are then varied together."""
        forks: dict[str, list[Any]] = {}  # a value for each outline
        options: dict[str, list[Any]] = {}  # the values that keep the base's outline
        reals, last_views = {}, set(outline.last_views)
        for place, (name, parameter) in enumerate(self.parameters.items()):
            outlines = {outline.key: base[name]}
            for group in self._alternatives(parameter, place, base):
                working = ((each, made) for each in group if (made := self._outline({**base, name: each})))
                if (first := next(working, None)) is None:
                    continue
                value, other = first
                if isinstance(value, float) and not value.is_integer():
                    reals[name] = outlines[other.key] = value
                elif other.key == outline.key and isinstance(value, bool | str):
                    options.setdefault(name, [base[name]]).append(value)
                    last_views |= other.last_views
                else:
                    outlines.setdefault(other.key, value)
            forks[name] = list(outlines.values())
        for values in itertools.islice(itertools.product(*forks.values()), _MOST_VARIANTS):
            arguments = dict(zip(forks, values, strict=True))
            if (found := outline if arguments == base else self._outline(arguments)) and found.can_match:
                solved = [name for name, value in reals.items() if arguments[name] is value]
                free = {name: each for name, each in options.items() if arguments[name] == each[0]}
                yield Template(self, arguments, found, solved, free, last_views | found.last_views)

    def _alternatives(self, parameter: inspect.Parameter, place: int, base: Arguments) -> Iterator[Sequence[Any]]:
        """Other values for a parameter, in groups. The first of each group that works stands for it."""
        given, annotation = base[parameter.name], _annotation(parameter)
        first = next(value for value in base.values() if isinstance(value, TensorType))
        if isinstance(given, bool):
            yield [not given]
        elif isinstance(given, str):
            yield from ([choice] for choice in self._choices(parameter, base) if choice != given)
        elif given is None and "Tensor" in (annotation or "Tensor"):
            for dtype in (first.dtype, dtypes.BOOL) if "mask" in parameter.name else (first.dtype,):
                shapes = [(_SIZE,), first.shape[-1:], first.shape[1:2], first.shape, first.shape[-2:], ()]
                yield [TensorType(dtype, shape) for shape in dict.fromkeys(shapes)]
        is_real = "float" in annotation or "Operand" in annotation or not annotation or isinstance(given, float)
        if is_real and given is not first and not isinstance(given, bool | str) and not is_axis(parameter.name):
            yield [_real(place), *([given * 1.1875] if isinstance(given, int | float) else ())]
            yield from ([n] for n in (0.0, 1.0) if given != n and isinstance(given, int | float))
        elif given == 0 and type(given) is int and not is_axis(parameter.name):
            yield [1]

    def _choices(self, parameter: inspect.Parameter, base: Arguments) -> Sequence[Any]:
        """What the rule says that it takes when it is given nonsense; otherwise the strings in its code."""
        try:
            _body(self.rule, {**base, parameter.name: "?"})
        except ChoiceError as error:
            return list(error.choices)
        except PirError:
            pass
        code = getattr(inspect.unwrap(self.rule.rule), "__code__", None)
        words = [x for each in getattr(code, "co_consts", ()) for x in (each if isinstance(each, tuple) else [each])]
        return [word for word in words if isinstance(word, str) and word.isidentifier()]


def is_axis(name: str) -> bool:
    return name.rstrip("0123456789_") in ("axis", "axes", "dim", "dims")


def _annotation(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    return "" if annotation is parameter.empty else annotation.__name__ if type(annotation) is type else str(annotation)


def _may_be_tensor(parameter: inspect.Parameter) -> bool:
    annotation = _annotation(parameter)
    return (not annotation and not is_axis(parameter.name)) or "Tensor" in annotation or "Operand" in annotation


def _real(place: int) -> float:
    """A number that means nothing special to a rule. They rise, as bounds must, and are exact in float32."""
    return 1 - 0.84375 * 0.75 ** min(place, 8)


def _operand_types(count: int) -> Iterator[Sequence[TensorType]]:
    def floats(*ranks: int) -> list[TensorType]:
        return [TensorType(dtypes.FLOAT32, (_SIZE,) * ranks[min(place, len(ranks) - 1)]) for place in range(count)]

    yield from (floats(rank) for rank in (2, 4, 3, 1, 5))
    if count > 1:
        yield from (floats(*ranks) for ranks in ((2, 1), (2, 2, 1), (3, 1)))
        for place, rank in ((1, 1), (1, 2), (0, 2)):
            yield [*floats(2)[:place], TensorType(dtypes.INT64, (_SIZE,) * rank), *floats(2)[place + 1 :]]


def _any_argument(parameter: inspect.Parameter, size: int, rng: random.Random) -> Any:
    is_attribute = not _may_be_tensor(parameter) or (not _annotation(parameter) and rng.random() < 0.2)
    if is_attribute:
        return rng.choice([-1, 2, (size,), _real(0)])
    dtype = rng.choice([dtypes.FLOAT32] * 4 + [dtypes.INT64, dtypes.BOOL])
    return TensorType(dtype, (size,) * rng.randint(1, 4))
