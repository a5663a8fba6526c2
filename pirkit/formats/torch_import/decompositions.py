"""Which ops PyTorch takes apart before pirkit sees them: the long tail that has no converter."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from pirkit.formats.torch_import.foreach import foreach_decompositions
from pirkit.formats.torch_import.table import CONVERTERS
from pirkit.formats.torch_import.value_checks import LINALG_CHECK, VALUE_CHECKS, checking_first, no_step_failed

_BEYOND_PYTORCHS_DEFAULTS = (
    "_batch_norm_no_update", "_batch_norm_with_update_functional", "_euclidean_dist", "_log_softmax_backward_data",
    "_softmax_backward_data", "addmv", "batch_norm_backward", "dist", "glu_backward", "log_normal",
    "max_unpool2d", "max_unpool3d", "narrow_copy", "native_dropout_backward", "permute_copy",
    "rrelu_with_noise_backward", "unbind_copy", "view_copy",
)  # fmt: skip


def _without_converters(table: dict[Any, Any]) -> dict[Any, Any]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_PYTORCHS_DEFAULTS])
    table = foreach_decompositions() | further | table
    table |= {op: functools.partial(checking_first, op, table[op]) for op in VALUE_CHECKS if op in table}
    return {op: function for op, function in table.items() if op not in CONVERTERS}


def for_compile() -> dict[Any, Any]:
    return _without_converters(dict(core_aten_decompositions()))


def for_export() -> dict[Any, Any]:
    """An op that is left out of this table stays whole, even one that eager PyTorch composes of others."""
    return _without_converters(torch.export.default_decompositions().materialize() | {LINALG_CHECK: no_step_failed})
