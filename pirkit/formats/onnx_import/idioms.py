"""Composites that a model spells out in smaller ops, and that lose digits in that form."""

from __future__ import annotations

from passes import apply_rewrites, rewrite
from pir import Program, Tensor, dtypes
from pir.ops import exp, log
from prim_rules.activations import log_softmax


def _decomposed_log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """It rounds the log of a probability near 1 to 0."""
    shifted = x - x.max(axis, keepdim=True)
    return shifted - log(exp(shifted).sum(axis, keepdim=True))


@rewrite(_decomposed_log_softmax)
def _as_log_softmax(x: Tensor, axis: int) -> Tensor | None:
    return log_softmax(x, axis) if x.dtype in dtypes.FLOATS else None


def restore_log_softmax(program: Program) -> None:
    if any(op.name == "log" for op in program.walk()):  # most models are spared tracing the pattern
        apply_rewrites(program, [_as_log_softmax])
