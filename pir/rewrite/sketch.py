"""The outline of a pattern, which proposes the values that its parameters may stand for.

A function can be traced only for given types, and a pattern's are unknown until it has matched. So it is first traced
on made-up types, and only the names and the wiring of its ops are kept. An outline may propose too much: a proposal
is a match only once the pattern, traced for the types of those values, is the same as the program.
"""

from __future__ import annotations

import functools
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pir import dims, dtypes
from pir.dims import Dim, Shape
from pir.errors import RuleError
from pir.ir import Block, Value
from pir.rewrite.replacement import needed_ops
from pir.types import TensorType

COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "and", "or", "xor", "eq", "ne"})
GLUE = frozenset({"broadcast", "reshape", "cast"})
"""The ops that the calling layer puts in, or leaves out, to suit the operands' types. An outline has none."""

_MOST_GLUE = 8
_RANKS = (2, 3, 4, 1, 5)
_STATIC_SIZE = 120  # it splits into most small numbers of parts
_MIXED_PROBES = 1000

_PARAMETER, _FIXED = "<parameter>", "<fixed>"


class _Node(NamedTuple):
    name: str
    operands: tuple[int, ...] = ()


class Sketch(NamedTuple):
    nodes: tuple[_Node, ...]
    """The parameters first. What depends on none of them is one node, which fits any value."""
    result: int

    @property
    def roots(self) -> frozenset[str]:
        return GLUE | {self.nodes[self.result].name}

    def proposals(self, result: Value) -> Iterator[dict[int, Value]]:
        """The value at each node, for each order of the commutative operands in which the outline fits."""
        alternatives: list[tuple[list[tuple[int, Value]], dict[int, Value]]] = [([(self.result, result)], {})]
        while alternatives:
            pending, found = alternatives.pop()
            while pending:
                index, value = pending.pop()
                node = self.nodes[index]
                if index in found:
                    if node.name == _PARAMETER and set(glue_chain(value)).isdisjoint(glue_chain(found[index])):
                        break
                    continue
                found[index] = value
                if node.operands:
                    op = glue_chain(value)[-1].op
                    if op is None or op.name != node.name or len(op.operands) != len(node.operands):
                        break
                    if op.name in COMMUTATIVE and op.operands[0] is not op.operands[1]:
                        swapped = zip(node.operands, reversed(op.operands), strict=True)
                        alternatives.append(([*pending, *swapped], dict(found)))
                    pending += zip(node.operands, op.operands, strict=True)
            else:
                yield found


def glue_chain(value: Value) -> list[Value]:
    """`value`, then what it is made from by glue alone."""
    chain = [value]
    while (op := chain[-1].op) and op.name in GLUE and len(chain) <= _MOST_GLUE:
        chain.append(op.operands[0])
    return chain


class Outlines(NamedTuple):
    sketches: list[Sketch]
    required: Counter[str]
    """The reshapes and transposes that the pattern spells out. Operands that need none of them are no match."""
    preferred: Counter[str]
    """Those, with the casts and reshapes that it may spell out: they belong to the match, not to its operands."""


def outlines(trace: Callable[[Sequence[TensorType]], Block], parameters: Sequence[str]) -> Outlines:
    """The outlines that a pattern has for the usual types. Raises what it raised first, if it takes none."""
    found: dict[Sketch, None] = {}
    errors: list[Exception] = []

    def probe(types: Sequence[TensorType]) -> Block | None:
        try:
            block = trace(types)
        except Exception as error:
            errors.append(error)
            return None
        _check_can_match(block, parameters)
        try:
            found[_outline(block, parameters)] = None
        except RuleError as error:  # its ops may do nothing for these types
            errors.append(error)
            return None
        return block

    def uniform(dtype: str, shape: Shape) -> Block | None:
        return probe([TensorType(dtypes.as_dtype(dtype), shape)] * len(parameters))

    sizes: list[Dim] = [dims.as_dim("n"), _STATIC_SIZE]
    shapes = [(size,) * rank for rank in _RANKS for size in sizes]
    explicit = [_explicit_ops(block) for shape in shapes if (block := uniform("float32", shape)) and len(shape) > 1]
    for dtype in ("float16", "int32", "bool"):
        any(uniform(dtype, shape) for shape in shapes)
    if not found and not any(map(probe, _mixed_types(len(parameters), sizes))):
        raise errors[0]
    required, preferred = (functools.reduce(join, explicit or [Counter()]) for join in (operator.and_, operator.or_))
    return Outlines(list(found), Counter({name: required[name] for name in ("reshape", "transpose")}), preferred)


def _explicit_ops(block: Block) -> Counter[str]:
    """Less what the calling layer adds for matrices of one type: a cast to a condition, a reshape to equal sizes."""
    return Counter(
        op.name
        for op in needed_ops(block.ops, block.results)
        if op.name == "transpose"
        or (op.name == "reshape" and op.result.ndim != op.operands[0].ndim)
        or (op.name == "cast" and op.result.dtype != dtypes.BOOL)
    )


def _check_can_match(block: Block, parameters: Sequence[str]) -> None:
    if len(block.arguments) > len(parameters):
        raise RuleError("it cannot draw random numbers, since no two draws are the same")
    for op in needed_ops(block.ops, block.results):
        if op.regions or op.defines:
            raise RuleError(f"it cannot hold {op.name}: control flow and sizes that depend on data never match")


def _mixed_types(count: int, sizes: Sequence[Dim]) -> Iterator[list[TensorType]]:
    rng = random.Random(0)
    for _ in range(_MIXED_PROBES):
        size, ranks = rng.choice(sizes), [1, *rng.choices((0, *_RANKS), k=2)]
        kinds = rng.choice([[dtypes.FLOAT32], [dtypes.FLOAT32, dtypes.INT64]])
        yield [TensorType(rng.choice(kinds), (size,) * rng.choice(ranks)) for _ in range(count)]


def _outline(block: Block, parameters: Sequence[str]) -> Sketch:
    nodes = [_Node(_PARAMETER)] * len(parameters)
    places = {argument: index for index, argument in enumerate(block.arguments)}
    needed = needed_ops(block.ops, block.results)
    for op in needed:
        if places.keys().isdisjoint(op.operands):
            continue
        if op.name in GLUE:
            places[op.result] = places[op.operands[0]]
            continue
        operands = []
        for operand in op.operands:
            operands.append(places.get(operand, len(nodes)))
            nodes += [_Node(_FIXED)] * (operand not in places)
        places.update(dict.fromkeys(op.results, len(nodes)))
        nodes.append(_Node(op.name, tuple(operands)))
    if not needed:
        raise RuleError("it must hold an op, but it returns a parameter as it is")
    used = {operand for op in needed for operand in op.operands}
    if unused := [name for name, argument in zip(parameters, block.arguments, strict=True) if argument not in used]:
        raise RuleError(f"its result must depend on every parameter, but it does not on {', '.join(unused)}")
    return Sketch(tuple(nodes), places[block.results[0]])
