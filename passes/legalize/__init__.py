"""legalize: rewrite a program in the ops that a target takes, within its limits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from passes.legalize.report import LegalizeReport
from passes.legalize.target import Target
from passes.lowering import composite_names
from passes.rewriting import own_rewrites
from pir import Program
from pir.collector import collector_paused
from pir.errors import ArgumentError
from pir.ops.operands import as_flag
from pir.program import check_program
from pir.rewrite import Rewrite, Transaction

__all__ = ["Target", "legalize"]


def legalize(
    prog: Program,
    target: Target,
    rewrites: Iterable[Rewrite] = (),
    allow_approximate: bool = False,
    fallback: bool = False,
    freeze: bool = False,
    raising: bool = True,
) -> LegalizeReport:
    """Rewrite the program, in place, in the ops that `target` takes. A failure leaves it as it was.

    `rewrites`, and then the registered ones, are tried before pirkit's own. With `fallback`, what cannot be legalised
    stays, and the rest becomes composite ops named `partition_N`. With `freeze`, weights become constants.
    With `raising`, the target's composites are first recognised in smaller ops, as by `to_composite`.
    """
    from passes.legalize.diagnostics import TargetError
    from passes.legalize.legalization import Legalization, Options  # slow to import, with all the rewrites

    check_program(prog, "legalize")
    if not isinstance(target, Target):
        raise ArgumentError(f"legalize takes a Program and a pk.Target, but got a {type(target).__name__} for that")
    target.check_names(composite_names([prog.entry]))
    flags = {"allow_approximate": allow_approximate, "fallback": fallback, "freeze": freeze, "raising": raising}
    options = Options(own_rewrites(rewrites), *(as_flag(flag, f"legalize: {name}") for name, flag in flags.items()))
    with collector_paused():
        legalization = Legalization(prog, target, options, Transaction())
        try:
            return legalization.in_place()
        except TargetError:
            if legalization.report.raised:  # the ops around a raised one may be what the target lacks
                with contextlib.suppress(TargetError):
                    return Legalization(prog, target, options._replace(raising=False), Transaction()).in_place()
            raise
