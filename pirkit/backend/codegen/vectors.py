"""How many iterations of a stage's vectorised loop run at once."""

from __future__ import annotations

from typing import NamedTuple

from pir import Value, dtypes
from pir.primitive import PRIMITIVE_TABLE
from pirkit.backend.loops.ir import (
    MANY_WEIGHTS,
    Accumulate,
    Apply,
    Kernel,
    Stage,
    accesses_in,
    cost_of,
    expressions_in,
    is_scattered,
    shared_loads,
)
from pirkit.backend.native import Cpu

LONG_FORMULA = 14
_LANE_BY_LANE = 100  # the cost from which a primitive has no vector form
_SLOW_FLOATS = dtypes.FLOATS - {dtypes.FLOAT32}


class VectorPass(NamedTuple):
    lanes: int
    is_masked: bool


def vector_passes(stage: Stage, kernel: Kernel, cpu: Cpu) -> list[VectorPass]:
    """A loop over wide vectors, then one over single registers for the rest; none that a static size never enters."""
    if not stage.loops or stage.sequential or stage.vectorised.extent == 1:
        return []
    register, extent = cpu.vector_bytes // 4, stage.vectorised.extent
    if any(isinstance(other, Stage) and len(other.loops) > len(stage.loops) for other in kernel.stages):
        return [VectorPass(register, is_masked=True)]  # one number for each row: too little work for two loops
    wide = register * _registers(stage, cpu)
    if not isinstance(extent, int):
        return [VectorPass(wide, is_masked=False), VectorPass(register, is_masked=True)]
    while wide > register and extent < 4 * wide and extent % wide:
        wide //= 2
    passes = [VectorPass(wide, is_masked=False)] if extent >= wide else []
    return [*passes, VectorPass(register, is_masked=extent % register > 0)] if extent % wide else passes


def _registers(stage: Stage, cpu: Cpu) -> int:
    """Several registers at once hide latency: most for a long formula, or for a total that each iteration waits for."""
    if any(is_scattered(access.index, stage.vectorised) for access in accesses_in(stage.statements)):
        return 1
    if any(isinstance(statement, Accumulate) for statement in stage.statements):
        return 1
    stored = (access for access in accesses_in(stage.statements) if isinstance(access.buffer, Value))
    if any(access.buffer.dtype in _SLOW_FLOATS for access in stored) or slowest_primitive(stage) >= _LANE_BY_LANE:
        return 1
    if stage.inside and not stage.reduced:
        weights = len(shared_loads(stage.statements, stage.loops[-1], stage.vectorised))
        return 2 if MANY_WEIGHTS <= weights <= cpu.vector_registers * 3 // 8 else 1
    if stage.inside:  # each register has a total for each reduction
        return 4 if len(stage.statements) == 1 else 1
    return 4 if stage.reduced or cost_of(stage) > 48 or slowest_primitive(stage) >= LONG_FORMULA else 2


def slowest_primitive(stage: Stage) -> int:
    applied = (expression for expression in expressions_in(stage.statements) if isinstance(expression, Apply))
    return max((PRIMITIVE_TABLE[expression.primitive].cost for expression in applied), default=0)
