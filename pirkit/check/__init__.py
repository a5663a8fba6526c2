"""Proof that a rule, or a lowered model, is right. The comparison is imported on first use, since it needs onnx."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pir import Program
from pirkit.check.extraction import extract
from pirkit.check.report import Comparison
from pirkit.check.request import checked_request
from pirkit.check.rule_check import op_check
from pirkit.formats.file_errors import PathLike

__all__ = ["compare", "extract", "op_check"]


def compare(
    a: Program | PathLike,
    b: Program | PathLike,
    *,
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    shape: Mapping[str, int] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    tolerance: float | None = None,
    runner: Callable[[Path, dict[str, Any]], Mapping[str, Any]] | None = None,
) -> Comparison:
    """Look for an input on which `b` differs from `a`, each a Program or a model's file, and return the report.

    `inputs` is a feed, or a list of them, to use in place of generated ones. In generated ones, `shape` fixes dynamic
    dims, and `ranges` keeps inputs between a low and a high value. Each element may differ by what the precision of `a`
    explains, or else by `tolerance` times the output's largest magnitude. `runner(path, feed)` runs `b` on your own
    backend.
    """
    from pirkit.check.comparing import compare_sources

    return compare_sources(a, b, checked_request(inputs, shape, ranges, tolerance), runner)
