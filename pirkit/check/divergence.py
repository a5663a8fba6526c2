"""Finding the first value in which two models differ."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from pir import PirError
from pir.interpreter import Interceptor
from pirkit.check.bounds import Bounds
from pirkit.check.differences import comparable
from pirkit.check.judge import feed_for
from pirkit.check.model import Model
from pirkit.check.narrowing import Narrowing
from pirkit.check.noise import Arrays
from pirkit.check.probes import Probe, probe_model, probe_program
from pirkit.check.report import Divergence, Trial


def first_divergence(
    source: Model, other: Model, trial: Trial, tolerance: float | None, narrowed: Narrowing = Narrowing.NONE
) -> Divergence | None:
    try:
        interpreted = probe_program(source, trial.feed) if source.readable_program() else None
    except PirError:
        interpreted = None
    wanted = interpreted.sources if interpreted and interpreted.is_cut_short else None
    try:
        expected = probe_model(source, trial.feed, wanted)
        given = probe_model(other, feed_for(other, source, trial.feed), wanted)
    except PirError:  # a runtime may refuse to return some inner value; the outputs' verdict stands
        return None

    def results(arithmetic: Interceptor) -> Arrays:
        return {_name(probe): probe.array for probe in probe_program(source, trial.feed, arithmetic).probes}

    by_key: defaultdict[str, list[Probe]] = defaultdict(list)
    for probe in given.probes:
        for key in filter(None, probe.keys):
            by_key[key].append(probe)
    measured = {_name(probe) for probe in interpreted.probes} if interpreted else set()
    bounds, estimated = (Bounds(tolerance, trial.is_hard, narrowed) for _ in range(2))
    estimated.estimate()
    with np.errstate(all="ignore"):
        bounds.measure(results)
        for probe in expected.probes:
            twins = [twin for key in probe.keys for twin in by_key[key] if comparable(probe.array, twin.array)]
            own = bounds if _name(probe) in measured else estimated
            differences = [own.measured_difference(_name(probe), probe.array, twin.array) for twin in twins]
            if differences and not any(each.ok for each in differences):
                chains = given.rules.get(twins[-1].keys[0], [])
                chains = chains if any(chains) else expected.rules.get(probe.keys[0], [])
                rules = _longest(chains) or _own_rules(source, probe.keys[0])
                return Divergence(probe.keys[0], rules, replace(differences[-1], name="its value"))
    return None


def _name(probe: Probe) -> str:
    return f"{probe.keys[0]} {probe.array.shape}"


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
