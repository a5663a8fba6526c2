"""`pk.interpret`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pir.dtypes import Array
from pir.finiteness import run_checked
from pir.interpreter import run_observed
from pir.program import Program, check_program, with_weights_fed


def interpret(prog: Program, feed: Mapping[str, Any], *, check_finite: bool = False) -> dict[str, Array]:
    """Run a program, lowered or not, on NumPy: a mapping of input arrays to a dict of output arrays.

    With `check_finite`, the first op that makes a NaN or an inf raises a FloatingPointError that says where it is.
    """
    check_program(prog, "interpret")
    prog = with_weights_fed(prog, prog.weights_in(feed))
    return run_checked(prog, feed) if check_finite else run_observed(prog, feed, None)
