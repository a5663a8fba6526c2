"""The steps of `legalize`, from a program to one that its target takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from passes.legalize.constants import Constants
from passes.legalize.conversion import (
    convert_block,
    convert_partition,
    converted_constants,
    converted_data,
    overflowing,
)
from passes.legalize.diagnostics import Diagnosis, TargetError, Unsupported, bound_of
from passes.legalize.frozen import weight_folds
from passes.legalize.partitioning import partition
from passes.legalize.progress import Progress
from passes.legalize.report import Approximation, LeftOut, LegalizeReport, Partition
from passes.legalize.search import Legalizer
from passes.legalize.target import Target
from passes.legalize.walk import Walk, erase_dead
from passes.legalize.ways import Ways
from passes.pruning import remove_dead_ops
from passes.rewriting import has_pattern
from pir import Operation, Program, Value, dtypes
from pir.dtypes import Array
from pir.rewrite import Driver, Replacement, Rewrite, RewriteSet, Transaction
from pir.silencing import silence

_HALF_BOUND = "11 bits of precision, and nothing beyond 65504"


class Options(NamedTuple):
    rewrites: Sequence[Rewrite] = ()
    allow_approximate: bool = False
    fallback: bool = False
    freeze: bool = False
    raising: bool = False


class Legalization:
    """`rewrite` edits the program within a transaction; what follows it cannot fail."""

    def __init__(self, prog: Program, target: Target, options: Options, edits: Transaction) -> None:
        self.prog, self.target, self._options, self._edits = prog, target, options, edits
        self.constants = Constants(prog, options.freeze, target.folds_weights)
        self.progress = Progress(prog, self.constants, edits)
        ways = Ways(options.rewrites, options.allow_approximate)
        self._legalizer = Legalizer(self.progress, target, ways)
        self.host = target.host() if options.fallback else None
        on_host = Legalizer(self.progress, self.host, Ways(ways.own, False)) if self.host else None
        self._walk = Walk(self._legalizer, on_host)
        self.report = LegalizeReport()
        self._relied_on: set[Value] = set()

    def rewrite(
        self, undivided: Container[str] = (), starts_over: Callable[[], bool] = lambda: False
    ) -> list[Unsupported]:
        """Gives the ops that are still illegal. See `Walk` for `undivided`.

        If raising finds that the caller `starts_over`, the work ends there, and the program is to be thrown away.
        """
        self._walk.undivided = undivided
        prog, target, edits = self.prog, self.target, self._edits
        if any(op.prints for op in prog.entry):
            silence(prog.entry.ops, edits)
            erase_dead(prog.entry, edits, keeps_requirements=True)  # what only the prints needed
        self._check_edges()
        with self._legalizer.active():
            target.prepare(self._walk, self._options.freeze)
            if self._options.freeze:
                Driver(weight_folds(self.constants), edits, erase_dead=True).run(prog.entry.ops)
            self._apply_patterns()
            if self._options.raising and (names := target.raisable()):
                self._raise(names, starts_over)
                if starts_over():
                    return []
            if self._options.allow_approximate:
                self._apply_approximate_patterns()
            self._walk.block(prog.entry)
            silence(prog.entry.ops, edits)  # a rewrite may have called a rule that prints
            savepoint = edits.savepoint()
            erase_dead(prog.entry, edits, target.keeps_requirements)
            if gaps := [gap for gap in self._walk.gaps if gap.op.block]:
                edits.roll_back(savepoint)  # a diagnosis tries them again, and needs the ops that define their sizes
                erase_dead(prog.entry, edits, keeps_requirements=True)
                return gaps
            Driver([], edits, cse=True).run(prog.entry.ops)
            target.finish(self._walk)
        return [gap for gap in self._walk.gaps if gap.op.block]

    def error(self, gaps: Sequence[Unsupported]) -> TargetError:
        return Diagnosis(self._legalizer).error(gaps)

    def is_on_host(self, op: Operation) -> bool:
        inside = (inner for region in op.regions for inner in region.walk())
        return self.host is not None and any(self.progress.target_of.get(each) is self.host for each in (op, *inside))

    def conclude(self, partitioned: bool = True) -> list[Operation]:
        """Fill in the report, and make the partitions."""
        prog, report = self.prog, self.report
        prog.build_in(self._relied_on)
        report.op_counts = Counter(op.name for op in prog.walk())
        sources: dict[tuple[str, str, str], dict[str, None]] = {}
        live = {op.location.source for op in prog.walk()}
        for name, way, location in self.progress.approximated:
            if location.source in live:
                sources.setdefault((name, way.name, bound_of(way)), {})[location.source] = None
        report.approximations += [Approximation(*what, list(where)) for what, where in sources.items()]
        left_out = (
            LeftOut(op.location.source, self.target.name_of(op), reason)
            for op, reason, made in self._walk.left_out
            if any(each.block for each in made)
        )
        report.left_out = list(dict.fromkeys(left_out))
        partitions = partition(prog.entry, self.is_on_host) if self.host and partitioned else []
        report.partitions = [self._described(op) for op in partitions]
        return partitions

    def in_place(self) -> LegalizeReport:
        """All of it, for a target that takes pirkit's own ops."""
        prog, target = self.prog, self.target
        with self._edits:
            if gaps := self.rewrite():
                raise self.error(gaps)
            on_target = (op for op in prog.walk() if not self.host or _is_read_by(op, self.progress.target_of, target))
            data = converted_constants(on_target, target)
            weights = {} if self.host else self._converted_weights()
        if weights:
            prog.detach_state()  # what was compiled before goes on with the old one
        if self._options.freeze:
            prog.build_in(self.constants.weights)
        partitions = self.conclude()
        for op in partitions if target.conversions else ():
            convert_partition(op, target, data)
        if target.conversions and not self.host:
            convert_block(prog.entry, target, data)
            for name in weights.keys() & prog.state.keys():
                prog.state.declare(name, {**prog.parameters, **prog.buffers}[name].type, weights[name])
        remove_dead_ops(prog.entry)
        self.report.partitions = [self._described(op) for op in partitions if op.block]  # less the idle casts
        inside = [
            each for op in prog.entry for each in (op.body.block.walk() if op in partitions and op.body else [op])
        ]
        self.report.op_counts = Counter(op.name for op in inside) if partitions else prog.op_counts()
        return self.report

    def _converted_weights(self) -> dict[str, Array]:
        declared, target = {**self.prog.parameters, **self.prog.buffers}, self.target
        return {
            name: converted_data(self.prog.state[name], target.stored(x.dtype), f"{name!r} holds")
            for name, x in declared.items()
            if x.dtype in target.conversions
        }

    def _raise(self, names: Sequence[str], starts_over: Callable[[], bool]) -> None:
        from passes.legalize.raising import raise_for  # slow to import, and most targets have nothing to raise

        raised, self._relied_on = raise_for(self._legalizer, names, starts_over)
        self.report.raised.update(op.name for op in raised)
        if raised:
            self._apply_patterns()  # they may hold what has been raised

    def _check_edges(self) -> None:
        """The limits that no rewrite can help with, since they concern the program's inputs and all its numbers."""
        prog, target, options = self.prog, self.target, self._options
        for name, value in prog.inputs.items() if not options.fallback else ():
            if target.static_shapes and (symbols := {s for x in prog.inputs.values() for s in x.type.symbols}):
                flags = ",".join(f"{symbol.name}=SIZE" for symbol in sorted(symbols, key=str))
                dynamic = next(x.type for x in prog.inputs.values() if x.type.symbols)
                remedy = f"fix the model's sizes with pk.save's shape= or --shape {flags}"
                raise TargetError(f"{target.broken_limit(dynamic)}; {remedy}")
            if limit := target.broken_limit(value.type):
                raise TargetError(f"the target cannot take the input {name!r}: {limit}")
        values = (*prog.entry.arguments, *(x for op in prog.walk() for x in op.results))
        wide = {x.dtype for x in values if x.dtype != dtypes.FLOAT16 == target.stored(x.dtype)} & dtypes.FLOATS
        if wide and not options.allow_approximate:
            raise TargetError(
                f"the target's dtypes lack {min(wide, key=str)}, and float16 in its place is an approximation: "
                f"{_HALF_BOUND}; pass allow_approximate=True or --allow-approximate"
            )
        if wide:
            sources = _distinct(op.location.source for op in prog.walk() if any(x.dtype in wide for x in op.results))
            self.report.approximations.append(Approximation(str(min(wide, key=str)), "float16", _HALF_BOUND, sources))
            self.report.overflows = overflowing(prog)

    def _apply_patterns(self) -> None:
        """A rewrite of several ops has to see them before they are rewritten."""
        exact = (way for way in self._options.rewrites if way.exactness != "approximate")
        for _, replacement in self._legal_replacements(exact, lambda _: True):
            self._edits.apply(replacement)

    def _apply_approximate_patterns(self) -> None:
        """Only where one of the matched ops has no exact way, which a rehearsal shows."""
        ways = [way for way in self._options.rewrites if way.exactness == "approximate" and has_pattern(way)]
        if not ways:
            return
        savepoint = self._edits.savepoint()
        rehearsal = Walk(Legalizer(self.progress, self.target, Ways(self._options.rewrites, False)), None)
        rehearsal.block(self.prog.entry)
        self._edits.roll_back(savepoint)
        for op, replacement in self._legal_replacements(ways, lambda ops: not rehearsal.given_up.isdisjoint(ops)):
            self._legalizer.apply(replacement, op)

    def _legal_replacements(
        self, ways: Iterable[Rewrite], may_cover: Callable[[Sequence[Operation]], bool]
    ) -> Iterator[tuple[Operation, Replacement]]:
        """At each op, the first match of a pattern that gives ops which the target takes."""
        patterns, legalizer = RewriteSet(filter(has_pattern, ways)), self._legalizer
        for op in self.prog.walk() if patterns.reach else ():
            for replacement in patterns.each(op):
                new = [each for each in replacement.ops if each.name not in ("constant", "require")]
                if may_cover(replacement.covered) and all(legalizer.is_lazy(x) or legalizer.whole_as(x) for x in new):
                    yield op, replacement
                    break
                replacement.discard()

    def _described(self, op: Operation) -> Partition:
        inside = [each for each in op.body.block.walk() if each.name != "constant"] if op.body else []
        origins = _distinct(each.location.source for each in inside)
        return Partition(op.name, dict(Counter(map(self.target.name_of, inside))), origins)


def _is_read_by(op: Operation, target_of: Mapping[Operation, Target | None], target: Target) -> bool:
    return any(target_of.get(user) is target for result in op.results for user in result.users)


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
