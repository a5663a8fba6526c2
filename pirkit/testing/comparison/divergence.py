"""Finding the first value in which two models differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from pir.dtypes import Array
from pirkit.testing.comparison.model import Model
from pirkit.testing.comparison.probes import Probe
from pirkit.testing.comparison.report import Divergence, comparable, difference


def first_divergence(
    source: Model, feed: Mapping[str, Array], other: Model, other_feed: Mapping[str, Array], tolerance: float | None
) -> Divergence | None:
    try:
        expected, given = source.probe(feed), other.probe(other_feed)
    except Exception:  # a runtime may refuse to return some inner value; the outputs' verdict stands
        return None
    by_key: defaultdict[str, list[Probe]] = defaultdict(list)
    for probe in given.probes:
        for key in filter(None, probe.keys):
            by_key[key].append(probe)
    for probe in expected.probes:
        twins = [twin for key in probe.keys for twin in by_key[key] if comparable(probe.array, twin.array)]
        differences = [difference("its value", probe.array, twin.array, tolerance) for twin in twins]
        if differences and not any(each.ok for each in differences):
            chains = given.rules.get(twins[-1].keys[0], [])
            chains = chains if any(chains) else expected.rules.get(probe.keys[0], [])
            return Divergence(probe.keys[0], _longest(chains) or _own_rules(source, probe.keys[0]), differences[-1])
    return None


def _longest(chains: list[tuple[str, ...]]) -> list[str]:
    """The distinct chains that no other one continues."""
    distinct = [chain for chain in dict.fromkeys(chains) if chain]
    ends = [a for a in distinct if not any(b != a and b[: len(a)] == a for b in distinct)]
    return [" > ".join(chain) for chain in ends]


def _own_rules(source: Model, node: str) -> list[str]:
    """The composites that a source node imports as."""
    prog = source.readable_program()
    ops = prog.walk() if prog else ()
    return list({op.name: None for op in ops if op.body and op.location.source == node})
