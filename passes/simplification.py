"""simplify: constant folding, exact rewrites and common subexpressions."""

from __future__ import annotations

from passes.pruning import remove_dead_ops
from passes.rewrites import REWRITES
from pir import Program
from pir.collector import collector_paused
from pir.program import check_program
from pir.rewrite import FOLD_CONSTANTS, Driver


def simplify(prog: Program) -> None:
    """Fold constants, share equal ops and drop those that change nothing; then remove what is dead.

    Every rewrite is exact, for NaN, inf and -0.0 too, and keeps gradients as they are.
    """
    check_program(prog, "simplify")
    with collector_paused():
        remove_dead_ops(prog.entry)
        Driver([FOLD_CONSTANTS, *REWRITES.values()], cse=True).run(prog.entry.ops)
        remove_dead_ops(prog.entry)
