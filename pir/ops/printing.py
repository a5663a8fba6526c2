"""Printing values while a program runs."""

from __future__ import annotations

from pir import scope
from pir.ops.operands import Operand, as_tensor


def debug_print(text: str, *tensors: Operand) -> None:
    """Print `text` and the tensors' values, each time that a run comes here. An export leaves it out.

    Each `{}` in the text, or a format such as `{:.3f}`, takes the next tensor. The others follow the text.
    """
    with scope.all_or_nothing():
        scope.append_primitive("debug_print", [as_tensor(x).value for x in tensors], {"text": text})
