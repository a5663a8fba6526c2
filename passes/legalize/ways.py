"""The ways to replace an op, in the order in which the search considers them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from passes.legalize.built_in import has_built_in_meaning
from passes.legalize.target import Refusal, Target
from passes.rewrites import REWRITES, WIDEN_POSITIONS
from pir import Operation, Tensor, Value, dtypes
from pir.composite import COMPOSITE_TABLE
from pir.ir import RuleBody
from pir.ops import full
from pir.primitive import PRIMITIVE_TABLE
from pir.rewrite import FOLD_CONSTANTS, INLINE, Custom, Match, Rewrite, peephole, uniform_value
from pir.rule_arguments import call_arguments
from pir.tensor import emit
from prim_rules.rewrites.catalogue import BUILT_IN
from prim_rules.rewrites.control import called
from prim_rules.rewrites.registry import Lowering, destination

ANNOTATIONS = frozenset({"identity", "stop_gradient", "barrier", "custom_vjp", "shard", "assert_range"})
"""Primitives whose results are their first operands."""


class Tier(NamedTuple):
    ways: Sequence[Rewrite]
    is_ordered: bool = False
    """Whether the first way that works is taken. Otherwise the cheapest is."""


def _of_any_op(function: Any) -> Rewrite:
    def find(op: Operation) -> tuple[Match]:
        target = destination.get()
        return (Match(op.results, op, (op,), {}, (op,) if target and target.keeps_requirements else ()),)

    return Rewrite(function, [Custom(None, find)], bitwise=True)


_DROP = _of_any_op(lambda op: op.operands[: len(op.results)])
_EMPTY = _of_any_op(lambda op: [full(x.shape, np.zeros((), x.dtype)) for x in op.results])


@peephole("cond", bitwise=True)
def _decided_branch(op: Operation, predicate: Tensor, **_: Any) -> list[Tensor] | None:
    truth = uniform_value(predicate.value)
    return None if truth is None or op.defines else called(op.regions[0 if truth else 1])


def simplifications(op: Operation) -> list[Rewrite]:
    """The ways in which the op may turn out to do less, or nothing."""
    if op.name in ANNOTATIONS:
        return [_DROP]
    is_plain = not op.defines and not op.regions and op.name != "broadcast" and (op.body or op.name in PRIMITIVE_TABLE)
    if is_plain and op.results and all(0 in result.type.shape for result in op.results):
        return [_EMPTY]
    own = [REWRITES[op.name]] if op.name in REWRITES else [_decided_branch] if op.name == "cond" else []
    if op.name in ("iota", "dim_value", "argsort", "nonzero") and "dtype" in op.attributes:
        return [WIDEN_POSITIONS]
    are_splats = op.name in PRIMITIVE_TABLE and op.operands and all(uniform_value(x) is not None for x in op.operands)
    return [*own, FOLD_CONSTANTS] if are_splats else own


class Ways:
    """The rewrites of one legalisation."""

    def __init__(self, own: Iterable[Rewrite], allow_approximate: bool) -> None:
        self.own, self.allow_approximate = list(own), allow_approximate
        self._built_in: dict[tuple[str, RuleBody], bool] = {}

    def direct(self, op: Operation, target: Target) -> list[Tier]:
        """What makes the op one of the target's, or less."""
        return [Tier([*simplifications(op), *self.conversions(op, target)], True)]

    def conversions(self, op: Operation, target: Target) -> list[Rewrite]:
        """One that goes by an op's name holds only for the built-in rule of that name."""
        return [way for way in target.conversions_of(op) if not isinstance(way, Lowering) or self._is_built_in(op)]

    def own_for(self, op: Operation) -> list[Rewrite]:
        """The user's rewrites whose matches can end at the op."""
        return [way for way in self.own if any(m.roots is None or op.name in m.roots for m in way.matchers)]

    def has_approximation(self, op: Operation) -> bool:
        return any(way.bound for way in BUILT_IN.get(op.name, ())) or any(way.error_bound for way in self.own_for(op))

    def others(self, op: Operation, limits: Sequence[Refusal], needed_by: Lowering | None) -> Iterator[Tier]:
        """`limits` are those by which the target refuses the op. An op that is `needed_by` a rewrite stays itself."""
        built_in = BUILT_IN.get(op.name, []) if self._is_built_in(op) else []
        own = self.own_for(op)
        is_limited = bool(limits)
        roles = {"widening", *("dtype" for _ in limits), *("shape" for each in limits if not each.is_about_dtype)}
        adapters = [way for way in built_in if way.role in roles]
        identities = [way for way in built_in if way.role == "identity"]
        if needed_by:
            is_adapted = needed_by.role == "shape" and needed_by.op_name == op.name
            adapters = [way for way in adapters if is_limited and not (is_adapted and op.name in way.needs)]
            own, identities = [], []
        ways: list[Rewrite] = [*adapters, *identities] if is_limited else [*identities, *adapters]
        exact = [way for way in ways if way.exactness != "approximate"]
        yield Tier([way for way in own if way.exactness != "approximate"], True)
        yield Tier([way for way in adapters if way.role == "widening" and way.needs], True)  # the op stays whole
        yield Tier([way for way in exact if not is_last_resort(way)] + [INLINE] * bool(op.body and not needed_by))
        yield Tier([way for way in exact if is_last_resort(way)])
        if op.body and not needed_by:
            yield Tier([IN_HALF_PRECISION])
        if self.allow_approximate:
            yield Tier([way for way in (*own, *ways) if way.exactness == "approximate"], True)

    def _is_built_in(self, op: Operation) -> bool:
        if op.body is None or "." in op.name:  # an op of a format means what its body says
            return True
        if (op.name, op.body) not in self._built_in:
            self._built_in[op.name, op.body] = has_built_in_meaning(op)
        return self._built_in[op.name, op.body]


def is_last_resort(way: Rewrite) -> bool:
    return way is IN_HALF_PRECISION or (isinstance(way, Lowering) and way.last_resort)


def _in_half_precision(op: Operation) -> list[Value] | None:
    """An elementwise rule that computes half precision in float32, without that. A sum could overflow, so stays."""
    assert op.body is not None
    half = op.results[0].dtype
    if half not in dtypes.HALVES or any(x.dtype != half for x in (*op.operands, *op.results)):
        return None
    results = _narrowed_body(op.body, [Tensor(x) for x in op.operands], half)
    return None if results is None else [x.value for x in results]


def _narrowed_body(body: RuleBody, operands: Sequence[Tensor], half: dtypes.DType) -> list[Tensor] | None:
    values = dict(zip(body.block.arguments, operands, strict=True))
    for op in body.block:
        given, attributes = [values[x] for x in op.operands], dict(op.attributes)
        results: list[Tensor] | None
        if op.body:
            results = _narrowed_body(op.body, given, half)
            if results and len(results) == 1 and has_built_in_meaning(op):  # whole, it may have other ways
                composite = COMPOSITE_TABLE[op.name]
                arguments = call_arguments(op, given)
                whole = composite.apply(composite, {name: arguments[name] for name in composite.signature.parameters})
                results = [whole] if whole.type == results[0].type else results
        elif op.name in ANNOTATIONS or op.name == "require":
            results = given[: len(op.results)]
        elif op.name in ("constant", "broadcast", "reshape") or PRIMITIVE_TABLE[op.name].scalar:
            if op.name == "constant" and op.result.dtype == dtypes.FLOAT32:
                attributes["value"] = dtypes.convert(attributes["value"], half)
            elif op.name == "cast" and attributes["dtype"] == dtypes.FLOAT32:
                attributes["dtype"] = half
            results = [emit(op.name, *given, **attributes)]
        else:
            results = None
        if results is None:
            return None
        values.update(zip(op.results, results, strict=True))
    return [values[result] for result in body.block.results]


IN_HALF_PRECISION = _of_any_op(_in_half_precision)
