"""Rewrites that users add, for ops that an ONNX target lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from passes import rewrite
from pir.errors import RuleError
from pir.rewrite import Rewrite


class UserRewrite(NamedTuple):
    function: Callable[..., Any]
    error_bound: float | None


USER_REWRITES: dict[str, list[UserRewrite]] = {}


def register_rewrite(
    op: str, *, error_bound: float | None = None, bitwise: bool = False
) -> Callable[[Callable[..., Any]], Rewrite]:
    """Offer another way to compute the primitive or composite `op`, for an ONNX target that lacks it.

    The function takes the op's operands and attributes, and returns its result, or None where it does not apply.
    With `error_bound`, its largest absolute error, it is an approximation: used only when allowed, and reported.
    The decorator returns a Rewrite, which `apply_rewrites` and `op_check` take too.
    """
    if not isinstance(op, str):
        raise RuleError(f"register_rewrite needs the name of an op, but got {op!r}")
    make = rewrite(op, bitwise=bitwise, error_bound=error_bound)

    def register(function: Callable[..., Any]) -> Rewrite:
        made = make(function)
        USER_REWRITES.setdefault(op, []).insert(0, UserRewrite(made.function, error_bound))
        return made

    return register
