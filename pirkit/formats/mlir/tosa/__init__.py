"""TOSA 1.0 as a Target: the floating-point and integer profiles, level 8K, and no extension."""

from pirkit.formats.mlir.tosa.target import Tosa

__all__ = ["Tosa"]
