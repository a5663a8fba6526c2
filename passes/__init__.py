"""Passes: functions that edit a Program in place."""

from passes.autodiff import grad
from passes.legalize import Target, legalize
from passes.lowering import to_prim
from passes.manager import PassManager
from passes.pruning import prune
from passes.raising import to_composite
from passes.recomputation import recompute
from passes.rewriting import apply_rewrites, register_rewrite, rewrite
from passes.sharding import Partial, ProcessMesh, Replicate, Shard, reshard, shard_tensor, sharding_plan
from passes.simplification import simplify

__all__ = [
    "Partial",
    "PassManager",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "apply_rewrites",
    "Target",
    "grad",
    "legalize",
    "prune",
    "recompute",
    "register_rewrite",
    "reshard",
    "rewrite",
    "shard_tensor",
    "sharding_plan",
    "simplify",
    "to_composite",
    "to_prim",
]
