"""NumPy's item assignment, as an op."""

from __future__ import annotations

from typing import Any

from pir import Tensor, register_composite
from pir.ops.indexing import with_item

__all__ = ["set_value"]


@register_composite("set_value")
def set_value(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x` as it would be after `x[index] = value` in NumPy. Where an index repeats, the last write wins."""
    return with_item(x, index, value)
