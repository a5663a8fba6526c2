"""Fusing product, row reductions and product, where nothing else needs what lies between.

It takes what `scores` has left, such as products with weights.
"""

from __future__ import annotations

from pirkit.backend.fusion.group import Group, Readers
from pirkit.backend.fusion.jobs import PanelProduct, Reduction


def with_sandwiches_fused(groups: list[Group], readers: Readers) -> list[Group]:
    """What a fused group now keeps to itself loses its `readers`."""
    makers = {value: group for group in groups for value in group.members}
    replacements: dict[Group, Group | None] = {}

    def feeds_only(group: Group, reader: Group) -> bool:
        return (
            group not in replacements
            and not group.scores
            and all(readers[value] <= {reader} for value in group.members)
        )

    def layers_before(last: Group, closing: PanelProduct) -> list[Group]:
        middle = makers.get(closing.storage.home(closing.op.operands[0]))
        if middle and any(isinstance(job, Reduction) for job in middle.jobs) and feeds_only(middle, last):
            for first in (makers[value] for value in middle.reads if value in makers):
                if isinstance(opening := first.jobs[0], PanelProduct) and feeds_only(first, middle):
                    return [first, middle] if _gains_from_whole_rows(opening, closing) else []
        return []

    for last in groups:
        earlier = layers_before(last, closing) if isinstance(closing := last.jobs[0], PanelProduct) else []
        jobs = [job for group in (*earlier, last) for job in group.jobs]
        if earlier and (fused := Group.of_whole_rows(jobs)):
            replacements[last] = fused
            for group in earlier:
                replacements[group] = None
                for value in group.members:
                    readers[value].clear()
    return [kept for group in groups if (kept := replacements.get(group, group))]


def _gains_from_whole_rows(first: PanelProduct, last: PanelProduct) -> bool:
    """Threads can then share out only rows. That suits a batch of matrices, and a wide middle between narrow ends."""
    middle, ends = first.frame.after, (first.op.operands[0].shape[-1], last.frame.after)
    if first.is_conv or last.is_conv:
        return False
    if first.batch_rank or not isinstance(middle, int):
        return True
    return all(isinstance(end, int) and 2 * end <= middle for end in ends)
