"""A pattern is a function, and matches where the program has the ops that calling it would add."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from pir import scope
from pir.attributes import attribute_key, frozen, nested_items
from pir.errors import Location, PirError, RuleError
from pir.ir import Block, Operation, Value
from pir.ops.random import BlockRandom
from pir.rewrite.definition import Finder, Match
from pir.rewrite.equivalence import Comparison, SameBodies, before_broadcast
from pir.rewrite.folding import uniform_value
from pir.rewrite.sketch import Outlines, glue_chain, outlines
from pir.tensor import Tensor
from pir.types import TensorType

_MOST_GUESSES = 1024


class Pattern:
    """The function's parameters are tensors, but for those with a default: attributes, which a match solves for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.tensors: list[str] = []
        self.attributes: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty and parameter.kind is not parameter.POSITIONAL_ONLY:
                self.attributes[name] = frozen(parameter.default)
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                self.tensors.append(name)
            else:
                raise RuleError(f"a pattern takes tensors by position and attributes with a default, not {parameter}")
        if not self.tensors:
            raise RuleError("a pattern must take at least one tensor")

    @functools.cached_property
    def outlines(self) -> Outlines:
        try:
            return outlines(lambda types: self.trace(types, self.attributes, is_sketch=True), self.tensors)
        except Exception as error:
            code = getattr(self.function, "__code__", None)
            where = f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
            problem = error if isinstance(error, PirError) else f"it raised {type(error).__name__}: {error}"
            raise RuleError(f"the pattern{where} cannot be traced: {problem}") from error

    @property
    def roots(self) -> Collection[str]:
        return frozenset().union(*(sketch.roots for sketch in self.outlines.sketches))

    @property
    def reach(self) -> int:
        return 3 * max(len(sketch.nodes) for sketch in self.outlines.sketches)  # with the glue between them

    def finder(self) -> Finder:
        return _Search(self).matches

    def trace(self, types: Sequence[TensorType], attributes: Mapping[str, Any], is_sketch: bool = False) -> Block:
        block = Block(types)
        random = BlockRandom(block) if is_sketch else None
        with scope.entered(scope.Scope(block, frozenset({block}), random, location=Location(), is_sketch=is_sketch)):
            result = self.function(*map(Tensor, block.arguments), **attributes)
            if not isinstance(result, Tensor):
                raise RuleError(f"it must return one Tensor, but gave {result!r}")
            block.results = [result.value]
            scope.check_visible(block.results[0], "its result")
        return block


class _Search:
    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._traces: dict[Hashable, Block | None] = {}
        self._bodies: SameBodies = {}

    def matches(self, op: Operation) -> Iterator[Match]:
        """One for each order of commutative operands that gives the function other arguments."""
        for result in op.results:
            if len(op.results) > 1 and not result.user_count:
                continue  # it has been replaced, and the op stays for its other results
            offered: set[Hashable] = set()
            for sketch in self._pattern.outlines.sketches:
                for proposal in sketch.proposals(result):
                    match = self._confirmed(op, result, proposal)
                    if match and (key := (tuple(match.given or ()), attribute_key(match.kwargs))) not in offered:
                        offered.add(key)
                        yield match

    def _confirmed(self, op: Operation, result: Value, proposal: Mapping[int, Value]) -> Match | None:
        pattern, count = self._pattern, len(self._pattern.tensors)
        choices: list[Sequence[Any]] = [_operand_choices(proposal[index], result) for index in range(count)]
        inner = [value for index, value in proposal.items() if index >= count]
        choices += [_attribute_choices(name, default, inner) for name, default in pattern.attributes.items()]
        second_best = None
        for guess in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
            values, attributes = guess[:count], dict(zip(pattern.attributes, guess[count:], strict=True))
            trace = self._traced(tuple(value.type for value in values), attributes)
            if trace is None or (last := trace.results[0].op) is None or last.name != op.name:
                continue
            comparison = Comparison(dict(zip(trace.arguments, values, strict=True)), op, self._bodies)
            if comparison.same(trace.results[0], result):
                match = Match((result,), op, [*map(Tensor, values)], attributes, comparison.covered, values)
                counts = Counter(each.name for each in trace)
                if counts >= pattern.outlines.preferred:
                    return match
                if second_best is None and counts >= pattern.outlines.required:
                    second_best = match
        return second_best

    def _traced(self, types: tuple[TensorType, ...], attributes: Mapping[str, Any]) -> Block | None:
        key = types, attribute_key(attributes)
        if key not in self._traces:
            try:
                self._traces[key] = self._pattern.trace(types, attributes)
            except Exception:  # what cannot be built from such operands is not in the program
                self._traces[key] = None
        return self._traces[key]


def _operand_choices(value: Value, result: Value) -> list[Value]:
    """Before its broadcasts if that fits, and otherwise with as little taken off it as possible."""
    chain = [each for each in glue_chain(value) if each is not result]
    smallest = before_broadcast(value)
    end = chain.index(smallest) + 1 if smallest in chain else 0
    return [*reversed(chain[:end]), *chain[end:]]


def _attribute_choices(name: str, default: Any, values: Sequence[Value]) -> list[Any]:
    """What the ops of these values have under the same name, then their attributes and numbers of the same kind."""
    ops = [each.op for value in values for each in glue_chain(value) if each.op and each.op.name != "broadcast"]
    named = [op.attributes[name] for op in ops if name in op.attributes]
    others = [item for op in ops for value in op.attributes.values() for item in (value, *nested_items(value))]
    numbers = [scalar.item() for value in values if (scalar := uniform_value(value)) is not None]
    alike = [item for item in (*others, not default) if type(item) is type(default)]
    alike += numbers if type(default) in (int, float) else []
    return list({attribute_key(item): item for item in (*named, *alike, default)}.values())
