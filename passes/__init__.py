"""Passes: functions that edit a Program in place."""

from passes.autodiff import grad
from passes.lowering import to_prim
from passes.manager import PassManager
from passes.pruning import prune
from passes.recomputation import recompute
from passes.simplification import simplify

__all__ = ["PassManager", "grad", "prune", "recompute", "simplify", "to_prim"]
