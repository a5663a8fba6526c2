"""Fusing each pass over scores into one kernel of whole rows, in which they never leave the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pir import Value
from pirkit.backend.fusion.group import Group, Readers
from pirkit.backend.fusion.jobs import PanelProduct


def with_passes_fused(groups: list[Group], readers: Readers) -> list[Group]:
    openings: dict[int, list[PanelProduct]] = defaultdict(list)
    for job in (group.jobs[0] for group in groups):
        if isinstance(job, PanelProduct) and "pass" in job.op.attributes:
            openings[job.op.attributes["pass"]].append(job)
    for jobs in openings.values():
        groups = _with_pass_fused(groups, readers, [job.target for job in jobs]) or groups
    return groups


def _with_pass_fused(groups: list[Group], readers: Readers, products: list[Value]) -> list[Group] | None:
    size, members = products[0].type.size, []
    scores = set(products)
    for group in groups:
        if not scores.isdisjoint([*group.reads, *group.members]):
            members.append(group)
            scores.update(value for value in group.members if value.type.size == size)
    # A dropout mask is no score, but is as large.
    masks = [
        group
        for group in groups[: groups.index(members[-1])]
        if group not in members
        and all(v.type.size == size and readers[v] and readers[v] <= set(members) for v in group.members)
    ]
    scores.update(value for group in masks for value in group.members)
    members = [group for group in groups if group in members or group in masks]
    stretch = groups[groups.index(members[0]) : groups.index(members[-1]) + 1]
    # What needs a part of the pass runs after it, unless the pass needs that in turn, as it does a row's 1 / sum.
    later, needed = _following(stretch, members), _preceding(stretch, members)
    members = [group for group in later if group in needed]
    jobs = [job for group in members for job in group.jobs]
    jobs.insert(0, jobs.pop(next(place for place, job in enumerate(jobs) if job.target in products)))
    is_private = all(readers[value] <= set(members) for value in scores)
    fused = Group.of_whole_rows(jobs) if is_private and all(job.fuses for job in jobs) else None
    if fused is None:
        return None
    fused.scores = set(products)
    for job in jobs:
        if job.target in scores and not fused.scores.isdisjoint(job.sources):
            fused.scores.add(job.target)
    for value in {value for group in members for value in group.reads}:
        readers[value] = readers[value] - set(members) | (set() if value in fused.members else {fused})
    start = groups.index(stretch[0])
    ordered = [*(g for g in stretch if g not in later), fused, *(g for g in later if g not in needed)]
    return [*groups[:start], *ordered, *groups[start + len(stretch) :]]


def _following(groups: Iterable[Group], members: list[Group]) -> dict[Group, None]:
    found, written = dict[Group, None](), set[Value]()
    for group in groups:
        if group in members or not written.isdisjoint([*group.reads, *group.members]):
            found[group] = None
            written.update(group.members)
    return found


def _preceding(groups: list[Group], members: list[Group]) -> set[Group]:
    found, read = set(), set[Value]()
    for group in reversed(groups):
        if group in members or not read.isdisjoint(group.members):
            found.add(group)
            read.update(group.reads)
    return found
