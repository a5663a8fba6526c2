"""The figures of one case, and the ratios that follow from them."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass, field

from bench.harness.case import OURS


@dataclass
class Result:
    name: str
    group: str
    unit: str
    must_reach: float | None
    samples: dict[str, list[float]] = field(default_factory=dict)
    """By library, one figure a round. A library that failed has none."""
    differences: dict[str, float] = field(default_factory=dict)
    """How far each library's outputs are from those of the first peer."""
    failures: dict[str, str] = field(default_factory=dict)
    limit_seconds: float | None = None
    """The time that the case would take at the machine's peak FMA rate or memory bandwidth, whichever binds."""
    limited_by: str = ""

    def median(self, library: str) -> float:
        return statistics.median(self.samples[library])

    @property
    def peers(self) -> list[str]:
        """The best first."""
        return sorted(self.samples.keys() - {OURS}, key=self.median)

    @property
    def ratios(self) -> list[float]:
        """The best peer's figure over ours, round by round. A slow library's fewer rounds are used again."""
        if OURS not in self.samples or not self.peers:
            return []
        theirs, ours = self.samples[self.peers[0]], self.samples[OURS]
        pairs = zip(itertools.cycle(theirs), itertools.cycle(ours))
        return [peer / own for peer, own in itertools.islice(pairs, max(len(theirs), len(ours)))]

    @property
    def ratio(self) -> float | None:
        return statistics.median(self.ratios) if self.ratios else None

    @property
    def share_of_limit(self) -> float | None:
        return self.limit_seconds / self.median(OURS) if self.limit_seconds and OURS in self.samples else None
