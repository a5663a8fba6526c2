"""Which branches of a model's conditionals the trials have reached."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set

from pir import Operation, PirError
from pir.dtypes import Array
from pir.interpreter import Evaluate
from pirkit.check.arithmetic import as_written
from pirkit.check.hints import Hints, Origin
from pirkit.check.model import Model

Branch = tuple[Operation, bool]


class Branches:
    def __init__(self, model: Model, hints: Hints, owner: str = "") -> None:
        self._model = model
        # An importer may write a conditional of its own, which is no branch of the model.
        self._origins = {
            op: each.origins for op, each in hints.branchings.items() if not model.file or "(If)" in op.location.source
        }
        self._names: dict[Operation, str] = {}
        seen: Counter[str] = Counter()
        for op in self._origins:
            place = op.location.source or "a cond"
            seen[place] += 1
            self._names[op] = f"{place}{f' #{seen[place]}' * (seen[place] > 1)}{owner}"
        self.reached: set[Branch] = set()

    @property
    def is_complete(self) -> bool:
        return len(self.reached) == 2 * len(self._origins)

    def newly_taken(self, feed: Mapping[str, Array]) -> set[Branch]:
        taken: set[Branch] = set()

        def watch(op: Operation, arrays: Sequence[Array], evaluate: Evaluate) -> Sequence[Array]:
            if op in self._origins:
                taken.add((op, bool(arrays[0])))
            return as_written(op, arrays, evaluate)

        try:
            if not self.is_complete:
                self._model.interpret(feed, watch)
        except PirError:
            pass  # the run that is judged decides what a failure means
        return taken - self.reached

    def as_data(self) -> dict[str, bool]:
        return {self._name(op, side): (op, side) in self.reached for op in self._origins for side in (True, False)}

    def missed(self, fixed: Set[Origin]) -> Iterator[str]:
        """The outermost branches that no trial reached, but for those that `fixed` inputs and dims rule out."""
        for op, origins in self._origins.items():
            sides = [side for side in (True, False) if (op, side) not in self.reached]
            is_outermost = len(sides) == 1 or (op.block is not None and op.block.parent is None)
            if is_outermost and not origins <= fixed:
                yield from (self._name(op, side) for side in sides)

    def _name(self, op: Operation, side: bool) -> str:
        return f"the {'then' if side else 'else'} branch of {self._names[op]}"
