"""What a comparison found."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pir.dtypes import Array
from pir.text.listing import readable
from pir.types import TensorType
from pirkit.check.coverage import Coverage
from pirkit.check.differences import Difference

if TYPE_CHECKING:
    from pirkit.check.parts.failing_part import FailingPart

Verdict = Literal["agree", "differ", "inconclusive"]

_STATUS = {"agree": 0, "differ": 1, "inconclusive": 3}


class Trial(NamedTuple):
    label: str
    feed: Mapping[str, Array]
    is_hard: bool = False
    """Whether its values are extreme on purpose."""


class Doubt(NamedTuple):
    """Why models that did not differ may not be said to agree."""

    kind: Literal["noise", "random", "branch", "blank", "unrunnable", "oracle"]
    reason: str


@dataclass
class Finding:
    """The outcome of one trial."""

    outputs: list[Difference]
    notes: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    has_failed: bool = False
    """Whether the other model raised an error."""

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)


@dataclass(frozen=True)
class Divergence:
    """The first node of the source whose value the other model does not have."""

    source: str
    rules: list[str]
    """Each chain of rules that made the other model's nodes for it."""
    difference: Difference
    hard_values: str | None = None
    """What was fed to the node, if not the values that it gets in the source."""
    in_backend: bool = False
    """Whether `source` is a node of the other model, which the user's backend runs wrongly."""

    def __str__(self) -> str:
        if self.in_backend:
            return f"the backend first goes wrong at {readable(self.source)}\n  {self.difference}"
        rules = f"in rule {'; '.join(self.rules)}" if self.rules else "which no rule rewrote"
        on = f"\n  on {self.hard_values}" if self.hard_values else ""
        return f"values first diverge at {readable(self.source)}, {rules}{on}\n  {self.difference}"


@dataclass(frozen=True)
class NodeCoverage:
    """What was checked node by node."""

    count: int
    trials: int
    kinds_on_hard_values: int

    def __str__(self) -> str:
        nodes = "the one node" if self.count == 1 else f"each of {self.count} nodes"
        hard = f"; {self.kinds_on_hard_values} distinct on hard values too" if self.kinds_on_hard_values else ""
        return f"  {nodes} by itself, in {self.trials} of these trials{hard}"


@dataclass(repr=False)
class Comparison:
    """The report of `compare`. Printing it shows what `pirkit check` prints."""

    oracle: str
    """What ran the first model."""
    runner: str
    """What ran the second."""
    outputs: list[Difference] = field(default_factory=list)
    divergence: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    trials: list[Trial] = field(default_factory=list)
    """Those that were judged, in order."""
    trial: Trial | None = None
    """The one on which the models differ, or else the first."""
    nodes: NodeCoverage | None = None
    failing_part: FailingPart | None = None

    @property
    def verdict(self) -> Verdict:
        """One of "agree", "differ" and "inconclusive"."""
        if self.divergence or not all(output.ok for output in self.outputs):
            return "differ"
        return "inconclusive" if self.doubts or not self.outputs else "agree"

    @property
    def ok(self) -> bool:
        """Whether the verdict is "agree"."""
        return self.verdict == "agree"

    @property
    def status(self) -> int:
        return _STATUS[self.verdict]

    @property
    def reasons(self) -> list[str]:
        """Why the verdict is "inconclusive"."""
        return list(dict.fromkeys(doubt.reason for doubt in self.doubts)) if self.verdict == "inconclusive" else []

    @property
    def feed(self) -> dict[str, Array]:
        """The inputs on which the models differ, or else those of the first trial."""
        return dict(self.trial.feed) if self.trial else {}

    @property
    def inputs(self) -> dict[str, str]:
        return {
            name: f"string{list(x.shape)}" if x.dtype.kind == "U" else repr(TensorType(x.dtype, x.shape))
            for name, x in self.feed.items()
        }

    def as_data(self) -> dict[str, Any]:
        """What `pirkit check --json` prints."""
        data = {
            "ok": self.ok,
            "verdict": self.verdict,
            "reasons": self.reasons,
            "oracle": self.oracle,
            "runner": self.runner,
            "trial": self.trial and self.trial.label,
            "inputs": self.inputs,
            "outputs": list(map(asdict, self.outputs)),
            "divergence": self.divergence and asdict(self.divergence),
            "coverage": self.coverage.as_data(),
            "nodes": self.nodes and asdict(self.nodes),
            "notes": self.notes,
        }
        return dict(_finite(data))

    def __bool__(self) -> bool:
        return self.ok  # or `assert pk.compare(a, b)` would always pass

    def __str__(self) -> str:
        lines = [f"oracle: {self.oracle} ran the source; {self.runner} ran the other model", *self.coverage.lines()]
        lines += [str(self.nodes)] if self.nodes else []
        if self.verdict == "differ" and self.trial:
            inputs = ", ".join(readable(f"{name} {text}") for name, text in self.inputs.items())
            lines.append(f"on {readable(self.trial.label)}: {inputs or 'no inputs'}")
        elif self.outputs:
            lines.append("outputs:")
        lines += [f"  {output}" for output in self.outputs]
        lines += [str(self.divergence)] if self.divergence else []
        lines += [f"note: {readable(note)}" for note in self.notes]
        if self.verdict == "inconclusive":
            return "\n".join([*lines, "the check is inconclusive", *(f"  {readable(each)}" for each in self.reasons)])
        return "\n".join([*lines, f"the models {self.verdict}"])

    __repr__ = __str__


def _finite(data: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(data, dict):
        return {key: _finite(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_finite, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data
