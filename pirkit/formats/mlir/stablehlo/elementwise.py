"""Ops that work element by element."""

from __future__ import annotations

from pirkit.formats.mlir.stablehlo.ops import converts, hlo

for _name, _own in {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}.items():
    converts(_name)(lambda *operands, own=_own: hlo(own, *operands))
