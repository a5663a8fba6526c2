"""Which of the values that a written tensor has held is the one to differentiate at."""

from __future__ import annotations

from collections.abc import Sequence

from passes.autodiff.flow import reached_before
from passes.recomputation import as_seen_inside
from pir import Value


def versions_read(ys: Sequence[Value], histories: Sequence[Sequence[Value]]) -> list[list[Value]]:
    """Of each history of one tensor, the values that the gradient of `ys` reaches without passing another.

    A history of one value leaves no choice, and is given back whether it is reached or not.
    """
    found = [list(dict.fromkeys(map(as_seen_inside, history))) for history in histories]
    if all(len(versions) == 1 for versions in found):
        return found
    reached = reached_before(ys, ())
    found = [[x for x in versions if x in reached or len(versions) == 1] for versions in found]
    stops = {x for versions in found if len(versions) > 1 for x in versions}
    first_reached = reached_before(ys, stops) if stops else reached
    for versions in found:
        if len(versions) > 1:
            # Another tensor's stop may hide them all.
            nearest = reached_before(ys, versions) if first_reached.isdisjoint(versions) else first_reached
            versions[:] = [x for x in versions if x in nearest]
    return found
