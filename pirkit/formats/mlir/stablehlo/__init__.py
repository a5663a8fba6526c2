"""StableHLO as a Target."""

from pirkit.formats.mlir.stablehlo.target import StableHlo

__all__ = ["StableHlo"]
