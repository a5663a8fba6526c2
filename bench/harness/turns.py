"""Timing variants of one step within a process, for the benchmarks that print a table of their own."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping

from bench.harness.case import Call


def median_seconds(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """After a round to warm up. The variants take turns, so that a busy spell of the machine falls on all of them."""
    seconds: dict[str, list[float]] = {variant: [] for variant in calls}
    for _ in range(1 + rounds):
        for variant, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[variant].append(time.perf_counter() - start)
    return {variant: statistics.median(times[1:]) for variant, times in seconds.items()}
