"""Passes: functions that edit a Program in place."""

from passes.lowering import to_prim
from passes.manager import PassManager
from passes.pruning import prune
from passes.simplification import simplify

__all__ = ["PassManager", "prune", "simplify", "to_prim"]
