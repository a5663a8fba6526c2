"""Raising, before the search, the composites that a target takes whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from passes.legalize.search import Legalizer
from passes.raising.catalogue import raiser_for
from pir import Operation, Value


def raise_for(
    legalizer: Legalizer, names: Sequence[str], starts_over: Callable[[], bool]
) -> tuple[list[Operation], set[Value]]:
    """Gives the new composites, and the weights whose numbers they have built in.

    It stops once the caller `starts_over`, as an export does in a later opset that has one of the ops.
    """
    progress, whole_as = legalizer.progress, legalizer.whole_as

    def accepts(new: Sequence[Operation], covered: Sequence[Operation]) -> bool:
        """An op that the target takes stays as it is, rather than become another or swallow its neighbours."""
        name = whole_as(next(op for op in reversed(new) if op.name in names))
        if name is None or not all(whole_as(op) for op in new if op.name == "transpose"):
            return False
        before = [whole_as(each) for each in covered]
        return None in before or (len(before) > 1 and name not in before)

    prog, constants = progress.prog, progress.constants
    literals = constants.weights.values() if constants.frozen else prog.initializers
    raiser = raiser_for(prog, names, set(literals), progress.edits, accepts)
    return raiser.run(prog.entry, starts_over), raiser.replacer.relied_on
