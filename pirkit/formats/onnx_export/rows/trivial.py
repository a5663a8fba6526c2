"""Ops that turn out to do nothing, or less: the exact rewrites of `simplify`, tried before any row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from passes.rewrites import REWRITES
from pir import Tensor
from pir.tensor import emit
from pirkit.formats.onnx_export.forms import row


def _simplified(name: str) -> Callable[..., Tensor | None]:
    def form(*operands: Tensor, **attributes: Any) -> Tensor | None:
        op = emit(name, *operands, **attributes).value.op
        return REWRITES[name](op, *operands, **attributes)

    return form


for _name in ("add", "sub", "mul", "div", "pow", "select", "cast", "reshape", "transpose", "slice", "pad", "concat"):
    row(_name)(_simplified(_name))
