"""The errors that a command reports in a few lines, with no traceback."""

from __future__ import annotations

from pir import PirError

USER_ERRORS = (PirError, OSError, MemoryError)


def error_text(error: BaseException) -> str:
    return str(error) or "out of memory"  # Python's own MemoryError has no text
