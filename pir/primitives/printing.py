"""debug_print, the one primitive with an effect. No pass drops, shares or reorders it, though it has no results."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from pir import dtypes
from pir.dtypes import Array
from pir.errors import ArgumentError
from pir.primitive import define
from pir.types import TensorType

# Not str.format: the text may come from a file, and that would follow attributes.
_FIELD = re.compile(r"\{(?::([+ ]?\d{0,2}(?:\.\d{1,2})?[efg]))?\}")

_is_muted: ContextVar[bool] = ContextVar("pir_prints_are_muted", default=False)


@contextmanager
def muted() -> Iterator[None]:
    """For a run that the user did not ask for."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def _print_type(*operands: TensorType, text: str) -> list[TensorType]:
    if not isinstance(text, str):
        raise ArgumentError(f"debug_print takes a text and then tensors, but its first argument is {text!r}")
    if (fields := len(_FIELD.findall(text))) > len(operands):
        raise ArgumentError(f"debug_print: the text has places for {fields} tensors, but {len(operands)} follow it")
    return []


def _shown(array: Array, spec: str | None = None) -> str:
    if spec:
        return np.array2string(array.astype(np.float64), formatter={"float_kind": lambda x: format(x, spec)})
    return str(array.astype(dtypes.widened(array.dtype)) if array.dtype in dtypes.NARROW else array)


def _print(*arrays: Array, text: str) -> list[Array]:
    if not _is_muted.get():
        rest = iter(arrays)
        plain = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
        filled = _FIELD.sub(lambda field: _shown(next(rest), field[1]), plain)
        print(" ".join(filter(None, [filled, *map(_shown, rest)])), flush=True)
    return []


define("debug_print", _print_type, _print, structural=True)
