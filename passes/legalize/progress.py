"""What a legalisation has done so far, which the searches for the target and for the host share."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from passes.legalize.constants import Constants
from passes.legalize.target import Target
from pir import Operation, Program
from pir.errors import Location
from pir.rewrite import Rewrite, RewriteSet, Transaction


class Approximated(NamedTuple):
    op: str
    way: Rewrite
    location: Location


class Progress:
    """What has been done to one program, by any target. All of it is taken back with the edits."""

    def __init__(self, prog: Program, constants: Constants, edits: Transaction) -> None:
        self.prog, self.constants, self.edits = prog, constants, edits
        self.target_of: dict[Operation, Target | None] = {}
        """The target that takes each op; None for one that is known to be illegal."""
        self.with_regions: list[Operation] = []
        """The assigned ops whose regions are still to be legalised."""
        self.approximated: list[Approximated] = []
        self.finders: dict[Rewrite, RewriteSet] = {}

    def assign(self, op: Operation, target: Target | None) -> None:
        self.target_of[op] = target
        self.edits.on_roll_back(functools.partial(self.target_of.pop, op))
        if op.regions:
            self.note(self.with_regions, op)

    def note(self, log: list[Any], item: object) -> None:
        log.append(item)
        self.edits.on_roll_back(log.pop)

    def insert(self, op: Operation, before: Operation) -> Operation:
        assert before.block is not None
        before.block.insert(op, before)
        self.edits.on_roll_back(op.erase)
        return op
