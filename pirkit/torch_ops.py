"""`pk.torch_op`, which loads PyTorch only when it is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["torch_op"]


def torch_op(rule: Callable[..., Any] | str) -> Callable[..., Any]:
    """A rule as a differentiable PyTorch op: a function of torch tensors, with the rule's signature.

    In eager mode it runs fused kernels. To Inductor and `torch.export` it is one op, and to the `pirkit` backend and
    `from_torch` it is the rule itself. `rule` is a registered rule, its name, or any function of pirkit's ops.
    """
    import pirkit.formats.torch_import  # noqa: F401  (says how to install PyTorch)
    from pirkit.torch_backend.rule_function import rule_function

    function: Callable[..., Any] = rule_function(rule)
    return function
