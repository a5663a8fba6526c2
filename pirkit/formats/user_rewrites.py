"""Rewrites that users add, for ops that an ONNX target lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pir.composite import COMPOSITE_TABLE
from pir.errors import RuleError, did_you_mean
from pir.primitive import PRIMITIVE_TABLE

_Rewrite = TypeVar("_Rewrite", bound=Callable[..., Any])


class UserRewrite(NamedTuple):
    function: Callable[..., Any]
    error_bound: float | None


USER_REWRITES: dict[str, list[UserRewrite]] = {}


def register_rewrite(op: str, *, error_bound: float | None = None) -> Callable[[_Rewrite], _Rewrite]:
    """Offer another way to compute the primitive or composite `op`, for an ONNX target that lacks it.

    The function takes the op's operands and attributes, and returns its result, or None where it does not apply.
    With `error_bound`, its largest absolute error, it is an approximation: used only when allowed, and reported.
    """
    known = {name for name, primitive in PRIMITIVE_TABLE.items() if not primitive.structural} | COMPOSITE_TABLE.keys()
    if not isinstance(op, str) or op not in known:
        raise RuleError(f"register_rewrite needs the name of an op, but got {op!r}{did_you_mean(op, known)}")
    if error_bound is not None and not (isinstance(error_bound, int | float) and error_bound > 0):
        raise RuleError(f"the error_bound of a rewrite must be a positive number, but is {error_bound!r}")

    def register(function: _Rewrite) -> _Rewrite:
        USER_REWRITES.setdefault(op, []).insert(0, UserRewrite(function, error_bound))
        return function

    return register
