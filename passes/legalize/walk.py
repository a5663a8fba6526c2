"""Going through a program: each op is legalised, falls back on the host, or is noted as a gap."""

from __future__ import annotations

from collections.abc import Container, Sequence

from passes.legalize.diagnostics import Unsupported, reason_of
from passes.legalize.search import IllegalOp, Legalizer
from passes.legalize.target import Refusal
from passes.pruning import holds_assumption
from pir import Block, Operation
from pir.dims import SymDim
from pir.rewrite import INLINE, Transaction


class Walk:
    def __init__(self, legalizer: Legalizer, host: Legalizer | None) -> None:
        self.legalizer, self.progress, self.host = legalizer, legalizer.progress, host
        self.gaps: list[Unsupported] = []
        self.given_up: set[Operation] = set()
        """The ops of the gaps, and the composites that they were part of."""
        self.left_out: list[tuple[Operation, str, Sequence[Operation]]] = []
        """What fell back, why, and what it became on the host."""
        self.preferred: Legalizer | None = None
        """For a stricter form of the target, which each op tries first."""
        self.undivided: Container[str] = ()
        """The sources of the ops that fall back whole, unless the views that they leave are legal too."""
        self._regions_done = 0

    def block(self, block: Block) -> None:
        for op in block:
            self._visit(op, ())
        self._producers_of(block.terminator, ())

    def legalize(self, op: Operation, is_used: bool = True, around: Sequence[Refusal] = ()) -> None:
        """Deal with one op for good."""
        is_used = is_used or (op.body is not None and op.location.source in self.undivided)
        illegal = self._attempt(op, is_used)
        if illegal and self._producers_of(op, around):  # it may have failed for one of them
            illegal = self._attempt(op, is_used)
        if illegal and not self._falls_back(op, illegal, is_used):
            self._give_up(op, illegal, is_used, around)
        self._new_regions()

    def _attempt(self, op: Operation, is_used: bool) -> IllegalOp | None:
        """With its regions. The host keeps the source's dtypes, so a target with others cannot share an op with it."""
        savepoint, left_out, gaps = self.progress.edits.savepoint(), len(self.left_out), len(self.gaps)
        is_done = self.preferred and not self.preferred.attempt(op, is_used)
        if not is_done and (illegal := self.legalizer.attempt(op, is_used)):
            return illegal
        regions = self._new_regions()
        if not (regions and self.host and self.legalizer.target.conversions):
            return None
        inside = {each for region in regions for each in region.walk()}
        reason = next((why for _, why, made in self.left_out[left_out:] if not inside.isdisjoint(made)), None)
        if reason is None:
            return None
        self.progress.edits.roll_back(savepoint)
        del self.left_out[left_out:], self.gaps[gaps:]
        self._regions_done = len(self.progress.with_regions)
        refusal = Refusal(op.name, f"inside it, {reason}")
        return IllegalOp(refusal, refusal)

    def _new_regions(self) -> list[Block]:
        """Legalise the regions of the ops that have been assigned since the last call, and give them."""
        ops, self._regions_done = self.progress.with_regions[self._regions_done :], len(self.progress.with_regions)
        legalizer, host = self.legalizer, self.host
        for op in ops:
            if host and self.progress.target_of[op] is host.target and legalizer.target.conversions:
                self.legalizer, self.host = host, None
            for region in op.regions:
                self.block(region)
            self.legalizer, self.host = legalizer, host
        return [region for op in ops for region in op.regions]

    def _visit(self, op: Operation, around: Sequence[Refusal]) -> None:
        if op.block is None or op.name == "constant":
            return
        if self.legalizer.is_lazy(op):
            self.legalizer.tidy(op)
        else:
            self.legalize(op, False, around)

    def _producers_of(self, op: Operation, around: Sequence[Refusal]) -> bool:
        """Legalise the lazy ops that make the op's operands, each by itself. Says whether there were any.

        Not a broadcast, which the op may absorb, nor a tensor past a limit, which it may do without; but a block's
        results have to be made.
        """
        is_needed, found = op.name == "yield", False
        for position in range(len(op.operands)):
            value = op.operands[position]
            while not is_needed and value.op and self.legalizer.is_pending(value) and self._may_vanish(value.op):
                value = value.op.operands[0]
            while value.op and self.legalizer.is_pending(value):
                self.legalize(self.legalizer.own_producer(op, position) if is_needed else value.op, True, around)
                value, found = op.operands[position] if is_needed else value.current() or value, True
        return found

    def _may_vanish(self, op: Operation) -> bool:
        is_past_a_limit = op.name in ("reshape", "transpose") and self.legalizer.target.broken_limit(op.result.type)
        return op.name in ("broadcast", "stretch") or bool(is_past_a_limit)

    def _falls_back(self, op: Operation, illegal: IllegalOp, is_used: bool) -> bool:
        target_of, before = self.progress.target_of, len(self.progress.target_of)
        if self.host is None or self.host.attempt(op, is_used):
            return False
        made = [each for each, _ in zip(reversed(target_of), range(len(target_of) - before), strict=False)]
        self.left_out.append((op, reason_of(illegal), made))
        return True

    def _give_up(self, op: Operation, illegal: IllegalOp, is_used: bool, around: Sequence[Refusal]) -> None:
        """A composite is taken apart, so that the error names each thing that it lacks.

        Not one that only a limit refuses, or that has an approximation: far less may then do for it as a whole.
        """
        self.given_up.add(op)
        is_near = (illegal.own and illegal.own.is_limit) or self.legalizer.ways.has_approximation(op)
        if op.body and not is_near and (replacement := self.legalizer.built(INLINE, op)):
            self.progress.edits.apply(replacement)
            for inner in replacement.ops:
                self._visit(inner, [*around, *filter(None, [illegal.own])])
        else:
            self.progress.assign(op, None)
            self.gaps.append(Unsupported(op, illegal, around))


def erase_dead(block: Block, edits: Transaction, keeps_requirements: bool) -> set[SymDim]:
    """Erase the ops that nothing uses. Gives the sizes that the others mention."""
    sizes: set[SymDim] = set()
    for op in reversed(block.ops):
        is_declaration = keeps_requirements and (
            op.name == "require" or holds_assumption(op) or not sizes.isdisjoint(op.defines)
        )
        if not is_declaration and not any(result.user_count for result in op.results):
            edits.erase(op)
            continue
        for region in op.regions:
            sizes |= erase_dead(region, edits, keeps_requirements)
        if keeps_requirements:
            sizes |= op.mentioned_symbols()
    return sizes
