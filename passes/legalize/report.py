"""What `legalize` did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

_MOST_LISTED = 8


@dataclass(frozen=True)
class Approximation:
    op: str
    by: str
    bound: str
    sources: list[str]

    def __str__(self) -> str:
        return f"approximated {self.op} by {self.by} in {len(self.sources)} place(s): {self.bound}"


@dataclass(frozen=True)
class Partition:
    name: str
    op_counts: dict[str, int]
    sources: list[str]

    def __str__(self) -> str:
        count = sum(self.op_counts.values())
        return f"{self.name}: {count} op{'s' * (count != 1)}, from {_some(self.sources)}"


@dataclass(frozen=True)
class LeftOut:
    source: str
    op: str
    reason: str

    def __str__(self) -> str:
        return f"left out {self.source or self.op}: {self.reason}"


@dataclass
class LegalizeReport:
    """What `legalize` did. The wording of its text may change."""

    op_counts: Counter[str] = field(default_factory=Counter)
    """Of the result, with the ops inside partitions in place of those."""
    raised: Counter[str] = field(default_factory=Counter)
    """The composites that were recognised in smaller ops."""
    approximations: list[Approximation] = field(default_factory=list)
    overflows: list[str] = field(default_factory=list)
    """The nodes and weights whose numbers are beyond float16, where that stands in for float32."""
    partitions: list[Partition] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    """The ops that fell back on the host, each with its reason."""

    def details(self) -> list[str]:
        overflows = [f"beyond float16: {source}" for source in self.overflows]
        counts = ", ".join(f"{count} {name}" for name, count in self.raised.most_common())
        raised = [f"raised {counts}"] if counts else []
        return [*raised, *map(str, (*self.approximations, *overflows, *self.partitions, *self.left_out))]

    def __str__(self) -> str:
        counts = ", ".join(f"{name} {count}" for name, count in self.op_counts.most_common())
        return "\n".join([f"{self.op_counts.total()} ops: {counts}", *self.details()])


def _some(sources: Sequence[str]) -> str:
    more = f", and {len(sources) - _MOST_LISTED} more" if len(sources) > _MOST_LISTED else ""
    return ", ".join(sources[:_MOST_LISTED]) + more
