"""Putting a replacement in place, for good or so that it can be taken back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Self

from pir.ir import Block, Operation, Use, Value
from pir.rewrite.replacement import Replacement


class Editor:
    def apply(self, replacement: Replacement) -> None:
        """Redirect the uses of the old values, and erase their ops unless those have other results in use."""
        for old, new in zip(replacement.old, replacement.new, strict=True):
            self.replace_uses(old, new)
        for old in replacement.old:
            if old.op and old.op.block and is_unused(old.op):
                self.erase(old.op)

    def replace_uses(self, old: Value, new: Value) -> None:
        old.replace_uses(new)

    def erase(self, op: Operation) -> None:
        op.erase()


class Transaction(Editor):
    """An Editor that can go back to any savepoint. As a context, it undoes everything if the body raises."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self.roll_back()

    def savepoint(self) -> int:
        return len(self._undo)

    def on_roll_back(self, undo: Callable[[], object]) -> None:
        """Make a change of the caller's own a part of the transaction."""
        self._undo.append(undo)

    def roll_back(self, savepoint: int = 0) -> None:
        """The same Operations and Values are then where they were."""
        while len(self._undo) > savepoint:
            self._undo.pop()()

    def apply(self, replacement: Replacement) -> None:
        self._undo.append(replacement.discard)
        super().apply(replacement)

    def replace_uses(self, old: Value, new: Value) -> None:
        self._undo.append(partial(_restore_uses, old, old.uses))
        old.replace_uses(new)

    def erase(self, op: Operation) -> None:
        for region in op.regions:  # op.erase() would empty them for good
            self._undo.append(partial(region.terminator.set_operands, region.results))
            region.results = ()
            for inner in reversed(region.ops):
                self.erase(inner)
        assert op.block is not None
        undo = partial(_restore_op, op, op.operands, op.block, op.next)
        op.erase()
        self._undo.append(undo)


def is_unused(op: Operation) -> bool:
    return not any(result.user_count for result in op.results)


def _restore_uses(value: Value, uses: list[Use]) -> None:
    for op, position in uses:
        op.splice_operand(position, value)


def _restore_op(op: Operation, operands: tuple[Value, ...], block: Block, before: Operation) -> None:
    op.set_operands(operands)
    block.insert(op, before)
