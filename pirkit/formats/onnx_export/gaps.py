"""What a target lacks for a model, and the error that says so."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pir.errors import UnsupportedError
from pirkit.formats.onnx_export.graph import Node

_MOST_SOURCES = 8

FIX_SIZES = "or fix the model's dynamic sizes with --shape NAME=SIZE"


class Gap(NamedTuple):
    """An op that no form could write."""

    op: str
    add: tuple[str, ...] = ()
    """The op types that together would close the gap."""
    alternatives: tuple[str, ...] = ()
    """Op types, each of which would do alone."""
    reason: str = ""
    """Why adding ops is not enough."""
    opset: int | None = None
    """A later opset that may close it."""
    hint: str = ""
    whole_as: str = ""
    """An op type that would keep the composite around it whole."""


class TargetError(UnsupportedError):
    """The model cannot be written in the target's ops."""

    def __init__(self, placeholders: Sequence[Node] | str, add: Sequence[str] = ()) -> None:
        self.add = list(add)
        """Op types that together close every gap that op types can, none of them needless."""
        self.missing: list[dict[str, object]] = []
        """For each missing op: its name, the source nodes that need it, and what to add."""
        if isinstance(placeholders, str):  # unpickled
            super().__init__(placeholders)
            return
        groups: dict[tuple[tuple[str, ...], str], list[Node]] = {}
        for placeholder in placeholders:
            assert placeholder.gap is not None
            groups.setdefault((placeholder.gap.add, placeholder.gap.reason), []).append(placeholder)
        lines = ["the model cannot be written in the target's ops, so nothing was written"]
        for group in groups.values():
            lines += self._described(group)
        if add:
            lines.append(f"add to the target: {', '.join(add)}")
        super().__init__("\n".join(lines))

    def _described(self, group: list[Node]) -> list[str]:
        gaps = [placeholder.gap for placeholder in group if placeholder.gap]
        add, reason = gaps[0].add, gaps[0].reason
        ops = _distinct(gap.op for gap in gaps)
        sources = _distinct(placeholder.location.source for placeholder in group)
        rules = _distinct(placeholder.location.rules[0] for placeholder in group if placeholder.location.rules)
        alternatives = [other for other in gaps[0].alternatives if all(other in gap.alternatives for gap in gaps)]
        self.missing.append({"ops": ops, "add": list(add), "alternatives": alternatives, "sources": sources})
        heading = f"missing {_listed(add)}" if add else "no form"
        lines = [f"  {heading}, for {', '.join(ops)}" + (f" in {', '.join(rules)}" if rules else "")]
        if sources:
            more = f", and {len(sources) - _MOST_SOURCES} more" if len(sources) > _MOST_SOURCES else ""
            lines.append(f"    needed by {', '.join(sources[:_MOST_SOURCES])}{more}")
        remedies = [reason] if reason else []
        if add:
            others = f", or one of {', '.join(alternatives)}" if len(alternatives) > 1 else ""
            remedies.append(f"add {_listed(add)}{others or ''.join(f', or {other}' for other in alternatives)}")
        whole_as = _distinct(gap.whole_as for gap in gaps)
        if whole_as and tuple(whole_as) != add:
            which = "these nodes" if all(gap.whole_as for gap in gaps) else "some of these nodes"
            remedies.append(f"or add {_listed(whole_as)}, to keep {which} whole")
        return lines + [f"    {line}" for line in (*remedies, *_distinct(gap.hint for gap in gaps))]


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
