"""A program legalised for a dialect, but short of the last step, so that the interpreter can still run it."""

from __future__ import annotations

from collections.abc import Mapping

from passes.legalize.built_in import has_built_in_meaning
from passes.legalize.legalization import Legalization, Options
from passes.legalize.target import Refusal, Target
from passes.legalize.walk import Walk
from pir import Operation, Program
from pir.collector import collector_paused
from pir.rewrite import Rewrite, RewriteSet, Transaction
from pirkit.formats.mlir.dialect import Dialect
from pirkit.formats.mlir.export import closed_copy
from prim_rules.rewrites.registry import destination


def preview(prog: Program, dialect: Dialect, options: Options, shape: Mapping[str, int] | None) -> Program:
    """A copy in the dialect's dtypes, and in those of pirkit's ops that its converters take."""
    copy = closed_copy(prog, shape)
    with collector_paused():
        Legalization(copy, _Convertible(dialect), dialect.own_options(options), Transaction()).in_place()
    return copy


class _Convertible(Target):
    folds_weights = True

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(None)
        self._dialect, self.conversions = dialect, dialect.conversions

    def prepare(self, walk: Walk, freeze: bool) -> None:
        self._dialect.prepare(walk, freeze)

    def is_lazy(self, op: Operation) -> bool:
        return self._dialect.is_lazy(op)

    def refusal(self, op: Operation) -> Refusal | None:
        if self._dialect.refusal(op) is None:
            return None
        converters = self._dialect.conversions_of(op) if op.body is None or has_built_in_meaning(op) else ()
        refusal: Refusal | None = Refusal(op.name)
        for converter in converters:
            if (refusal := self._refusal_of(op, converter)) is None:
                break
        return refusal

    def _refusal_of(self, op: Operation, converter: Rewrite) -> Refusal | None:
        dialect, token = self._dialect, destination.set(self._dialect)
        try:
            if (replacement := RewriteSet([converter]).first(op)) is None:
                return Refusal(op.name, "its converter declines it")
            refusals = [dialect.refusal(each) for each in replacement.ops if dialect.is_final(each)]
            replacement.discard()
        finally:
            destination.reset(token)
        return next(filter(None, refusals), None)
