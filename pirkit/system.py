"""What depends on the operating system."""

from __future__ import annotations

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, in a heap for each thread, which would add up to the weights again."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
