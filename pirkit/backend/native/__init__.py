"""The lowest layer of the CPU backend: kernel source in, machine code running on a thread pool out.

`language` lists what a kernel may call. Only a cache miss imports `compiler`, and with it numba.
"""

from .cache import CacheUsage, cache_usage, clear_cache
from .cpu import Cpu, host_cpu
from .driver import DRIVER_SOURCES, MAX_THREADS, Control
from .loader import check_host, compiled_count, load_kernels
from .polling import with_polls
from .steps import Fault, Steering, Step, StepTable

__all__ = [
    "DRIVER_SOURCES",
    "MAX_THREADS",
    "CacheUsage",
    "Control",
    "Cpu",
    "Fault",
    "Steering",
    "Step",
    "StepTable",
    "cache_usage",
    "check_host",
    "clear_cache",
    "compiled_count",
    "host_cpu",
    "load_kernels",
    "with_polls",
]
