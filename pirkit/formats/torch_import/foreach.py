"""The `_foreach` ops, which optimisers use, as one op for each tensor of their lists."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pirkit.formats.torch_import.table import aten_op

_PREFIX = "aten::_foreach_"
_WITH_OTHER_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: x + value * (a / b),
    "addcmul": lambda x, a, b, value=1: x + value * (a * b),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype).abs().pow(ord).sum(),
    "zero": torch.zeros_like,
}


def _for_each(name: str, *arguments: Any, **keywords: Any) -> list[Any]:
    function = _WITH_OTHER_ARGUMENTS.get(name) or getattr(torch, name)
    if name.startswith("addc") and isinstance(arguments[-1], torch.Tensor):  # a vector with a factor for each
        arguments = (*arguments[:-1], arguments[-1].unbind())
    count = len(next(each for each in arguments if isinstance(each, list | tuple)))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
    return [function(*operands, **keywords) for operands in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith(_PREFIX))
    ops = (aten_op(name.removeprefix("aten::")) for name in names)
    return {
        op: functools.partial(_for_each, op._schema.name[len(_PREFIX) :]) for op in ops if not op._schema.is_mutable
    }
