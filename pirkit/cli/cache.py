"""Show or clear the cache of compiled kernels."""

from __future__ import annotations

import argparse

from pirkit.formats.file_errors import FileError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete every cached kernel")


def run(arguments: argparse.Namespace) -> int:
    from pirkit.backend.native import cache_usage, clear_cache

    usage = cache_usage()
    if arguments.clear:
        clear_cache()
        before, usage = usage, cache_usage()
        if usage.kernels >= before.kernels > 0:
            raise FileError(f"cannot delete the kernels in {usage.directory}")
        print(f"deleted {before.kernels - usage.kernels} kernels")
    print(f"folder:  {usage.directory}")
    print(f"kernels: {usage.kernels}")
    print(f"size:    {usage.size / 2**20:.1f} MiB of at most {usage.limit / 2**20:.0f} MiB")
    if usage.distrust:
        print(f"not used, since {usage.distrust}")
    return 0
