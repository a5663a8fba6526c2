"""Auto-parallel: from a few marked tensors to the layout of every value, and on to the program of each rank."""

from passes.sharding.marks import reshard, shard_tensor
from passes.sharding.mesh import Partial, ProcessMesh, Replicate, Shard
from passes.sharding.plan import sharding_plan

__all__ = ["Partial", "ProcessMesh", "Replicate", "Shard", "reshard", "shard_tensor", "sharding_plan"]
