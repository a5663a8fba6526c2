"""to_composite: find the bodies of rules in a program, and put their ops in their place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from passes.lowering import op_names
from pir import Program
from pir.collector import collector_paused
from pir.composite import COMPOSITE_TABLE
from pir.errors import ArgumentError, did_you_mean
from pir.primitive import PRIMITIVE_TABLE
from pir.program import check_program
from pir.rewrite import Transaction

__all__ = ["to_composite"]


@dataclass
class RaisingReport:
    """What `to_composite` did. The wording of its text may change."""

    raised: Counter[str] = field(default_factory=Counter)
    """How many ops of each name were made."""
    built_in: list[str] = field(default_factory=list)
    """The initializers whose numbers became attributes, and which have left the program's state."""

    def __str__(self) -> str:
        lines = [f"raised {self.raised.total()} ops" + ":" * bool(self.raised)]
        lines += [f"  {count:>5} {name}" for name, count in self.raised.most_common()]
        return "\n".join(lines + [f"built in the initializers {', '.join(self.built_in)}"] * bool(self.built_in))


def to_composite(prog: Program, names: Iterable[Any] | None = None) -> RaisingReport:
    """Replace what computes a composite's rule by that op, in place and through regions: the inverse of `to_prim`.

    `names` are the composites to look for; by default, all. Where matches overlap, the largest wins.
    Each is confirmed numerically, and a failure leaves the program as it was.
    """
    from passes.raising.catalogue import raiser_for  # slow to import

    check_program(prog, "to_composite")
    wanted = None if names is None else op_names(names, "to_composite: names")
    for name in sorted((wanted or set()) - COMPOSITE_TABLE.keys()):
        reason = "it is a primitive" if name in PRIMITIVE_TABLE else "no rule has that name"
        raise ArgumentError(f"to_composite cannot raise {name!r}: {reason}{did_you_mean(name, COMPOSITE_TABLE)}")
    with collector_paused(), Transaction() as edits:
        raiser = raiser_for(prog, wanted, prog.initializers, edits)
        raised = raiser.run(prog.entry)
    return RaisingReport(Counter(op.name for op in raised), prog.build_in(raiser.replacer.relied_on))
